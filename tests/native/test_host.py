"""Choosing a target, looking at the code, and the pages that hold it."""

import platform
import shutil
import subprocess
import sys

import pytest
from llvmlite.binding import get_host_cpu_features

import ulna
from tests.support.commands import INT8
from tests.support.routines import answers
from tests.support.systems import needs_linux
from ulna.jit.targets import TARGETS
from ulna.jit.targets.x86 import X86
from ulna.native.features import needed_features
from ulna.native.host import runnable_targets

RUN = f"import numpy, ulna; ulna.load({str(INT8)!r}, threads=2).run(numpy.zeros((1, 28, 28, 1), 'int8'))"


@pytest.mark.skipif(
    platform.machine() not in ("x86_64", "AMD64"), reason="LLVM's list of an Arm CPU's features is incomplete"
)
def test_the_targets_that_run_here_are_those_that_llvm_finds():
    present = {name for name, has in get_host_cpu_features().items() if has}
    found = [name for name, target in TARGETS.items() if isinstance(target, X86) and needed_features(target) <= present]
    assert list(runnable_targets()) == ["generic", *found]


def test_a_warm_start_doesnt_load_llvm():
    for code in (RUN, f"{RUN}; import sys; assert 'llvmlite.binding' not in sys.modules"):
        subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("name", runnable_targets())
def test_the_environment_chooses_the_target(name, monkeypatch):
    monkeypatch.setenv("ULNA_TARGET", name)
    assert answers(1) == (1,) and ulna.load(INT8).devices["CpuAcc"] == f"CPU ({name})"


@pytest.mark.parametrize("name", ["z80", *sorted(TARGETS.keys() - runnable_targets())])
def test_a_target_that_cant_run_is_an_error_and_no_fallback(name, monkeypatch):
    monkeypatch.setenv("ULNA_TARGET", name)
    with pytest.raises(ulna.OptionError, match=f"'{name}'.* generic"):
        ulna.load(INT8)


def test_debugging_prints_the_ir_and_assembly_even_of_cached_code(monkeypatch, capsys):
    answers(12345)
    assert not capsys.readouterr().err
    monkeypatch.setenv("ULNA_DEBUG", "1")
    assert answers(12345) == (12345,)
    ir, assembly = capsys.readouterr().err.split("attributes #0")
    assert "ret i32 12345" in ir and "12345" in assembly


@needs_linux("system calls")  # Git for Windows has a strace too
@pytest.mark.skipif(not shutil.which("strace"), reason="needs strace")
def test_no_page_is_ever_writable_and_executable(tmp_path):
    subprocess.run([sys.executable, "-c", RUN], check=True)  # libffi maps one such page when llvmlite is imported
    trace = ["strace", "-f", "-e", "trace=mmap,mprotect", "-o", tmp_path / "calls"]
    if subprocess.run([*trace, "true"]).returncode:
        pytest.skip("this system doesn't allow tracing")

    def calls(program):
        subprocess.run([*trace, sys.executable, "-c", program], check=True)
        return [line for line in (tmp_path / "calls").read_text().splitlines() if "PROT_EXEC" in line]

    ours, pythons = calls(RUN), calls("import ctypes")  # from 3.14, that maps libffi's page too
    assert any("mprotect" in line for line in ours)
    assert sum("PROT_WRITE" in line for line in ours) == sum("PROT_WRITE" in line for line in pythons)
