"""The fast paths of what lies between convolutions, at edge sizes and between guard pages. All are exact."""

import numpy as np
import pytest

from tests.cpu.emulation import HERE
from tests.cpu.guards import Guarded
from tests.cpu.harness import NATIVE, cpu
from tests.support.graphs import graph_of, random_array, tensor
from ulna.ops import ArgReduce, Conv, NonMaxSuppression, Pool, Resize, Window, constant, evaluate

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


@pytest.fixture(params=[name for name in HERE if name in ("generic", "avx2", NATIVE)])
def check(request):
    def check(function, *types):
        graph, rng = graph_of(function, *types), np.random.default_rng(0)
        inputs = [random_array(kind, rng) for kind in types]
        for x in inputs:
            if x.dtype.kind == "f":
                x[...] = np.rint(x * 4)  # for ties, and for sums that don't round
                x.flat[rng.integers(x.size, size=9)] = [np.nan, np.inf, -np.inf] * 3
        for got, want in zip(Guarded(cpu(request.param), graph).run(inputs), evaluate(graph, inputs), strict=True):
            np.testing.assert_array_equal(got, want, strict=True)

    return check


def image(shape, dtype):
    return tensor(shape, dtype) if dtype == np.float32 else tensor(shape, dtype, 0.037, 3)


@pytest.mark.parametrize(
    ("dtype", "pixels", "classes"),
    [(np.uint8, 65, 21), (np.int8, 17, 5), (np.int8, 16, 256), (np.int16, 33, 9), (np.float32, 70, 19)],
)
def test_the_best_class_of_each_pixel(check, dtype, pixels, classes):
    check(lambda b, x: [b.apply(ArgReduce(kind, 1), x) for kind in ("max", "min")], image([pixels, classes], dtype))


def test_the_best_class_in_rows_of_few_pixels(check):
    check(lambda b, x: b.apply(ArgReduce("max", 2), b.slice(x, 1, range(3))), image([9, 4, 17], np.uint8))


@pytest.mark.parametrize(("dtype", "channels"), [(np.uint8, 3), (np.int8, 24), (np.float32, 7), (np.float32, 65)])
def test_small_and_large_max_pools(check, dtype, channels):
    windows = [Window((2, 2), (2, 2), (1, 1), ((0, 1), (0, 0))), Window((5, 9), (1, 1), (2, 1), ((2, 2), (4, 3)))]
    check(lambda b, x: [b.apply(Pool("max", window), x) for window in windows], image([2, 7, 11, channels], dtype))


@pytest.mark.parametrize(("dtype", "channels"), [(np.int8, 64), (np.float32, 16), (np.float32, 3)])
def test_nearest_neighbours(check, dtype, channels):
    check(
        lambda b, x: b.apply(Resize((2, 7, 8, channels), "floor", "asymmetric"), x), image([2, 3, 4, channels], dtype)
    )


def test_interpolated_levels_break_ties_to_even(check):
    doubling = Resize((1, 10, 12, 21), "linear", "half_pixel")
    check(lambda b, x: b.apply(doubling, x, storage=x.storage), image([1, 5, 6, 21], np.uint8))


@pytest.mark.parametrize(("channels", "extra"), [(1, 2), (24, 4), (8, 57)])
def test_a_residual_with_too_few_channels(check, channels, extra):
    filters = constant(np.arange(channels + extra).reshape(-1, 1, 1, 1) % 5 + 1, np.float32)

    def blocks(b, x, y):
        wide = b.apply(Conv(Window((1, 1), (1, 1), (1, 1), ((0, 0), (0, 0)))), y, filters)
        pads = [(0, 0), (0, 0), (0, 0), (0, extra)]
        return b.add(wide, b.pad(b.map("neg", x), pads)), b.add(b.pad(x, pads, fill=2), y)

    check(blocks, tensor([1, 3, 5, channels]), tensor([1, 3, 5, 1]))


@pytest.mark.parametrize("channels", [1, 24])
def test_activations_after_depth_to_space(check, channels):
    def upsampled(b, x):
        y = b.reshape(b.transpose(x, [0, 1, 3, 2, 4, 5]), [1, 6, 34, channels])
        return b.mul(b.clamp(y, 0, 6), 2)

    check(upsampled, tensor([1, 3, 17, 2, 2, channels]))


@pytest.mark.parametrize("mode", ["reflect", "symmetric", "edge"])
def test_short_borders_of_copies(check, mode):
    check(lambda b, x: b.pad(b.map("neg", x), [(0, 0), (2, 1), (0, 3), (1, 0)], mode), tensor([2, 8, 13, 5]))


@pytest.mark.parametrize(("boxes", "min_score"), [(3, 1), (64, -np.inf), (301, 0)])
def test_suppression_among_ties_and_special_scores(check, boxes, min_score):
    def picks(b, corners, scores):
        op = NonMaxSuppression(40, min_score, 0.3)
        return b.apply(op, b.concat([corners, b.add(corners, 5)], 1), scores)

    check(picks, tensor([boxes, 2]), tensor([7, boxes]))


@pytest.mark.parametrize(("dtype", "stride"), [(np.uint8, 5), (np.float32, 7)])
def test_the_maximum_of_a_few_channels(check, dtype, stride):
    check(lambda b, x: b.reduce("max", x, [1]), image([67, stride], dtype))


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.float32])
def test_many_short_copies(check, dtype):
    def joined(b, *parts):
        whole = b.concat(parts, 0)
        return [b.slice(whole, 0, range(start, start + 70)) for start in range(9)]

    check(joined, *(image([size], dtype) for size in (9, 15, 16, 17, 31, 63, 64, 65, 128, 129)))
