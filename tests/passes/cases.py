"""For each rule, small graphs that need it, with the ops that must be left once all passes have run."""

import math
from typing import NamedTuple

import numpy as np

from tests.support.graphs import tensor
from ulna.ir import Quantization
from ulna.ops import (
    AsComplex,
    AsPairs,
    Conv,
    Pool,
    Resize,
    Rotary,
    Softmax,
    Standardize,
    TransposedConv,
    Window,
    constant,
)
from ulna.ops.compose.casting import explicit_cast
from ulna.ops.dynamic_quantization import QuantizeBy

F32 = tensor([]).storage
Q1, Q2, Q3 = (tensor([], np.int8, scale, zero).storage for scale, zero in [(0.03, 5), (0.11, -7), (6 / 255, -128)])
IMAGE, PLANES, ROWS = tensor([1, 6, 6, 4]), tensor([1, 4, 6, 6]), tensor([2, 5, 8])
INT8_IMAGE, RAW_IMAGE = tensor([1, 6, 6, 4], np.int8, 0.03, 5), tensor([1, 6, 6, 4], np.int8)
AROUND = [(0, 0), (1, 1), (1, 1), (0, 0)]


class Case(NamedTuple):
    name: str
    rule: str | None
    function: object
    types: tuple
    left: list


CASES = []


def case(rule, left, *types):
    """`rule` is None for a graph that looks like a match, and must be left alone."""

    def register(function):
        CASES.append(Case(function.__name__, rule, function, types, left.split()))
        return function

    return register


def weights(*shape):
    return constant(np.random.default_rng(shape).standard_normal(shape) / 3, np.float32)


def window(size=3, stride=1, pad=0):
    return Window((size, size), (stride, stride), (1, 1), ((pad, pad), (pad, pad)))


def conv(b, x, outputs=4, size=3, pad=1, stride=1):
    filters = weights(outputs, size, size, x.shape[-1])
    if x.quantization:
        filters = constant(np.rint(filters.data * 60), np.int8, Quantization(0.01))
    return b.apply(Conv(window(size, stride, pad)), x, filters)


def planar(b, x, op=conv, **options):
    """A channels-last op on a channels-first tensor, as the ONNX reader writes it."""
    return b.move_axis(op(b, b.move_axis(x, 1, -1), **options), -1, 1)


def quantize_linear(b, x, storage):
    return b.reinterpret(b.convert(x, storage), None)


def dequantize_linear(b, x, storage):
    return b.convert(b.reinterpret(x, storage.quantization), F32)


# Quantization


@case("merge_quantize", "Conv Reshape Clamp", INT8_IMAGE)
def rounding_goes_before_movement_and_clamp(b, x):
    return b.convert(b.clamp(b.reshape(conv(b, x), [36, 4]), 0), Q2)


@case("merge_quantize", "Conv Pad", IMAGE)
def rounding_goes_before_padding(b, x):
    return b.convert(b.pad(conv(b, x), AROUND, fill=0.7), Q2)


@case("drop_idle_clamp", "Conv", INT8_IMAGE)
def saturation_stands_in_for_relu6(b, x):
    return b.convert(b.clamp(conv(b, x), 0, 6), Q3)


@case(None, "Conv Convert", IMAGE)
def a_float_result_that_is_also_an_output_stays(b, x):
    y = conv(b, x)
    return y, b.convert(y, Q2)


@case(None, "Conv Convert Convert", INT8_IMAGE)
def a_rounding_between_two_others_stays(b, x):
    return b.convert(b.convert(b.convert(conv(b, x), Q2), Q1), Q3)


@case("cancel_reinterprets", "Reinterpret add tanh Reinterpret", RAW_IMAGE)
def qdq(b, x):
    x = dequantize_linear(b, x, Q1)
    return quantize_linear(b, b.map("tanh", dequantize_linear(b, quantize_linear(b, b.add(x, x), Q2), Q2)), Q1)


@case("merge_dequantize", "Pool Reshape", INT8_IMAGE)
def qdq_around_ops_that_pick_elements(b, x):
    return b.convert(b.reshape(b.apply(Pool("max", window(2, 2)), b.convert(x, F32)), [-1]), Q1)


@case(None, "Convert ceil", tensor([256], np.int8, 0.1))
def a_step_function_sees_float32(b, x):
    return b.map("ceil", b.convert(x, F32))


@case("keep_quantized_through_movement", "Pool Pad Concat tanh", INT8_IMAGE)
def qlinear_ops_move_plain_integers(b, x):
    raw = b.reinterpret(x, None)
    pooled = b.pad(b.apply(Pool("max", window()), raw), AROUND, fill=3)
    return b.map("tanh", b.reinterpret(b.concat([pooled, raw], 3), Q1.quantization))


@case("pad_in_own_storage", "Conv", INT8_IMAGE)
def qdq_padding(b, x):
    padded = b.convert(b.pad(b.convert(x, F32), AROUND), Q1)
    return b.convert(conv(b, padded, pad=0), Q2)


@case("merge_converts", "abs", ROWS)
def widening_and_back(b, x):
    return b.map("abs", b.cast(b.cast(x, np.float64), np.float32))


@case(None, "Convert Convert", ROWS)
def narrowing_and_back(b, x):
    return explicit_cast(b, explicit_cast(b, x, np.dtype(np.float16)), F32.dtype)


# Arithmetic


@case("drop_identity", "sub", ROWS)
def identities(b, x):
    return b.sub(0, b.div(b.add(0, b.mul(x, 1)), 1))


@case("simplify_power", "mul sqrt rsqrt mul mul", ROWS)
def powers(b, x):
    square = b.map("pow", x, 2)
    root = b.map("pow", square, 0.5)
    return root, b.map("pow", b.div(1, b.map("sqrt", root)), 3)


@case("bound_as_clamp", "Clamp", ROWS)
def bounds(b, x):
    return b.map("min", 0.5, b.map("max", x, -0.25))


@case("merge_clamps", "Clamp", ROWS)
def clamps_that_do_not_overlap(b, x):
    return b.clamp(b.clamp(x, -1, 0), 0.5, 2)


@case("drop_broadcast", "exp add", ROWS, tensor([1, 8]))
def broadcasts(b, x, y):
    return b.add(x, b.map("exp", b.broadcast(y, x.shape)))


# Movement


@case("merge_reshapes", "Reshape", ROWS)
def reshapes(b, x):
    return b.reshape(b.reshape(x, [10, 8]), [4, 20])


@case("merge_transposes", "Transpose", ROWS)
def transposes(b, x):
    return b.transpose(b.transpose(x, [1, 0, 2]), [0, 2, 1])


@case("transpose_as_reshape", "Reshape", tensor([1, 1, 1, 5]))
def a_transpose_of_ones(b, x):
    return b.move_axis(x, -1, 1)


@case("merge_slices", "Slice", ROWS)
def slices(b, x):
    return b.slice(b.reverse(b.slice(x, 2, range(1, 8, 2)), 2), 2, range(1, 4))


@case("gather_as_slice", "Slice Reshape", ROWS)
def one_index(b, x):
    return b.gather(x, np.array(-2), 1)


# Layout


@case("sink_through_op", "Transpose Conv Clamp Conv add prelu Conv Transpose", PLANES)
def residual_block(b, x):
    y = b.clamp(planar(b, x), 0)
    return planar(b, b.map("prelu", b.add(planar(b, y), y), weights(4, 1, 1)))


@case("sink_through_op", "Transpose Conv add Conv Transpose", PLANES)
def residual_from_the_input(b, x):
    return planar(b, b.add(x, planar(b, x)))


@case("sink_through_op", "Transpose Conv Reduce Conv sigmoid mul Conv Transpose", PLANES)
def squeeze_and_excite(b, x):
    y = planar(b, x)
    return planar(b, b.mul(y, b.map("sigmoid", planar(b, b.reduce("mean", y, [2, 3]), size=1, pad=0))))


@case("sink_through_op", "Transpose Conv Reduce Reshape MatMul sigmoid Reshape mul Conv Transpose", PLANES)
def squeeze_and_excite_by_a_dense_layer(b, x):
    y = planar(b, x)
    gate = b.map("sigmoid", b.matmul(b.reduce("mean", y, [2, 3], keep_axes=False), weights(4, 4)))
    return planar(b, b.mul(y, b.unsqueeze(gate, [2, 3])))


@case("sink_through_op", "Transpose Conv Slice Concat Pad Resize Softmax Conv Transpose", PLANES)
def ops_that_name_axes(b, x):
    y = planar(b, x)
    y = b.pad(b.concat([y, b.slice(y, 1, range(2))], 1), [(0, 0), (0, 0), (1, 2), (0, 1)], "reflect")
    return planar(b, b.apply(Softmax(1), b.apply(Resize((1, 6, 12, 9), "linear", "half_pixel"), y)))


@case(None, "Transpose Softmax", ROWS)
def a_transpose_that_makes_rows_stays(b, x):
    return b.apply(Softmax(2), b.move_axis(x, 1, 2))


@case("sink_through_reshape", "Transpose Conv Reshape Transpose Reshape Conv Transpose", PLANES)
def channel_shuffle(b, x):
    groups = b.reshape(planar(b, x, outputs=6), [1, 2, 3, 6, 6])
    return planar(b, b.reshape(b.move_axis(groups, 1, 2), [1, 6, 6, 6]))


@case("sink_through_reshape", "Transpose Conv Reshape", PLANES)
def patch_embedding(b, x):
    return b.move_axis(b.reshape(planar(b, x, size=2, stride=2, pad=0), [1, 4, 9]), 1, 2)


@case("unflatten_group_norm", "Transpose Conv Reshape Standardize Reshape Conv Transpose", PLANES)
def group_norm(b, x):
    return planar(b, b.reshape(b.apply(Standardize((2,), 1e-3), b.reshape(planar(b, x), [1, 2, -1])), x.shape))


@case("flatten_into_weights", "Transpose Conv Reshape MatMul", PLANES)
def flatten(b, x):
    columns = constant(np.rint(weights(144, 3).data * 50), np.int8, Quantization([0.01, 0.02, 0.03], 0, 1))
    return b.matmul(b.reshape(planar(b, x), [1, 144]), columns)


@case("hoist_over_reshape", "Reshape MatMul tanh add Reshape", ROWS)
def epilogue_behind_a_reshape(b, x):
    y = b.reshape(b.matmul(b.reshape(x, [10, 8]), weights(8, 8)), x.shape)
    return b.add(b.map("tanh", b.add(y, weights(8))), x)


# Windows


@case("fold_pad_into_conv", "Conv", IMAGE)
def zero_padding(b, x):
    return conv(b, b.pad(x, [(0, 0), (0, 1), (2, 1), (0, 0)]), stride=2)


@case(None, "Pad Conv", IMAGE)
def other_padding(b, x):
    return conv(b, b.pad(x, AROUND, fill=1))


@case("fold_pad_into_pool", "Pool", IMAGE)
def padding_counts_in_a_mean(b, x):
    return b.apply(Pool("mean", window(4, pad=1)), b.pad(x, AROUND))


@case("fold_pad_into_pool", "Clamp Pool", IMAGE)
def zeros_never_beat_a_relu(b, x):
    return b.apply(Pool("max", window(stride=2)), b.pad(b.clamp(x, 0), AROUND))


@case(None, "Clamp Pad Pool", IMAGE)
def zeros_beat_negative_numbers(b, x):
    return b.apply(Pool("max", window()), b.pad(b.clamp(x, high=-1), AROUND))


@case("whole_pool_as_reduce", "Reduce", INT8_IMAGE)
def global_pool(b, x):
    return b.apply(Pool("max", window(6)), x)


@case("recognise_dilation", "Conv Clamp", tensor([2, 6, 8, 4]))
def atrous(b, x):
    tiles = b.reshape(b.pad(x, [(0, 0), (2, 2), (3, 4), (0, 0)]), [2, 5, 2, 5, 3, 4])
    y = b.clamp(conv(b, b.reshape(b.transpose(tiles, [2, 4, 0, 1, 3, 5]), [12, 5, 5, 4]), pad=0), 0)
    return b.reshape(b.transpose(b.reshape(y, [2, 3, 2, 3, 3, 4]), [2, 3, 0, 4, 1, 5]), [2, 6, 9, 4])


@case("recognise_dilation", "Reshape Conv Reshape", tensor([1, 12, 4]))
def atrous_in_one_dimension(b, x):
    batched = b.reshape(b.transpose(b.reshape(x, [1, 6, 2, 4]), [2, 0, 1, 3]), [2, 1, 6, 4])
    y = b.apply(Conv(Window((1, 3), (1, 1), (1, 1), ((0, 0), (0, 0)))), batched, weights(5, 1, 3, 4))
    return b.reshape(b.transpose(b.reshape(y, [2, 1, 4, 5]), [1, 2, 0, 3]), [1, 8, 5])


@case("fold_crop_into_conv", "Conv Clamp", IMAGE)
def cropping(b, x):
    return b.slice(b.clamp(conv(b, x, pad=2, stride=2), 0), 2, range(3))


@case("convolve_before_upsampling", "Conv Resize", IMAGE)
def upsampling_then_mixing_channels(b, x):
    return conv(b, b.apply(Resize((1, 12, 15, 4), "linear", "half_pixel"), x), 3, size=1, pad=0)


@case(None, "Resize Conv", IMAGE)
def upsampling_then_mixing_pixels(b, x):
    return conv(b, b.apply(Resize((1, 12, 15, 4), "linear", "half_pixel"), x))


# Scales and shifts


@case("fold_scale", "Conv", IMAGE)
def batch_norm(b, x):
    return b.add(b.mul(b.div(b.sub(conv(b, x), weights(4)), 1.5), weights(1, 1, 4)), weights(1, 4))


@case("fold_scale", "TransposedConv", IMAGE)
def batch_norm_after_a_transposed_convolution(b, x):
    return b.mul(b.apply(TransposedConv(window(2, 2), groups=2), x, weights(6, 2, 2, 2), weights(6)), weights(6))


@case("fold_shift", "MatMul", ROWS)
def bias(b, x):
    return b.add(weights(3), b.matmul(x, weights(8, 3)))


@case(None, "Conv mul", IMAGE)
def a_scale_along_another_axis(b, x):
    return b.mul(conv(b, x), weights(6, 1))


@case(None, "Conv mul", INT8_IMAGE)
def a_scale_after_rounding(b, x):
    return b.mul(b.convert(conv(b, x), Q2), weights(4))


# Patterns


@case("recognise_standardize", "Standardize mul", ROWS)
def layer_norm(b, x):
    variance = b.reduce("mean", b.map("pow", b.sub(x, b.reduce("mean", x, [2])), 2), [2])
    return b.mul(b.div(b.sub(x, b.reduce("mean", x, [2])), b.map("sqrt", b.add(variance, 1e-3))), weights(8))


@case("recognise_keras_layer_norm", "Standardize mul add", ROWS)
def keras_layer_norm(b, x):
    mean = b.reduce("mean", x, [2])
    deviation = b.sub(x, mean)
    factor = b.mul(b.map("rsqrt", b.add(b.reduce("mean", b.mul(deviation, deviation), [2]), 1e-3)), weights(8))
    return b.add(b.mul(x, factor), b.sub(weights(1, 8), b.mul(mean, factor)))


@case("recognise_softmax", "Softmax Softmax", ROWS)
def softmaxes(b, x):
    shifted = b.sub(x, b.reduce("max", x, [1]))
    powers = b.map("exp", shifted)
    total = b.reduce("sum", powers, [1])
    return b.div(powers, total), b.sub(shifted, b.map("log", total))


@case("decompose", "div round Convert", ROWS, tensor([]))
def composite(b, x, scale):
    return b.apply(QuantizeBy(np.dtype(np.int8)), x, scale)


def exported_angle(b, x):
    imaginary, real = b.matmul(x, weights(8, 3)), b.matmul(x, b.reverse(weights(8, 3), 0))
    return imaginary, real, b.map("atan2", b.div(imaginary, real), 1)


@case("recognise_phase", "MatMul MatMul atan2", ROWS)
def exported_phase(b, x):
    imaginary, real, angle = exported_angle(b, x)
    turned = b.select(b.map("greater", imaginary, 0), b.add(angle, math.pi), b.sub(angle, math.pi))
    return b.select(b.map("less", real, 0), turned, angle)


@case("guard_empty_bins", "MatMul MatMul equal equal and Select div atan2", ROWS)
def angle_without_quadrants(b, x):
    return exported_angle(b, x)[2]


@case("recognise_activation", "MatMul gelu", ROWS)
def gelu(b, x):
    x = b.add(b.matmul(x, weights(8, 8)), weights(8))
    return b.mul(b.mul(x, b.add(b.map("erf", b.div(x, math.sqrt(2))), 1)), 0.5)


@case("recognise_activation", "gelu_tanh", ROWS)
def gelu_tanh(b, x):
    inner = b.mul(math.sqrt(2 / math.pi), b.add(x, b.mul(0.044715, b.map("pow", x, 3))))
    return b.mul(b.mul(0.5, x), b.add(1, b.map("tanh", inner)))


@case("recognise_prelu", "prelu", ROWS)
def keras_prelu(b, x):
    return b.add(b.clamp(x, 0), b.mul(weights(8), b.clamp(b.map("neg", x), 0)))


@case(None, "Clamp neg Clamp mul add", ROWS)
def a_relu6_is_no_part_of_prelu(b, x):
    return b.add(b.clamp(x, 0, 6), b.mul(weights(8), b.clamp(b.map("neg", x), 0)))


def focus(b, x, rows, columns, starts=((0, 0), (1, 0), (0, 1), (1, 1))):
    parts = [b.slice(b.slice(x, rows, range(i, 6, 2)), columns, range(j, 6, 2)) for i, j in starts]
    return b.concat(parts, 1 if rows == 2 else 3)


@case("fold_space_to_depth", "Transpose Conv Transpose", PLANES)
def yolo_focus(b, x):
    return planar(b, focus(b, x, 2, 3))


@case("fold_space_to_depth", "Conv", INT8_IMAGE)
def quantized_focus(b, x):
    filters = constant(np.rint(weights(2, 3, 3, 16).data * 60), np.int8, Quantization([0.01, 0.02], 0, 0))
    return b.convert(b.apply(Conv(window(pad=1)), focus(b, x, 1, 2), filters), Q2)


@case("fold_space_to_depth", "Conv", IMAGE)
def space_to_depth_before_a_strided_convolution(b, x):
    blocks = b.transpose(b.reshape(x, [1, 3, 2, 2, 3, 4]), [0, 1, 3, 2, 4, 5])
    return conv(b, b.reshape(blocks, [1, 3, 2, 24]), stride=2)


@case(None, "Slice Slice Slice Concat Conv", IMAGE)
def slices_that_repeat_a_pixel(b, x):
    return conv(b, focus(b, x, 1, 2, [(0, 0), (1, 0), (0, 1), (0, 1)]))


@case("simplify_power", "abs rsqrt sqrt mul", ROWS)
def the_power_in_local_response_normalization(b, x):
    return b.map("pow", b.map("abs", x), -0.75)


@case("depthwise_as_scale", "mul add", IMAGE)
def batch_normalization_as_a_convolution(b, x):
    return b.apply(Conv(window(1), groups=4), x, weights(4, 1, 1, 1), weights(4))


@case("recognise_activation", "hard_swish hard_swish", ROWS)
def hard_swishes(b, x):
    y = b.div(b.mul(x, b.clamp(b.add(x, 3), 0, 6)), 6)
    return b.mul(b.clamp(b.add(b.mul(y, 1 / 6), 0.5), 0, 1), y)


@case(None, "mul add Clamp mul", ROWS)
def another_hard_sigmoid(b, x):
    return b.mul(x, b.clamp(b.add(b.mul(x, 0.2), 0.5), 0, 1))


@case("spell_out", "mul mul Slice Slice neg Concat add", ROWS, ROWS)
def rotary_embedding(b, x, angles):
    return b.apply(Rotary(), x, angles, angles)


# Complex numbers


def as_pairs(b, x, moved):
    return b.apply(AsPairs(), moved(b.apply(AsComplex(), x)))


PAIRS = tensor([4, 5, 2])


@case("hoist_pairs", "Slice Transpose Gather", PAIRS)
def picked_complex_numbers(b, x):
    return as_pairs(b, x, lambda z: b.gather(b.transpose(b.slice(z, 1, range(1, 4)), (1, 0)), np.array([2, 0]), 1))


@case("hoist_pairs", "Pad Concat Reshape Broadcast", PAIRS)
def joined_complex_numbers(b, x):
    return as_pairs(b, x, lambda z: b.broadcast(b.reshape(b.concat([z, b.pad(z, [(0, 0), (1, 0)])], 1), [44]), (3, 44)))


@case("hoist_pairs", "Reshape Concat Reshape Select Convert", PAIRS, tensor([4, 5]), tensor([5], bool))
def chosen_complex_numbers(b, x, real, flags):
    return as_pairs(b, x, lambda z: b.cast(b.select(flags, z, b.cast(real, np.complex64)), np.complex128))
