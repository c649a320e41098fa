"""What a backend does: accept or refuse each node, then compile a graph of accepted nodes."""

from __future__ import annotations

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import ClassVar, Literal, NamedTuple, TypeAlias

from ulna.errors import Error, OptionError, UnsupportedError
from ulna.extents import Symbols
from ulna.ir import Array, Graph, Node, TensorType, Value
from ulna.memory import Allocator, Block, Strategy, allocate
from ulna.native.state import StateCell
from ulna.ops.control import DEFAULT_MAX_ITERATIONS

API_VERSION = (1, 0)

Precision: TypeAlias = Literal["fp32", "fp16", "bf16", "int8"]
Shortcut: TypeAlias = Callable[..., tuple[Array, ...] | None]


@dataclass(frozen=True)
class Options:
    """The choices of `ulna.load` that reach a backend."""

    threads: int = 1
    cpus: tuple[int, ...] | None = None
    precision: Precision = "fp32"
    max_iterations: int = DEFAULT_MAX_ITERATIONS
    memory_strategy: str | Strategy = "offset-packing"
    allocator: Allocator = allocate
    own: Mapping[str, object] = field(default_factory=dict)
    """The options addressed to this backend by name."""

    def refuse_unknown(self, backend: str, known: Sequence[str] = ()) -> None:
        """Raise an `OptionError` if `own` has an option that the backend doesn't know."""
        for name in self.own:
            if name not in known:
                raise OptionError(f"{backend} has no option {name!r}; it has {', '.join(map(repr, known)) or 'none'}")


@dataclass(frozen=True)
class StepTiming:
    """One step of a profiled run. Times are in seconds on the `time.perf_counter` clock."""

    kernel: str
    layers: tuple[str, ...]
    start: float
    end: float
    macs: int = 0
    backend: str = ""
    """The runtime fills this in."""


@dataclass(frozen=True)
class MemoryUse:
    weight_bytes: int = 0
    arena_bytes: int = 0
    code_bytes: int = 0
    blocks: tuple[tuple[Block, int], ...] = ()
    """The planned buffers, each with its offset in the arena."""


@dataclass(frozen=True)
class Sharing:
    """Which memory a backend can share. The runtime copies a tensor that it can't."""

    imports: bool = True
    """Whether it works in place on arrays that it is given. If not, it gets private copies, and never `out`."""
    alignment: int = 1
    """What the address of such an array must be a multiple of."""
    exports: bool = True
    """Whether the arrays that it returns are the caller's to keep. If not, they last until its next run."""


class Cache(NamedTuple):
    """An output that is an input with more appended along `axis`. Both are named by their places in the graph's."""

    input: int
    output: int
    axis: int


class Growth(NamedTuple):
    """Caches that grow in place: each one's input and output are leading parts of one array."""

    caches: tuple[Cache, ...]
    capacity: int
    """Each array's extent along its cache's axis."""

    def edges(self, graph: Graph) -> Graph:
        """What a run takes and gives: a cache's whole array for its input, and nothing for its output."""
        inputs, in_place = list(graph.inputs), {cache.output for cache in self.caches}
        for place, _, axis in self.caches:
            shape = inputs[place].shape
            inputs[place] = Value(TensorType((*shape[:axis], self.capacity, *shape[axis + 1 :]), inputs[place].storage))
        return Graph(tuple(inputs), (), tuple(y for place, y in enumerate(graph.outputs) if place not in in_place))


class CompileFault(UnsupportedError):
    """A fault in a backend's own code. Only the nodes of `layers`, if it names any, go to the next backend."""

    def __init__(self, cause: Exception, layers: Sequence[str] = ()) -> None:
        super().__init__(f"an internal fault, {type(cause).__name__}: {cause}")
        self.layers = layers


@contextmanager
def own_faults(blame: Callable[[], Sequence[str]] = tuple) -> Iterator[None]:
    """An exception that is none of Ulna's errors becomes a `CompileFault` for the layers that `blame` names."""
    try:
        yield
    except (Error, MemoryError):
        raise
    except Exception as error:
        raise CompileFault(error, blame()) from error


class Executable(ABC):
    """A compiled graph. It may be run from several threads at once."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph

    @abstractmethod
    def run(self, inputs: Sequence[Array], out: Sequence[Array] | None = None) -> Sequence[Array]:
        """The outputs: fresh arrays, or those of `out`.

        All arrays are C-contiguous, aligned and of the graph's types, and `out` overlaps no input.
        """

    def profile(self, inputs: Sequence[Array]) -> tuple[Sequence[Array], list[StepTiming]]:
        """Run as `run` does, and time each step."""
        start = time.perf_counter()
        outputs = self.run(inputs)
        end, nodes = time.perf_counter(), self.graph.nodes
        layers = tuple(dict.fromkeys(layer for node in nodes for layer in node.layers))
        return outputs, [StepTiming("subgraph", layers, start, end, sum(node.macs for node in nodes))]

    def shortcut(self, result_type: type[tuple[Array, ...]]) -> Shortcut | None:
        """A function of the inputs that checks them itself, if the backend has one.

        It takes one object of any kind for each input, and returns a `result_type` of the outputs, or `None` if `run`
        is needed. The outputs are fresh, unless an array for each follows the inputs. Those overlap no other.
        """
        return None

    def shortcut_on(self, cell: StateCell, result_type: type[tuple[Array, ...]]) -> Shortcut | None:
        """As `shortcut`, but the last inputs come from `cell`, and the last outputs replace them there."""
        return None

    def for_extents(self, values: tuple[int, ...]) -> Executable:
        """What to run when the plan's symbols have these values. Only a `FreeExecutable` overrides it."""
        return self

    def with_own_memory(self) -> Executable:
        """The same code and weights, with working memory that no other executable uses."""
        return self

    def memory_use(self) -> MemoryUse:
        return MemoryUse()


class FreeExecutable(Executable):
    """A compiled graph with free extents. It runs only through what `for_extents` returns."""

    def run(self, inputs: Sequence[Array], out: Sequence[Array] | None = None) -> Sequence[Array]:
        raise TypeError("a graph with free extents needs their values")


class Backend(ABC):
    """One instance serves all plans of one model.

    The constructor raises `UnsupportedError`, saying what to install, if the backend can't work here.
    """

    name: ClassVar[str]
    api_version: ClassVar[tuple[int, int]] = API_VERSION
    sharing: ClassVar[Sharing] = Sharing()
    takes_fused_ops: ClassVar[bool] = False
    """Whether it takes `Attention`, `Rotary` and composite ops. A graph has them only if the preferred backend does."""

    def __init__(self, options: Options) -> None:
        self.options = options

    @property
    def device(self) -> str:
        """What the backend runs on, for people to read."""
        return "CPU"

    @abstractmethod
    def refusal(self, node: Node) -> str | None:
        """Why this backend can't run `node`, or `None` if it can."""

    @abstractmethod
    def compile(self, graph: Graph) -> Executable:
        """Raises `UnsupportedError` to hand the graph's nodes to the next backend."""

    def close(self) -> None:  # noqa: B027
        """Release threads and devices."""


class FreeExtentBackend(Backend):
    """A backend whose nodes may hold free extents (`ulna.extents`). Any other is only ever shown plain integers."""

    @abstractmethod
    def compile_free(self, graph: Graph, symbols: Symbols) -> Executable:
        """As `compile`, for a graph whose extents are expressions in `symbols`.

        It is also called where all of a model's free extents are 0 or 1, so that `symbols` has none left.
        """

    def compile_growing(self, graph: Graph, symbols: Symbols, growth: Growth) -> Executable:
        """As `compile_free`, for runs that take and give `growth.edges(graph)`. A cache's old part must not change."""
        raise UnsupportedError("it can't grow a cache in place")
