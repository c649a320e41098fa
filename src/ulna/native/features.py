"""Code that asks the CPU on which it runs whether it has what a target needs."""

from ulna.jit.language import Function, Module
from ulna.jit.targets.portable import Target
from ulna.jit.values import BOOL, I32, Vec
from ulna.native.system.calls import system_calls
from ulna.records import record

_EAX, _EBX, _ECX = range(3)
_OPCODES = {"cpuid": "0fa2", "xgetbv": "0f01d0"}
_ENTER = "53 4989d0 89f8 89f1"  # push rbx; r8 = third argument; eax = first; ecx = second
_ENTER_ON_WINDOWS = "53 89c8 89d1"  # the same, where the arguments arrive in rcx, rdx and r8
_STORE_AND_RETURN = "418900 41895804 41894808 5b c3"  # eax, ebx and ecx to r8; pop rbx; ret
_CPUID = {  # leaf, subleaf, register, bit
    "fma": (1, 0, _ECX, 12),
    "movbe": (1, 0, _ECX, 22),
    "xsave": (1, 0, _ECX, 27),  # and the operating system has turned it on
    "f16c": (1, 0, _ECX, 29),
    "bmi": (7, 0, _EBX, 3),
    "avx2": (7, 0, _EBX, 5),
    "bmi2": (7, 0, _EBX, 8),
    "lzcnt": (0x80000001, 0, _ECX, 5),
    "avxvnni": (7, 1, _EAX, 4),
    "avx512f": (7, 0, _EBX, 16),
    "avx512dq": (7, 0, _EBX, 17),
    "avx512cd": (7, 0, _EBX, 28),
    "avx512bw": (7, 0, _EBX, 30),
    "avx512vl": (7, 0, _EBX, 31),
    "avx512vbmi": (7, 0, _ECX, 1),
    "avx512vnni": (7, 0, _ECX, 11),
    "avx512bf16": (7, 1, _EAX, 5),
}
_V3 = {"xsave", "avx2", "fma", "f16c", "bmi", "bmi2", "lzcnt", "movbe"}
_LEVELS = {"x86-64-v3": _V3, "x86-64-v4": _V3 | {"avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl"}}
_SAVED_REGISTERS = {32: 0x06, 64: 0xE6}
"""For each vector width, the bits of XCR0 that say that the operating system saves those registers."""


def needed_features(target: Target) -> set[str]:
    """What a CPU of the right architecture must have."""
    return _LEVELS.get(target.cpu, set()) | {name[1:] for name in target.features.split(",") if name}


def _emit_bytes(module: Module, name: str, code: bytes) -> None:
    """`void name(int eax, int ecx, int *registers)`, whose whole machine code is LLVM's "prologue data"."""
    function = module.private_function(name)
    function.attributes = f"prologue [{len(code)} x i8] [i8 {', i8 '.join(map(str, code))}]"
    function.parameter(I32)
    function.parameter(I32)
    function.pointers(1)
    function.leave()


def _ask(function: Function, instruction: str, register: int, eax: int, ecx: int) -> Vec:
    """A register after `cpuid` or `xgetbv`. They are bytes, since llvmlite assembles only the host's instructions."""
    name = f"{function.name}_{instruction}"
    if name not in function.module.functions:
        enter = _ENTER_ON_WINDOWS if "windows" in function.target.triple else _ENTER
        code = bytes.fromhex(enter + _OPCODES[instruction] + _STORE_AND_RETURN)
        _emit_bytes(function.module, name, code)
    registers = function.stack(12)
    function.run(name, [function.constant(eax, I32), function.constant(ecx, I32), registers])
    return (registers + 4 * register).load(I32)


def _has(function: Function, feature: str) -> Vec:
    if not function.target.triple.startswith("x86"):
        return system_calls(function).has_arm_feature(feature)
    leaf, subleaf, register, bit = _CPUID[feature]
    return (_ask(function, "cpuid", register, leaf, subleaf) >> bit).convert("trunc", BOOL)


@record
class SupportCheck:
    """`int check(void)`, which itself runs on any CPU of the architecture."""

    def emit(self, module: Module, name: str) -> None:
        function, target = module.function(name), module.target
        if target.cpu in _LEVELS:
            function.attributes = '"target-cpu"="generic" "target-features"=""'
        supported = function.constant(True, BOOL)
        for feature in sorted(needed_features(target)):
            if feature != "neon" or target.triple.startswith("armv7"):  # every AArch64 CPU has Neon
                supported &= _has(function, feature)
        if target.cpu in _LEVELS:
            highest_leaf = _ask(function, "cpuid", _EAX, 0, 0)  # above it, `cpuid` answers with another leaf
            with function.when(~supported | (highest_leaf < 7)):  # and without XSAVE, `xgetbv` is illegal
                function.leave(function.constant(0, I32))
            saved, wanted = _ask(function, "xgetbv", _EAX, 0, 0), _SAVED_REGISTERS[target.vector_bytes]
            supported = (saved & wanted).equals(wanted)
        function.leave(supported.cast(I32))
