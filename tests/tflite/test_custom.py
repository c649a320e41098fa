"""Custom operators: MediaPipe's, Arm NN's 3-D pools, and the user's. LiteRT's reference lacks them all."""

import struct

import numpy as np
import pytest
from flatbuffers import flexbuffers

from tests.support.oracles import reference_outputs
from tests.support.tflite_models import Graph, Op, build, fed, result
from tests.tflite.harness import assert_close, load

rng = np.random.default_rng(0)


def floats(*shape):
    return rng.uniform(-1, 1, shape).astype(np.float32)


def run(graph, backend, **options):
    return load(build(graph), backend, **options).run(*graph.arrays)


@pytest.mark.parametrize(
    ("padding", "size", "extents"), [(0, 2, [8, 6]), (0, 3, [8, 6]), (0, 4, [7, 6]), (1, 3, [9, 8])]
)
def test_transposed_convolution_with_bias(padding, size, extents, backend):
    x, weights, bias, shape = fed(floats(1, 4, 6, 3)), floats(2, size, size, 3), floats(2), [1, *extents, 2]
    options = struct.pack("<3i", padding + 1, 1, 2)
    custom = Op("Convolution2DTransposeBias", [x, weights, bias], [result(shape=shape)], options)
    builtin = Op(
        "TRANSPOSE_CONV", [shape, weights, x, bias], [result()], "TransposeConv", padding=padding, strideW=1, strideH=2
    )
    assert_close(*run(Graph(custom), backend), *reference_outputs(build(builtin), x.data))


def test_pooling_with_argmax_and_unpooling(backend):
    x, (top, index, spread) = fed(floats(1, 4, 6, 2)), (result() for _ in range(3))
    options = struct.pack("<10i", 1, 3, 2, 3, 2, 0, 0, 0, 0, 0)
    ops = (
        Op("MaxPoolingWithArgmax2D", [x], [top, index], options),
        Op("MaxUnpooling2D", [top, index], [spread], options),
    )
    got = run(Graph(*ops, outputs=[top, index, spread]), backend)
    blocks = x.data.reshape(1, 2, 2, 2, 3, 2)
    windows = blocks.transpose(0, 1, 3, 5, 2, 4).reshape(1, 2, 2, 2, 6)
    assert_close(got[0], windows.max(-1))
    assert_close(got[1], np.float32(windows.argmax(-1) + 0.1))
    assert_close(got[2], (blocks * (blocks == blocks.max((2, 4), keepdims=True))).reshape(x.shape))


def test_resampler(backend):
    image, points = floats(2, 4, 5, 3), floats(2, 3, 6, 2) * 5 + 2
    across, down = (np.maximum(1 - np.abs(points[..., [i]] - np.arange(n)), 0) for i, n in enumerate((5, 4)))
    want = np.einsum("bijx,bijy,byxc->bijc", across, down, image)
    assert_close(*run(Graph(Op("Resampler", [fed(image), fed(points)], [result()])), backend), np.float32(want))


def test_cropping_by_landmarks(backend):
    """The corners of a tilted rectangle must become those of the crop, and a ramp must be sampled between them."""
    along, across = np.float32([4, 3]), np.float32([-1.5, 2])
    corners = np.float32([2, 1]) + np.float32([[0, 0], [1, 0], [0, 1], [1, 1]]) @ np.stack([along, across])
    landmarks = fed(np.insert(corners, 2, 9, axis=1)[None])
    ramp = fed(np.float32(np.indices((6, 9)).T[None] + 0.5))
    size, (matrix, crop, mapped) = {"output_width": 5, "output_height": 2}, (result() for _ in range(3))
    options = {"left_rotation_idx": 0, "right_rotation_idx": 1, "subset_idxs": [0, 1, 2, 3], "scale_x": 1, "scale_y": 1}
    ops = [
        Op("Landmarks2TransformMatrix", [landmarks], [matrix], flexbuffers.Dumps(options | size)),
        Op("TransformLandmarks", [[[[0.0, 0, 9], [5, 0, 9], [0, 2, 9], [5, 2, 9]]], matrix], [mapped]),
        Op("TransformTensorBilinear", [ramp, matrix], [crop], flexbuffers.Dumps(size)),
    ]
    got = run(Graph(*ops, outputs=[mapped, crop]), backend)
    assert_close(got[0], landmarks.data)
    centres = corners[0] + (np.indices((5, 2)).T + 0.5) / (5, 2) @ np.stack([along, across])
    assert_close(got[1][0], np.float32(centres * (centres[..., :1] <= 5.5)))


@pytest.mark.parametrize(("kind", "reduce"), [("MaxPool3D", np.nanmax), ("AveragePool3D", np.nanmean)])
def test_pool_3d(kind, reduce, backend):
    x = floats(1, 3, 4, 4, 2)
    options = {"data_format": "NDHWC", "padding": "SAME", "ksize": [1, 2, 2, 1, 1], "strides": [1, 2, 2, 1, 1]}
    padded = np.pad(x, [(0, 0), (0, 1), (0, 0), (0, 0), (0, 0)], constant_values=np.nan)
    want = reduce(padded.reshape(1, 2, 2, 2, 2, 4, 2), axis=(2, 4))
    assert_close(*run(Graph(Op(kind, [fed(x)], [result()], flexbuffers.Dumps(options))), backend), want)


def test_a_users_function_gets_arrays_and_options(backend):
    x, y, z = fed(floats(2, 3)), result(shape=[2, 3]), result()
    graph = Graph(Op("Scale", [x, None], [y], flexbuffers.Dumps({"by": 3.0, "axes": [0]})), Op("NEG", [y], [z]))

    def scale(x, absent, *, by, axes):
        assert absent is None and axes == [0]
        return x * by

    assert_close(*run(graph, backend, on_host=True, custom_ops={"Scale": scale}), -3 * x.data)


def test_a_users_function_with_raw_options_and_no_stored_shape():
    x, y = fed([3, 1, 2]), result(np.int32)
    graph = Graph(Op("Repeat", [x], [y], b"\x02\0\0\0"), Op("NEG", [y], [result(np.int32)]))
    (got,) = run(graph, "CpuRef", custom_ops={"Repeat": lambda x, options: x.repeat(options[0])})
    assert got.tolist() == [-3, -3, -1, -1, -2, -2]
