"""The compiled plan: all that is needed to run a graph, with no address in it.

The JIT (`executable.py`) and ahead-of-time objects (`aot/`) start from the same plan. Each decides where the kernels
and the constants go, and asks for the step table with the constants' places filled in.

Where extents are free, sizes, words, tables and kernels may be expressions, which `free_shapes.py` evaluates.
"""

import math
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ulna.backends.contract import Options
from ulna.backends.cpu.program import Program, Step
from ulna.backends.cpu.views import Address, Buffer
from ulna.extents import Deferred, Extent, deferred, is_free, minimum
from ulna.ir import Array, Graph
from ulna.memory import ArenaPlan, Block, plan_arena
from ulna.memory.free_sizes import plan_free_arena
from ulna.native.steps import MAX_COST, WORD, Base, Row, first_argument_word, table_words

MIN_TASK_NANOSECONDS = 100
"""Even a tiny step is divided as its neighbours are. A barrier costs less than moving rows between cores."""
_MIN_TASK_IN_LOOPS = 5_000
"""A loop's steps are small, and no governor will time them."""
MIN_THREADED_NANOSECONDS = 20_000


class StepInfo(NamedTuple):
    """What profiles and errors say of a step."""

    kernel: str
    layers: tuple[str, ...]


class CompiledPlan:
    def __init__(self, graph: Graph, program: Program, options: Options, min_task: int = 0) -> None:
        """`min_task` is the least work, in nanoseconds, that is worth handing to another thread."""
        steps = program.steps
        self.inputs = [value.type for value in graph.inputs]
        self.outputs = [value.type for value in graph.outputs]
        self.steps = [StepInfo(_name(step.kernel), step.layers) for step in steps]
        self.macs: Sequence[int] = [step.macs for step in steps]
        self.kernels = list(dict.fromkeys(step.kernel for step in steps))

        lifetimes = program.buffers()
        blocks = {b: Block(b.size + b.slack, *lifetime) for b, lifetime in lifetimes.items() if b.in_arena}
        arena = _arena(list(blocks.values()), options)
        self.arena_bytes = arena.size
        self.blocks = tuple(zip(blocks.values(), arena.offsets, strict=True))
        self.constants = list({id(b.constant): b.constant for b in lifetimes if b.constant is not None}.values())
        self._derived = program.derived

        costs = Counter((step.cost, step.repeats) for step in steps)
        total = sum(cost * repeats * count for (cost, repeats), count in costs.items())
        self.cost = math.inf if program.has_own_loops else total
        """A guess at a run's time on one thread, in nanoseconds."""
        least_task = _MIN_TASK_IN_LOOPS if program.has_own_loops else MIN_TASK_NANOSECONDS
        min_parallel_cost = int(2 * max(min_task, least_task))
        self.most_threads = options.threads if any(_may_divide(step, min_parallel_cost) for step in steps) else 1

        kernel_numbers = {kernel: number for number, kernel in enumerate(self.kernels)}
        rows = [_row(step, kernel_numbers[step.kernel]) for step in steps]
        arguments = self._argument_words(steps, dict(zip(blocks, arena.offsets, strict=True)))
        words = table_words(rows, arguments, min_parallel_cost)
        self.free_words = {place: word for place, word in enumerate(words) if isinstance(word, Extent | Deferred)}
        """The words that depend on the shape, by their places in the table, where 0 stands for them."""
        for place in self.free_words:
            words[place] = 0
        self._table = np.array(words, np.int64)

    @property
    def threads(self) -> int:
        return self.most_threads if self.cost >= MIN_THREADED_NANOSECONDS else 1

    def _argument_words(self, steps: Sequence[Step], arena_offsets: dict[Buffer, int]) -> list[list[int]]:
        """Each step's words. Those that hold an offset within a constant are noted, to be relocated."""
        constant_numbers = {id(array): number for number, array in enumerate(self.constants)}
        arguments, relocations, first_word = [], [], first_argument_word(len(steps))
        for step in steps:
            words: list[int] = []
            for argument in step.arguments:
                if isinstance(argument, np.ndarray):
                    words.append(_word(argument))
                elif isinstance(argument, Deferred):
                    words.append(deferred(_word, argument))
                elif not isinstance(argument, Address):
                    words.append(argument)
                elif (buffer := argument.buffer).tensor is not None:
                    words += Base.FIRST_TENSOR + buffer.tensor, argument.offset
                elif buffer.cursor:
                    words += Base.FIRST_CURSOR + buffer.cursor.number, argument.offset
                elif buffer.in_arena:
                    words += Base.ARENA, arena_offsets[buffer] + argument.offset
                else:
                    relocations.append((first_word + len(words) + 1, constant_numbers[id(buffer.constant)]))
                    words += Base.CONSTANTS, argument.offset
            arguments.append(words)
            first_word += len(words)
        self.relocations = np.array(relocations, np.intp).reshape(-1, 2).T
        return arguments

    def table(self, places: Sequence[int]) -> Array:
        """The step table, given where each of the constants lies from `Base.CONSTANTS`."""
        table, (words, constants) = self._table.copy(), self.relocations
        table[words] += np.array(places, np.int64)[constants]
        return table


def _arena(blocks: Sequence[Block], options: Options) -> ArenaPlan:
    if any(isinstance(block.size, Extent) for block in blocks):
        return plan_free_arena(blocks, options.memory_strategy, keeps_centres=options.threads > 1)
    return plan_arena(blocks, options.memory_strategy)


def _name(kernel: object) -> str:
    return getattr(kernel, "name", type(kernel).__name__.lower())


def _word(scalar: Array) -> int:
    return int.from_bytes(scalar.tobytes().ljust(WORD, b"\0"), "little", signed=True)


def _may_divide(step: Step, min_parallel_cost: int) -> bool:
    return not step.ordered and (is_free(step.cost) or (step.cost >= min_parallel_cost and step.items > 1))


def _row(step: Step, kernel: int) -> Row[int]:
    cost, flags = minimum(step.cost, MAX_COST), (int(step.ordered), int(step.no_barrier))
    return Row(kernel, 0, step.items, cost, *flags, step.target, step.grain)
