"""Kinds of fault that other engines have had."""

import numpy as np
import pytest

import ulna
from tests.support.tflite_models import Graph, Op, build, const, fed, like, result
from tests.tflite.cases_detection import post_process
from tests.tflite.harness import assert_agrees, assert_close, load

rng = np.random.default_rng(0)
SAME, VALID = 0, 1
UNIT_STRIDES = {"strideH": 1, "strideW": 1}


def floats(*shape):
    return rng.uniform(-1, 1, shape).astype(np.float32)


def int8s(*shape):
    return rng.integers(-127, 128, shape).astype(np.int8)


def agrees(backend, *ops, **ports):
    graph = Graph(*ops, **ports)
    return assert_agrees(build(graph), [graph.arrays], backend)


def test_transposed_convolution_with_a_larger_output_than_is_natural(backend):
    inputs = [[1, 6, 6, 1], floats(1, 3, 3, 1), fed(floats(1, 2, 2, 1)), floats(1)]
    model = agrees(
        backend, Op("TRANSPOSE_CONV", inputs, [result()], "TransposeConv", padding=VALID, strideH=2, strideW=2)
    )
    assert model.outputs[0].shape == (1, 6, 6, 1)


def test_depthwise_scales_lie_along_the_last_axis(backend):
    scales = np.float32([1e-4, 1e-2, 1e-3, 1e-2])
    inputs = [
        fed(int8s(1, 4, 4, 4), 0.1, 3),
        const(int8s(1, 3, 3, 4), scales, axis=3),
        const([9, -9, 99, 0], 0.1 * scales),
    ]
    output = result(np.int8, 0.2, -7)
    agrees(backend, Op("DEPTHWISE_CONV_2D", inputs, [output], "DepthwiseConv2D", depthMultiplier=1, **UNIT_STRIDES))


def test_depth_multiplier(backend):
    inputs = [fed(floats(1, 4, 4, 2)), floats(1, 3, 3, 6), floats(6)]
    agrees(backend, Op("DEPTHWISE_CONV_2D", inputs, [result()], "DepthwiseConv2D", depthMultiplier=3, **UNIT_STRIDES))


def test_groups_are_implied_by_shapes(backend):
    inputs = [fed(floats(1, 4, 4, 4)), floats(4, 3, 3, 2), floats(4)]
    agrees(backend, Op("CONV_2D", inputs, [result()], "Conv2D", **UNIT_STRIDES))


@pytest.mark.parametrize("order", [1, -1])
def test_every_binary_operator_broadcasts_a_scalar(order, backend):
    operands = [fed(floats(1, 2, 2, 3) + 2), fed(2.25)][::order]
    numbers = ["ADD", "SUB", "MUL", "DIV", "POW", "MAXIMUM", "MINIMUM", "FLOOR_DIV", "FLOOR_MOD", "SQUARED_DIFFERENCE"]
    flags = ["EQUAL", "NOT_EQUAL", "GREATER", "GREATER_EQUAL", "LESS", "LESS_EQUAL"]
    ops = [Op(kind, operands, [result(bool if kind in flags else np.float32)]) for kind in numbers + flags]
    agrees(backend, *ops, outputs=[op.outputs[0] for op in ops])


def test_weights_computed_from_constants(backend):
    weights = result(shape=(4, 3, 3, 2))
    widen = Op("DEQUANTIZE", [floats(4, 3, 3, 2).astype(np.float16)], [weights])
    convolve = Op("CONV_2D", [fed(floats(1, 4, 4, 2)), weights, floats(4)], [result()], "Conv2D", **UNIT_STRIDES)
    agrees(backend, widen, convolve)


def test_free_batch(backend):
    x, y = fed(floats(1, 4), shapeSignature=[-1, 4]), result(shape=(1, 2), shapeSignature=[-1, 2])
    data = build(Op("FULLY_CONNECTED", [x, floats(2, 4), floats(2)], [y], "FullyConnected"))
    model = assert_agrees(data, [[floats(batch, 4)] for batch in (1, 3, 1)], backend)
    assert (model.inputs[0].shape, model.outputs[0].shape) == ((None, 4), (None, 2))


def test_free_image_size_with_shape_arithmetic(backend):
    x = fed(floats(1, 1, 1, 2), shapeSignature=[-1, -1, -1, 2])
    shape, size, doubled = (result(np.int32, shape=[n]) for n in (4, 2, 2))
    ops = [
        Op("SHAPE", [x], [shape], "Shape", outType=2),
        Op("SLICE", [shape, [1], [2]], [size]),
        Op("MUL", [size, 2], [doubled], "Mul"),
        Op("RESIZE_BILINEAR", [x, doubled], [result()], "ResizeBilinear"),
    ]
    assert_agrees(build(Graph(*ops)), [[floats(1, 3, 4, 2)], [floats(2, 5, 1, 2)]], backend)
    assert load(build(Graph(*ops)), backend, shapes=[(1, 3, 4, 2)]).outputs[0].shape == (1, 6, 8, 2)


def test_layers_after_one_whose_size_depends_on_the_data(backend):
    x, mask, places, kept = fed(floats(6)), result(bool), result(np.int64), result()
    ops = Op("GREATER", [x, 0.0], [mask]), Op("WHERE", [mask], [places]), Op("GATHER_ND", [x, places], [kept])
    model = load(build(Graph(*ops, Op("NEG", [kept], [result()]))), backend, on_host=True)
    for array in (floats(6), -np.ones(6, np.float32), floats(6)):
        assert_close(model.run(array)[0], -array[array > 0])


def test_ranks_other_than_the_usual(backend):
    agrees(backend, Op("SPACE_TO_BATCH_ND", [fed(floats(1, 6, 2)), [2], [[0, 0]]], [result()]))
    inputs = [fed(floats(1, 3, 4)), floats(5, 4), None]
    model = agrees(backend, Op("FULLY_CONNECTED", inputs, [result()], "FullyConnected", keepNumDims=True))
    assert model.outputs[0].shape == (1, 3, 5)


def detector(scores, anchors, **options):
    encodings = fed(np.zeros((1, len(anchors), 4), np.float32))
    return Graph(post_process(encodings, fed(np.float32([scores])), np.float32(anchors), num_classes=2, **options))


def test_outputs_with_no_stored_shape(backend):
    model = load(build(detector([[0.5, 0.1]], [[1, 1, 1, 1]], max_detections=3)), backend)
    assert [spec.shape for spec in model.outputs] == [(1, 3, 4), (1, 3), (1, 3), (1,)]


@pytest.mark.parametrize("regular", [False, True])
def test_the_lower_index_wins_a_tie_in_detection(regular, backend):
    anchors = [[0, 0, 1, 1], [5, 5, 1, 1], [0, 0.1, 1, 1], [9, 9, 1, 1]]
    graph = detector([[0.5, 0.5]] * 4, anchors, max_detections=3, use_regular_nms=regular)
    boxes, classes, _, _ = assert_agrees(build(graph), [graph.arrays], backend).run(*graph.arrays)
    assert boxes[0, :, 3].tolist() == [0.5, 5.5, 9.5] and not classes.any()


def test_resize_attributes_are_not_ignored(backend):
    x, results = fed(np.float32([[0, 1], [2, 3]]).reshape(1, 2, 2, 1)), set()
    for options in ({}, {"alignCorners": True}, {"halfPixelCenters": True}):
        model = agrees(backend, Op("RESIZE_BILINEAR", [x, [5, 5]], [result()], "ResizeBilinear", **options))
        results.add(model.run(x.data)[0].tobytes())
    assert len(results) == 3


def test_output_order(backend):
    x, (b, c, a) = fed(floats(2)), (result(name=name) for name in "bca")
    graph = Graph(*(Op("ADD", [x, n], [y], "Add") for n, y in ((1.0, a), (2.0, b), (3.0, c))), outputs=[b, c, a])
    data = build(graph, signatures={"serve": (graph, {"x": x}, {"third": c, "first": a, "second": b})})
    model = assert_agrees(data, [[x.data]], backend)
    assert [spec.name for spec in model.outputs] == ["b", "c", "a"]
    outputs = model.signatures["serve"].run({"x": x.data})
    for place, (name, n) in enumerate((("third", 3), ("first", 1), ("second", 2))):
        assert_close(outputs[name], x.data + n)
        assert_close(outputs[place], x.data + n)


def test_small_int8_convolution(backend):
    inputs = [fed(int8s(2, 2, 4, 1), 0.5, -1), const(int8s(3, 2, 2, 1), [0.01] * 3), const([2, 4, 6], [0.005] * 3)]
    agrees(backend, Op("CONV_2D", inputs, [result(np.int8, 1.0, -1)], "Conv2D", padding=VALID, strideH=2, strideW=2))


@pytest.mark.parametrize("kind", ["AVERAGE_POOL_2D", "MAX_POOL_2D"])
def test_explicit_padding_counts_in_a_pool(kind, backend):
    padded = result()
    pad = Op("PAD", [fed(-np.ones((1, 3, 3, 1), np.float32)), [[0, 0], [1, 1], [1, 1], [0, 0]]], [padded])
    window = {"filterHeight": 3, "filterWidth": 3, **UNIT_STRIDES}
    agrees(backend, pad, Op(kind, [padded], [result()], "Pool2D", padding=VALID, **window))


def test_results_outlive_their_inputs(backend):
    x, y = fed(floats(8)), result()
    model, array = load(build(Graph(Op("RELU", [x], [y]), outputs=[x, y])), backend), x.data.copy()
    first = model.run(array)
    array[:] = 9
    model.run(array)
    assert_close(first[0], x.data)
    assert_close(first[1], np.maximum(x.data, 0))


def test_int16_sums_that_overflow_int32(backend):
    x, weights = fed(np.full((1, 4608), 32000, np.int16), 1e-3), const(np.full((2, 4608), 127, np.int8), 1e-2)
    op = Op(
        "FULLY_CONNECTED", [x, weights, const(np.int64([0, 2**33]), 1e-5)], [result(np.int16, 10.0)], "FullyConnected"
    )
    assert agrees(backend, op).run(x.data)[0].tolist() == [[18727, 27317]]


def test_an_extreme_output_scale_saturates(backend):
    x = fed(np.int8([[5, 0], [-5, 0], [0, 0]]), 0.1)
    op = Op("FULLY_CONNECTED", [x, const(np.int8([[1, 1]]), 0.1), None], [result(np.int8, 1e-35)], "FullyConnected")
    assert load(build(op), backend).run(x.data)[0].tolist() == [[127], [-128], [0]]


def test_a_channel_of_zeros_may_have_no_scale(backend):
    x, weights = fed(np.int8([[10, 20]]), 0.5), const(np.int8([[1, 2], [0, 0]]), [0.5, 0])
    op = Op("FULLY_CONNECTED", [x, weights, const([2, 0], [0.25, 0])], [result(np.int8, 1.0, 3)], "FullyConnected")
    assert load(build(op), backend).run(x.data)[0].tolist() == [[16, 3]]


def test_misaligned_constants(backend):
    x, addend = fed(np.int64([1, 2, 3])), np.int64([2**40, 5, -7])
    data = build(Op("ADD", [x, addend], [like(x)], "Add"))
    shifted = (int.from_bytes(data[:4], "little") + 4).to_bytes(4, "little") + b"TFL3" + bytes(4) + data[8:]
    assert {blob.index(addend.tobytes()) % 8 for blob in (data, shifted)} == {0, 4}
    for blob in (data, shifted):
        assert_close(load(blob, backend).run(x.data)[0], x.data + addend)


@pytest.mark.parametrize(
    "op",
    [
        Op("GATHER", [floats(3), fed([3])], [result()], "Gather"),
        Op("GATHER_ND", [floats(3, 2), fed([[0, 2]])], [result()]),
        Op("SCATTER_ND", [fed([[4]]), fed([1.0]), [4]], [result()]),
        Op("SLICE", [fed(floats(4)), fed([3]), [2]], [result()]),
        Op("DIV", [fed([4]), fed([0])], [result(np.int32)], "Div"),
    ],
    ids=lambda op: op.kind,
)
def test_bad_values_stop_the_run(op, backend):
    with pytest.raises(ulna.RunError, match=r"out of range|division by zero"):
        load(build(op), backend).run(*Graph(op).arrays)


@pytest.mark.parametrize(
    "op",
    [
        Op("RANGE", [0.0, np.complex64(3), 1.0], [result()]),
        Op("BUCKETIZE", [np.complex64([1])], [result(np.int32)], "Bucketize", boundaries=[0.0]),
    ],
    ids=lambda op: op.kind,
)
def test_a_complex_number_never_passes_for_a_real_one(op):
    with pytest.raises(ulna.ModelError, match="complex"):
        load(build(op))
