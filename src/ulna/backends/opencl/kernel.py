"""The source of one kernel, and what it must be launched with. Only numbers from a model reach the source."""

from __future__ import annotations

import hashlib
import itertools
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ulna.backends.opencl.index import ZERO, Index, unflatten
from ulna.backends.opencl.lanes import Lanes, c_type, literal
from ulna.ir import BOOL, FLOAT16, FLOAT32, UINT8, DType, Value


@dataclass(frozen=True)
class Target:
    """What the generators know of a device."""

    lanes: int = 4
    """The widest vector that a work-item computes."""
    rows: int = 4
    """How many such vectors of sums it keeps in registers."""
    has_half: bool = False
    in_half: bool = False
    """Whether float32 tensors inside a graph are held, and multiplied, in half precision."""
    divides_exactly: bool = False
    """Whether a float quotient is correctly rounded. OpenCL allows it to be 2.5 units in the last place off."""
    parameter_bytes: int = 1024
    """The most that a kernel's arguments may take."""

    def width(self, extent: int) -> int:
        """The widest vector that fits an axis."""
        return min(self.lanes, 1 << (extent.bit_length() - 1))


class Kernel:
    """Each argument is a buffer and an offset. A kernel that can fail also takes the status word and a code."""

    def __init__(self, label: str, target: Target) -> None:
        self.label, self.target = label, target
        self.arguments: list[Value] = []
        self.work_items = 1
        self.can_fail = False
        self._declarations: list[str] = []
        self._lines: list[str] = []
        self._depth = 1
        self._numbers = itertools.count()

    @cached_property
    def _text(self) -> str:
        parameters = [*self._declarations, "__global int *status, int code"] if self.can_fail else self._declarations
        starts = [f"    t{i} += at{i};" for i in range(len(self.arguments))]
        return "\n".join(["(\n    " + ",\n    ".join(parameters) + ")\n{", *starts, *self._lines, "}\n"])

    @property
    def parameter_bytes(self) -> int:
        """A pointer and a 64-bit offset for each argument, and at most as much for the status and the code."""
        return 16 * (len(self.arguments) + (1 if self.can_fail else 0))

    @property
    def name(self) -> str:
        """Equal kernels have equal names."""
        return f"{self.label}_{hashlib.sha256(self._text.encode()).hexdigest()[:16]}"

    @property
    def source(self) -> str:
        return f"__kernel void {self.name}{self._text}"

    # Statements

    def line(self, text: str) -> None:
        self._lines.append("    " * self._depth + text)

    def type(self, dtype: DType, width: int = 1) -> str:
        return c_type(dtype, self.target.has_half) + suffix(width)

    def let(self, expression: object, dtype: DType, width: int = 1) -> Lanes:
        value = Lanes(self, f"v{next(self._numbers)}", dtype, width)
        self.line(f"{value.type} {value} = {expression};")
        return value

    def constant(self, value: float, dtype: DType, width: int = 1) -> Lanes:
        return Lanes(self, f"(({self.type(dtype)})({literal(value, dtype)}))", dtype, 1).spread(width)

    def variable(self, initial: float, dtype: DType, width: int) -> Lanes:
        return self.let(self.constant(initial, dtype, width), dtype, width)

    def index(self, expression: Index | str) -> Index:
        """A name for the expression."""
        if str(expression).isalnum():
            return Index(str(expression))
        name = Index(f"i{next(self._numbers)}")
        self.line(f"const int {name} = {expression};")
        return name

    @contextmanager
    def loop(self, count: int) -> Iterator[Index]:
        if count == 1:
            yield ZERO
            return
        counter = Index(f"i{next(self._numbers)}")
        self.line(f"for (int {counter} = 0; {counter} < {count}; {counter}++) {{")
        self._depth += 1
        yield counter
        self._depth -= 1
        self.line("}")

    @contextmanager
    def loops(self, counts: Sequence[int]) -> Iterator[list[Index]]:
        if not counts:
            yield []
            return
        with self.loop(counts[0]) as outer, self.loops(counts[1:]) as inner:
            yield [outer, *inner]

    def grid(self, *extents: int) -> list[Index]:
        """One work-item for each point of a grid, and this one's coordinates."""
        self.work_items = math.prod(extents)
        self.line(f"if (get_global_id(0) >= {self.work_items}) return;")
        return [self.index(each) for each in unflatten(self.index("get_global_id(0)"), extents)]

    def fail_if(self, condition: str, fault: int) -> None:
        self.can_fail = True
        self.line(f"if ({condition}) {{ atomic_min(status, code + {int(fault)}); return; }}")

    # Memory

    def buffer(self, value: Value, dtype: DType | None = None, *, written: bool = False) -> Buffer:
        """`value` as an argument, whose elements are held as `dtype`."""
        dtype = value.dtype if dtype is None else dtype
        if value not in self.arguments:
            element, i = c_type(UINT8 if dtype == BOOL else dtype, has_half=True), len(self.arguments)
            self._declarations.append(f"__global {'' if written else 'const '}{element} *restrict t{i}, ulong at{i}")
            self.arguments.append(value)
        return Buffer(self, f"t{self.arguments.index(value)}", dtype)

    def rounded_to_half(self, x: Lanes) -> Lanes:
        """For devices that can only load and store halves."""
        bits = self.variable(0, np.dtype(np.uint16), x.width)
        scratch = Buffer(self, f"(__private half *)&{bits}", FLOAT16)
        scratch.store(ZERO, x)
        return scratch.load(ZERO, x.width)


def suffix(width: int) -> str:
    return str(width) if width > 1 else ""


@dataclass(frozen=True)
class Buffer:
    kernel: Kernel
    name: str
    dtype: DType

    @property
    def _emulates_half(self) -> bool:
        return self.dtype == FLOAT16 and not self.kernel.target.has_half

    def _read(self, offset: Index, width: int) -> str:
        if self._emulates_half:
            return f"vload_half{suffix(width)}(0, {self.name} + {offset})"
        return f"vload{width}(0, {self.name} + {offset})" if width > 1 else f"{self.name}[{offset}]"

    def _loaded(self, expression: str, width: int) -> Lanes:
        return self.kernel.let(expression, UINT8 if self.dtype == BOOL else self.dtype, width).cast(self.dtype)

    def load(self, offset: Index, width: int = 1, stride: int = 1) -> Lanes:
        if stride == 0:
            return self.load(offset).spread(width)
        if stride == 1 or width == 1:
            return self._loaded(self._read(offset, width), width)
        return self.gather([offset + lane * stride for lane in range(width)])

    def gather(self, offsets: Sequence[Index]) -> Lanes:
        vector = self.kernel.type(UINT8 if self.dtype == BOOL else self.dtype, len(offsets))
        return self._loaded(f"({vector})({', '.join(self._read(offset, 1) for offset in offsets)})", len(offsets))

    def store(self, offset: Index, x: Lanes) -> None:
        if self._emulates_half:
            assert x.dtype in (FLOAT16, FLOAT32)
            self.kernel.line(f"vstore_half{suffix(x.width)}({x}, 0, {self.name} + {offset});")
            return
        x = x.cast(UINT8) if self.dtype == BOOL else x
        place = f"{self.name} + {offset}"
        self.kernel.line(f"vstore{x.width}({x}, 0, {place});" if x.width > 1 else f"*({place}) = {x};")
