"""Quantized arithmetic at its edges: ties, bias, saturation, overflow and extreme scales."""

import numpy as np
import pytest

from tests.cpu.emulation import HERE
from tests.cpu.harness import BOTH_ENDS, run
from tests.cpu.objects import CROSS_TARGETS, run_anywhere
from tests.support.graphs import graph_of, random_array, tensor
from ulna.ir import Quantization, Storage
from ulna.ops import Conv, MatMul, Pool, Window, constant, evaluate

THREE = Window((3, 3), (1, 1), (1, 1), ((0, 0),) * 2)
BYTES = np.arange(-128, 128, dtype=np.int8)


def steps(dtype, scale, zero_point=0):
    return tensor((), dtype, scale, zero_point).storage


def weighted(op, x, scale, zero_point, weights, result, weight_scale=1.0):
    weights = constant(weights, quantization=Quantization(weight_scale))
    return graph_of(
        lambda b, x: b.apply(op, x, weights, storage=result), tensor(x.shape, x.dtype, scale, zero_point)
    ), [x]


def exact_cases():
    """Scales that are powers of two leave one right answer."""
    for zero in (0, -3):
        halved, image = steps(np.int8, 2, zero), np.repeat(BYTES, 27).reshape(16, 9, 3, 16)
        yield weighted(MatMul(), BYTES.reshape(-1, 1), 1, 0, np.ones((1, 19), np.int8), halved)
        yield weighted(Conv(THREE, 16), image, 1, 0, np.ones((16, 3, 3, 1), np.int8), steps(np.int8, 8, zero))
        kind, pairs = tensor(BYTES.shape, np.int8, 1), Pool("mean", Window((2,), (1,), (1,), ((0, 0),)))
        yield graph_of(lambda b, x, s=halved: b.convert(x, s), kind), [BYTES]
        yield graph_of(lambda b, x, y, s=halved: b.convert(b.add(x, y), s), kind, kind), [BYTES, BYTES // 2]
        row = tensor((1, 256, 1), np.int8, 1, zero)
        yield graph_of(lambda b, x, op=pairs: b.apply(op, x, storage=x.storage), row), [BYTES.reshape(row.shape)]
        floats = np.float32([*BYTES, np.nan, np.inf, -np.inf, 3e38, -3e38, 2**33, -0.0, 1e-45])
        yield graph_of(lambda b, x, s=halved: b.convert(x, s), tensor(floats.shape)), [floats]

    signs = np.resize(np.int8([127, -128]), 32)  # pairs of such products overflow 16 bits
    for rows in (1, 9):
        full = np.full((rows, 64), 255, np.uint8)
        yield weighted(MatMul(), full, 1, 0, np.tile(signs, (64, 1)), steps(np.uint8, 2**14, 128))
    filters = np.broadcast_to(signs.reshape(-1, 1, 1, 1), (32, 3, 3, 64))
    full = np.full((1, 18, 18, 64), 255, np.uint8)
    yield weighted(Conv(THREE), full, 1, 0, filters.copy(), steps(np.uint8, 2**18, 128))

    for depth in (511, 513, 4096):  # the sum of 16-bit by 8-bit products passes 32 bits
        words = np.repeat(np.int16([[-32768], [32767]]), depth, 1)
        yield weighted(MatMul(), words, 1, 0, np.tile(signs, (depth, 1)), steps(np.int16, 2**20))

    for before, weight, after in [(-100, 0, -94), (100, 0, 106), (-60, -60, -114), (60, 60, -60), (-60, -60, 60)]:
        x, weights = BYTES.reshape(-1, 4), np.resize(BYTES[::7], (4, 16))
        yield weighted(MatMul(), x, 2.0**before, 1, weights, steps(np.int8, 2.0**after), 2.0**weight)
        kind, result = tensor(BYTES.shape, np.int8, 2.0**before), steps(np.int8, 2.0**after)
        yield graph_of(lambda b, x, s=result: b.convert(b.add(x, x), s), kind), [BYTES]


@pytest.mark.parametrize("target", dict.fromkeys([*HERE, *CROSS_TARGETS]))
def test_ties_go_to_even_and_nothing_overflows(target, tmp_path):
    jobs = list(exact_cases())
    results = run_anywhere(tmp_path, target, jobs)
    assert [i for i, job in enumerate(jobs) if not np.array_equal(results[i], evaluate(*job))] == []


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.int16])
def test_requantizing_has_no_bias(dtype):
    rng, zero = np.random.default_rng(0), 128 * (dtype == np.uint8)
    x, weights = random_array(tensor((2000, 24), dtype), rng), random_array(tensor((24, 50), np.int8), rng)
    result = steps(dtype, 0.917, zero)
    (got,) = run(*weighted(MatMul(), x, 0.0123, zero, weights, result, 0.0371))
    exact = (x.astype(np.float64) - zero) @ weights * (0.0123 * 0.0371 / 0.917)
    errors = got - (exact + zero)
    assert np.abs(errors).max() < 0.51
    assert abs(errors.mean()) < 0.004 and abs((errors * np.sign(exact)).mean()) < 0.004  # four standard errors


@pytest.mark.parametrize("scale", [1.0, 2.0**-20])
@pytest.mark.parametrize("depth", [4, 700])
@pytest.mark.parametrize("target", BOTH_ENDS)
def test_an_integer_sum_meets_floats(target, depth, scale):
    """Sums of any size and scale, with a bias that is no whole number of steps, one given at run time, or a tail."""
    rng, real = np.random.default_rng(0), Storage(np.dtype(np.float32))
    weights = constant(random_array(tensor((depth, 9), np.int8), rng), quantization=Quantization(1))

    def layers(b, x, bias):
        biases = [constant(np.linspace(-0.7, 3e9, 9) * scale, np.float32)], [bias], []
        *biased, plain = (b.apply(MatMul(), x, weights, *each, storage=real) for each in biases)
        return *biased, b.mul(plain, bias), b.map("sqrt", b.map("abs", b.apply(MatMul(), x, weights, storage=real)))

    graph = graph_of(layers, tensor((3, depth), np.int8, scale), tensor([9]))
    inputs = [random_array(value.type, rng) for value in graph.inputs]
    for got, want in zip(run(graph, inputs, target), evaluate(graph, inputs), strict=True):
        np.testing.assert_allclose(got, want, rtol=1e-4)


@pytest.mark.parametrize("target", BOTH_ENDS)
def test_float64_rounds_to_float16_once(target):
    ties = 1 + (np.arange(8) + 0.5) / 1024
    x = np.concatenate([ties, ties + 2**-40, 2**-40 - ties, [0, 1e-300, 65504, np.inf, np.nan]])
    graph = graph_of(lambda b, x: b.cast(x, np.float16), tensor(x.shape, np.float64))
    np.testing.assert_array_equal(run(graph, [x], target)[0], x.astype(np.float16))
