"""Convolutions whose batch, height, width or length is free: one plan, or a few, for all sizes."""

import numpy as np
import pytest

from tests.support.free_shapes import check_shapes, free_model
from ulna.formats.onnx.operators.windows import max_pool
from ulna.ir import Quantization, Storage
from ulna.ops import Conv, Pool, TransposedConv, Window, constant, same_pads

CHANNELS = 40
IMAGES = [(1, 4, 4), (1, 8, 9), (2, 13, 8), (3, 11, 30), (1, 33, 17), (2, 24, 24), (1, 70, 61), (2, 9, 47)]
LENGTHS = [24, 25, 29, 47, 48, 97, 130, 500, 3001]


def filters(outputs, *shape):
    weights = np.random.default_rng(shape).standard_normal((outputs, *shape)) / np.prod(shape) ** 0.5
    return weights.astype(np.float32)


def same(x, size, stride=1, dilation=1):
    strides, dilations = (stride,) * len(size), (dilation,) * len(size)
    spans = [(n - 1) * dilation + 1 for n in size]
    return Window(size, strides, dilations, same_pads(x.shape[1:-1], spans, strides))


def convolved(b, x, outputs, size, **options):
    return b.apply(Conv(same(x, size, **options)), x, constant(filters(outputs, *size, x.shape[-1])))


def kernels_of(loaded, shape):
    return {step.kernel for step in loaded.profile(np.ones(shape, np.float32)).steps}


def with_outliers(rng, specs, shapes):
    """Windows of zeros send their tiles to the direct sum."""
    x = rng.standard_normal(shapes[0]).astype(np.float32)
    x[:, 2:7] = 0
    return [x]


@pytest.mark.parametrize("threads", [1, 3])
def test_winograd_takes_any_image_and_batch(threads):
    source = free_model(lambda b, x: b.add(convolved(b, x, CHANNELS, (3, 3)), x), [(None, None, None, CHANNELS)])
    shapes = [[(*image, CHANNELS)] for image in IMAGES]
    loaded = check_shapes(source, shapes, most_plans=4, inputs=with_outliers, threads=threads)
    assert "winogradinput" in kernels_of(loaded, (1, 70, 61, CHANNELS))


@pytest.mark.parametrize(("taps", "dilation"), [(3, 1), (5, 3), (7, 12)])
def test_winograd_takes_any_length(taps, dilation):
    source = free_model(lambda b, x: convolved(b, x, 64, (taps,), dilation=dilation), [(1, None, 64)])
    loaded = check_shapes(source, [[(1, n, 64)] for n in LENGTHS], most_plans=1, inputs=with_outliers)
    assert "winogradinput" in kernels_of(loaded, (1, 500, 64))


def test_winograd_on_integers_takes_any_image():
    storage, levels = Storage(np.dtype(np.int8), Quantization(1 / 32, 3)), filters(64, 3, 3, 64) * 400
    weights = constant(levels.astype(np.int8), quantization=Quantization(1 / 400, 0))

    def build(b, x):
        return b.apply(Conv(same(x, (3, 3))), b.convert(x, storage), weights, storage=storage)

    on_generic = {"CpuAcc": {"target": "generic"}}  # which has no 8-bit dot product
    source, shapes = free_model(build, [(1, None, None, 64)]), [[(1, *image[1:], 64)] for image in IMAGES[:5]]
    loaded = check_shapes(source, shapes, most_plans=1, tolerance=1 / 32, backend_options=on_generic)
    assert "winogradinput" in kernels_of(loaded, (1, 33, 17, 64))


def test_images_smaller_than_a_tile_have_plans_of_their_own():
    source = free_model(lambda b, x: convolved(b, x, CHANNELS, (3, 3)), [(1, None, None, CHANNELS)])
    sides = [(1, 1), (2, 3), (3, 2), (3, 20), (20, 3), (4, 5), (9, 8)]
    check_shapes(source, [[(1, *pair, CHANNELS)] for pair in sides], most_plans=5)


@pytest.mark.parametrize(
    ("size", "channels", "images"),
    [((3,), 384, [(2,), (47,), (2048,)]), ((3, 3), 192, [(4, 4), (10, 19), (12, 16)])],
)
def test_large_filters_have_two_classes_of_size(size, channels, images):
    source = free_model(lambda b, x: convolved(b, x, channels, size), [(1, *[None] * len(size), channels)])
    check_shapes(source, [[(1, *image, channels)] for image in images], most_plans=2)


@pytest.mark.parametrize(("size", "stride"), [((3, 3), 2), ((5, 4), 3), ((2, 2), 2)])
def test_same_padding_needs_no_plan_for_each_remainder(size, stride):
    def build(b, x):
        y = b.add(convolved(b, x, 8, size, stride=stride), convolved(b, x, 8, (1, 1), stride=stride))
        y = b.apply(Conv(same(y, size, stride), 8), y, constant(filters(8, *size, 1)))
        return b.apply(Pool("max", same(y, (3, 3), 2)), y)

    sides = [(n, 3 * n % 17 + 30) for n in range(30, 48)]
    check_shapes(free_model(build, [(1, None, None, 4)]), [[(1, *pair, 4)] for pair in sides], most_plans=1)


def test_a_pool_that_rounds_up_needs_no_plan_for_each_remainder():
    source = free_model(
        lambda b, x: max_pool(b, x, ceil_mode=True, kernel_shape=(3, 2), strides=(2, 3), outputs=1)[0],
        [(1, 4, None, None)],
    )
    check_shapes(source, [[(1, 4, n, 3 * n % 17 + 9)] for n in range(9, 21)], most_plans=1)


@pytest.mark.parametrize(
    ("size", "strides", "dilations", "pads"),
    [
        ((3, 3), (2, 2), (1, 1), ((1, 0), (1, 1))),
        ((2, 2), (2, 2), (1, 1), ((0, 0), (0, 0))),
        ((4, 5), (2, 3), (1, 1), ((1, 1), (4, -2))),
        ((1, 3), (2, 2), (1, 2), ((0, -1), (-1, 3))),
    ],
)
def test_a_transposed_convolution_takes_any_image(size, strides, dilations, pads):
    op, constants = TransposedConv(Window(size, strides, dilations, pads)), [filters(8, *size, 4), filters(1, 8)[0]]
    source = free_model(lambda b, x: b.apply(op, x, *map(constant, constants)), [(None, None, None, 4)])
    check_shapes(source, [[(*image, 4)] for image in IMAGES], most_plans=3)  # by the batch


def test_pruned_layers_check_inputs_of_any_size():
    weights, bias = filters(32, 1, 1, 8), np.ones(32, np.float32)
    weights[8:] = 0

    def build(b, x):
        op = Conv(same(x, (1, 1)))
        y = b.map("tanh", b.apply(op, x, constant(weights), constant(bias)))
        return b.apply(op, y, constant(filters(32, 1, 1, 32)), constant(bias))

    def sometimes_infinite(rng, specs, shapes):
        x = rng.standard_normal(shapes[0]).astype(np.float32)
        x[0, 1, 1, 0] = np.inf if x.shape[1] % 2 else 1
        return [x]

    shapes = [[(*image, 8)] for image in IMAGES]
    check_shapes(free_model(build, [(None, None, None, 8)]), shapes, most_plans=3, inputs=sometimes_infinite)


@pytest.mark.parametrize("size", [(1, 1), (3, 3)])
def test_the_direct_sum_takes_images_whose_tables_are_periodic(size):
    source = free_model(lambda b, x: convolved(b, x, 8, size), [(1, None, None, 3)])
    sides = [(32, 32), (33, 37), (150, 7), (2, 700), (97, 101), (256, 28)]
    check_shapes(source, [[(1, *pair, 3)] for pair in sides], most_plans=2)
