"""A file that is not a library for this CPU is a clear error, in Python and through `ulna_open`."""

import platform
import shutil
import subprocess

import pytest

import ulna
from tests.library.building import RUNNER, c_program, library_of
from tests.support.commands import INT8
from tests.support.tflite_models import Op, build, fed, result
from ulna import tools

NEGATION = build(Op("NEG", [fed([1.0])], [result()]))

FOR_A_GREATER_CPU = """
static const char *none(void) { return 0; }
const struct { long version, size; const char *name, *targets; long others[3]; const char *(*target)(void); }
    ulna_descriptor = {1, 999, "m", "sve9", {0}, none};
"""


@pytest.fixture(scope="module")
def runner(digits):
    return c_program(digits.parent, RUNNER)


@pytest.fixture
def refused(runner):
    def check(path, reason):
        with pytest.raises(ulna.ModelError, match=f"can't be opened: .*({reason})"):
            ulna.open_library(path)
        done = subprocess.run([*runner, path], capture_output=True, text=True)
        assert done.returncode == 1 and any(part in done.stderr for part in reason.split("|"))

    return check


def test_what_is_no_library(refused, tmp_path):
    refused(tmp_path / "absent.so", "No such file")
    refused(tmp_path, "not a file")
    refused(INT8, "not a shared library")
    refused(tools.compile_model(ulna.load(NEGATION), tmp_path / "m")[0], "not a shared library")


def test_a_truncated_library(refused, digits, tmp_path):
    whole = digits.read_bytes()
    for size in (0, 3, 40, 100, 4096, len(whole) // 2, len(whole) - 1):
        (tmp_path / "cut.so").write_bytes(whole[:size])
        refused(tmp_path / "cut.so", "truncated")


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        ("int other;", "not a library from"),
        ("const unsigned long ulna_descriptor[] = {2, 999};", "newer Ulna"),
        ("const unsigned long ulna_descriptor[] = {1, 16};", "older Ulna"),
        (FOR_A_GREATER_CPU, "runs none of its targets: sve9"),
        ("extern int absent; int *wanted = &absent;", "undefined symbol"),
    ],
)
def test_another_kind_of_library(source, reason, refused, tmp_path):
    refused(c_program(tmp_path, source, "generic", "-shared", "-fPIC")[-1], reason)


@pytest.mark.parametrize("target", ["avx2" if platform.machine() == "aarch64" else "neon", "armv7"])
def test_a_library_for_another_architecture(target, refused, tmp_path):
    refused(library_of(NEGATION, tmp_path, target=target), "and this CPU is|another CPU architecture")


def test_a_library_for_a_greater_cpu(runner, tmp_path):
    target, cpu = ("neon-dot", "cortex-a53") if platform.machine() == "aarch64" else ("avx2,avx512", "qemu64")
    if not shutil.which(qemu := f"qemu-{platform.machine()}"):
        pytest.skip(f"needs {qemu}, which scripts/setup-arm installs")
    done = subprocess.run(
        [qemu, "-cpu", cpu, *runner, library_of(NEGATION, tmp_path, target=target)], capture_output=True
    )
    assert done.returncode == 1 and f"runs none of its targets: {target}" in done.stderr.decode()


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"target": "neon,avx2", "shared": True}, "different architectures"),
        ({"target": "neon,neon-dot"}, "an object has one target"),
        ({"triple": "arm64-apple-macosx11", "delegate": True}, "Linux and Android"),
        ({"triple": "arm64-apple-ios", "shared": True}, "are for macOS"),
        ({"target": "armv7", "delegate": True}, "64-bit"),
        ({"fixed": {"t0": 1}, "delegate": True}, "whole model"),
    ],
)
def test_what_cant_be_compiled(options, complaint, tmp_path):
    with pytest.raises(ulna.Error, match=complaint):
        tools.compile_model(ulna.load(NEGATION, backends=["CpuRef"]), tmp_path / "m", **options)
    assert not list(tmp_path.iterdir())
