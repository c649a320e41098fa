"""Arm's matrix unit: what goes on it, its answers at each vector length, and the rules of its mode."""

import re
import subprocess
from pathlib import Path

import numpy as np
import pytest

import ulna
from benchmarks import emulated
from tests.cpu.cases import Dice, case
from tests.cpu.harness import run
from tests.cpu.objects import build, build_jobs, run_in_c, run_jobs, sme2_emulator, write_object
from tests.cpu.sme2_cases import LAYERS, always_on_the_unit, convolution, kernels_of, layer, product, unit_kernels
from tests.library.building import RUNNER, c_program, convolutions
from tests.support import tflite_models
from tests.support.onnx_models import floats, written
from tests.support.systems import needs_arm_python
from ulna import tools
from ulna.backends.cpu.matmul.unit.costs import HEIGHTS
from ulna.jit import compiler
from ulna.native import loader
from ulna.native.executor import Executor
from ulna.native.features import SupportCheck
from ulna.native.host import cross_target

LENGTHS = [128, 256, 512, 2048]
JOBS = [(layer(name).graph, (), [layer(name).inputs]) for name in LAYERS]

SCALABLE = re.compile(r"\b(z\d+|pn?\d+|rdvl|add[vp]l|(sq|uq)?(cnt|inc|dec)[bhwdp])\b")
NEON = re.compile(r"\bv\d+\b")

IN_THE_GUEST = """
import sys, numpy as np, ulna
from ulna.backends.cpu import plan
plan.MIN_TASK_NANOSECONDS = plan.MIN_THREADED_NANOSECONDS = 1
model, x = ulna.load(sys.argv[1], backends=["CpuAcc"], threads=2), np.load(sys.argv[2])
np.savez(sys.argv[3], *(model.run(x[:rows])[0] for rows in (1, len(x))))
print(model.devices["CpuAcc"], *(step.kernel for step in model.profile(x).steps))
"""


def run_library(emulator, library, graph, folder):
    """The target that it picks, and its output, which must be the same alone and on threads."""
    *usual, program = c_program(folder, RUNNER, "neon")
    qemu, *cpu = emulator
    command = [qemu, *usual[1:], *cpu, program, library]  # the last -cpu counts
    done = subprocess.run(command, input=graph.arrays[0].tobytes(), capture_output=True, check=True)
    output = done.stdout[: len(done.stdout) // 2]
    assert done.stdout == 2 * output and len(set(output)) > 10
    return done.stderr.decode(), output


@pytest.fixture
def on_the_unit():
    with always_on_the_unit():
        yield


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    with always_on_the_unit():
        return build_jobs(tmp_path_factory.mktemp("sme2"), "sme2", JOBS)[-1]


@pytest.mark.parametrize("style", ["float32", "int8"])
def test_large_layers_go_on_the_unit_and_small_ones_stay_on_neon(style):
    dice = Dice(0, style)
    assert unit_kernels(product(dice, 128, 384, 384)) and unit_kernels(convolution(dice, 28, 64, 64))
    assert not unit_kernels(product(dice, 1, 32, 16)) and not unit_kernels(product(dice, 5000, 4, 4))


def test_threads_take_integers_off_the_shared_unit_but_never_floats():
    def choices(style, threads):
        graphs = [product(Dice(0, style), 4096, depth, 256) for depth in (4, 8, 16, 64, 512)]
        return [bool(unit_kernels(graph, threads=threads)) for graph in graphs]

    assert choices("float32", 1) == choices("float32", 8)
    assert sum(choices("int8", 1)) > sum(choices("int8", 2)) > 0


def test_the_layers_reach_every_tile_and_epilogue(on_the_unit):
    kernels = [unit_kernels(layer(name).graph) for name in LAYERS]
    assert all(kernels)
    for last_term in ("quantize", "input"):
        endings = [kernel for (kernel,) in kernels if kernel.epilogue.expression[-1].op == last_term]
        assert len({kernel.height for kernel in endings}) >= (len(HEIGHTS) if last_term == "quantize" else 2)
    assert {kernel.height for (kernel,) in kernels if kernel.mac.x == np.float32} == set(HEIGHTS)


@pytest.mark.parametrize("bits", LENGTHS)
def test_every_vector_length_gives_the_same_bits(bits, program):
    results, at_512 = (run_jobs([*sme2_emulator(own), program], JOBS) for own in (bits, 512))
    for name, ([got],), ([usual],) in zip(LAYERS, results, at_512, strict=True):
        layer(name).check([got])
        (want,) = run(layer(name).graph, layer(name).inputs) if layer(name).quantized else [usual]
        assert got.tobytes() == want.tobytes(), name


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_half_precision_rounds_the_factors_and_adds_in_float32(precision, on_the_unit, tmp_path):
    target = cross_target("sme2", None).in_precision(precision)
    half, rng = target.half_mac.x, np.random.default_rng(0)
    graphs = [product(Dice(rows, "float32"), rows, depth, 50) for rows, depth in ((1, 70), (37, 1100))]
    jobs = [(graph, (), [[rng.standard_normal(graph.inputs[0].shape, np.float32)]]) for graph in graphs]
    for (graph, _, [[x]]), [[got]] in zip(jobs, run_in_c(tmp_path, "sme2", jobs, precision=precision), strict=True):
        assert unit_kernels(graph, target=target)[0].mac.x == half
        weights, bias = (value.data for value in graph.nodes[0].inputs[1:])
        want = x.astype(half).astype(np.float64) @ weights.astype(half).astype(np.float64) + bias
        np.testing.assert_allclose(got, want, rtol=0, atol=2e-5)


@pytest.mark.parametrize("triple", ["aarch64-linux-android", "arm64-apple-macosx11"])
def test_scalable_vectors_keep_to_streaming_mode_and_neon_keeps_out(triple, on_the_unit):
    """Apple's cores would trap. qemu has SVE in both modes, and so would not."""
    target = cross_target("sme2", triple)
    others = [case(f"{name}-0") for name in ("depthwise-int8", "reduce-float32", "movement-int8", "indexing-float32")]
    graphs = [each.graph for each in (*map(layer, list(LAYERS)[::2]), *others)]
    for routine in {SupportCheck(), Executor(3), *(kernel for graph in graphs for kernel in kernels_of(graph, target))}:
        assembly = compiler.to_assembly(loader.source(routine, target), target)
        _, *parts = re.split(r"^_?(routine\w*):", assembly, flags=re.MULTILINE)
        for name, code in zip(parts[::2], parts[1::2], strict=True):
            is_streaming = name.endswith("_streaming")
            assert bool(SCALABLE.search(code)) == is_streaming, code
            assert not (is_streaming and (NEON.search(code) or re.search(r"\b(bl|blr|smstart|smstop)\b", code))), code


@pytest.mark.parametrize("bits", [128, 2048])
def test_a_callers_registers_and_za_survive_the_call_and_its_signals(bits, on_the_unit, tmp_path):
    own = layer("int8-wide")
    emulator = sme2_emulator(bits)
    write_object(tmp_path, "m", own.graph, "sme2")
    *_, program = build(tmp_path, Path(__file__).with_name("sme2_caller.c"), "sme2")
    done = subprocess.run([*emulator, program], input=own.inputs[0].tobytes(), capture_output=True)
    assert (done.stderr, done.stdout) == (b"", run(own.graph, own.inputs)[0].tobytes())


@pytest.mark.parametrize("dtype", [np.int8, np.uint8])
def test_tflites_rounding_gives_the_same_bits(dtype, on_the_unit, tmp_path):
    graph = convolutions(dtype, size=8, channels=(5, 40))
    model = ulna.load(tflite_models.build(graph), rounding="tflite")
    library, *_ = tools.compile_model(model, tmp_path / "m", target="sme2", shared=True)
    assert run_library(sme2_emulator(), library, graph, tmp_path) == ("sme2", model.run(*graph.arrays)[0].tobytes())


def test_a_fleet_takes_the_unit_only_where_there_is_one(on_the_unit, tmp_path):
    graph, with_sme2 = convolutions(np.uint8), sme2_emulator()
    model = ulna.load(tflite_models.build(graph))
    library, *_ = tools.compile_model(model, tmp_path / "m", target="neon-i8mm,sme2", shared=True)
    (want,) = model.run(*graph.arrays)
    for emulator, target in ((with_sme2, "sme2"), (emulated.command("max"), "neon-i8mm")):
        assert run_library(emulator, library, graph, tmp_path) == (target, want.tobytes())


@pytest.mark.slow
@needs_arm_python
def test_an_arm_python_picks_the_unit_and_runs_free_rows_on_threads(tmp_path):
    sme2_emulator()
    x, weights, files = floats(150, 45), floats(45, 128, seed=1), [tmp_path / n for n in ("m.onnx", "x.npy", "y.npz")]
    files[0].write_bytes(written("m (float[N, 45] x) => (float[N, 128] y) { y = MatMul(x, w) }", w=weights).data)
    np.save(files[1], x)
    printed = emulated.python(emulated.SME2_CPU, ["-c", IN_THE_GUEST, *map(str, files)]).stdout
    assert printed.startswith("CPU (sme2)") and "gemm_sme" in printed
    one_row, every_row = np.load(files[2]).values()
    np.testing.assert_allclose(every_row, x.astype(np.float64) @ weights, rtol=0, atol=1e-4)
    assert one_row.tobytes() == every_row[:1].tobytes(), "the height of the tile changed the bits"
