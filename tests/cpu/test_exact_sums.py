"""However an 8-bit convolution is computed, its sums are the exact ones."""

import numpy as np
import pytest

from tests.cpu.emulation import HERE
from tests.cpu.guards import Guarded
from tests.cpu.harness import NATIVE, cpu
from tests.support.graphs import graph_of, random_array, tensor
from ulna.ir import Quantization, Storage
from ulna.ops import Conv, Window, constant

SUMS = Storage(np.dtype(np.int32), Quantization(0.25, 0))


def centred(size, stride=1, groups=1):
    return Conv(Window((size, size), (stride, stride), (1, 1), ((size // 2,) * 2,) * 2), groups)


def check_sums(op, x, x_zero, weights, weight_zero, target=NATIVE):
    """Compare with sums in float64, and return the names of the kernels."""
    filters = constant(weights, quantization=Quantization(0.5, weight_zero))
    graph = graph_of(lambda b, x: b.apply(op, x, filters, storage=SUMS), tensor(x.shape, x.dtype, 0.5, x_zero))
    (sums,) = Guarded(cpu(target), graph).run([x])
    np.testing.assert_array_equal(sums, op.reference(x - np.float64(x_zero), weights - np.float64(weight_zero)))
    return [step.kernel for step in cpu(target).compile(graph).profile([x])[1]]


@pytest.mark.parametrize("zero", [-128, 0, 127])
@pytest.mark.parametrize("weight", [113, -113, 115, -128])
def test_winograds_largest_sums(weight, zero):
    """From 115 on they can pass 2²⁵, and then don't leave the spare bits that the largest tile needs."""
    x = random_array(tensor((1, 24, 24, 128), np.int8), np.random.default_rng(0))
    x[:, :8], x[:, -8:] = 127, -128
    check_sums(centred(3), x, zero, np.full((32, 3, 3, 128), weight, np.int8), 0)


@pytest.mark.parametrize("target", HERE)
@pytest.mark.parametrize(
    ("op", "channels", "outputs"),
    [(centred(1), 70, 150), (centred(3, 2), 3, 24), (centred(3, 2, groups=2), 10, 40), (centred(1), 200, 2)],
)
@pytest.mark.parametrize(("dtype", "zero", "extreme"), [(np.uint8, 90, 255), (np.uint8, 170, 0), (np.int8, 9, -128)])
def test_a_few_outliers_need_no_row_sums(target, op, channels, outputs, dtype, zero, extreme):
    rng = np.random.default_rng(0)
    x = random_array(tensor((2, 7, 9, channels * op.groups), np.uint8), rng)
    weights = rng.integers(zero - 60, zero + 60, (outputs, *op.window.size, channels)).astype(dtype)
    weights.flat[[0, 1, weights.size // 2, -1]] = extreme
    kernels = check_sums(op, x, 77, weights, zero, target)
    assert target == "sme2" or sum(name.startswith("gemm") for name in kernels) == 1


@pytest.mark.parametrize("target", HERE)
def test_layers_that_share_outliers_may_have_runs_of_different_lengths(target):
    """A run is a row of the plain window, but only a pixel of the dilated one."""
    rng, ops = np.random.default_rng(0), [Conv(Window((3, 3), (2, 2), (n, n), ((0, 0), (0, 0))), 1) for n in (1, 2)]
    x = random_array(tensor((1, 19, 19, 3), np.uint8), rng)
    weights = rng.integers(30, 150, (32, 3, 3, 3)).astype(np.uint8)
    weights.flat[[4, 16, 26]] = 255
    filters = constant(weights, quantization=Quantization(0.5, 90))
    graph = graph_of(
        lambda b, x: [b.apply(op, x, filters, storage=SUMS) for op in ops], tensor(x.shape, x.dtype, 0.5, 0)
    )
    for op, sums in zip(ops, cpu(target).compile(graph).run([x]), strict=True):
        np.testing.assert_array_equal(sums, op.reference(x.astype(np.float64), weights - 90.0))


def test_an_outlier_whose_excess_overflows_a_byte():
    x, weights = np.full((1, 4, 4, 8), 200, np.uint8), np.ones((16, 1, 1, 8), np.uint8)
    weights[3, 0, 0, 5] = 255
    check_sums(centred(1), x, 0, weights, 0)


@pytest.mark.parametrize("width", [7, 10, 12, 16])
@pytest.mark.parametrize(("op", "outputs"), [(centred(1), 16), (centred(3), 8), (centred(3, 2), 24)])
def test_evenly_spaced_rows_stop_at_the_ends_of_lines(op, outputs, width):
    rng = np.random.default_rng(0)
    x = random_array(tensor((3, 13, width, 8), np.int8), rng)
    check_sums(op, x, 3, random_array(tensor((outputs, *op.window.size, 8), np.int8), rng), 0)
