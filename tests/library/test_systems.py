"""Objects and libraries for the other systems: run with musl and under Wine, and linked for macOS and Android."""

import os
import platform
import shutil
import subprocess
import sys
from importlib.util import find_spec

import numpy as np
import pytest

import ulna
from tests.cpu.objects import object_of
from tests.library.building import RUNNER, convolutions, library_of
from tests.support.commands import INT8, ROOT
from tests.support.graphs import graph_of, tensor
from tests.support.tflite_models import build
from ulna import tools
from ulna.backends.cpu.aot.linking import Linker, linker_for
from ulna.library import headers
from ulna.native import elf
from ulna.native.host import cross_target
from ulna.native.system import SYSTEM
from ulna.ops import FUNCTIONS

MINGW = "x86_64-w64-mingw32-gcc"
needs_zig = pytest.mark.skipif(not find_spec("ziglang"), reason="needs the `link` extra")
needs_wine = pytest.mark.skipif(
    not (shutil.which(MINGW) and (ROOT / ".wine" / "prefix").exists()),
    reason="needs Wine and MinGW, which scripts/setup-wine installs",
)

BINARY_STREAMS = """
#include <fcntl.h>
#include <io.h>
__attribute__((constructor)) static void binary(void) { _setmode(0, _O_BINARY), _setmode(1, _O_BINARY); }
"""


@pytest.fixture(scope="module")
def job():
    """A model whose layers are divided among threads, its input, and what `RUNNER` should print."""
    graph = convolutions()
    (x,) = graph.arrays
    return build(graph), x.tobytes(), 2 * ulna.load(build(graph), backends=["CpuRef"]).run(x)[0].tobytes()


def printed(command, sent):
    environment = {**os.environ, "WINEPREFIX": str(ROOT / ".wine" / "prefix"), "WINEDEBUG": "-all"}
    return subprocess.run(command, input=sent, env=environment, stdout=subprocess.PIPE, check=True, timeout=120).stdout


@pytest.mark.skipif(not shutil.which("musl-gcc"), reason="needs musl-gcc")
def test_a_library_runs_with_musl(job, tmp_path):
    source, sent, expected = job
    library = library_of(source, tmp_path, triple=f"{platform.machine()}-linux-musl")
    (tmp_path / "main.c").write_text(RUNNER)
    subprocess.run(["musl-gcc", "main.c", "-o", "main"], cwd=tmp_path, check=True)
    assert printed([tmp_path / "main", library], sent) == expected


@needs_zig
@needs_wine
@pytest.mark.parametrize("triple", ["x86_64-pc-windows-msvc", "x86_64-w64-mingw32"])
def test_a_c_program_opens_a_dll(triple, job, tmp_path):
    source, sent, expected = job
    library = library_of(source, tmp_path, target="generic,avx2", triple=triple)
    (tmp_path / "main.c").write_text(BINARY_STREAMS + RUNNER)
    subprocess.run(
        [MINGW, "-Wall", "-Wextra", "-Werror", "-std=c99", "main.c", "-o", "main.exe"], cwd=tmp_path, check=True
    )
    assert library.name == "m.dll" and printed(["wine", tmp_path / "main.exe", library], sent) == expected


@needs_wine
def test_the_example_runs_on_windows(tmp_path):
    tools.compile_model(ulna.load(INT8), tmp_path / "digits", triple="x86_64-w64-mingw32")
    inputs = ["-I.", ROOT / "examples/c/classify.c", "digits.o"]
    subprocess.run([MINGW, *inputs], cwd=tmp_path, check=True)
    assert b"7" in printed(["wine", tmp_path / "a.exe"], (ROOT / "examples/c/seven.pgm").read_bytes())


@needs_zig
@pytest.mark.parametrize(
    ("triple", "name", "system", "machine"),
    [
        ("arm64-apple-macosx11", "libm.dylib", "darwin", "arm64"),
        ("x86_64-apple-macosx11", "libm.dylib", "darwin", "x86_64"),
        ("x86_64-windows", "m.dll", "win32", "AMD64"),
    ],
)
def test_a_library_is_whole_and_says_which_system_it_is_for(triple, name, system, machine, tmp_path, monkeypatch):
    """For macOS, the linker checks each function against the list of those in Apple's library."""
    library = library_of(INT8, tmp_path, triple=triple)
    with pytest.raises(ulna.UnsupportedError, match=r"it is for (macOS|Windows), and this system is linux"):
        ulna.open_library(library)
    assert library.name == name and b"ulna_descriptor" in library.read_bytes()

    with monkeypatch.context() as patch, library.open("rb") as file:
        patch.setattr(sys, "platform", system)
        patch.setattr(SYSTEM, "machine", lambda: machine)
        headers.check(file, size := library.stat().st_size)
        file.seek(0)
        with pytest.raises(ulna.ModelError, match="truncated"):
            headers.check(file, size - 1)


def every_function(b, *operands):
    usable = [(x, name, each.arity) for x in operands for name, each in FUNCTIONS.items() if x.dtype.kind in each.kinds]
    results = [b.map(name, *[x, b.reverse(x, 0)][:arity]) for x, name, arity in usable]
    return results + [b.cast(x, other.dtype) for x in operands for other in operands]


@needs_zig
@pytest.mark.parametrize("triple", ["x86_64-windows", "x86_64-apple-macosx11"])
def test_the_system_has_every_function_that_the_most_basic_target_calls(triple):
    graph = graph_of(every_function, *(tensor([2], dtype) for dtype in (np.float16, np.float32, np.float64, np.int64)))
    code, _ = object_of(graph, target="generic", triple=triple)
    target = cross_target("generic", triple)
    assert b"m_run" in linker_for(target.triple)(target).link([code], "m", ["m_run"])


BIONIC_AT_LEVEL_21 = {
    *("pthread_create", "pthread_join", "pthread_sigmask", "sigfillset", "sigdelset", "sched_yield", "getpid"),
    *("pthread_mutex_init", "pthread_mutex_lock", "pthread_mutex_unlock", "pthread_mutex_destroy"),
    *("pthread_cond_init", "pthread_cond_wait", "pthread_cond_broadcast", "pthread_cond_destroy"),
    *("clock_gettime", "getauxval", "posix_memalign", "free", "memcpy", "memset"),
}


def test_an_android_library_calls_only_what_bionic_has(job, tmp_path, monkeypatch):
    objects = []
    monkeypatch.setattr(Linker, "link", lambda self, files, *_: objects.extend(files) or b"")
    library_of(job[0], tmp_path, target="neon,neon-dot", triple="aarch64-linux-android21")
    symbols = [symbol for data in objects for symbol in elf.ObjectFile(data).symbols]
    defined = {symbol.name for symbol in symbols if symbol.section != elf.UNDEFINED}
    called = {symbol.name for symbol in symbols} - defined - {""}
    assert {"pthread_create", "getauxval"} <= called <= BIONIC_AT_LEVEL_21
