"""What Ulna assumes of each system's C library, against the headers that Zig ships for that system."""

import re
import subprocess
import sys
from importlib.util import find_spec

import pytest

from tests.support.systems import needs_posix
from ulna.backends.cpu.aot.delegate.identity import O_CLOEXEC
from ulna.jit.language import Module
from ulna.native.host import cross_target
from ulna.native.system import calls
from ulna.native.system.interface import SIGNAL_SET_BYTES
from ulna.native.system.macos import MAP_JIT

pytestmark = [
    pytest.mark.skipif(not find_spec("ziglang"), reason="needs the `link` extra"),
    needs_posix("files, since Zig's cache fails under Wine; the headers are the same on every host"),
]

POSIX = ["fcntl.h", "pthread.h", "sched.h", "signal.h", "stdlib.h", "sys/mman.h", "time.h", "unistd.h"]
LINUX = [*POSIX, "sys/auxv.h"]
MACOS = [*POSIX, "sys/random.h", "sys/sysctl.h", "libkern/OSCacheControl.h"]
SYSTEMS = {  # Zig's name, which has the oldest version that Ulna supports: Ulna's triple, and the headers
    "aarch64-macos.11.0": ("arm64-apple-macosx11", MACOS),
    "x86_64-macos.11.0": ("x86_64-apple-macosx11", MACOS),
    "x86_64-windows-gnu": ("x86_64-windows-gnu", ["windows.h", "malloc.h", "stdlib.h"]),
    "x86_64-linux-musl": ("x86_64-linux-musl", LINUX),
    "aarch64-linux-gnu": ("aarch64-linux-gnu", [*LINUX, "asm/hwcap.h"]),
    "arm-linux-gnueabihf": ("armv7-linux-gnueabihf", [*LINUX, "asm/hwcap.h"]),
}
HWCAP_MACROS = {
    "dotprod": "HWCAP_ASIMDDP",
    "fullfp16": "HWCAP_ASIMDHP",
    "i8mm": "HWCAP2_I8MM",
    "bf16": "HWCAP2_BF16",
    "sme2": "HWCAP2_SME2",
    "neon": "HWCAP_NEON",
    "vfp4": "HWCAP_VFPv4",
    "hwdiv-arm": "HWCAP_IDIVA",
    "hwdiv": "HWCAP_IDIVT",
}
DECLARATION = re.compile(r"^declare .*?(void|ptr|i\d+) @\"?(?:\\01_)?(\w+)\"?\((.*)\)", re.MULTILINE)


def hwcaps(triple):
    if "linux" not in triple or triple.startswith("x86"):
        return {}
    return calls.ARMV7_HWCAPS if triple.startswith("armv7") else calls.AARCH64_HWCAPS


def every_call(triple):
    """A system's table, after each of its entries has been emitted."""
    function = Module(cross_target(None, triple)).function("everything")
    system, (p,) = calls.system_calls(function), function.pointers(1)
    system.start_thread(p, p, p)
    system.allocate(8, 8)
    for entry in (system.give_way, system.now, system.process_id):
        entry()
    for entry in (system.join, system.lock, system.unlock, system.wake_all, system.free, system.draw_seed):
        entry(p)
    for entry in (system.prepare, system.destroy, system.wait):
        entry(p, p)
    if "apple" in triple or hwcaps(triple):
        system.has_arm_feature("neon" if triple.startswith("armv7") else "dotprod")
    return system


def assumptions(triple, system):
    """As expressions in C."""
    yield from (f"{name} == {value}" for name, value in system.CONSTANTS.items())
    if "windows" in triple:
        yield from ("sizeof(SRWLOCK) <= 64", "sizeof(CONDITION_VARIABLE) <= 64", "sizeof(LARGE_INTEGER) == 8")
        return
    yield from ("sizeof(pthread_mutex_t) <= 64", "sizeof(pthread_cond_t) <= 64", "sizeof(pthread_t) == sizeof(void *)")
    yield f"sizeof(sigset_t) <= {SIGNAL_SET_BYTES}"
    yield "sizeof(time_t) == sizeof(void *) && sizeof(struct timespec) == 2 * sizeof(void *)"
    for feature, (entry, bit) in hwcaps(triple).items():
        macro = HWCAP_MACROS[feature]
        yield f"AT_{macro.partition('_')[0]} == {entry} && {macro} == 1ULL << {bit}"
    if "apple" not in triple:
        yield f"O_CLOEXEC == {O_CLOEXEC}"
    else:
        yield f"MAP_JIT == {MAP_JIT}"


def prototypes(llvm_ir):
    """Each declared function's result and parameters, without their attributes."""
    return {
        name: (result, re.findall(r"(?:^|, )(ptr|i\d+|\.\.\.)", parameters))
        for result, name, parameters in DECLARATION.findall(llvm_ir)
    }


@pytest.mark.parametrize("zig_target", SYSTEMS)
def test_constants_sizes_and_prototypes(zig_target, tmp_path, monkeypatch):
    triple, headers = SYSTEMS[zig_target]
    system = every_call(triple)
    ours = prototypes(str(system.function.module))
    from_python = {
        "pthread_jit_write_protect_supported_np": ("i32", []),
        "pthread_jit_write_protect_np": ("void", ["i32"]),
        "sys_icache_invalidate": ("void", ["ptr", "i64"]),
    }
    ours |= from_python if "apple" in triple else {}
    lines = [
        *(f"#include <{header}>" for header in headers),
        *(f'_Static_assert({claim}, "");' for claim in assumptions(triple, system)),
        *(f"void *use_{name}(void) {{ return {name}; }}" for name in ours),
    ]
    (tmp_path / "check.c").write_text("\n".join(lines))
    for variable in ("ZIG_GLOBAL_CACHE_DIR", "ZIG_LOCAL_CACHE_DIR"):
        monkeypatch.setenv(variable, str(tmp_path))
    flags = ["-D_GNU_SOURCE", "-D_CRT_RAND_S", "-Werror=unguarded-availability", "-S", "-emit-llvm", "-o", "check.ll"]
    command = [sys.executable, "-m", "ziglang", "cc", "-target", zig_target, *flags, "check.c"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr

    theirs = prototypes((tmp_path / "check.ll").read_text())
    if "linux" in triple and "musl" not in triple:  # glibc's handle is an integer, which is passed as a pointer is
        theirs["pthread_join"][1][0] = "ptr"
    for name, (result, parameters) in ours.items():
        their_result, their_parameters = theirs[name]
        assert parameters == their_parameters and result in ("void", their_result), name
