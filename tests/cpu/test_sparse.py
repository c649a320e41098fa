"""Products that skip the zeros of their weights, against float64."""

import numpy as np
import pytest

from tests.cpu.emulation import HERE
from tests.cpu.guards import GuardedCpuAcc
from tests.cpu.harness import BOTH_ENDS, cpu
from tests.support.graphs import graph_of, tensor
from ulna.backends.contract import Options
from ulna.backends.cpu.matmul.sparse import lowering
from ulna.ops import Conv, Window, constant, evaluate


@pytest.fixture
def always_sparse(monkeypatch):
    monkeypatch.setattr(lowering, "_MARGIN", -np.inf)


def operands(rows, depth, channels, density=0.25):
    rng = np.random.default_rng([rows, depth, channels])
    x, weights, bias = (
        rng.standard_normal(shape, np.float32) for shape in [(rows, depth), (depth, channels), channels]
    )
    return x, weights * (rng.random(weights.shape) < density), bias


def product(x, weights, bias):
    return graph_of(lambda b, x: b.matmul(x, constant(weights), constant(bias)), tensor(x.shape))


def kernels(graph, x):
    return [step.kernel for step in cpu().compile(graph).profile([x])[1]]


def guarded(graph, x, target, threads=1):
    backend = GuardedCpuAcc(Options(threads=threads))
    backend.target = HERE[target]
    return backend.compile(graph).run([x])[0]


def assert_is_product(y, x, weights, bias):
    with np.errstate(invalid="ignore"):
        expected = np.einsum("mk,kn->mn", x.astype(float), weights.astype(float)) + bias
    np.testing.assert_allclose(y, expected, 1e-5, 1e-4)


@pytest.mark.parametrize(("rows", "density", "is_sparse"), [(196, 0.2, True), (196, 0.7, False), (1, 0.2, False)])
def test_only_many_rows_and_many_zeros_are_worth_it(rows, density, is_sparse):
    x, weights, bias = operands(rows, 192, 192, density)
    assert ("gemm_sparse" in kernels(product(x, weights, bias), x)) == is_sparse


@pytest.mark.parametrize("target", BOTH_ENDS)
@pytest.mark.parametrize(
    "sizes",
    [(3, 4, 4), (17, 5, 7), (49, 15, 17), (113, 24, 250), (112, 450, 33), (100, 1025, 16), (28, 260, 1800)],
    ids=str,
)
def test_ragged_panels_slices_and_blocks(always_sparse, target, sizes):
    x, weights, bias = operands(*sizes)
    weights[:, 0], weights[:, -1] = 0, 0.5  # an empty list and a full one
    weights[:, 1:3] *= len(bias) > 7  # or those two would make it too dense
    graph = product(x, weights, bias)
    assert "gemm_sparse" in kernels(graph, x)
    assert_is_product(guarded(graph, x, target), x, weights, bias)


@pytest.mark.parametrize("sizes", [(49, 48, 100), (49, 450, 100), (500, 48, 100)], ids=str)
def test_threads_change_no_bits(always_sparse, sizes):
    x, weights, bias = operands(*sizes)
    alone, *shared = (guarded(product(x, weights, bias), x, BOTH_ENDS[0], threads) for threads in (1, 2, 3))
    assert_is_product(alone, x, weights, bias)
    assert all(result.tobytes() == alone.tobytes() for result in shared)


@pytest.mark.parametrize("target", BOTH_ENDS)
@pytest.mark.parametrize("depth", [24, 450])
def test_zero_times_infinity_is_nan_and_spoils_no_other_row(always_sparse, target, depth):
    x, weights, bias = operands(112, depth, 33)
    weights[3, 5], weights[4, 6] = np.inf, np.nan
    graph, spoiled = product(x, weights, bias), x.copy()
    spoiled[[0, 20, 21, 111], [0, depth // 2, 7, depth - 1]] = np.inf, -np.inf, np.nan, np.inf
    clean, y = (guarded(graph, each, target) for each in (x, spoiled))
    assert_is_product(y, spoiled, weights, bias)
    untouched = np.isfinite(spoiled).all(1)
    np.testing.assert_array_equal(y[untouched], clean[untouched])


@pytest.mark.parametrize(("channels", "dilation"), [(3, 1), (5, 2), (24, 1), (24, 2), (150, 1)])
def test_slices_hold_several_runs_of_a_window_or_part_of_one(always_sparse, channels, dilation):
    x, weights, bias = operands(11 * 12, 9 * channels, 20)
    x, filters = x[:, :channels].reshape(1, 11, 12, channels).copy(), weights.T.reshape(20, 3, 3, channels)
    x[0, 0, 0, 0] = x[0, 10, 6, -1] = np.inf
    op = Conv(Window((3, 3), (1, 1), (dilation, dilation), ((1, 1), (1, 1))))
    graph = graph_of(lambda b, x: b.apply(op, x, constant(filters), constant(bias)), tensor(x.shape))
    assert "gemm_sparse" in kernels(graph, x)
    np.testing.assert_allclose(guarded(graph, x, BOTH_ENDS[0], threads=2), evaluate(graph, [x])[0], 1e-5, 1e-4)


def test_large_numbers_that_are_finite_give_no_nan(always_sparse):
    x, weights, bias = operands(112, 24, 33)
    weights[:2], x[:, :2] = 0, np.finfo(np.float32).max
    assert_is_product(guarded(product(x, weights, bias), x, BOTH_ENDS[0]), x, weights, bias)
