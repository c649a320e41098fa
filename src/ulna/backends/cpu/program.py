"""A lowered graph: steps on buffers that have no places yet."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

from ulna.backends.cpu.views import Address, Buffer
from ulna.ir import Array
from ulna.memory import lifetimes
from ulna.native.loader import Routine

Argument: TypeAlias = int | Address | Array
"""An array is one scalar parameter."""


@dataclass(eq=False)
class Step:
    kernel: Routine
    items: int
    arguments: Sequence[Argument]
    cost: int
    """A guess at its time on one thread, in nanoseconds."""
    layers: tuple[str, ...] = ()
    macs: int = 0
    ordered: bool = False
    """Whether its items must run one after another."""
    no_barrier: bool = False
    """Whether each fraction of its items needs only the same fraction of the step before, and so no barrier."""
    target: int = 0
    """The step at which to go on if the kernel jumps."""
    grain: int = 1
    """How many of the kernel's own items each of `items` stands for. Threads never divide those."""
    repeats: int = 1
    """How many times a run does it, as far as that is known."""
    reserves: Sequence[Buffer] = ()
    """Buffers whose lifetimes include this step, although it doesn't touch them."""

    @property
    def buffers(self) -> list[Buffer]:
        """Without those at cursors. A loop reserves the buffers that its cursors go through."""
        used = [*(x.buffer for x in self.arguments if isinstance(x, Address)), *self.reserves]
        return [buffer for buffer in used if not buffer.cursor]


@dataclass
class Program:
    steps: list[Step] = field(default_factory=list)
    loops: list[range] = field(default_factory=list)
    """The steps that each loop repeats, inner loops first."""
    has_own_loops: bool = False
    """Whether the graph has loops, whose trips may be short and whose number may not be known."""
    derived: list[Array] = field(default_factory=list)
    """What was worked out from the weights. The backend shares it with later plans, but holds it only weakly."""

    def buffers(self) -> dict[Buffer, tuple[int, int]]:
        """Each buffer, with the first and last step that needs it."""
        uses = (step.buffers for step in self.steps)
        return lifetimes(uses, self.loops, {number for number, step in enumerate(self.steps) if step.no_barrier})
