"""An output depends only on its own window, whichever method computes it."""

import numpy as np
import pytest

from tests.cpu.harness import BOTH_ENDS, cpu
from tests.support.graphs import graph_of, tensor
from ulna.ops import Conv, TransposedConv, Window, constant

CHANNELS = 40
"""Enough for Winograd's method to pay on any target, and not a whole number of wide registers."""


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape).astype(np.float32)


def centred(size, dilation=1):
    pads = tuple((n // 2 * dilation,) * 2 for n in size)
    return Conv(Window(size, (1,) * len(size), (dilation,) * len(size), pads))


def filters_for(op):
    filters = normal(CHANNELS, *op.window.size, CHANNELS)
    return filters / np.float32(filters[0].size ** 0.5)


def compiled(op, shape, *constants, **options):
    graph = graph_of(lambda b, x: b.apply(op, x, *map(constant, constants)), tensor(shape))
    return cpu(**options).compile(graph)


def run(op, x, *constants, **options):
    return compiled(op, x.shape, *constants, **options).run([x])[0]


def in_float64(op, *operands):
    with np.errstate(invalid="ignore"):
        return op.reference(*(array.astype(np.float64) for array in operands))


def uses_winograd(executable, x):
    return any(step.kernel.startswith("winograd") for step in executable.profile([x])[1])


LAYERS = {
    "3x3": (centred((3, 3)), (1, 30, 27, CHANNELS)),
    "dilated": (centred((3, 3), 2), (2, 27, 34, CHANNELS)),
    "5x5": (centred((5, 5)), (1, 29, 30, CHANNELS)),
    "sequence": (centred((5,), 3), (1, 500, CHANNELS)),
}


@pytest.mark.parametrize("target", BOTH_ENDS)
@pytest.mark.parametrize("layer", LAYERS)
def test_outliers_and_zeros_reach_only_the_windows_that_hold_them(layer, target):
    op, shape = LAYERS[layer]
    filters, bias, rng = filters_for(op), normal(CHANNELS), np.random.default_rng(0)
    executable = compiled(op, shape, filters, bias, target=target)
    assert uses_winograd(executable, normal(*shape))
    is_outlier, clean = rng.random(shape[:-1]) < 0.006, in_float64(op, normal(*shape), filters, bias)
    is_clear = in_float64(op, is_outlier[..., None], np.ones((1, *op.window.size, 1)))[..., 0] == 0
    for outlier in (30, 1e3, 65535, -1e9, 1e30, np.finfo(np.float32).min, np.inf, np.nan):
        for channels in (slice(None), -1):
            x = normal(*shape)
            x[is_outlier, channels] = outlier
            (got,) = executable.run([x])
            np.testing.assert_allclose(got[is_clear], clean[is_clear], atol=1e-4)
        if not np.isfinite(outlier):
            np.testing.assert_array_equal(got[~is_clear], in_float64(op, x, filters, bias)[~is_clear])

    x = normal(*shape)
    x[:, 5:23, ...] = 0
    is_empty = in_float64(op, np.abs(x), np.abs(filters)) == 0
    assert is_empty.any()
    np.testing.assert_array_equal(executable.run([x])[0][is_empty], np.broadcast_to(bias, shape)[is_empty])


def test_a_loud_channel_hides_no_outlier_in_a_quiet_one():
    op, shape = LAYERS["3x3"]
    x, filters = normal(*shape), filters_for(op)
    x[..., 0] *= 1e6
    filters[..., 0] /= 1e6
    x[0, 9, 9, 1] = 65535
    error = np.abs(run(op, x, filters) - in_float64(op, x, filters))
    error[0, 8:11, 8:11] = 0
    assert error.max() < 1e-4


def test_half_precision_keeps_an_outlier_in_its_windows():
    op, shape = LAYERS["3x3"]
    x, filters = normal(*shape), filters_for(op)
    x[0, 9, 9], x[0, 20, 20] = 100, np.nan
    error = np.abs(run(op, x, filters, precision="bf16") - in_float64(op, x, filters))
    error[0, 8:11, 8:11] = error[0, 19:22, 19:22] = 0
    assert error.max() < 0.05


@pytest.mark.parametrize("pads", [(16, 0), (16, 16), (0, 0)], ids=["causal", "trimmed later", "streaming"])
def test_a_causal_convolution_is_blind_to_its_future(pads):
    op, x = Conv(Window((3,), (1,), (8,), (pads,))), normal(1, 512, CHANNELS)
    executable, changed, past = compiled(op, x.shape, filters_for(op)), x.copy(), 302 + pads[0] - 16
    changed[:, 302:] *= -1
    np.testing.assert_array_equal(executable.run([x])[0][:, :past], executable.run([changed])[0][:, :past])


@pytest.mark.parametrize("kind", [Conv, TransposedConv])
def test_two_taps_that_are_trimmed_later_are_blind_to_their_future(kind):
    op = Conv(Window((2,), (1,), (1,), ((1, 1),))) if kind is Conv else kind(Window((8,), (4,), (1,), ((0, 0),)))
    x, changed = normal(1, 512, 128), normal(1, 512, 128)
    filters, past = normal(256, *op.window.size, 128), 301 * op.window.strides[0]
    changed[:, 301:] *= -1
    np.testing.assert_array_equal(run(op, x, filters)[:, :past], run(op, changed, filters)[:, :past])


def test_a_centred_upsampler_takes_winograds_method():
    op, x, filters = TransposedConv(Window((8,), (4,), (1,), ((2, 2),))), normal(1, 512, 128), normal(64, 8, 128) / 16
    executable = compiled(op, x.shape, filters)
    assert uses_winograd(executable, x)
    np.testing.assert_allclose(executable.run([x])[0], in_float64(op, x, filters), atol=1e-4)


def test_a_streaming_spectrogram_layer_is_blind_to_its_future():
    op, shape = Conv(Window((3, 3), (1, 1), (1, 1), ((0, 0), (1, 1)))), LAYERS["3x3"][1]
    x, changed, filters = normal(*shape), normal(*shape), filters_for(op)
    changed[:, 11:] *= -1
    np.testing.assert_array_equal(run(op, x, filters)[:, :9], run(op, changed, filters)[:, :9])


def test_a_masked_filter_is_blind_to_what_it_masks():
    op, shape = LAYERS["3x3"]
    x, changed, filters = normal(*shape), normal(*shape), filters_for(op)
    filters[:, 2] = 0
    changed[:, 10:] *= -1
    np.testing.assert_array_equal(run(op, x, filters)[:, :10], run(op, changed, filters)[:, :10])


@pytest.mark.parametrize("weight", [1, 0.25])
def test_round_weights_count_a_mask_exactly(weight):
    op, shape = LAYERS["3x3"]
    mask, filters = (normal(*shape) > 0).astype(np.float32), filters_for(op)
    filters[3] = weight
    np.testing.assert_array_equal(run(op, mask, filters)[..., 3], in_float64(op, mask, filters)[..., 3])


@pytest.mark.parametrize(
    ("shape", "dilation"), [((1, 30, 50, 16), 5), ((3, 61, 45, 20), 1), ((1, 14, 14, 128), 1), ((1, 9, 9, 64), 1)]
)
def test_threads_and_batches_change_no_bit(shape, dilation):
    op, x = centred((3, 3), dilation), normal(*shape)
    filters = normal(shape[-1], 3, 3, shape[-1])
    x[:, 4, 4] = 1e6
    alone = np.concatenate([run(op, image[None], filters, threads=1) for image in x])
    for threads in (2, 3, 7):
        executable = compiled(op, shape, filters, threads=threads)
        assert uses_winograd(executable, x)
        assert {executable.run([x])[0].tobytes() for _ in range(20)} == {alone.tobytes()}


def test_an_infinity_at_the_end_of_an_odd_run_stays_one():
    op, x = Conv(Window((3, 3), (2, 2), (1, 1), ((0, 0),) * 2)), normal(1, 21, 21, 3)
    filters = normal(8, 3, 3, 3)
    x[0, 5, 6, 2] = x[0, 9, 13, 0] = np.inf
    np.testing.assert_allclose(run(op, x, filters), in_float64(op, x, filters), atol=1e-4)


def test_the_number_of_steps_does_not_grow_with_the_image():
    op = centred((3, 3))
    images = [normal(1, side, side, CHANNELS) for side in (32, 200)]
    small, large = (compiled(op, x.shape, filters_for(op)).profile([x])[1] for x in images)
    assert len(small) == len(large)


@pytest.mark.parametrize(
    ("size", "strides", "dilations", "pads", "groups"),
    [
        ((3, 3), (2, 2), (1, 1), ((1, 0), (1, 1)), 1),
        ((2, 2), (2, 2), (1, 1), ((0, 0), (0, 0)), 1),
        ((4, 5), (2, 3), (1, 1), ((1, 1), (4, -2)), 2),
        ((3, 3), (1, 2), (2, 2), ((0, 0), (-1, 3)), 1),
        ((1, 2), (2, 3), (1, 1), ((0, -1), (0, 0)), 4),
        ((5,), (3,), (2,), ((7, 1),), 1),
        ((2, 3, 3), (2, 2, 1), (3, 1, 1), ((0, 0), (1, 1), (1, 1)), 1),
    ],
)
@pytest.mark.parametrize("has_bias", [False, True])
def test_a_transposed_convolution_spreads_a_nan_only_under_its_taps(size, strides, dilations, pads, groups, has_bias):
    op, x = TransposedConv(Window(size, strides, dilations, pads), groups), normal(2, *[7] * len(size), 4)
    constants = [normal(8, *size, 4 // groups), normal(8)][: 1 + has_bias]
    x[0, 3, ..., 0], x[1, ..., 4, 1] = np.nan, np.inf
    np.testing.assert_allclose(run(op, x, *constants), in_float64(op, x, *constants), atol=1e-5)
