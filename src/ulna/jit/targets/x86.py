"""x86-64 with AVX2 or AVX-512, each with or without VNNI."""

from collections.abc import Callable
from dataclasses import replace

from ulna.jit.targets.portable import Mac, NativeHalf, Target, bfloat_mac
from ulna.jit.values import BOOL, F32, I8, I16, I32, I64, U8, U16, DType, Halves, Pointer, Vec, join
from ulna.records import record

_MULTIPLY_WORDS = {16: "sse2.pmadd.wd", 32: "avx2.pmadd.wd", 64: "avx512.pmaddw.d.512"}
_MULTIPLY_BYTES = {32: "avx2.pmadd.ub.sw", 64: "avx512.pmaddubs.w.512"}
_SHUFFLE_BYTES = {16: "ssse3.pshuf.b.128", 32: "avx2.pshuf.b", 64: "avx512.pshuf.b.512"}
_PACKS = {"int16": "packssdw", "uint16": "packusdw", "int8": "packsswb", "uint8": "packuswb"}
_CURRENT_ROUNDING = 4
_TO_NEAREST_QUIETLY = 8


def _on_all_lanes(instruction: str, *operands: Vec, result: DType = F32) -> Vec:
    """An AVX-512 instruction on 16 floats. Its intrinsic also takes a mask, lanes to merge and a rounding mode."""
    function = operands[0].function
    merged, mask = function.constant(0, result).spread(16), function.constant(-1, I16)
    rest = [merged, mask, function.constant(_CURRENT_ROUNDING, I32)]
    return function.call(f"llvm.x86.avx512.mask.{instruction}.512", [*operands, *rest], result, 16)


def _registers(x: Vec) -> list[Vec]:
    """Whole AVX-512 registers of floats."""
    padded = x.widened(-(-x.lanes // 16) * 16)
    return [padded.part(first, 16) for first in range(0, padded.lanes, 16)]


def _look_up_bytes(entries: Pointer, indices: Vec) -> Vec:
    """VBMI permutes bytes, and each instruction covers half of the table."""
    table = [(entries + first).load(U8, 64) for first in range(0, 256, 64)]
    low, high = (
        indices.function.call("llvm.x86.avx512.vpermi2var.qi.512", [first, indices, second], U8, 64)
        for first, second in (table[:2], table[2:])
    )
    return (indices.bitcast(I8) < 0).select(high, low)


def _look_up_in_pairs(entries: Pointer, indices: Vec) -> Vec:
    """AVX-512 permutes words. An index's upper seven bits pick a pair of entries, and its last bit one of those."""
    function, table = indices.function, [(entries + first).load(U16, 32) for first in range(0, 256, 64)]

    def pairs(upper_bytes: Vec) -> Vec:
        low, high = (
            function.call("llvm.x86.avx512.vpermi2var.hi.512", [first, upper_bytes >> 9, second], U16, 32)
            for first, second in (table[:2], table[2:])
        )
        return (upper_bytes.bitcast(I16) < 0).select(high, low).bitcast(U8)

    words = indices.bitcast(U16)
    within_segment = (indices & 1) | function.constants([lane & 14 for lane in range(64)], U8)
    even, odd = (
        function.call(f"llvm.x86.{_SHUFFLE_BYTES[64]}", [pairs(upper_bytes), within_segment], U8, 64)
        for upper_bytes in (words << 8, words)
    )
    return function.constants([lane % 2 for lane in range(64)], BOOL).select(odd, even)


def _wide_products(x: Vec, y: Vec) -> tuple[Vec, Vec]:
    """The 64-bit products of the even int32 lanes and of the odd ones. `vpmuldq` reads only even lanes."""

    def even(vector: Vec) -> Vec:
        return vector.bitcast(I64) << 32 >> 32

    def odd(vector: Vec) -> Vec:  # as floats, since that shuffle comes free with a load
        return even(vector.bitcast(F32).shuffle(lane | 1 for lane in range(vector.lanes)))

    return even(x) * even(y), odd(x) * odd(y)


def _upper_halves(even: Vec, odd: Vec) -> Vec:
    lanes = 2 * even.lanes
    return even.bitcast(I32).shuffle((lanes + i if i % 2 else i + 1 for i in range(lanes)), odd.bitcast(I32))


@record
class X86(NativeHalf):
    @property
    def has_vnni(self) -> bool:
        return self.byte_mac.depth == 4

    def extended(self) -> Target:
        """Of the CPUs with AVX-512 VNNI, only Cascade Lake and Cooper Lake can't permute bytes."""
        return replace(self, features=f"{self.features},+avx512vbmi") if self.name == "avx512-vnni" else self

    def in_precision(self, precision: str) -> Target:
        if precision != "bf16" or self.name != "avx512-vnni":
            return self
        return replace(self, features=f"{self.features},+avx512bf16", half_mac=bfloat_mac(2))

    def accumulates(self, mac: Mac) -> bool:
        return mac.accumulator.kind == "f" or (self.has_vnni and mac.depth > 1)

    def multiply_add(self, mac: Mac, accumulator: Vec, x: Vec, w: Vec) -> Vec:
        if mac.depth == 1:
            return super().multiply_add(mac, accumulator, x, w)
        call = accumulator.function.call
        if mac == self.half_mac:
            return call("llvm.x86.avx512bf16.dpbf16ps.512", [accumulator, Halves.of(x), Halves.of(w)], F32, 16)
        if self.has_vnni:
            name = "vpdpbusd" if mac.depth == 4 else "vpdpwssd"
            return call(f"llvm.x86.avx512.{name}.{8 * accumulator.nbytes}", [accumulator, x, w], I32, accumulator.lanes)
        products = call(f"llvm.x86.{_MULTIPLY_WORDS[accumulator.nbytes]}", [x, w], I32, accumulator.lanes)
        # LLVM would regroup a chain of these additions to shorten it, and run out of registers.
        return (accumulator + products).opaque()

    def multiply_pairs(self, x: Vec, w: Vec) -> Vec:
        return x.function.call(f"llvm.x86.{_MULTIPLY_BYTES[x.nbytes]}", [x, w], I16, x.lanes // 2)

    def round_to_int(self, x: Vec) -> Vec:
        function = x.function
        if x.nbytes == 64:
            return _on_all_lanes("cvtps2dq", x, result=I32)
        if x.nbytes in (16, 32):
            name = "sse2.cvtps2dq" if x.nbytes == 16 else "avx.cvt.ps2dq.256"
            return function.call(f"llvm.x86.{name}", [x], I32, x.lanes)
        return super().round_to_int(x)

    def native_exp2(self, x: Vec, series: Callable[[Vec], Vec]) -> Vec | None:
        if self.vector_bytes < 64:
            return None
        mode = x.function.constant(_TO_NEAREST_QUIETLY, I32)
        remainder = join([_on_all_lanes("reduce.ps", register, mode) for register in _registers(x)]).part(0, x.lanes)
        pairs = zip(_registers(series(remainder)), _registers(x.unfused("fsub", remainder)), strict=True)
        return join([_on_all_lanes("scalef.ps", power, whole) for power, whole in pairs]).part(0, x.lanes)

    def multiply_high(self, x: Vec, y: Vec) -> Vec:
        return _upper_halves(*_wide_products(x, y))

    def multiply_doubling(self, x: Vec, y: Vec) -> Vec:
        even, odd = (product + product + 2**31 for product in _wide_products(x, y))
        return _upper_halves(even, odd)

    def pack(self, first: Vec, second: Vec, dtype: DType) -> Vec:
        pack = _PACKS[dtype.name]
        narrow = "sse41.packusdw" if pack == "packusdw" else f"sse2.{pack}.128"
        name = {16: narrow, 32: f"avx2.{pack}", 64: f"avx512.{pack}.512"}[first.nbytes]
        return first.function.call(f"llvm.x86.{name}", [first, second], dtype, 2 * first.lanes)

    def look_up(self, entries: Pointer, indices: Vec) -> Vec:
        """On AVX2, the low four bits pick from each row of sixteen entries, and the high four among the rows."""
        if "+avx512vbmi" in self.features:
            return _look_up_bytes(entries, indices.widened(64)).part(0, indices.lanes)
        if self.vector_bytes == 64:
            return _look_up_in_pairs(entries, indices.widened(64)).part(0, indices.lanes)
        name, within = f"llvm.x86.{_SHUFFLE_BYTES[indices.lanes]}", indices & 15
        chosen = {16 << bit: (indices << 3 - bit).bitcast(I8) < 0 for bit in range(4)}

        def among(first: int, count: int) -> Vec:
            if count > 16:
                return chosen[count // 2].select(among(first + count // 2, count // 2), among(first, count // 2))
            row = (entries + first).load(U8, 16).shuffle(lane % 16 for lane in range(indices.lanes))
            return indices.function.call(name, [row, within], U8, indices.lanes)

        return among(0, 256)


_TRIPLE = "x86_64-unknown-linux-gnu"
_VNNI = Mac(U8, I8, I32, 4)
_PAIRS = tuple(Mac(U8, I8, I32, depth, paired=True) for depth in (8, 16))

GENERIC = Target("generic", _TRIPLE)
AVX2 = X86(
    "avx2",
    _TRIPLE,
    "x86-64-v3",
    vector_bytes=32,
    pointer_registers=8,
    rounds_natively=True,
    has_fma=True,
    pair_macs=_PAIRS,
)
AVX_VNNI = replace(AVX2, name="avx-vnni", features="+avxvnni", byte_mac=_VNNI, pair_macs=())
AVX512 = replace(
    AVX2,
    name="avx512",
    cpu="x86-64-v4",
    vector_bytes=64,
    registers=32,
    has_masks=True,
    attributes='"min-legal-vector-width"="512" "prefer-vector-width"="512"',
)
AVX512_VNNI = replace(AVX512, name="avx512-vnni", features="+avx512vnni", byte_mac=_VNNI, pair_macs=())
