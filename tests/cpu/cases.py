"""Seeded random graphs for every kind of kernel: odd shapes, and values over the whole range of their types."""

import itertools
import math
import os
import zlib
from dataclasses import dataclass
from functools import cache

import numpy as np

from tests.support.graphs import graph_of, random_array, tensor
from ulna.ir import Graph, Quantization, Storage, is_float
from ulna.ops import (
    ArgReduce,
    Conv,
    CumSum,
    GatherND,
    MatMul,
    Pool,
    Resize,
    ScatterND,
    Softmax,
    Standardize,
    TransposedConv,
    Window,
    constant,
    evaluate,
)
from ulna.ops.compose.attention import Mask, attention, rotary
from ulna.ops.compose.integer import dynamic_product
from ulna.ops.detection import NonMaxSuppression

SEEDS = int(os.environ.get("ULNA_TEST_SEEDS", "4"))
CHANNELS = [1, 2, 3, 4, 5, 7, 8, 9, 12, 15, 16, 17, 24, 31, 32, 33, 48, 63, 64, 65, 72, 100, 129]
GENERATORS = {}


def generator(*styles):
    def register(function):
        GENERATORS.update({f"{function.__name__}-{style}": (function, style) for style in styles})
        return function

    return register


class Dice:
    """Random choices in one style: `float32`, or the type of a quantized model's activations."""

    def __init__(self, seed, style):
        self.rng, self.dtype = np.random.default_rng(seed), np.dtype(style)
        self.quantized = not is_float(self.dtype)

    def pick(self, *options):
        return options[self.rng.integers(len(options))]

    def between(self, low, high):
        return int(self.rng.integers(low, high + 1))

    def shape(self, rank):
        return (*(self.between(1, 6) for _ in range(rank - 1)), self.pick(*CHANNELS))

    def tensor(self, shape, spread=1.0):
        """A type whose range is about four times `spread` each way."""
        if not self.quantized:
            return tensor(shape, self.dtype)
        low, high = Storage(self.dtype).bounds
        zero = self.pick(low, self.between(low, high)) if self.dtype.itemsize == 1 else 0
        return tensor(shape, self.dtype, 8 * spread * self.rng.uniform(0.7, 1.4) / (high - low), zero)

    def storage(self, spread=1.0):
        return self.tensor((), spread).storage

    def weights(self, shape, axis, x, depth):
        """Weights and a bias that keep the result's spread near its operand's."""
        channels = shape[axis]
        if not self.quantized:
            weights = self.rng.standard_normal(shape) / math.sqrt(depth)
            return constant(weights, self.dtype), constant(self.rng.standard_normal(channels), self.dtype)
        scale = 1 / 150 / math.sqrt(depth)
        if self.dtype == np.uint8:
            dtype, quantization = np.uint8, Quantization(scale, self.pick(0, 128, 255, self.between(90, 160)))
        else:
            dtype, quantization = np.int8, Quantization(scale * self.rng.uniform(0.3, 2, channels), 0, axis)
        stored = random_array(tensor(shape, dtype), self.rng)
        if spread := self.pick(0, 0, 8, 20):  # mostly small, as trained weights are, with a few of full size
            small = np.clip(
                self.rng.normal(quantization.zero_points[0], spread, shape), *Storage(np.dtype(dtype)).bounds
            )
            stored = np.where(self.rng.random(shape) < 0.002, stored, small.astype(dtype))
        bias = self.rng.integers(-20_000, 20_000, channels)
        return (
            constant(stored, quantization=quantization),
            constant(bias, np.int32, Quantization(quantization.scales * x.quantization.scale, 0, 0)),
        )

    def window(self, rank, sizes=(1, 1, 2, 3, 3, 3, 5)):
        size = tuple(self.pick(*sizes) for _ in range(rank))
        dilations = tuple(self.pick(1, 1, 1, 2) for _ in size)
        pads = tuple((self.between(0, n - 1), self.between(0, n - 1)) for n in size)
        return Window(size, tuple(self.pick(1, 1, 2, 2, 3) for _ in size), dilations, pads)

    def image(self, window, channels):
        most = {1: 40, 2: 14, 3: 3}[len(window.size)]
        return self.tensor((self.pick(1, 1, 2), *(n + self.between(0, most) for n in window.spans), channels))

    def layer(self, op, x, *constants):
        """`op` on an input of type `x`, with one of the usual tails and a reader that wants a halo or doesn't."""
        shape = op.infer(x, *(value.type for value in constants)).shape
        first, second, tail = (
            self.storage(),
            self.storage(2),
            self.pick("", "clamp", "swish", "residual", "scale", "gate"),
        )
        extra = {"residual": shape, "scale": shape[-1:], "gate": (*shape[:-1], 1)}.get(tail)
        gate, is_inner = self.storage(0.25), self.pick(False, True)

        def build(b, x, *others):
            y = b.apply(op, x, *constants, storage=first)
            if tail == "clamp":
                y = b.convert(b.clamp(y, 0, 2.5), first)
            elif tail == "swish":
                y = b.convert(b.mul(y, b.convert(b.map("sigmoid", y), gate)), second)
            elif tail:
                y = b.convert(b.add(y, *others) if tail == "residual" else b.mul(y, *others), second)
            return b.reverse(y, 1) if is_inner else y

        return graph_of(build, x, *([self.tensor(extra, 0.25)] if extra else []))


NUMBERS = ("float32", "int8", "uint8", "int16")


@generator(*NUMBERS)
def conv(dice):
    window, groups = dice.window(dice.pick(1, 2, 2, 2, 3)), dice.pick(1, 1, 1, 2, 3)
    channels, outputs = dice.pick(*CHANNELS[:16]), groups * dice.pick(*CHANNELS)
    x = dice.image(window, groups * channels)
    weights = dice.weights((outputs, *window.size, channels), 0, x, math.prod(window.size) * channels)
    return dice.layer(Conv(window, groups), x, *weights[: dice.pick(1, 2, 2)])


@generator(*NUMBERS)
def few_outputs(dice):
    window, groups = dice.window(dice.pick(1, 2)), dice.pick(1, 1, 2)
    channels, outputs = dice.pick(8, 11, 32, 67, 200), groups * dice.pick(1, 1, 2, 3, 4, 6, 9)
    x = dice.image(window, groups * channels)
    weights = dice.weights((outputs, *window.size, channels), 0, x, math.prod(window.size) * channels)
    return dice.layer(Conv(window, groups), x, *weights)


@generator(*NUMBERS[:3])
def half_a_vector_over(dice):
    window, channels = dice.window(2), dice.pick(1, 3, 8, 13, 24, 50)
    x, outputs = dice.image(window, channels), dice.pick(5, 8, 16, 20, 24, 40, 56, 72)
    weights = dice.weights((outputs, *window.size, channels), 0, x, math.prod(window.size) * channels)
    return dice.layer(Conv(window), x, *weights)


@generator(*NUMBERS[:3])
def conv_3x3(dice):
    return _unstrided(dice, (3, 3), dice.pick((1, 1), (1, 1), (2, 3)))


@generator("float32", "int8")
def other_transformed_windows(dice):
    size = dice.pick((3,), (1, 3), (3, 1), *([] if dice.quantized else [(5,), (7, 1), (1, 4), (2, 2), (5, 5), (3, 5)]))
    return _unstrided(dice, size, tuple(dice.pick(1, 1, 2) for _ in size))


def _unstrided(dice, size, dilations):
    """Mostly centred, since a float layer that may be causal never takes Winograd's method."""
    reaches = [(taps - 1) * dilation for taps, dilation in zip(size, dilations, strict=True)]
    centred = tuple((reach // 2, reach - reach // 2) for reach in reaches)
    pads = dice.pick(centred, centred, ((0, 0),) * len(size), ((0, 2),) * len(size))
    window = Window(size, (1,) * len(size), dilations, pads)
    channels, outputs = dice.pick(16, 17, 32, 40, 64), dice.pick(16, 24, 33, 64)
    extents = [span + dice.between(4, 31) for span in window.spans]
    x = dice.tensor((dice.pick(1, 1, 2), *extents, channels))
    return dice.layer(Conv(window), x, *dice.weights((outputs, *size, channels), 0, x, math.prod(size) * channels))


@generator(*NUMBERS)
def depthwise(dice):
    usual = Window((3, 3), (dice.pick(1, 2),) * 2, (1, 1), ((1, 1), (1, 1)))
    window, channels = dice.pick(usual, dice.window(2), dice.window(1, (3, 4, 9))), dice.pick(*CHANNELS[1:])
    x = dice.image(window, channels)
    weights = dice.weights((channels * dice.pick(1, 1, 1, 2), *window.size, 1), 0, x, math.prod(window.size))
    return dice.layer(Conv(window, channels), x, *weights)


@generator("float32", "int8", "uint8")
def inverted_bottleneck(dice):
    channels, hidden, stride = dice.pick(8, 12, 24), dice.pick(48, 72, 96), dice.pick(1, 2)
    x = dice.tensor((dice.pick(1, 2), dice.between(40, 70), dice.between(40, 70), channels))
    one, three = Window((1, 1), (1, 1), (1, 1), ((0, 0),) * 2), Window((3, 3), (stride,) * 2, (1, 1), ((1, 1),) * 2)
    steps = [
        (Conv(one), (hidden, 1, 1, channels)),
        (Conv(three, hidden), (hidden, 3, 3, 1)),
        (Conv(one), (channels, 1, 1, hidden)),
    ]

    def build(b, x):
        y = x
        for op, shape in steps:
            y = b.apply(op, y, *dice.weights(shape, 0, y, 4 * math.prod(shape[1:])), storage=dice.storage())
        return b.convert(b.add(x, y), dice.storage(2)) if stride == 1 else y

    return graph_of(build, x)


@generator("float32", "int8")
def large_batch(dice):
    x, mixes_items = dice.tensor((dice.pick(6, 7, 12), 72, 80, 4)), dice.pick(False, False, True)
    op, storage = Conv(Window((3, 3), (1, 1), (1, 1), ((1, 1),) * 2)), dice.storage()

    def build(b, x, gains):
        y = b.apply(op, x, *dice.weights((24, 3, 3, 4), 0, x, 36), storage=storage)
        means = b.convert(b.mul(b.reduce("mean", y, [1, 2], keep_axes=False), gains), storage)
        return b.reverse(means, 0) if mixes_items else means, b.slice(b.transpose(y, [0, 2, 1, 3]), 1, range(2))

    return graph_of(build, x, dice.tensor((x.shape[0], 1)))


@generator("float32", "int8", "uint8")
def dead_filters(dice):
    x, hidden = dice.tensor((1, 9, 8, 12)), dice.pick(24, 40, 67)
    pads = [dice.pick(0, 1), dice.pick(0, 1)]
    steps = [
        (Conv(Window((1, 1), (1, 1), (1, 1), ((0, 0),) * 2)), (hidden, 1, 1, 12)),
        (Conv(Window((3, 3), (1, 1), (1, 1), ((pads[0], 0),) * 2), hidden), (hidden, 3, 3, 1)),
        (Conv(Window((2, 2), (1, 1), (1, 1), ((0, pads[1]),) * 2)), (32, 2, 2, hidden)),
        (Conv(Window((1, 1), (1, 1), (1, 1), ((0, 0),) * 2)), (5, 1, 1, 32)),
    ]

    def build(b, y):
        for op, shape in steps:
            weights, bias = dice.weights(shape, 0, y, 4 * math.prod(shape[1:]))
            if shape[0] > 5:
                nothing = weights.quantization.zero_points[0] if dice.quantized else dice.pick(0, 1e-30)
                weights.data[dice.rng.random(shape[0]) < (0.7 if op.groups == 1 else 0.2)] = nothing
            storage = dice.storage()
            y = b.convert(b.clamp(b.apply(op, y, constant(weights.data, None, weights.quantization), bias), 0), storage)
        return y

    return graph_of(build, x)


@generator(*NUMBERS[:3])
def transposed_conv(dice):
    window, groups = dice.window(dice.pick(1, 2, 2)), dice.pick(1, 1, 2)
    pads = tuple((dice.between(-1, n // 2), dice.between(-2, (n - 1) // 2)) for n in window.size)
    window, channels = Window(window.size, window.strides, window.dilations, pads), dice.pick(*CHANNELS[:12])
    x = dice.image(window, groups * channels)
    weights = dice.weights((groups * dice.pick(*CHANNELS[:12]), *window.size, channels), 0, x, 4 * channels)
    return dice.layer(TransposedConv(window, groups), x, *weights)


@generator(*NUMBERS, "float64", "float16")
def fully_connected(dice):
    depth, columns = dice.pick(*CHANNELS, 640), dice.pick(*CHANNELS, 257)
    x = dice.tensor((*dice.pick((), (2,)), dice.pick(1, 1, 2, 3, 7, 13, 50), depth))
    return dice.layer(MatMul(), x, *dice.weights((depth, columns), 1, x, depth))


@generator("float32")
def pruned_weights(dice):
    window, channels, outputs = dice.window(2, (1, 1, 2, 3)), dice.pick(5, 24, 40, 130), dice.pick(48, 64, 100)
    x = dice.tensor((1, *(stride * dice.between(9, 14) for stride in window.strides), channels))
    weights, bias = dice.weights((outputs, *window.size, channels), 0, x, math.prod(window.size) * channels / 8)
    pruned = constant(weights.data * (dice.rng.random(weights.shape) < 1 / 8))
    return dice.layer(Conv(window), x, pruned, bias)


@generator("float32")
def one_row_after_a_relu(dice):
    x, shift = dice.tensor((1, dice.pick(*CHANNELS, 300))), dice.pick(0, 0, 9, -9)
    weights = dice.weights((x.shape[1], dice.pick(64, 100, 257)), 1, x, x.shape[1])
    return graph_of(lambda b, x: b.matmul(b.clamp(b.add(x, shift), 0), *weights), x)


@generator("float32", "int8")
def run_time_weights(dice):
    rows, depth, columns = (dice.pick(*CHANNELS) for _ in range(3))
    storage, window = dice.storage(8), dice.window(2)

    def build(b, x, keys, image, filters):
        product = b.apply(MatMul(), x, b.transpose(keys, [0, 2, 1]), storage=storage)
        return product, b.apply(Conv(window, 2), image, filters, storage=storage)

    matrices = dice.tensor((2, dice.pick(1, 3), rows, depth)), dice.tensor((dice.pick(1, 3), columns, depth))
    return graph_of(build, *matrices, dice.image(window, 6), dice.tensor((10, *window.size, 3)))


@generator("float32", "int8")
def long_attention(dice):
    heads, rows, columns = dice.pick((1, 1, 1), (2, 3, 3), (1, 12, 1)), dice.pick(170, 413, 600), dice.pick(530, 2048)
    rows = rows if heads[1] > 1 else 2100
    queries, keys = dice.tensor((*heads[:2], rows, 4)), dice.tensor((heads[0], heads[2], columns, 4))
    mask = dice.tensor(dice.pick((columns,), (rows, columns), (heads[0], 1, 1, columns)))

    def build(b, queries, keys, mask):
        scores = b.add(b.matmul(queries, b.transpose(keys, [0, 1, 3, 2])), mask)
        return b.apply(MatMul(), b.apply(Softmax(3), b.div(scores, 2)), keys, storage=dice.storage())

    return graph_of(build, queries, keys, mask)


@generator("float32", "int8")
def fused_attention(dice):
    batch, key_heads, group = dice.pick(1, 2), dice.pick(1, 2), dice.pick(1, 3)
    rows, count = dice.pick(1, 1, 2, 7, 17, 70), dice.pick(3, 33, 64, 150)
    depth, width = dice.pick((16, 16), (20, 7), (32, 80))
    shapes = [(key_heads * group, rows, depth), (key_heads, count, depth), (key_heads, count, width)]
    mask, fill = dice.pick((tensor((rows, count)), None), (tensor((count,)), None), (tensor((rows, count), bool), -9.0))
    starts, softcap = dice.pick(None, constant(max(count - rows, 0))), dice.pick(0, 0, 3)

    def build(b, queries, keys, values, mask):
        masks = [Mask(mask, fill)] if softcap or not starts else []
        y = attention(b, queries, keys, values, scale=depth**-0.5, softcap=softcap, masks=masks, starts=starts)
        return b.convert(y, dice.storage())

    return graph_of(build, *(dice.tensor((batch, *shape)) for shape in shapes), mask)


@generator("float32", "int8")
def rotary_embedding(dice):
    x, interleaved = dice.tensor((2, 3, dice.between(1, 9), dice.pick(2, 7, 32, 80))), dice.pick(False, True)
    angles = dice.tensor((x.shape[2], dice.pick(x.shape[3] // 2, dice.between(1, x.shape[3] // 2))), 0.25)
    return graph_of(lambda b, *xs: b.convert(rotary(b, *xs, interleaved), dice.storage()), x, angles, angles)


@generator(*NUMBERS)
def pool(dice):
    window = dice.window(dice.pick(1, 2, 2, 3))
    op = dice.pick(Pool("max", window), Pool("mean", window), Pool("mean", window, window.pads))
    return dice.layer(op, dice.image(window, dice.pick(*CHANNELS)))


@generator(*NUMBERS)
def reduce(dice):
    x = dice.tensor(dice.shape(dice.between(1, 4)))
    axes = [axis for axis in range(x.rank) if dice.pick(True, False)] or [-1]
    storages = {"sum": dice.storage(30), "mean": dice.storage(), "max": x.storage, "min": dice.storage()}
    index = ArgReduce(dice.pick("max", "min"), dice.between(0, x.rank - 1))
    return graph_of(
        lambda b, x: [b.apply(index, x), *(b.convert(b.reduce(k, x, axes), s) for k, s in storages.items())], x
    )


@generator(*NUMBERS[:3])
def along_an_axis(dice):
    x = dice.tensor(dice.shape(dice.between(1, 3)))
    axis = dice.pick(0, x.rank - 1, x.rank - 1)
    softmax = Softmax(axis, dice.pick(1.0, 0.5, -2.0), log=dice.pick(False, False, True))
    ops = {softmax: dice.storage(0.2), Standardize((axis,), 1e-3): dice.storage(), CumSum(axis): dice.storage(30)}
    return graph_of(lambda b, x: [b.apply(op, x, storage=storage) for op, storage in ops.items()], x)


@generator(*NUMBERS)
def broadcasting(dice):
    shape = dice.shape(dice.between(1, 5))
    x, y = (dice.tensor([dice.pick(n, n, 1) for n in shape][dice.between(0, len(shape) - 1) :]) for _ in range(2))
    binary, unary = dice.pick("add", "sub", "mul", "max", "prelu"), dice.pick("hard_swish", "tanh", "sigmoid", "abs")
    first, second = dice.storage(2), dice.storage()

    def build(b, x, y):
        joined = b.convert(b.map(binary, x, y), first)
        return joined, b.convert(b.map(unary, y), second), b.cast(x, np.float32), b.map("less", x, y)

    return graph_of(build, x, y)


@generator("float32", "int8", "uint8")
def movement(dice):
    def move(b, x):
        axis = dice.between(0, x.rank - 1)
        extent = x.shape[axis]
        pads = [(dice.between(0, 2), dice.between(0, 2)) for _ in x.shape]
        return dice.pick(
            lambda: b.transpose(x, dice.rng.permutation(x.rank).tolist()),
            lambda: b.transpose(x, dice.rng.permutation(x.rank).tolist()),
            lambda: b.reshape(x, dice.rng.permutation(x.shape)),
            lambda: b.slice(x, axis, range(extent)[dice.between(0, extent - 1) :: dice.pick(1, 2, -1, 5)]),
            lambda: b.concat([x, b.convert(b.map("neg", x), x.storage), x], axis),
            lambda: b.pad(x, pads, dice.pick("constant", "constant", "edge", "reflect"), 0.5),
            lambda: b.gather(x, dice.rng.integers(-extent, extent, dice.between(1, 9)), axis),
            lambda: b.apply(
                Resize((*x.shape[:axis], dice.between(1, 20), *x.shape[axis + 1 :]), "round_up", "half_pixel"), x
            ),
        )()

    def build(b, x):
        values = list(itertools.accumulate(range(4), lambda value, _: move(b, value), initial=x))
        return values[-1], dice.pick(*values)

    return graph_of(build, dice.tensor(dice.shape(dice.between(2, 4))))


@generator(*NUMBERS[:3])
def resize(dice):
    x = dice.tensor(dice.shape(4))
    shape = (x.shape[0], dice.between(1, 20), dice.between(1, 20), x.shape[3])
    return dice.layer(Resize(shape, "linear", dice.pick("asymmetric", "align_corners", "half_pixel")), x)


@generator("float32", "int8")
def indexing(dice):
    x = dice.tensor((4, 5, dice.pick(*CHANNELS)))
    depth, combine = dice.between(1, 2), dice.pick("replace", "add", "max")

    def build(b, x, raw, updates):
        indices = b.sub(b.map("floor_mod", raw, 8), 4)
        scattered = b.apply(ScatterND(combine), x, indices, updates, storage=dice.storage(4))
        return b.gather(x, indices, dice.between(0, 1)), b.apply(GatherND(), x, indices), scattered

    return graph_of(build, x, tensor((7, depth), dice.pick(np.int32, np.int64)), dice.tensor((7, *x.shape[depth:])))


@generator("float32")
def dynamic_range(dice):
    x, columns, symmetric = dice.tensor(dice.shape(dice.between(2, 3))), dice.pick(*CHANNELS), dice.pick(True, False)
    integers = np.random.default_rng(columns).integers(-127, 128, (x.shape[-1], columns))
    weights = constant(integers, np.int8, Quantization(0.01))
    return graph_of(lambda b, x: dynamic_product(b, MatMul(), x, weights, None, symmetric=symmetric), x)


@generator("float32")
def suppression(dice):
    count, op = dice.between(1, 60), NonMaxSuppression(dice.between(1, 12), -0.5, 0.2)

    def build(b, corners, sizes, scores):
        return b.apply(op, b.concat([corners, b.add(corners, b.add(sizes, 2))], 1), b.map("round", scores))

    return graph_of(build, tensor((count, 2)), tensor((count, 2)), tensor((3, count)))


@generator("float32", "int8")
def control_flow(dice):
    width, rounds = dice.pick(*CHANNELS), dice.between(0, 5)
    x = dice.tensor((2, width))

    def mixed(b, first, second):
        return b.convert(b.map("max", b.reverse(first, 1), second), x.storage)

    def build(b, x, y, sequence, flag):
        _, *swapped = b.loop(
            lambda b, v: [b.map("less", v[0], rounds)],
            lambda b, v: [b.add(v[0], 1), b.reverse(v[2], 0), mixed(b, v[1], y)],
            [constant(0, np.int32), x, y],
        )
        scanned = b.scan(lambda b, v: [mixed(b, *v), v[0]], [swapped[0]], [sequence])
        return *swapped, *scanned, *b.branch(flag, lambda b, _: [mixed(b, x, scanned[0])], lambda b, _: [y])

    sequence = tensor((dice.between(2, 5), *x.shape), x.dtype)
    return graph_of(build, x, x, type(x)(sequence.shape, x.storage), tensor((), bool))


@dataclass(frozen=True)
class Case:
    graph: Graph
    inputs: list
    expected: list
    quantized: bool

    def check(self, outputs):
        """Floats agree closely. Each rounding may differ by a step, which a later one can double."""
        for value, got, want in zip(self.graph.outputs, outputs, self.expected, strict=True):
            assert (got.shape, got.dtype) == (want.shape, want.dtype)
            if value.quantization:
                steps = got.astype(np.int64) - want
                assert np.abs(steps).max(initial=0) <= 1 + (len(self.graph.nodes) > 1)
                assert np.count_nonzero(steps) <= 2 + steps.size * (0.002 if got.itemsize == 1 else 0.05)
            elif is_float(got.dtype):
                tolerance = {2: 2e-3, 4: 2e-5, 8: 1e-12}[got.itemsize] * np.abs(want).max(initial=1)
                np.testing.assert_allclose(got, want, rtol=0, atol=tolerance)
            else:
                np.testing.assert_array_equal(got, want)


NAMES = [f"{name}-{seed}" for name in GENERATORS for seed in range(SEEDS)]
HALF_OF_NAMES = [f"{name}-{seed}" for name in GENERATORS for seed in range(0, SEEDS, 2)]
"""For the targets that are slow to test, and that differ least from others."""


@cache
def case(name):
    function, style = GENERATORS[name.rpartition("-")[0]]
    dice = Dice(zlib.crc32(name.encode()), style)
    graph = function(dice)
    inputs = [np.asarray(random_array(value.type, dice.rng)) for value in graph.inputs]
    return Case(graph, inputs, evaluate(graph, inputs), dice.quantized)
