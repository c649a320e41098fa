"""Graphs that grow by random steps, so that layers meet each other in ways that no model has tried."""

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from tests.cpu.cases import Dice
from tests.support.graphs import random_array
from ulna import ModelError
from ulna.extents import example, is_free, sliced, span, surely_same
from ulna.ir import Quantization, Storage, is_float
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
)
from ulna.ops.checks import require

PLAIN_TYPES = ["bool", "int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "float16", "float32", "float64"]
_MOST_ELEMENTS = 150_000
_OUTERMOST = 0
"""In place of a body's seed."""


class Step(NamedTuple):
    seed: int
    first: int
    second: int
    """Its operands' places among the values so far."""
    kind: int
    """Its place in the list of steps."""


def _spread_over(count, extent):
    return np.arange(count, dtype=np.int32) * 7 % (2 * extent) - extent


def _in_turn(count, period):
    return np.arange(count, dtype=np.int32) % period


@lru_cache(64)
def _weights(seed, style, shape, axis):
    """Layers of one shape share them."""
    dice = Dice([seed, *shape], style)
    weights, bias = dice.weights(shape, axis, dice.tensor(()), max(math.prod(shape) // shape[axis], 1))
    is_pruned = not dice.quantized and not dice.between(0, 2)
    return constant(weights.data * (dice.rng.random(shape) < 0.15)) if is_pruned else weights, bias


class Grower:
    """Each step reads the newest value or, now and then, an older one.

    The first trace chooses the steps, with the free extents free. Later traces repeat them, whatever the shapes.
    """

    def __init__(self, dice):
        self.seed, self.style = dice.between(0, 2**31), dice.dtype
        self.liking = dice.rng.random(64) ** dice.pick(0, 4, 12)  # favourite steps meet each other more often
        self.flag, self.depth, self._chosen = None, 0, {}

    def grow(self, b, values, count, seed=_OUTERMOST):
        """The values, with about `count` more, and the places of those that no step reads."""
        values, given = list(values), len(values)
        if seed in self._chosen:
            for step in self._chosen[seed]:
                values.append(self._steps_for(b, values, step)[step.kind]())
        else:
            self._chosen[seed] = self._choose(b, values, count, Dice([self.seed, seed], self.style))
        read = {place for step in self._chosen[seed] for place in (step.first, step.second)}
        return values, [place for place in range(given, len(values)) if place not in read]

    def fixed(self, extent):
        """A step that would pin an extent is not chosen."""
        require(not is_free(extent) or _OUTERMOST in self._chosen, "the extent is free")
        return int(extent)

    def output(self, b, value):
        return value

    def _steps_for(self, b, values, step):
        return self.steps(Dice(step.seed, self.style), b, values[step.first], values[step.second])

    def _choose(self, b, values, count, dice):
        chosen = []
        for _ in range(20 * count):
            places = range(len(values))
            x = values[first := places[-1] if dice.between(0, 2) else dice.pick(*places)]
            alike = [
                i for i in places if values[i].rank == x.rank and surely_same(values[i].shape[1:-1], x.shape[1:-1])
            ]
            step = Step(dice.between(1, 2**31), first, dice.pick(*dice.pick(alike, alike, places)), 0)
            steps = self._steps_for(b, values, step)
            odds = self.liking[: len(steps)]
            step = step._replace(kind=dice.rng.choice(len(steps), p=odds / odds.sum()))
            try:
                y = steps[step.kind]()
            except ModelError:
                continue
            size = example(y.type.size)
            if y is not x and size < _MOST_ELEMENTS and y.rank < 7 and (size or not dice.between(0, 5)):
                values.append(y)
                chosen.append(step)
            if len(chosen) == count:
                break
        return chosen

    def views(self, dice, b, x, other):
        axis = dice.between(0, max(x.rank - 1, 0))
        extent = x.shape[axis] if x.rank else 0
        part = slice(dice.pick(None, None, 1, extent // 2), dice.pick(None, None, -1), dice.pick(1, 1, 1, 2, -1))
        pads = [(dice.pick(0, 0, 1, 2), dice.pick(0, 0, 1)) for _ in x.shape]
        order = dice.rng.permutation(x.rank).tolist()

        def gathered():
            require(extent, "there is nothing to gather")
            shape = dice.pick((1,), (3,), ())
            count = math.prod(shape)
            return b.gather(x, b.reshape(b.index_table(_spread_over, [count, extent], count), shape), axis)

        return [
            lambda: b.transpose(x, order),
            lambda: b.reshape(x, [x.shape[i] for i in order]),
            lambda: b.reshape(x, [*x.shape[:axis], -1, dice.pick(1, 2, 3), *x.shape[axis + 2 :]]),
            *[lambda: b.slice(x, axis, sliced(span(extent), part.start, part.stop, part.step))] * 2,
            lambda: b.pad(x, pads, dice.pick("constant", "constant", "edge", "reflect"), dice.pick(0, 0, 1)),
            lambda: b.concat([x, b.convert(other, x.storage), x][: dice.between(2, 3)], dice.pick(axis, -1)),
            lambda: b.concat([b.convert(other, x.storage), x], dice.pick(axis, -1)),
            lambda: b.broadcast(b.unsqueeze(x, [axis]), [*x.shape[:axis], dice.pick(1, 3), *x.shape[axis:]]),
            gathered,
        ]

    def control(self, dice, b, x):
        """Bodies whose result is brought back to the type of `x`."""

        def body(b, value):
            count, seed = dice.between(1, 3), dice.between(1, 2**31)
            self.depth += 1
            try:
                y = self.grow(b, [x, value], count, seed)[0][-1] if self.depth < 3 else value
            finally:
                self.depth -= 1
            if not y.type.size:
                return value
            if y.shape != x.shape:
                places = b.index_table(_in_turn, [x.type.size, y.type.size], x.type.size)
                y = b.reshape(b.gather(b.reshape(y, [y.type.size]), places, 0), x.shape)
            return b.convert(y, x.storage)

        rounds = dice.between(0, 3)
        return [
            lambda: b.branch(self.flag, lambda b, _: [body(b, x)], lambda b, _: [dice.pick(x, body(b, x))])[0],
            lambda: b.loop(
                lambda b, v: [b.map("less", v[0], rounds)],
                lambda b, v: [b.add(v[0], 1), body(b, v[2]), v[1]],
                [constant(0, np.int32), x, x],
            )[dice.between(1, 2)],
            lambda: b.scan(lambda b, v: [body(b, v[1]), v[0]], [x], [b.stack([x, x], 0)])[dice.between(0, 1)],
        ]


class Layers(Grower):
    """What a float or quantized network is made of."""

    only_layers = False

    def steps(self, dice, b, x, other):
        if x.storage.real_dtype != np.float32 or not x.rank:
            return self.views(dice, b, x, other)
        storage = dice.storage()
        if dice.between(0, 1) and (not x.quantization or x.storage.is_per_axis):
            x = b.convert(x, storage)
        axis, rank, channels = dice.between(0, x.rank - 1), max(x.rank - 2, 1), x.shape[-1]
        size, stride = dice.pick(1, 1, 3, 3, 5), dice.pick(1, 1, 1, 2)
        usual = Window((size,) * rank, (stride,) * rank, (1,) * rank, (dice.pick((size // 2,) * 2, (0, 0)),) * rank)
        window, outputs = dice.pick(usual, usual, dice.window(rank)), dice.pick(channels, channels, 1, 6, 16, 24, 48)

        def stored(y):
            storage = dice.storage()
            if storage.quantization and y.rank and not dice.between(0, 15):
                own_axis = dice.between(0, y.rank - 1)
                require(extent := self.fixed(y.shape[own_axis]), "there is no slice to give a scale")
                scales = storage.quantization.scale * dice.rng.uniform(1, 2, extent)
                storage = Storage(storage.dtype, Quantization(scales, storage.quantization.zero_point, own_axis))
            return b.convert(y, storage)

        def weighted(op, shape, axis):
            require(0 < self.fixed(channels) <= 100, "the weights would be empty or large")
            return b.apply(
                op, x, *_weights(self.seed, self.style, tuple(map(self.fixed, shape)), axis)[: dice.pick(1, 2, 2)]
            )

        def filtered(op, outputs, depth):
            return weighted(op, (outputs, *op.window.size, depth), 0)

        def small(shape):
            kind = dice.tensor(map(self.fixed, shape), 0.25)
            return constant(random_array(kind, dice.rng), quantization=kind.quantization)

        def with_residual(extra):
            widened = b.pad(x, [*[(0, 0)] * (x.rank - 1), (0, extra)], fill=dice.pick(0, 0, 1))
            return b.add(filtered(Conv(centred(size)), channels + extra, channels), widened)

        def in_other_types():
            """An epilogue whose operands have elements of several sizes."""
            y = filtered(Conv(window), outputs, channels)
            kept = b.select(constant(dice.rng.random(y.shape[-1]) < 0.8), y, 0)
            steps = constant(dice.rng.integers(-2, 3, y.shape[-1]), dice.pick(np.int8, np.int16, np.int64))
            return b.cast(b.add(b.cast(kept, np.float64), b.cast(steps, np.float64)), np.float32)

        def centred(size):
            return Window((size,) * rank, (1,) * rank, (1,) * rank, ((size // 2,) * 2,) * rank)

        def depth_to_space():
            require(x.rank == 4, "it is no image")
            batch, height, width, _ = x.shape
            blocks = b.transpose(
                b.reshape(x, (batch, height, width, 2, 2, self.fixed(channels) // 4)), (0, 1, 3, 2, 4, 5)
            )
            return b.reshape(blocks, (batch, 2 * height, 2 * width, channels // 4))

        halves = Window((2,) * rank, (2,) * rank, (1,) * rank, ((0, 0),) * rank)
        resized = (x.shape[0], *(dice.pick(2 * n, 2 * n, n + 1) for n in x.shape[1:-1]), channels)
        layers = [
            *[lambda: filtered(Conv(window), outputs, channels)] * 5,
            *[lambda: filtered(Conv(window, self.fixed(channels)), channels * dice.pick(1, 1, 1, 2), 1)] * 3,
            lambda: filtered(Conv(window, 2), 12, max(self.fixed(channels) // 2, 1)),
            lambda: filtered(TransposedConv(dice.pick(window, halves)), outputs, channels),
            lambda: weighted(MatMul(), (channels, outputs), 1),
            lambda: b.div(b.matmul(x, b.move_axis(other, -1, -2)), channels + 1),
            lambda: b.apply(Pool("mean", dice.pick(window, halves)), x),
            lambda: b.apply(Pool("max", dice.pick(usual, halves, centred(dice.pick(5, 9)))), x),
            lambda: b.apply(Resize(resized, dice.pick("linear", "floor"), dice.pick("half_pixel", "asymmetric")), x),
            *[lambda: b.map(dice.pick("add", "add", "sub", "mul", "max"), x, other)] * 3,
            lambda: b.map(dice.pick("add", "mul", "prelu"), x, small(dice.pick((), (channels,), x.shape[1:]))),
            lambda: b.map(dice.pick("sigmoid", "tanh", "hard_swish", "abs"), x),
            lambda: b.mul(x, stored(b.reduce("mean", x, range(1, x.rank - 1)))) if x.type.size else x,
            lambda: b.apply(dice.pick(Softmax(axis), Standardize((axis,), 0.5)), x),
            lambda: b.map("pow", b.add(b.map("abs", x), 0.5), dice.pick(-0.75, 0.3, 1.5)),
            lambda: with_residual(dice.pick(1, 4, 16)),
            depth_to_space,
            in_other_types,
        ]
        activated = [lambda layer=layer: stored(b.clamp(layer(), dice.pick(0, -np.inf))) for layer in layers]
        if self.only_layers:
            return [*activated, lambda: b.concat([x, b.convert(other, x.storage)], -1)]
        return [
            *activated,
            *self.views(dice, b, x, other),
            lambda: b.convert(b.clamp(x, 0, 2), x.storage),
            lambda: b.pad(x, [(0, 0), *[(1, dice.between(0, 1))] * rank, (0, 0)], fill=dice.pick(0, 0, 1)),
            lambda: b.cast(x, np.float32),
            dice.pick(*self.control(dice, b, x)),
        ]


class Chains(Layers):
    """With no views or control flow between the layers, so that they can run in bands of rows."""

    only_layers = True

    def __init__(self, dice):
        super().__init__(dice)
        self.liking = dice.rng.random(64)
        self.liking[:9] *= 3  # the convolutions

    def output(self, b, value):
        """A chain that ends in an output seldom gains from bands."""
        return b.move_axis(value, 1, 2)


class Plain(Grower):
    """Whole numbers in every type and rank, for which all arithmetic is exact."""

    def steps(self, dice, b, x, other):
        axis = dice.between(0, max(x.rank - 1, 0))
        binary = dice.pick("add", "sub", "mul", "max", "min", "xor", "and", "less", "equal")
        axes = [i for i in range(x.rank) if dice.pick(True, False)]

        def bounded(y):
            return b.clamp(y, -9, 9) if is_float(y.dtype) else y

        def like():
            return bounded(b.cast(other, x.dtype))

        # float16 is left unrounded between layers, so what a view joins to it must be small enough to be exact.
        views = self.views(dice, b, x, like() if x.dtype == np.float16 else other)

        def places(axis):
            require(x.rank and x.type.size, "there is nothing to index")
            return b.map("floor_mod", b.cast(other, np.int32), x.shape[axis])

        def scattered():
            rows = b.reshape(places(0), [other.type.size, 1])
            return bounded(b.apply(ScatterND("max"), x, rows, b.map("neg", b.apply(GatherND(), x, rows))))

        return [
            *views,
            *[lambda: bounded(b.map(binary, *dice.pick((x, like()), (like(), x))))] * 4,
            *[lambda: bounded(b.cast(x, dice.pick(*PLAIN_TYPES)))] * 2,
            lambda: b.select(b.cast(other, bool), x, like()),
            lambda: b.map(dice.pick("neg", "abs", "not", "sign"), x),
            lambda: bounded(b.reduce(dice.pick("sum", "max", "min"), x, axes, dice.pick(True, False))),
            lambda: bounded(b.apply(dice.pick(ArgReduce("max", axis), CumSum(axis)), x)),
            lambda: bounded(b.matmul(x, b.move_axis(like(), -1, -2))),
            lambda: bounded(b.apply(Pool("max", dice.window(max(x.rank - 2, 1), (1, 2))), x)),
            lambda: b.gather(x, places(axis), axis),
            scattered,
            dice.pick(*self.control(dice, b, x)),
        ]
