"""AArch64's loads of several registers at once.

They need registers with consecutive numbers, and when most are in use LLVM spills to find such runs. So the numbers
are chosen here, and imposed through the constraints of empty inline assembly.
"""

from collections.abc import Sequence

from ulna.jit.values import I32, DType, Emitter, Pointer, Vec, type_name

LOADED_TOGETHER = 4
SPARE_REGISTER = 32 - LOADED_TOGETHER
"""From here on, registers are left for values that are used at once."""
_REGISTER = type_name(I32, 4)


def _call(function: Emitter, count: int, callee_and_operands: str) -> list[Vec]:
    """A call that gives so many registers."""
    if count == 1:
        return [Vec(function, I32, 4, function.assign(f"call {_REGISTER} {callee_and_operands}"))]
    kind = f"{{{', '.join([_REGISTER] * count)}}}"
    results = function.assign(f"call {kind} {callee_and_operands}")
    return [Vec(function, I32, 4, function.assign(f"extractvalue {kind} {results}, {n}")) for n in range(count)]


def pinned(vectors: Sequence[Vec], first: int) -> list[Vec]:
    """The same int32 vectors, in the registers from number `first` on. LLVM moves no load across this point."""
    count = len(vectors)
    constraints = [*(f"={{v{first + number}}}" for number in range(count)), *map(str, range(count))]
    assembly = f'asm sideeffect "", "{",".join(constraints)}"({", ".join(map(str, vectors))})'
    return _call(vectors[0].function, count, assembly)


def load_registers(start: Pointer, dtype: DType, count: int, first: int = SPARE_REGISTER) -> list[Vec]:
    """Up to four, from number `first` on."""
    if count == 1:
        loaded = [start.load(I32, 4)]
    else:
        loaded = _call(start.function, count, f"@llvm.aarch64.neon.ld1x{count}.v4i32.p0({start})")
    return [register.bitcast(dtype) for register in pinned(loaded, first)]
