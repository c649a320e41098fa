"""GpuAcc's kernels against the reference. Cases share a program, since each build has a large fixed cost."""

import shutil
import subprocess
import sys
from dataclasses import replace
from functools import cache

import numpy as np
import pytest

from tests.support.graphs import graph_of, random_array, tensor
from tests.support.single_ops import CASES, assert_agrees, build, side_by_side, window
from ulna import ops
from ulna.backends.contract import Options
from ulna.backends.opencl import GpuAcc
from ulna.ir import Quantization, Storage, TensorType
from ulna.ops import constant

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("opencl")]

GPU_LANES, CPU_LANES = 4, 16


def run_together(cases, lanes, **options):
    """For each named graph and inputs: the same, with the outputs."""
    backend = GpuAcc(Options(**options))
    backend.target = replace(backend.target, lanes=lanes)
    graph = side_by_side([graph for graph, _ in cases.values()])
    assert not any(map(backend.refusal, graph.nodes))
    outputs = iter(backend.compile(graph).run([x for _, inputs in cases.values() for x in inputs]))
    return {name: (graph, inputs, [next(outputs) for _ in graph.outputs]) for name, (graph, inputs) in cases.items()}


# An 8-bit kernel differs from the float one in how it reads and sums, not in its formula or its geometry.
EIGHT_BIT = [name for name in CASES if " " in name and not name.startswith(("resize", "pad", "transposed"))]
EIGHT_BIT += ["conv", "depthwise", "dense", "transposed", "add", "mul", "less", "tanh", "relu", "softmax", "concat"]
EIGHT_BIT += ["pad", "argmax", "standardize", "resize linear half_pixel", "resize floor asymmetric"]
UNSIGNED = ["conv", "conv grouped", "depthwise", "dense", "batch matmul", "max pool", "mean pool", "sub", "quantize"]
SUITES = {"float32": (list(CASES), GPU_LANES), "int8": (EIGHT_BIT, CPU_LANES), "uint8": (UNSIGNED, GPU_LANES)}


@cache
def single_op_results(kind):
    names, lanes = SUITES[kind]
    return run_together({name: build(CASES[name], kind) for name in names}, lanes)


@pytest.mark.parametrize(("kind", "name"), [(kind, name) for kind, (names, _) in SUITES.items() for name in names])
def test_single_ops(kind, name):
    assert_agrees(*single_op_results(kind)[name])


def seeded(body, *types):
    rng = np.random.default_rng(0)
    return graph_of(body, *types), [random_array(kind, rng) for kind in types]


def given(body, *arrays):
    return graph_of(body, *(tensor(x.shape, x.dtype) for x in arrays)), list(arrays)


def _fused_block(b, x, residual):
    rng, steps = np.random.default_rng(1), tensor((), np.int8, 0.05, -9).storage
    weights = constant(rng.integers(-128, 128, (6, 3, 3, 4)), np.int8, Quantization(rng.uniform(1e-3, 3e-3, 6), 0, 0))
    y = b.apply(ops.Conv(window((3, 3), pads=1)), x, weights, constant(rng.normal(size=6), np.float32), storage=steps)
    y = b.apply(ops.Clamp(0, 6), y, storage=steps)
    return b.apply(ops.Map("add"), y, residual, storage=tensor((), np.int8, 0.1, 3).storage)


def _large_sums(dtype, terms, result):
    """All operands are at their greatest."""
    kind = tensor((1, terms), dtype, 1.0)
    weights = constant(np.full((terms, 2), 127), np.int8, Quantization(1.0))
    graph = graph_of(lambda b, x: b.apply(ops.MatMul(), x, weights, storage=result.storage), kind)
    return graph, [np.full(kind.shape, kind.storage.bounds[1], dtype)]


def _unary(b, x):
    return [b.map(name, x) for name in ("exp", "log", "tanh", "sigmoid", "sqrt", "sign")] + [b.clamp(x, 0, 6)]


def _integer_arithmetic(b, x, y):
    names = ("mul", "div", "floor_div", "floor_mod", "shift_left", "shift_right", "max", "less")
    return [b.map(name, x, y) for name in names]


PER_ROW = Quantization([0.1, 10, 0.5], [0, 3, -7], 0)
SPECIAL = np.array([np.nan, np.inf, -np.inf, 0, -1, 100, -100, 1e-3], np.float32)
EDGE_CASES = {
    "fused block": seeded(_fused_block, tensor((1, 5, 5, 4), np.int8, 0.02, 7), tensor((1, 1, 5, 6), np.int8, 0.03)),
    "sums past float32's integers": _large_sums(np.uint8, 1041, tensor((), np.int32, 1.0)),
    "sums past int32": _large_sums(np.int16, 4608, tensor((), np.int16, 1e6)),
    "an extreme scale": _large_sums(np.int8, 8, tensor((), np.int8, 1e-35)),
    "special values": given(_unary, SPECIAL),
    "NaN in reductions": given(
        lambda b, x: [b.reduce("max", x, [1]), b.apply(ops.ArgReduce("min", 1, np.dtype(np.int64)), x)],
        np.array([[1, np.nan, 0, np.nan, 2], [3, -np.inf, 3, -np.inf, 0]], np.float32),
    ),
    "casts": given(lambda b, x: [b.cast(x, t) for t in (bool, np.uint8, np.int32, np.int64, np.float16)], SPECIAL * 3),
    "int32": given(_integer_arithmetic, *np.array([[7, -7, 7, -(2**31), 2**30], [2, 2, -2, -1, 33]], np.int32)),
    **{
        f"wrapping {np.dtype(dtype)} of {count}": seeded(
            lambda b, x, y: [b.map(name, x, y) for name in ("add", "sub", "mul")], *[tensor([count], dtype)] * 2
        )
        for dtype, count in [(np.uint16, 1), (np.int8, 1), (np.int16, 9), (np.uint64, 9)]
    },
    "booleans": seeded(
        lambda b, x, y: [b.reduce("max", b.map("and", x, y), [0]), b.transpose(x, [1, 0])], *[tensor((2, 9), bool)] * 2
    ),
    "integer sums": seeded(lambda b, x: [b.reduce(kind, x, [1]) for kind in ("sum", "mean")], tensor((2, 9), np.int8)),
    "a long sum": given(lambda b, x: b.reduce("mean", x, [0]), np.full(1_000_003, 0.1, np.float32)),
    "float16": seeded(lambda b, x: b.cast(b.mul(b.add(x, x), x), np.float32), tensor((3, 5), np.float16)),
    "a table quantized by rows": given(
        lambda b, i: b.gather(constant(np.arange(12).reshape(3, 4), np.int8, PER_ROW), i, 0), np.array([2, 0, -2])
    ),
    "dequantizing by rows": seeded(
        lambda b, x: b.cast(x, np.float32), TensorType((3, 4), Storage(np.dtype(np.int8), PER_ROW))
    ),
    "views": seeded(
        lambda b, x, unused: [y := b.reshape(b.add(b.reshape(x, [6]), 1), [3, 2]), y, x, constant([1.0], np.float32)],
        tensor((2, 3)),
        tensor((0,)),
    ),
}


@cache
def edge_results():
    return run_together(EDGE_CASES, CPU_LANES)


@pytest.mark.parametrize("name", EDGE_CASES)
def test_edge_cases(name):
    assert_agrees(*edge_results()[name])


def test_8_bit_sums_are_exact():
    assert edge_results()["sums past float32's integers"][2][0].tolist() == [[1041 * 255 * 127] * 2]


def test_ties_round_to_even():
    halves = np.arange(-4.5, 5, dtype=np.float32)
    case = given(lambda b, x: b.convert(x, tensor((), np.int8, 1.0, 3).storage), halves)
    assert run_together({"": case}, GPU_LANES)[""][2][0].tolist() == (np.rint(halves) + 3).tolist()


def _float_network(b, x):
    rng = np.random.default_rng(2)

    def weights(*shape):
        return constant(rng.normal(size=shape) / np.sqrt(np.prod(shape[1:])), np.float32)

    x = b.clamp(b.apply(ops.Conv(window((3, 3), pads=1)), x, weights(32, 3, 3, 3), weights(32)), 0)
    x = b.apply(ops.Conv(window((3, 3)), 32), x, weights(32, 3, 3, 1))
    x = b.apply(ops.Pool("max", window((2, 2), strides=2)), b.pad(x, [(0, 0), (1, 1), (1, 1), (0, 0)]))
    x = b.map("tanh", b.apply(ops.Conv(window((3, 3))), x, weights(8, 3, 3, 32)))
    return b.apply(ops.Softmax(1), b.matmul(b.reshape(x, [1, 32]), weights(32, 5)))


def test_half_precision_is_used_only_where_asked_for_and_present():
    case = seeded(_float_network, tensor((1, 8, 8, 3)))
    has_half = GpuAcc(Options()).target.has_half
    full, half = (run_together({"": case}, GPU_LANES, precision=precision)[""] for precision in ("fp32", "fp16"))
    assert_agrees(*full)
    assert_agrees(*half, tolerance=5e-3)
    assert np.array_equal(full[2], half[2]) != has_half


@pytest.mark.skipif(not shutil.which("oclgrind"), reason="needs oclgrind")
def test_a_simulator_sees_no_stray_or_misaligned_access_and_no_race(tmp_path):
    """This file's other tests again, on a device that checks what PoCL forgives."""
    others = [__file__, "-m", "slow", "-k", "not simulator"]
    tests = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", *others]
    ran = subprocess.run(
        ["oclgrind", "--data-races", "--log", tmp_path / "log", *tests], capture_output=True, text=True
    )
    assert ran.returncode == 0, ran.stdout[-3000:]
    assert (tmp_path / "log").read_text() == ""
