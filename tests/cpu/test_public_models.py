"""Whole public models, where they are at hand: between guard pages, from C, and on every target and thread count."""

from functools import cache

import numpy as np
import pytest

import ulna
from benchmarks.engines import Port
from benchmarks.samples import concrete_shape, samples
from tests.cpu.emulation import HERE
from tests.cpu.guards import Guarded
from tests.cpu.harness import EVERYTHING, NATIVE, cpu, run
from tests.cpu.objects import CROSS_TARGETS, run_anywhere, run_in_c

pytestmark = pytest.mark.slow

THREADS = 4
"""As many as an object's steps are divided for. The division can change a float result's last bits."""
SMALL_CLASSIFIERS = ["ad_int8.tflite", "kws_int8.tflite", "resnet8_int8.tflite", "vww_int8.tflite"]
MOBILENETS = [f"mobilenet_{name}.tflite" for name in ("v1_075_192_uint8", "v2_224_int8", "v2_224_uint8")]
MODELS = [
    *SMALL_CLASSIFIERS,
    *MOBILENETS,
    *(f"{name}_float.tflite" for name in ("ad", "resnet8", "vww")),
    *("dscnn_int16x8.tflite", "dtln_lstm_int8.tflite", "kws_dynamic_range.tflite", "tinycnn_qdq.onnx"),
    *("deeplabv3_mnv2_uint8.tflite", "selfie_seg_fp16.tflite", "ssd_mobilenet_v1_uint8.tflite"),
    *("ppocr_v3_det_dynamic.onnx", "shufflenet_v2_qlinear.onnx", "ultraface_rfb320.onnx"),
]


def _steps(quantization):
    return (quantization.scale, quantization.zero_point) if quantization else ()


@cache
def prepared(path):
    """The graph at fixed shapes, the state's first values, the inputs of two runs, and what `run` gives for them."""
    specs = ulna.load(path, backends=["CpuRef"]).inputs
    ports = [Port(spec.name, spec.shape, spec.dtype, *_steps(spec.quantization)) for spec in specs]
    shapes = {port.name: concrete_shape(port) for port in ports}
    runs = samples(ports, shapes, 2)
    with ulna.load(path, backends=["CpuAcc"], shapes=shapes, threads=THREADS) as model:
        return model.graph.simplified, [x.data for x in model.graph.state], runs, [model.run(*xs) for xs in runs]


def assert_same_bits(results, expected):
    for got, want in zip(results, expected, strict=True):
        for one, other in zip(got, want, strict=False):
            np.testing.assert_array_equal(one, other, strict=True)


@pytest.mark.parametrize("name", MODELS)
def test_between_guard_pages(name, shared):
    graph, state, runs, expected = prepared(shared / "models" / name)
    assert_same_bits([Guarded(cpu(threads=THREADS), graph).run([*runs[0], *state])], expected[:1])


@pytest.mark.parametrize("name", MODELS)
def test_from_c(name, shared, tmp_path):
    graph, state, runs, expected = prepared(shared / "models" / name)
    assert_same_bits(*run_in_c(tmp_path, NATIVE, [(graph, state, runs)]), expected)


@pytest.mark.parametrize("name", SMALL_CLASSIFIERS + MOBILENETS)
def test_the_same_bits_on_any_number_of_threads(name, shared):
    graph, _, runs, expected = prepared(shared / "models" / name)
    assert_same_bits([run(graph, runs[0], threads=threads) for threads in (1, 2, 3, 8)], expected[:1] * 4)


@pytest.mark.parametrize("target", dict.fromkeys([*HERE, *CROSS_TARGETS, "sme2"]))
@pytest.mark.parametrize(
    "name", SMALL_CLASSIFIERS + MOBILENETS if EVERYTHING else [*SMALL_CLASSIFIERS[:3], MOBILENETS[1]]
)
def test_the_same_bits_on_every_target(name, target, shared, tmp_path):
    graph, _, runs, expected = prepared(shared / "models" / name)
    assert_same_bits(run_anywhere(tmp_path, target, [(graph, runs[0])]), expected[:1])
