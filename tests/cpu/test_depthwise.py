"""Depthwise convolution, at the sizes where its tiles, blocks and schedules change."""

import itertools

import numpy as np
import pytest

from tests.cpu.guards import Guarded
from tests.cpu.harness import cpu
from tests.cpu.objects import run_in_c
from tests.support.graphs import graph_of, tensor
from ulna.backends.cpu.depthwise.tile import Tile, filters, products
from ulna.ir import Quantization, Storage, TensorType
from ulna.native.host import runnable_targets
from ulna.ops import Conv, Window, constant

LAYERS = {  # the image's rows, columns and channels, then the window's size, strides and dilations
    "3x3": ((7, 9, 64), (3, 3), (1, 1), (1, 1)),
    "3x3 tall": ((16, 5, 16), (3, 3), (1, 1), (1, 1)),
    "3x3 few channels": ((5, 23, 3), (3, 3), (1, 1), (1, 1)),
    "3x3 odd channels": ((6, 17, 72), (3, 3), (1, 1), (1, 1)),
    "3x3 strided": ((15, 21, 96), (3, 3), (2, 2), (1, 1)),
    "3x3 strided few channels": ((8, 27, 8), (3, 3), (2, 2), (1, 1)),
    "3x3 dilated": ((11, 13, 40), (3, 3), (1, 1), (2, 3)),
    "5x5": ((6, 11, 48), (5, 5), (1, 1), (1, 1)),
    "5x5 strided": ((9, 13, 32), (5, 5), (2, 2), (1, 1)),
    "6x2": ((7, 6, 20), (6, 2), (1, 3), (1, 1)),
    "along a row": ((1, 21, 64), (1, 9), (1, 1), (1, 1)),
    "down a column": ((19, 1, 24), (7, 1), (2, 1), (1, 1)),
}


def depthwise_case(name, dtype):
    """A graph, its input and its output. Weights are small, but for two that are beyond int8. Every sum is exact."""
    (*image, channels), size, strides, dilations = LAYERS[name]
    rng, pads = np.random.default_rng(0), tuple((n // 2 * d,) * 2 for n, d in zip(size, dilations, strict=True))
    op, x = Conv(Window(size, strides, dilations, pads), channels), rng.integers(0, 256, (2, *image, channels))
    weights = rng.integers(0, 16, (channels, *size, 1))
    weights.flat[[1, -1]] = 255, 200
    sums = op.reference(x - 127.0, weights.astype(np.float64))
    if dtype == np.float32:
        graph = graph_of(lambda b, x: b.apply(op, x, constant(weights.astype(dtype))), tensor(x.shape))
        return graph, (x - 127).astype(dtype), sums
    before, after = (Storage(np.dtype(dtype), Quantization(scale, 127)) for scale in (1, 64))
    levels = constant(weights.astype(dtype), quantization=Quantization(1, 0))
    graph = graph_of(lambda b, x: b.apply(op, x, levels, storage=after), TensorType(x.shape, before))
    return graph, x.astype(dtype), np.clip(np.rint(sums / 64) + 127, 0, 255)


@pytest.mark.parametrize("target", list(runnable_targets()))
@pytest.mark.parametrize("dtype", [np.float32, np.uint8])
@pytest.mark.parametrize("name", LAYERS)
def test_between_guard_pages(name, dtype, target):
    graph, x, expected = depthwise_case(name, dtype)
    (got,) = Guarded(cpu(target, threads=1), graph).run([x])
    np.testing.assert_array_equal(got, expected)


@pytest.mark.parametrize("target", ["neon", "neon-dot"])
def test_on_arm(target, tmp_path):
    cases = [depthwise_case(name, np.uint8) for name in LAYERS]
    results = run_in_c(tmp_path, target, [(graph, (), [[x]]) for graph, x, _ in cases])
    for (_, _, expected), ((got,),) in zip(cases, results, strict=True):
        np.testing.assert_array_equal(got, expected)


@pytest.mark.parametrize("depth", [1, 2, 4])
def test_a_tile_covers_each_window_once_and_reads_nothing_else(depth):
    windows = [(1, 1), (1, 5), (2, 2), (3, 3), (5, 5), (6, 3), (7, 7), (1, 15), (9, 1)]
    for window, steps, dilation in itertools.product(windows, [(1, 1), (2, 2), (1, 3)], [1, 2]):
        largest = Tile(window, depth, 4, 5, steps, dilation)
        for height, pixels in [(1, 1), (1, 5), (2, 3), (4, 5)]:
            covered = []
            for product in products(largest._replace(height=height, pixels=pixels)):
                assert product.filter in filters(largest)
                covered += [(product.output, *pair) for pair in zip(product.filter, product.taps, strict=True)]
            wanted = [
                ((row, pixel), weight, (row * steps[0] + r, pixel * steps[1] + c * dilation))
                for row, pixel in np.ndindex(height, pixels)
                for weight, (r, c) in enumerate(np.ndindex(window))
            ]
            assert sorted(use for use in covered if use[1] is not None) == wanted
            read, needed = (np.array([tap for _, _, tap in uses]) for uses in (covered, wanted))
            assert read.min() == 0 and (read.max(0) == needed.max(0)).all()
