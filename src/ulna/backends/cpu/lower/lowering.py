"""What all lowerings share: the target, the views of values, constants, and the program so far."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias
from weakref import WeakValueDictionary

import numpy as np

from ulna.backends.contract import Options
from ulna.backends.cpu.lower.buffers import BufferAssignment
from ulna.backends.cpu.program import Argument, Program, Step
from ulna.backends.cpu.views import Address, Buffer, View
from ulna.codegen.expression import Encoding, ExpressionBuilder
from ulna.extents import Deferred, Extent, as_integer, deferred, is_free
from ulna.ir import Array, DType, Graph, Storage, TensorType, Value
from ulna.jit.targets import Mac, Target
from ulna.memory import ALIGNMENT, SlabAllocator, allocate
from ulna.native.kernel import ADDRESS, NUMBER, Kind, StepRoutine

CYCLES_PER_NANOSECOND = 3
_FRACTIONS = 1024
MANY_ROWS = 2520
"""A product with more rows gets the same microkernel as one with so many."""


def aligned_copy(array: Array, dtype: DType | None = None) -> Array:
    dtype = array.dtype if dtype is None else dtype
    copy = allocate(array.size * dtype.itemsize, ALIGNMENT).view(dtype).reshape(array.shape)
    np.copyto(copy, array, casting="unsafe")
    return copy


def constant_address(array: Array) -> Address:
    return Address(Buffer(array.nbytes, constant=array))


def table(offsets: np.typing.ArrayLike) -> Address:
    return constant_address(np.ascontiguousarray(offsets, np.int32))


def _int32_table(function: Callable[..., Any], *arguments: object) -> Array:
    return np.ascontiguousarray(function(*arguments), np.int32)


def table_for(function: Callable[..., Any], *arguments: object) -> Address:
    """The int32 table `function(*arguments)`. If extents among them are free, it is made anew for each shape."""
    return Address(Buffer(0, constant=deferred(_int32_table, function, *arguments)))


def computed_view(kind: TensorType, function: Callable[..., Array], *arguments: object) -> View:
    """As `table_for`, for a function that gives a contiguous tensor of the type `kind`."""
    return View.dense(kind.shape, Encoding(kind.dtype), Buffer(0, constant=deferred(function, *arguments)))


def cycles_for(count: int, each: float) -> int:
    """`count * each`, for a count that may be free."""
    return count * round(each * _FRACTIONS) // _FRACTIONS


Arguments: TypeAlias = dict[str, Argument | Sequence[Argument]]
"""A value for each name in a kernel's `layout`, and optionally its `parameters`."""


OnPacked: TypeAlias = Callable[[Array, Callable[[], Array], Any], None]
"""Is told of each packed matrix, with the function that makes the plain one and the `PackedLayout`."""


class Call(NamedTuple):
    """A kernel with its work: the first arguments of `Lowering.add`."""

    kernel: StepRoutine
    items: int
    arguments: Arguments
    cycles: float


def _is_of(kind: Kind, value: object) -> bool:
    return isinstance(
        value, Address if kind is ADDRESS else (int, np.integer, Extent) if kind is NUMBER else (np.ndarray, Deferred)
    )


def _in_layout_order(kernel: StepRoutine, arguments: Mapping[str, Any]) -> list[Argument]:
    layout, ordered = kernel.layout, []
    if mismatched := (arguments.keys() ^ layout.keys()) - {"parameters"}:
        raise TypeError(f"{type(kernel).__name__} has missing or unknown arguments: {sorted(mismatched)}")
    for name, kinds in layout.items():
        value = arguments[name]
        if isinstance(kinds, Kind):
            fits = _is_of(kinds, value)
            ordered.append(value)
        else:
            fits = len(value) == len(kinds) and all(map(_is_of, kinds, value))
            ordered += value
        if not fits:
            raise TypeError(f"{type(kernel).__name__}'s argument {name!r} must be {kinds}, not {value!r}")
    return [*ordered, *arguments.get("parameters", ())]


@dataclass
class Label:
    """A place in the step table. As in an assembler, a jump may name it before `Lowering.bind` fixes it."""

    position: int = 0
    jumps: list[Step] = field(default_factory=list)


class BandLoop(NamedTuple):
    """What line buffers need of the loop over bands that they are in."""

    part: View
    """The band's number."""
    kept_rows: list[tuple[Value, View]]
    """What to copy after each band, and where to."""


@dataclass
class Lowering:
    target: Target
    options: Options
    allow_fma: bool
    """Whether float multiplications and additions may fuse, which changes the last bit from target to target."""
    shared: WeakValueDictionary[Hashable, Array] = field(default_factory=WeakValueDictionary)
    """Packed weights and tables. They serve every plan, and last while a plan uses them."""
    shares_weights: bool = False
    """Whether the weights are too large to pack twice, and plans for other numbers of rows may need them."""
    weight_memory: SlabAllocator = field(default_factory=SlabAllocator)
    on_packed: OnPacked | None = None
    streams: Mapping[Hashable, Address] = field(default_factory=dict)
    """Where the positions of random streams are kept, if not in this process's own `Stream` objects."""
    program: Program = field(default_factory=Program)
    views: dict[Value, View] = field(default_factory=dict)
    packed_rows: dict[Hashable, View] = field(default_factory=dict)
    """The copies that products have made of their first operands, in layouts of their own."""
    filled: set[Buffer] = field(default_factory=set)
    """The buffers whose halos have been written."""
    layers: tuple[str, ...] = ()
    repeats: int = 1
    """How many times each run will do the steps that are now being added."""
    batch_parts: int = 1
    bands: BandLoop | None = None
    cursors: int = 0
    """How many the loops around the next step hold."""
    extra_weight_bytes: int = 0
    buffers: BufferAssignment = field(
        default_factory=lambda: BufferAssignment(Graph((), (), ()), lambda value, _: Encoding(value.dtype), {})
    )
    """For the graph or body that is being lowered."""
    lower_body: Callable[..., list[View]] = field(init=False)
    """How control flow lowers its bodies."""

    def cached(self, key: Hashable, compute: Callable[[], Array]) -> Array:
        """The array for `key`, computed once for all plans."""
        array = self.shared.get(key)
        if array is None:
            array = self.shared[key] = compute()
        self.program.derived.append(array)
        return array

    def derived(self, source: Value, how: Hashable, compute: Callable[[], Array]) -> Array:
        """What `compute` makes of the constant `source`."""
        assert source.constant
        return self.cached((source.constant.key, source.type, how), compute)

    def natural(self, value: Value, mac: Mac | None = None) -> Encoding:
        """How `mac`, or the usual instruction, wants a tensor: quantized bytes are unsigned, signed or widened."""
        quantization, dtype = value.quantization, (mac or self.target.byte_mac).x
        if quantization is None or quantization.axis is not None or value.dtype.itemsize != 1:
            return Encoding(value.dtype)
        if dtype.itemsize > 1:
            return Encoding(dtype, -quantization.zero_point)
        return Encoding(dtype, Storage(dtype).bounds[0] - value.storage.bounds[0])

    def view(self, value: Value) -> View:
        if value not in self.views:
            array = self.derived(value, "dense", lambda: np.ascontiguousarray(value.data).view())
            self.views[value] = View.dense(value.shape, Encoding(value.dtype), constant_address(array).buffer)
        return self.views[value]

    def alias(self, view: View, storage: Storage | None = None) -> Value:
        """A value that stands for the elements of `view`."""
        value = Value(TensorType(view.shape, storage or Storage(view.dtype)))
        self.views[value] = view
        return value

    def place(self, value: Value) -> View:
        """Where `value` is about to be written."""
        view = self.views[value] = self.buffers.destination(value)
        return view

    def expression(self) -> ExpressionBuilder:
        return ExpressionBuilder(
            lambda value: self.views[value].encoding,
            notes_words=self.target.converts_slowly,
            has_fixed_point=self.target.has_fixed_point,
        )

    @property
    def position(self) -> int:
        return len(self.program.steps)

    def whole_batch(self, rows: int) -> int:
        """`rows` in all parts of the batch or image, up to `MANY_ROWS`.

        The parts follow the thread count, so no choice that changes bits may depend on one part's rows.
        """
        all_rows = MANY_ROWS if self.bands else rows * self.batch_parts
        return all_rows if is_free(all_rows) else min(all_rows, MANY_ROWS)

    def bind(self, label: Label) -> Label:
        """Put `label` at the next step."""
        label.position = self.position
        for step in label.jumps:
            step.target = label.position
        return label

    @contextmanager
    def repeated(self, times: int) -> Iterator[None]:
        """Credit the steps that are added inside with the work of running that many times."""
        outer, self.repeats = self.repeats, self.repeats * times
        yield
        self.repeats = outer

    def add(
        self,
        kernel: StepRoutine,
        items: int,
        arguments: Arguments,
        cycles: float,
        *,
        macs: int = 0,
        ordered: bool = False,
        no_barrier: bool = False,
        jumps_to: Label | None = None,
        grain: int = 1,
    ) -> Step:
        """Emit a step. `Step` explains the options."""
        step = Step(
            kernel,
            items,
            _in_layout_order(kernel, arguments),
            as_integer(cycles) // CYCLES_PER_NANOSECOND,
            self.layers,
            macs=macs * self.repeats,
            ordered=ordered,
            no_barrier=no_barrier,
            target=jumps_to.position if jumps_to else 0,
            grain=grain,
            repeats=self.repeats,
        )
        self.program.steps.append(step)
        if jumps_to:
            jumps_to.jumps.append(step)
        return step
