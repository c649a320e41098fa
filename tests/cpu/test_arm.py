"""The kernels on Arm, under qemu: cross-compiled into a C program, and compiled by an AArch64 Python."""

import json
from pathlib import Path

import numpy as np
import pytest

import ulna
from benchmarks import emulated
from tests.cpu.cases import GENERATORS, HALF_OF_NAMES, NAMES, case
from tests.cpu.harness import check
from tests.cpu.objects import CROSS_TARGETS, run_in_c
from tests.support.systems import needs_arm_python

pytestmark = pytest.mark.slow

DIGITS = Path(__file__).parents[2] / "examples/digits/digits_int8.tflite"
FAMILIES = sorted({name.partition("-")[0] for name in GENERATORS})

IN_THE_GUEST = """
import json, sys, numpy as np, ulna
from ulna.backends.cpu import plan
plan.MIN_TASK_NANOSECONDS = plan.MIN_THREADED_NANOSECONDS = 1
model = ulna.load(sys.argv[1], backends=["CpuAcc"], threads=2)
print(json.dumps([model.devices["CpuAcc"], model.run(np.load(sys.argv[2]))[0].tolist()]))
"""

AS_ON_AN_M1 = """
import ctypes
from ulna.native.system import SYSTEM, macos

@ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_char_p, ctypes.POINTER(ctypes.c_int))
def sysctlbyname(name, value):
    if name not in (b"hw.optional.arm.FEAT_DotProd", b"hw.optional.arm.FEAT_FP16"):
        return -1
    value[0] = 1
    return 0

in_linux, stand_ins = SYSTEM.address_of, {"sysctlbyname": ctypes.cast(sysctlbyname, ctypes.c_void_p).value}
SYSTEM.address_of = lambda name: stand_ins.get(name) or in_linux(name)
SYSTEM.triple_suffix = macos.MacOS.triple_suffix
"""
"""Code with Apple's conventions. Linux refuses or misreads Apple's numbers for signal masks, which does no harm."""

GUARDED_IN_THE_GUEST = """
import sys, numpy as np
from tests.cpu.cases import case
from tests.cpu.guards import Guarded
from tests.cpu.harness import cpu
from tests.support.graphs import graph_of, tensor
for name in sys.argv[1:]:
    case(name).check(Guarded(cpu(), case(name).graph).run(case(name).inputs))
x = np.arange(9, dtype=np.float32)
(y,) = Guarded(cpu(), graph_of(lambda b, x: b.map("atan2", x, b.map("sin", x)), tensor(x.shape))).run([x])
assert np.allclose(y, np.arctan2(x, np.sin(x))), "a call of the C library went wrong"
"""


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("target", CROSS_TARGETS)
def test_kernels(target, family, tmp_path):
    names = [name for name in (HALF_OF_NAMES if target == "armv7" else NAMES) if name.startswith(f"{family}-")]
    results = run_in_c(tmp_path, target, [(case(name).graph, (), [case(name).inputs]) for name in names])
    for name, (outputs,) in zip(names, results, strict=True):
        check(name, outputs)


@needs_arm_python
@pytest.mark.parametrize(
    ("cpu", "target", "prelude"),
    [*((cpu, target, "") for cpu, target in emulated.CPUS.items()), ("max", "neon-dot", AS_ON_AN_M1)],
    ids=[*emulated.CPUS, "apple"],
)
def test_an_arm_python_picks_its_target_and_gives_the_same_bits(cpu, target, prelude, tmp_path):
    pictures = np.random.default_rng(0).integers(-128, 128, (1, 28, 28, 1), np.int8)
    np.save(tmp_path / "x.npy", pictures)
    done = emulated.python(cpu, ["-c", prelude + IN_THE_GUEST, str(DIGITS), str(tmp_path / "x.npy")])
    device, scores = json.loads(done.stdout)
    assert device == f"CPU ({target})"
    assert scores == ulna.load(DIGITS, backends=["CpuAcc"]).run(pictures)[0].tolist()


@needs_arm_python
@pytest.mark.parametrize("cpu", emulated.CPUS)
def test_an_arm_python_between_guard_pages(cpu):
    """From C only the whole workspace has a guard. Here every buffer and constant does."""
    names = ["conv-int8-0", "depthwise-uint8-0", "fully_connected-float32-0", "pool-int8-0"]
    emulated.python(cpu, ["-c", GUARDED_IN_THE_GUEST, *names])


@needs_arm_python
def test_an_arm_python_compiles_for_x86(tmp_path):
    arguments = ["compile", str(DIGITS), "-o", str(tmp_path / "m"), "--target", "avx2"]
    emulated.python("cortex-a76", ["-m", "ulna", *arguments])
    assert (tmp_path / "m.o").read_bytes()[18] == 62  # ELF's number for x86-64
