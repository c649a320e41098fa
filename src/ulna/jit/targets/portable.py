"""What a kernel may ask of an instruction set, with an answer to each in portable LLVM IR."""

from collections.abc import Callable
from functools import reduce
from operator import add
from typing import NamedTuple

import numpy as np

from ulna.jit.values import F16, F32, I16, I32, I64, U8, U16, U32, DType, Emitter, Halves, Pointer, Vec, join, type_name
from ulna.records import record

SEGMENT = 16
"""Packing and interleaving work within each segment of this many bytes."""


class Mac(NamedTuple):
    """A multiply-accumulate instruction: each lane of an accumulator gains the products of `depth` neighbours."""

    x: DType
    w: DType
    accumulator: DType
    depth: int = 1
    rows: int = 1
    """With 2, the instruction multiplies a 2 × depth matrix by a depth × 2 one."""
    paired: bool = False
    """Whether it is several `multiply_pairs` summed in 16 bits, which is exact only for small enough weights."""

    @classmethod
    def plain(cls, dtype: DType) -> "Mac":
        return cls(dtype, dtype, dtype)


def bfloat_mac(depth: int, rows: int = 1) -> Mac:
    from ml_dtypes import bfloat16

    return Mac(np.dtype(bfloat16), np.dtype(bfloat16), F32, depth, rows)


_WORD_PAIRS = Mac(I16, I16, I32, 2)


@record
class Target:
    name: str
    triple: str
    cpu: str = "generic"
    features: str = ""
    vector_bytes: int = 16
    registers: int = 16
    pointer_registers: int = 6
    """How many row pointers a loop can keep beside its counters."""
    index: DType = I64
    """An integer as wide as a pointer."""
    byte_mac: Mac = _WORD_PAIRS
    """The fastest exact product of 8-bit numbers. Quantized tensors are held as its `x` type."""
    word_mac: Mac = _WORD_PAIRS
    half_mac: Mac | None = None
    """What float32 convolutions and matrix products use instead, when a lower precision is asked for."""
    pair_macs: tuple[Mac, ...] = ()
    matrix_macs: tuple[Mac, ...] = ()
    multiplies_lanes: bool = False
    """Whether a product can take its `x` from one lane of a register, instead of a broadcast load."""
    rounds_natively: bool = False
    """Whether one instruction rounds a float to a whole number."""
    has_fma: bool = False
    has_masks: bool = False
    """Whether loads and stores can leave out lanes."""
    converts_slowly: bool = False
    """Whether adding floats and shuffling cost less than converting to integers and saturating."""
    has_ieee_min_max: bool = False
    """Whether IEEE 754's minimum and maximum are instructions. Elsewhere, comparing and selecting is faster."""
    has_fixed_point: bool = False
    """Whether `multiply_doubling` and `rounding_shift` are one instruction each."""
    attributes: str = ""

    def lanes(self, dtype: DType) -> int:
        return self.vector_bytes // dtype.itemsize

    @property
    def vector_constraint(self) -> str:
        """How inline assembly asks for a vector register."""
        return "v" if self.triple.startswith("x86") else "w"

    @property
    def runs_on_cortex_a53(self) -> bool:
        """Whether its 64-bit code may meet that core's errata. The core has no dot product, and is in no Mac."""
        is_aarch64 = self.triple.startswith(("aarch64", "arm64"))
        return is_aarch64 and "+dotprod" not in self.features and "apple" not in self.triple

    def extended(self) -> "Target":
        """With instructions that change no result, and that only most of this target's CPUs have."""
        return self

    def in_precision(self, precision: str) -> "Target":
        """With the instructions for `fp16` or `bf16` products, if this architecture has any."""
        return self

    def matrix_form(self, mac: Mac) -> Mac | None:
        return next((matrix for matrix in self.matrix_macs if matrix[:3] == mac[:3]), None)

    def accumulates(self, mac: Mac) -> bool:
        """Whether `multiply_add` is one instruction, which needs no spare register but has a long latency."""
        return False

    def multiply_add(self, mac: Mac, accumulator: Vec, x: Vec, w: Vec) -> Vec:
        x, w = x.cast(mac.accumulator), w.cast(mac.accumulator)
        if mac.depth == 1:
            return x.intrinsic("fmuladd", w, accumulator) if accumulator.dtype.kind == "f" else accumulator + x * w
        products = x * w
        return accumulator + reduce(add, (products.shuffle(range(k, x.lanes, mac.depth)) for k in range(mac.depth)))

    def multiply_pairs(self, x: Vec, w: Vec) -> Vec:
        """The products of unsigned and signed bytes, with neighbours added and saturated to int16."""
        sums = self.multiply_add(Mac(x.dtype, w.dtype, I32, 2), x.function.constant(0, I32), x, w)
        return sums.at_least(-(2**15)).at_most(2**15 - 1).cast(I16)

    def round_to_int(self, x: Vec) -> Vec:
        """The nearest int32, ties to even, of float32 lanes that are in range."""
        return x.rounded().convert("fptosi", I32)

    def native_exp2(self, x: Vec, series: Callable[[Vec], Vec]) -> Vec | None:
        """`2**n * series(x - n)` for the whole `n` nearest to float32 `x`, if instructions do that for any `x`."""
        return None

    def multiply_high(self, x: Vec, y: Vec) -> Vec:
        """The upper halves of the products of int32 lanes."""
        return (x.cast(I64) * y.cast(I64) >> 32).cast(I32)

    def multiply_doubling(self, x: Vec, y: Vec) -> Vec:
        """The upper halves of twice the products, rounded with ties upward. `y` is not negative."""
        return (x.cast(I64) * y.cast(I64) + 2**30 >> 31).cast(I32)

    def rounding_shift(self, x: Vec, exponents: Vec) -> Vec:
        """int32 lanes times 2 to the `exponents`, which are from -31 to 0, rounded with ties upward."""
        counts = -exponents
        return (x >> counts) + ((x + x) >> counts & 1)

    def pack(self, first: Vec, second: Vec, dtype: DType) -> Vec:
        """Two signed vectors, saturated to a type half as wide. Their segments alternate: see `pack_order`."""
        bits = 8 * dtype.itemsize
        low, high = (0, 2**bits - 1) if dtype.kind == "u" else (-(2 ** (bits - 1)), 2 ** (bits - 1) - 1)
        both = join([half.at_least(low).at_most(high).cast(dtype) for half in (first, second)])
        return both.shuffle(pack_order(first.lanes, first.dtype))

    def look_up(self, entries: Pointer, indices: Vec) -> Vec:
        """The entry of a table of 256 bytes for each of a register's unsigned bytes."""
        return join([(entries + indices.lane(i).cast(self.index)).load(U8) for i in range(indices.lanes)])

    def pause(self, function: Emitter) -> None:
        """Tell the core that this is a spin loop."""
        if self.triple.startswith("x86"):
            function.run("llvm.x86.sse2.pause", [])

    def from_half(self, x: Vec) -> Vec:
        """float16 or bfloat16 as float32."""
        bits = x.bitcast(U16).cast(U32)
        if x.dtype != F16:
            return (bits << 16).bitcast(F32)
        magnitude = (bits & 0x7FFF) << 13
        normal = magnitude + ((magnitude >= 0x7C00 << 13).cast(U32) + 1) * (112 << 23)
        subnormal = ((magnitude + (113 << 23)).bitcast(F32) - 2.0**-14).bitcast(U32)
        return ((magnitude < 1 << 23).select(subnormal, normal) | (bits & 0x8000) << 16).bitcast(F32)

    def to_half(self, x: Vec, dtype: DType) -> Vec:
        """float32 rounded to float16 or bfloat16, ties to even."""
        bits = x.bitcast(U32)
        if dtype != F16:
            nearest = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
            return x.equals(x).select(nearest, bits.constant(0x7FC0)).cast(U16).bitcast(dtype)
        magnitude = bits & 0x7FFFFFFF
        normal = ((magnitude - (112 << 23) + 0xFFF + (magnitude >> 13 & 1)) >> 13).at_most(0x7C00)
        subnormal = (x.abs() + 0.5).bitcast(U32) - (126 << 23)  # the sum's last place is float16's smallest step
        half = x.equals(x).select((magnitude < 113 << 23).select(subnormal, normal), bits.constant(0x7E00))
        return (half | bits >> 16 & 0x8000).cast(U16).bitcast(dtype)


class NativeHalf(Target):
    """A target with instructions that convert float16."""

    def from_half(self, x: Vec) -> Vec:
        if x.dtype != F16:
            return super().from_half(x)
        return Vec(x.function, F32, x.lanes, x.function.assign(f"fpext {Halves.of(x)} to {type_name(F32, x.lanes)}"))

    def to_half(self, x: Vec, dtype: DType) -> Vec:
        if dtype != F16:
            return super().to_half(x, dtype)
        kind = x.type.replace("float", "half")
        return Halves(x.function, kind, x.function.assign(f"fptrunc {x} to {kind}")).bits(x)


def pack_order(lanes: int, dtype: DType) -> list[int]:
    """Where each lane of a packed vector comes from, given two vectors of `lanes` elements of `dtype`."""
    run = min(SEGMENT // dtype.itemsize, lanes)
    return [half + start + i for start in range(0, lanes, run) for half in (0, lanes) for i in range(run)]


def interleave_order(lanes: int, dtype: DType, high: bool) -> list[int]:
    """The shuffle that alternates the elements of the low or high halves of two vectors' segments."""
    run = min(SEGMENT // dtype.itemsize, lanes)
    starts = range(high * run // 2, lanes, run)
    return [half + start + i for start in starts for i in range(run // 2) for half in (0, lanes)]
