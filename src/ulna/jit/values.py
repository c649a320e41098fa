"""The values of the kernel language: typed vectors with operators, and pointers."""

from __future__ import annotations

import math
import struct
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol, TypeAlias

import numpy as np

from ulna.records import record

DType: TypeAlias = np.dtype[Any]
BOOL, I8, I16, I32, I64 = map(np.dtype, ("bool", "int8", "int16", "int32", "int64"))
U8, U16, U32, F16, F32, F64 = map(np.dtype, ("uint8", "uint16", "uint32", "float16", "float32", "float64"))

_FLOAT_NAMES = {4: "float", 8: "double"}


def is_wide_float(dtype: DType) -> bool:
    return dtype.kind == "f" and dtype.itemsize > 2


def is_half(dtype: DType) -> bool:
    """float16 and bfloat16 are held as 16-bit integers, and only converted."""
    return dtype.itemsize == 2 and dtype.kind in "fV"


def type_name(dtype: DType, lanes: int = 1) -> str:
    if is_wide_float(dtype):
        element = _FLOAT_NAMES[dtype.itemsize]
    else:
        element = "i1" if dtype.kind == "b" else f"i{8 * dtype.itemsize}"
    return element if lanes == 1 else f"<{lanes} x {element}>"


def literal(value: float, dtype: DType) -> str:
    if is_wide_float(dtype):
        return "0x" + struct.pack(">d", float(dtype.type(value))).hex()
    return ("true" if value else "false") if dtype.kind == "b" else str(int(value) % 2 ** (8 * dtype.itemsize))


def _mangled(value: Vec) -> str:
    """A type as it stands in the name of an intrinsic."""
    element = f"{'f' if is_wide_float(value.dtype) else 'i'}{8 * value.dtype.itemsize}"
    return f"v{value.lanes}{element}" if value.lanes > 1 else element


class Machine(Protocol):
    """What values need to know of a target. `Target` explains each member."""

    @property
    def vector_bytes(self) -> int: ...
    @property
    def rounds_natively(self) -> bool: ...
    @property
    def has_ieee_min_max(self) -> bool: ...
    @property
    def has_masks(self) -> bool: ...
    @property
    def vector_constraint(self) -> str: ...
    def native_exp2(self, x: Vec, series: Callable[[Vec], Vec]) -> Vec | None: ...
    def from_half(self, x: Vec) -> Vec: ...
    def to_half(self, x: Vec, dtype: DType) -> Vec: ...


class Emitter(Protocol):
    """What values and targets need of the function that they append instructions to. `Function` is one."""

    allow_fma: bool

    @property
    def target(self) -> Machine: ...
    def emit(self, instruction: str) -> None: ...
    def assign(self, instruction: str) -> str: ...
    def constant(self, value: float, dtype: DType) -> Vec: ...
    def constants(self, values: Sequence[float], dtype: DType) -> Vec: ...
    def call(self, callee: str, operands: Sequence[Operand], dtype: DType, lanes: int = 1) -> Vec: ...
    def call_for_halves(self, callee: str, operands: Sequence[Halves]) -> Halves: ...
    def run(self, callee: str, operands: Sequence[Operand]) -> None: ...
    def when(self, condition: Vec) -> AbstractContextManager[None]: ...
    def leave(self, result: Operand) -> None: ...


@record
class Vec:
    """`lanes` numbers. One lane is a scalar, which spreads over the lanes of any vector that it meets.

    Its arithmetic is that of `codegen.scalar.Scalar`, which says what each method does with NaN and with ties.
    """

    function: Emitter
    dtype: DType
    lanes: int
    ref: str
    is_arithmetic: bool = False
    """Whether it is the direct result of an operator or an intrinsic."""

    has_float64 = True

    def __post_init__(self) -> None:
        object.__setattr__(self, "lanes", int(self.lanes))  # counts worked out from shapes can be NumPy's integers

    @property
    def type(self) -> str:
        return type_name(self.dtype, self.lanes)

    @property
    def nbytes(self) -> int:
        return self.lanes * self.dtype.itemsize

    def __str__(self) -> str:
        return f"{self.type} {self.ref}"

    def _new(self, instruction: str, dtype: DType | None = None, lanes: int | None = None) -> Vec:
        kind = self.dtype if dtype is None else dtype
        return Vec(self.function, kind, lanes or self.lanes, self.function.assign(instruction))

    def constant(self, value: float) -> Vec:
        return self.function.constant(value, self.dtype)

    def _alike(self, *others: Vec | float) -> list[Vec]:
        values = [self, *(x if isinstance(x, Vec) else self.constant(x) for x in others)]
        lanes = max(value.lanes for value in values)
        return [value.spread(lanes) for value in values]

    # Arithmetic

    def _by_kind(self, signed: str, unsigned: str, floating: str = "") -> str:
        return floating if self.dtype.kind == "f" else signed if self.dtype.kind == "i" else unsigned

    def _binary(self, instruction: str, other: Vec | float, dtype: DType | None = None) -> Vec:
        x, y = self._alike(other)
        assert x.type == y.type, f"{instruction} of {x.type} and {y.type}"
        ref = self.function.assign(f"{instruction} {x}, {y.ref}")
        return Vec(self.function, x.dtype if dtype is None else dtype, x.lanes, ref, is_arithmetic=True)

    def _arithmetic(self, name: str, other: Vec | float) -> Vec:
        floating = f"f{name} contract" if self.function.allow_fma else f"f{name}"
        return self._binary(self._by_kind(name, name, floating), other)

    def unfused(self, instruction: str, other: Vec | float) -> Vec:
        """A float operation that rounds by itself, even where others may fuse."""
        return self._binary(instruction, other)

    def _compare(self, relation: str, other: Vec | float) -> Vec:
        return self._binary(self._by_kind("icmp s", "icmp u", "fcmp o") + relation, other, BOOL)

    def intrinsic(self, name: str, *others: Vec | float) -> Vec:
        """One of LLVM's portable intrinsics whose operands and result all have one type."""
        operands = self._alike(*others)
        lanes = operands[0].lanes
        result = self.function.call(f"llvm.{name}.{_mangled(operands[0])}", operands, self.dtype, lanes)
        return Vec(self.function, self.dtype, lanes, result.ref, is_arithmetic=True)

    def __add__(self, other: Vec | float) -> Vec:
        return self._arithmetic("add", other)

    def __sub__(self, other: Vec | float) -> Vec:
        return self._arithmetic("sub", other)

    def __mul__(self, other: Vec | float) -> Vec:
        return self._arithmetic("mul", other)

    def __truediv__(self, other: Vec | float) -> Vec:
        return self._binary(self._by_kind("sdiv", "udiv", "fdiv"), other)

    def __mod__(self, other: Vec | float) -> Vec:
        return self._binary(self._by_kind("srem", "urem"), other)

    def __and__(self, other: Vec | int) -> Vec:
        return self._binary("and", other)

    def __or__(self, other: Vec | int) -> Vec:
        return self._binary("or", other)

    def __xor__(self, other: Vec | int) -> Vec:
        return self._binary("xor", other)

    def __lshift__(self, other: Vec | int) -> Vec:
        return self._binary("shl", other)

    def __rshift__(self, other: Vec | int) -> Vec:
        return self._binary(self._by_kind("ashr", "lshr"), other)

    def __lt__(self, other: Vec | float) -> Vec:
        return self._compare("lt", other)

    def __le__(self, other: Vec | float) -> Vec:
        return self._compare("le", other)

    def __gt__(self, other: Vec | float) -> Vec:
        return self._compare("gt", other)

    def __ge__(self, other: Vec | float) -> Vec:
        return self._compare("ge", other)

    def equals(self, other: Vec | float) -> Vec:
        return self._binary(self._by_kind("icmp eq", "icmp eq", "fcmp oeq"), other, BOOL)

    def __neg__(self) -> Vec:
        return self._new(f"fneg {self}") if self.dtype.kind == "f" else self.constant(0) - self

    def __invert__(self) -> Vec:
        return self ^ -1

    def select(self, if_true: Vec, if_false: Vec) -> Vec:
        condition, x, y = self._alike(if_true, if_false)
        return x._new(f"select {condition}, {x}, {y}")

    def abs(self) -> Vec:
        if self.dtype.kind == "f":
            return self.intrinsic("fabs")
        return self.at_least(-self) if self.dtype.kind == "i" else self

    def sqrt(self) -> Vec:
        return self.intrinsic("sqrt")

    def rounded(self) -> Vec:
        if self.function.target.rounds_natively:
            return self.intrinsic("roundeven")
        whole = 2.0 ** np.finfo(self.dtype).nmant  # from here up every float is a whole number
        magnitude = self.abs()
        nearest = magnitude.unfused("fadd", whole).unfused("fsub", whole).intrinsic("copysign", self)
        return (magnitude < whole).select(nearest, self)

    def floor(self) -> Vec:
        if self.function.target.rounds_natively:
            return self.intrinsic("floor")
        nearest = self.rounded()
        return (nearest > self).select(nearest - 1, nearest)

    def native_exp2(self, series: Callable[[Vec], Vec]) -> Vec | None:
        """Only where the last bits may differ from target to target."""
        return self.function.target.native_exp2(self, series) if self.function.allow_fma else None

    def at_least(self, bound: Vec | float) -> Vec:
        x, y = self._alike(bound)
        if self.dtype == BOOL:
            return x | y
        if self.dtype.kind == "f" and not self.function.target.has_ieee_min_max:
            return (y > x).select(y, x)
        return x.intrinsic(self._by_kind("smax", "umax", "maximum"), y)

    def at_most(self, bound: Vec | float) -> Vec:
        x, y = self._alike(bound)
        if self.dtype == BOOL:
            return x & y
        if self.dtype.kind == "f" and not self.function.target.has_ieee_min_max:
            return (y < x).select(y, x)
        return x.intrinsic(self._by_kind("smin", "umin", "minimum"), y)

    def clamped(self, low: Vec | float, high: Vec | float) -> Vec:
        x, least = self._alike(low)
        if self.function.target.has_ieee_min_max:
            return x.intrinsic("maxnum", least).at_most(high)
        return (x > least).select(x, least).at_most(high)

    def library(self, name: str, *others: Vec) -> Vec:
        operands = self._alike(*others)
        symbol = name + ("f" if self.dtype == F32 else "")
        lanes = range(operands[0].lanes)
        return join([self.function.call(symbol, [x.lane(i) for x in operands], self.dtype) for i in lanes])

    def require(self, fault: int) -> None:
        holds = self
        if self.lanes > 1:
            holds = self.function.call(f"llvm.vector.reduce.and.v{self.lanes}i1", [self], BOOL)
        with self.function.when(~holds):
            self.function.leave(self.function.constant(fault, I32))

    # Conversions

    def bitcast(self, dtype: DType) -> Vec:
        """The same bytes, as however many lanes of `dtype` they make."""
        lanes = self.nbytes // dtype.itemsize
        if type_name(dtype, lanes) == self.type:
            return Vec(self.function, dtype, lanes, self.ref, self.is_arithmetic)
        return self._new(f"bitcast {self} to {type_name(dtype, lanes)}", dtype, lanes)

    def convert(self, instruction: str, dtype: DType) -> Vec:
        """One of LLVM's conversions, which is undefined where the result doesn't fit."""
        return self._new(f"{instruction} {self} to {type_name(dtype, self.lanes)}", dtype)

    def cast(self, dtype: DType) -> Vec:
        """The same numbers. Integers wrap; a float is truncated and saturates, with NaN as 0."""
        old = self.dtype
        if old == dtype:
            return self
        if is_half(old):
            return self.function.target.from_half(self).cast(dtype)
        if is_half(dtype):
            single = self._odd_float32() if (old, dtype) == (F64, F16) else self.cast(F32)
            return self.function.target.to_half(single, dtype)
        if dtype == BOOL:
            return ~self.equals(0)
        if old.kind == "f" and dtype.kind == "f":
            return self.convert("fpext" if old == F32 else "fptrunc", dtype)
        if old.kind == "f":
            return self._truncated(dtype)
        if dtype.kind == "f":
            whole = self.cast(I32) if old.itemsize < 4 else self
            return whole.convert(whole._by_kind("sitofp", "uitofp"), dtype)
        if old != BOOL and old.itemsize == dtype.itemsize:
            return self.bitcast(dtype)
        return self.convert("trunc" if dtype.itemsize < old.itemsize else self._by_kind("sext", "zext"), dtype)

    def _odd_float32(self) -> Vec:
        """Cut short, with the last bit set if anything was lost, so that rounding again is like rounding once."""
        near = self.cast(F32)
        is_beyond, is_inexact = near.cast(F64).abs() > self.abs(), ~near.cast(F64).equals(self)
        return ((near.bitcast(I32) - is_beyond.cast(I32)) | is_inexact.cast(I32)).bitcast(F32)

    def _truncated(self, dtype: DType) -> Vec:
        """The greatest integer may not be a float, so the clamp is to the float below it, and the rest is selected."""
        limits = np.iinfo(dtype)
        below = float(np.nextafter(self.dtype.type(limits.max + 1.0), self.dtype.type(-math.inf)))
        numbers = self.equals(self).select(self, self.constant(0)) if limits.min else self
        inside = numbers.clamped(limits.min, below)
        if dtype.itemsize < 4:
            return inside.convert("fptosi", I32).cast(dtype)
        whole = inside.convert("fptosi" if dtype.kind == "i" else "fptoui", dtype)
        return (self > below).select(whole.constant(limits.max), whole)

    def opaque(self) -> Vec:
        """The same vector, in a register, with LLVM unable to merge or move what is computed from it."""
        register = self.function.target.vector_constraint
        return self._new(f'call {self.type} asm sideeffect "", "={register},0"({self})') if register else self

    # Lanes

    def spread(self, lanes: int) -> Vec:
        if lanes == self.lanes:
            return self
        assert self.lanes == 1, f"{self.lanes} lanes meet {lanes}"
        if self.ref[0] != "%":
            return Vec(self.function, self.dtype, lanes, f"splat ({self})")
        first = self._new(f"insertelement {type_name(self.dtype, lanes)} poison, {self}, i32 0", lanes=lanes)
        return first._new(f"shufflevector {first}, {first.type} poison, <{lanes} x i32> zeroinitializer")

    def lane(self, index: int) -> Vec:
        return self if self.lanes == 1 else self._new(f"extractelement {self}, i32 {index}", lanes=1)

    def shuffle(self, order: Iterable[int], other: Vec | None = None) -> Vec:
        """Lanes of this vector followed by `other`, picked by position."""
        picks = list(order)
        if other is None and picks == list(range(self.lanes)):
            return self
        if self.lanes == 1:
            return self.spread(len(picks)) if other is None else join([self, other]).shuffle(picks)
        if len(picks) == 1:
            return (self if picks[0] < self.lanes or other is None else other).lane(picks[0] % self.lanes)
        mask = ", ".join([f"i32 {pick}" for pick in picks])
        first, second = self._safe_to_shuffle(), other._safe_to_shuffle() if other else f"{self.type} poison"
        return self._new(f"shufflevector {first}, {second}, <{len(picks)} x i32> <{mask}>", lanes=len(picks))

    def _safe_to_shuffle(self) -> Vec:
        """LLVM's legalizer can loop for ever on a shuffle of arithmetic on 512 bits of bytes, so that is hidden."""
        fills_a_register = self.lanes >= 64 and self.function.target.vector_bytes == 64
        if not (fills_a_register and self.is_arithmetic and self.dtype in (I8, U8)):
            return self
        plain = Vec(self.function, self.dtype, self.lanes, self.ref)
        registers = [plain.part(start, min(64, self.lanes - start)) for start in range(0, self.lanes, 64)]
        return join([register.opaque() if register.lanes == 64 else register for register in registers])

    def part(self, start: int, count: int) -> Vec:
        return self.shuffle(range(start, start + count))

    def widened(self, lanes: int) -> Vec:
        """These lanes, then zeros."""
        if lanes == self.lanes:
            return self
        return self.shuffle((min(i, self.lanes) for i in range(lanes)), self.constant(0).spread(self.lanes))


@record
class Halves:
    """Lanes of LLVM's own `half` or `bfloat`, for the few instructions that take or give them."""

    function: Emitter
    type: str
    ref: str

    @classmethod
    def of(cls, x: Vec) -> Halves:
        kind = x.type.replace("i16", "half" if x.dtype == F16 else "bfloat")
        return cls(x.function, kind, x.function.assign(f"bitcast {x} to {kind}"))

    def bits(self, like: Vec) -> Vec:
        return like._new(f"bitcast {self} to {type_name(I16, like.lanes)}", F16)

    def __str__(self) -> str:
        return f"{self.type} {self.ref}"


def join(parts: Sequence[Vec]) -> Vec:
    """The lanes of all parts, in order."""
    first = parts[0]
    if len(parts) == 1:
        return first
    if all(part.lanes == 1 for part in parts):
        joined = Vec(first.function, first.dtype, len(parts), "poison")
        for index, part in enumerate(parts):
            joined = joined._new(f"insertelement {joined}, {part}, i32 {index}")
        return joined
    middle = 2 ** ((len(parts) - 1).bit_length() - 1)  # the greatest power of two that leaves some parts over
    left, right = join(parts[:middle]), join(parts[middle:])
    width = max(left.lanes, right.lanes)
    order = [*range(left.lanes), *range(width, width + right.lanes)]
    # LLVM shuffles only vectors of one type, so the shorter repeats its last lane.
    left, right = (half.shuffle(min(i, half.lanes - 1) for i in range(width)) for half in (left, right))
    return left.shuffle(order, right)


@record
class Pointer:
    """An address. Offsets are in bytes, and nothing is assumed of alignment."""

    function: Emitter
    ref: str
    type = "ptr"

    def __str__(self) -> str:
        return f"ptr {self.ref}"

    def __add__(self, offset: Vec | int) -> Pointer:
        if not isinstance(offset, Vec) and not offset:
            return self
        step = offset if isinstance(offset, Vec) else f"i64 {offset}"
        return Pointer(self.function, self.function.assign(f"getelementptr i8, {self}, {step}"))

    def opaque(self) -> Pointer:
        """The same address, with LLVM unable to merge loads from it with earlier ones."""
        return Pointer(self.function, self.function.assign(f'call ptr asm sideeffect "", "=r,0"({self})'))

    def is_null(self) -> Vec:
        return self.is_same(Pointer(self.function, "null"))

    def is_same(self, other: Pointer) -> Vec:
        return Vec(self.function, BOOL, 1, self.function.assign(f"icmp eq {self}, {other.ref}"))

    def _mask(self, lanes: int, most_pieces: int = 2) -> Vec | None:
        """For an access that would take more pieces than that, where one masked instruction will do."""
        if lanes.bit_count() <= most_pieces or not self.function.target.has_masks:
            return None
        return self.function.constants([lane < lanes for lane in range(1 << lanes.bit_length())], BOOL)

    def _masked_load(self, dtype: DType, lanes: int) -> Vec | None:
        """`lanes`, then zeros up to a power of two."""
        is_part_of_a_register = lanes * dtype.itemsize < self.function.target.vector_bytes  # pieces would need joining
        if not (mask := self._mask(lanes, 1 if is_part_of_a_register else 2)):
            return None
        zeros = self.function.constant(0, dtype).spread(mask.lanes)
        return self.function.call(f"llvm.masked.load.{_mangled(zeros)}.p0", [self, mask, zeros], dtype, mask.lanes)

    def load_widened(self, dtype: DType, lanes: int, width: int) -> Vec:
        """`lanes`, then zeros up to `width`, a power of two. LLVM wouldn't see that a masked load has them already."""
        return (self._masked_load(dtype, lanes) or self.load(dtype, lanes)).widened(width)

    def load(self, dtype: DType, lanes: int = 1) -> Vec:
        if dtype == BOOL:
            return self.load(U8, lanes).cast(BOOL)
        if masked := self._masked_load(dtype, int(lanes)):
            return masked.part(0, lanes)
        instruction = f"load {type_name(dtype, lanes)}, {self}, align 1"
        return Vec(self.function, dtype, lanes, self.function.assign(instruction))

    def load_pointer(self) -> Pointer:
        return Pointer(self.function, self.function.assign(f"load ptr, {self}"))

    def store(self, value: Vec | Pointer) -> None:
        stored = value.cast(U8) if isinstance(value, Vec) and value.dtype == BOOL else value
        if isinstance(stored, Vec) and (mask := self._mask(stored.lanes)):
            whole = stored.shuffle(min(lane, stored.lanes) for lane in range(mask.lanes))  # then undefined lanes
            self.function.run(f"llvm.masked.store.{_mangled(whole)}.p0", [whole, self, mask])
        else:
            self.function.emit(f"store {stored}, {self}, align 1")

    def prefetch(self) -> None:
        options = [self.function.constant(n, I32) for n in (0, 2, 1)]  # to read, into the second level, as data
        self.function.run("llvm.prefetch.p0", [self, *options])

    # Atomic accesses are to aligned integers, and are sequentially consistent.

    def atomic_load(self, dtype: DType) -> Vec:
        instruction = f"load atomic {type_name(dtype)}, {self} seq_cst, align {dtype.itemsize}"
        return Vec(self.function, dtype, 1, self.function.assign(instruction))

    def atomic_store(self, value: Vec) -> None:
        """Only earlier writes are ordered before this one."""
        self.function.emit(f"store atomic {value}, {self} release, align {value.dtype.itemsize}")

    def atomic_update(self, operation: str, value: Vec) -> Vec:
        """`add`, `sub` or `xchg`. The result is what was there before."""
        return value._new(f"atomicrmw {operation} {self}, {value} seq_cst")

    def atomic_replace(self, old: Vec, new: Vec) -> Vec:
        """Store `new` if `old` is there, and say whether it was."""
        pair = self.function.assign(f"cmpxchg {self}, {old}, {new} seq_cst seq_cst")
        return old._new(f"extractvalue {{{old.type}, i1}} {pair}, 1", BOOL)


Operand: TypeAlias = Vec | Pointer | Halves
