"""Matrix products, direct convolutions and depthwise convolutions whose extents are free."""

from unittest import mock

import numpy as np
import pytest

import ulna
from tests.cpu.emulation import HERE
from tests.cpu.harness import BOTH_ENDS
from tests.support.free_shapes import EDGES, check_shapes, free_model
from ulna.backends.cpu import backend
from ulna.backends.cpu.matmul import byte_pairs, packing
from ulna.ir import Quantization, Storage
from ulna.native.host import runnable_targets
from ulna.ops import Conv, MatMul, Window, constant

FREE = [n for n in EDGES if n > 1]


def on(target):
    return {"backend_options": {"CpuAcc": {"target": target}}}


def floats(*shape):
    return constant(np.random.default_rng(1).standard_normal(shape) / np.sqrt(np.prod(shape) / max(shape)), np.float32)


def small_integers(shape, dtype, zero):
    stored = np.random.default_rng(1).normal(zero, 12, shape).astype(dtype)
    return constant(stored, quantization=Quantization(1.0, zero))


def quantized(b, x, zero=3):
    return b.reinterpret(x, Quantization(1.0, zero))


def exact_product(b, op, x, weights):
    return b.apply(op, quantized(b, x), weights, storage=Storage(np.dtype(np.int32), Quantization(1.0, 0)))


@pytest.mark.parametrize("target", BOTH_ENDS)
@pytest.mark.parametrize(("depth", "channels"), [(37, 70), (130, 3), (1100, 20)])
def test_free_rows(target, depth, channels):
    source = free_model(lambda b, x: b.matmul(x, floats(depth, channels), floats(channels)), [(None, depth)])
    check_shapes(source, [[(n, depth)] for n in EDGES], most_plans=3, **on(target))


@pytest.mark.parametrize("target", list(runnable_targets()))
@pytest.mark.parametrize(("dtype", "zero"), [(np.int8, 0), (np.uint8, 101)])
def test_free_rows_of_bytes(target, dtype, zero):
    weights = small_integers((67, 40), dtype, zero)
    source = free_model(lambda b, x: exact_product(b, MatMul(), x, weights), [(None, None, 67)], np.uint8)
    shapes = [[(2, 2, 67)], [(3, 7, 67)], [(5, 40, 67)], [(2, 3, 67)]]
    check_shapes(source, shapes, most_plans=1, tolerance=0, **on(target))


@pytest.mark.parametrize("target", BOTH_ENDS)
@pytest.mark.parametrize("queries", [1, None])
def test_attention_over_any_number_of_keys(target, queries):
    def attend(b, q, k, v):
        return b.matmul(b.matmul(q, b.transpose(k, (0, 1, 3, 2))), v)

    source = free_model(attend, [(None, 3, queries, 20), (None, 3, None, 20), (None, 3, None, 24)])
    sizes = [(2 + n % 2, queries or 2 + n % 5, n) for n in (*FREE, 1024, 1025)]
    shapes = [[(batch, 3, rows, 20), (batch, 3, keys, 20), (batch, 3, keys, 24)] for batch, rows, keys in sizes]
    check_shapes(source, shapes, most_plans=1, tolerance=1e-3, **on(target))


def test_a_free_depth_of_quantized_tensors_has_one_plan_for_each_type_of_sum():
    source = free_model(
        lambda b, x, y: exact_product(b, MatMul(), x, quantized(b, y, 120)),
        [(4, None), (None, None)],
        np.uint8,
    )
    shapes = [[(4, depth), (depth, 2 + depth % 19)] for depth in (2, 3, 64, 300, 700, 1100)]
    check_shapes(source, shapes, most_plans=2, tolerance=0)


WINDOWS = {
    "pointwise": (Window((1, 1), (1, 1), (1, 1), ((0, 0), (0, 0))), 1, 10, 24),
    "strided": (Window((3, 3), (2, 2), (1, 1), ((1, 1), (1, 1))), 1, 3, 16),
    "grouped": (Window((2, 3), (2, 1), (1, 2), ((0, 1), (2, 2))), 2, 10, 36),
    "depthwise": (Window((3, 3), (1, 1), (1, 1), ((1, 1), (1, 1))), 48, 48, 48),
    "5x5 depthwise": (Window((5, 5), (1, 1), (1, 1), ((2, 2), (2, 2))), 64, 64, 64),
    "narrow depthwise": (Window((3, 3), (2, 2), (1, 1), ((1, 1), (1, 1))), 4, 4, 8),
}


@pytest.mark.parametrize("name", WINDOWS)
@pytest.mark.parametrize("dtype", [np.float32, np.uint8])
def test_free_images(name, dtype):
    window, groups, channels, outputs = WINDOWS[name]
    op, shape = Conv(window, groups), (outputs, *window.size, channels // groups)

    def convolve(b, x):
        if dtype == np.uint8:
            return exact_product(b, op, x, small_integers(shape, np.int8, 0))
        return b.apply(op, x, floats(*shape), floats(outputs))

    sizes = [(2, 3, 3), (3, 4, 5), (2, 9, 8), (2, 5, 17), (4, 16, 33), (2, 31, 64), (3, 3, 47)]
    source = free_model(convolve, [(None, None, None, channels)], dtype)
    check_shapes(source, [[(*size, channels)] for size in sizes], most_plans=3)


@pytest.mark.parametrize("target", BOTH_ENDS)
@pytest.mark.parametrize("dtype", [np.float32, np.uint8])
def test_large_weights_are_packed_once_for_one_row_and_for_many(target, dtype, monkeypatch):
    packers = [mock.Mock(wraps=packing.pack), mock.Mock(wraps=byte_pairs._pack)]
    monkeypatch.setattr(packing, "pack", packers[0])
    monkeypatch.setattr(byte_pairs, "_pack", packers[1])  # for CPUs without a dot product
    monkeypatch.setattr(backend, "_LARGE_WEIGHT_BYTES", 1000)
    weights = floats(64, 384) if dtype == np.float32 else small_integers((64, 384), np.int8, 0)

    def step(b, x, cache):
        y = b.matmul(x, weights) if dtype == np.float32 else exact_product(b, MatMul(), x, weights)
        return b.concat([b.cast(cache, np.float32), b.cast(y, np.float32)], 0)

    loaded = ulna.load(free_model(step, [(None, 64), (None, 384)], dtype), **on(target))
    for rows, past in [(1, 0), (20, 0), (1, 20), (3, 21)]:
        loaded.run(np.ones((rows, 64), dtype), np.ones((past, 384), dtype))
    assert sum(packer.call_count for packer in packers) == 1


@pytest.mark.parametrize("target", list(runnable_targets()))
def test_a_decoding_step_reads_keys_and_values_where_they_lie(target):
    def attend(b, q, k, v):
        return b.matmul(b.matmul(q, b.transpose(k, (0, 1, 3, 2))), v)

    source = free_model(attend, [(1, 2, 3, 40), (1, 2, None, 40), (1, 2, None, 24)])
    shapes = [[(1, 2, 3, 40), (1, 2, keys, 40), (1, 2, keys, 24)] for keys in (2, 3, 7, 16, 21, 130)]
    loaded = check_shapes(source, shapes, most_plans=1, tolerance=1e-3, **on(target))
    steps = loaded.profile(*[np.ones(shape, np.float32) for shape in shapes[-1]]).steps
    assert [step.kernel for step in steps] == ["gemm_transposed", "gemm_unpacked"]


@pytest.mark.parametrize(("rows", "depth"), [(1, 37), (3, 16), (4, 1100)])
def test_transposed_weights_are_added_in_one_order_for_all_vector_widths(rows, depth):
    def scores(b, x, keys):
        y = b.matmul(x, b.transpose(keys, (1, 0)))
        return b.concat([b.cast(b.convert(y, Storage(np.dtype(np.int8), Quantization(0.5, 0))), np.float32), y], 0)

    source, rng = free_model(scores, [(rows, depth), (None, depth)]), np.random.default_rng(0)
    x, keys = rng.standard_normal((rows, depth), np.float32), rng.standard_normal((27, depth), np.float32)
    results = {target: ulna.load(source, **on(target)).run(x, keys)[0] for target in runnable_targets()}
    for y in results.values():
        np.testing.assert_allclose(y[rows:], x.astype(np.float64) @ keys.T, atol=1e-4)
    assert len({y.tobytes() for target, y in results.items() if HERE[target].has_fma}) <= 1


def test_free_rows_in_half_precision():
    source = free_model(lambda b, x: b.matmul(x, floats(64, 40)), [(None, 64)])
    check_shapes(source, [[(n, 64)] for n in (2, 5, 13, 33)], most_plans=1, tolerance=0.05, precision="bf16")
