"""However an 8-bit convolution is computed, its sums are the exact ones."""

import numpy as np
import pytest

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
