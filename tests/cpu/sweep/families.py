"""The kinds of trial. Each is a function of its dice."""

import importlib.util
import math
from functools import partial

import numpy as np

import ulna
from tests.cpu.cases import CHANNELS, GENERATORS, Case, Dice
from tests.cpu.sweep.growers import PLAIN_TYPES, Chains, Layers, Plain
from tests.cpu.sweep.trial import LENGTH, MOST_CASES, Trial, declared, edge, random_arrays, sized, symbolic
from tests.support.graphs import graph_of, tensor
from ulna import ModelError
from ulna.formats.onnx.operators.grouped_attention import group_query_attention
from ulna.ir import is_float
from ulna.ops import MatMul, constant
from ulna.ops.blocks import BlockMatrix
from ulna.ops.compose.attention import Mask, attention, repeat_heads, rotary

LAYER_STYLES = ["float32", "float32", "int8", "int8", "uint8", "int16"]
LOWEST = float(np.finfo(np.float32).min)
FLAG = tensor((), bool)
FLOATS = tensor(())
FAMILIES = []


def family(weight):
    def register(function):
        FAMILIES.extend([function] * weight)
        return function

    return register


def is_exact(case, outputs):
    for got, want in zip(outputs, case.expected, strict=True):
        np.testing.assert_array_equal(got, want, strict=True)


def is_close(case, outputs):
    """A rounding that differs moves later values a little. A wrong kernel moves some a lot, or many.

    A mean of levels has exact ties, which the reference's floats break either way.
    """
    is_rounded = any(y.quantization for node in case.graph.walk() for y in node.outputs)
    has_ties = is_rounded and any(getattr(node.op, "kind", "") == "mean" for node in case.graph.walk())
    for value, got, want in zip(case.graph.outputs, outputs, case.expected, strict=True):
        assert (got.shape, got.dtype) == (want.shape, want.dtype)
        if got.size:
            real, true = value.storage.decode(got), value.storage.decode(want)
            tie = np.max(value.quantization.scales) if has_ties and value.quantization else 0
            errors = (np.abs(real - true) - tie) / np.abs(true).max(initial=4)
            assert errors.max() <= (0.03 if is_rounded else 1e-4), errors.max()
            assert np.mean(errors > 1e-3) <= 0.05 + 2 / got.size, np.mean(errors > 1e-3)


def is_close_or_nan(case, outputs):
    for got, want in zip(outputs, case.expected, strict=True):
        np.testing.assert_allclose(got, want, 0, 2e-5, strict=True)


def is_near(case, outputs):
    """For products in a lower precision."""
    for got, want in zip(outputs, case.expected, strict=True):
        np.testing.assert_allclose(got, want, 0, 0.05 * np.abs(want).max(initial=1), strict=True)


def _some_free(dice, **extents):
    """Each extent, or its name if it is to be free, and the sizes of the cases. An extent's value is its greatest."""
    free = [name for name in extents if dice.between(0, 3)]
    sizes = [{name: edge(dice, max(extents[name], 3)) for name in free} for _ in range(MOST_CASES)]
    sizes[0] = {name: max(extents[name], 2) for name in free}
    return [name if name in free else extent for name, extent in extents.items()], sizes


def _grown(dice, grower, types, sizes):
    """A function of a flag and some values, which grows on them. It gives the unread values, and perhaps others."""
    count, extra = dice.between(3, 8), dice.rng.random(dice.pick(0, 0, 1, 2))

    def build(b, flag, *values):
        grower.flag = flag
        values, unread = grower.grow(b, values, count)
        return [grower.output(b, values[place]) for place in (*(unread or [0]), *(len(values) * extra).astype(int))]

    graph_of(build, FLAG, *symbolic(types, sizes))
    return build


def _on_images(dice, grower, height, width, channels):
    dice = Dice(dice.rng, dice.pick(*LAYER_STYLES))
    shape, sizes = _some_free(dice, batch=dice.pick(1, 1, 2), height=height, width=width)
    types = [declared((*shape, channels), dice.tensor(())) for _ in range(2)]
    build = _grown(dice, grower(dice), types, sizes[0])
    return Trial(build, [FLAG, *types], sizes, is_close, has_portable_bits=dice.quantized)


@family(8)
def layers(dice):
    height, width = (dice.pick(1, 2, 5, 8, 9, 14, 14, 23, 23, 47) for _ in "hw")
    return _on_images(dice, Layers, height, width, dice.pick(1, 3, 4, 8, 12, 16, 33, 64))


@family(6)
def chains(dice):
    return _on_images(dice, Chains, dice.between(24, 70), dice.between(4, 18), dice.pick(1, 3, 3, 4, 8, 16, 24))


def _whole_numbers(types, rng):
    return [np.asarray(np.rint(3 * x), x.dtype) if is_float(x.dtype) else x for x in random_arrays(types, rng)]


@family(4)
def plain(dice):
    rank = dice.between(0, 6)
    extents = {f"axis {i}": dice.pick(1, 2, 3, 3, *[5, 8, 17, 40] * (rank < 4)) for i in range(rank)}
    shape, sizes = _some_free(dice, **extents)
    types = [declared(own, tensor((), dice.pick(*PLAIN_TYPES))) for own in (shape, [dice.pick(n, n, 1) for n in shape])]
    sizes = sizes[: 1 + math.prod(sizes[0].values())]
    return Trial(_grown(dice, Plain(dice), types, sizes[0]), [FLAG, *types], sizes, is_exact, _whole_numbers)


def _replayed(graph, b, *inputs):
    values = dict(zip(graph.inputs, inputs, strict=True))
    for node in graph.nodes:
        operands = [values.get(x, x) for x in node.inputs]
        values.update(zip(node.outputs, b.apply_all(node.op, operands, [y.storage for y in node.outputs]), strict=True))
    return [values.get(y, y) for y in graph.outputs]


def freed(dice, graph, **fields):
    """A trial of a graph with fixed shapes. An axis of its inputs is freed if the graph takes other extents there."""
    build, types, extents = partial(_replayed, graph), [declared(x.shape, x) for x in graph.inputs], {}
    for axis, extent in enumerate(graph.inputs[0].shape[:-1]):
        name = f"axis {axis}"
        loosened = [
            declared([name if (i, n) == (axis, extent) else n for i, n in enumerate(x.shape)], x) for x in types
        ]
        try:
            graph_of(build, *(sized(kind, extents | {name: extent + 1}) for kind in loosened))
        except ModelError:
            continue
        types, extents[name] = loosened, extent
    others = [{name: edge(dice, n + 3, max(n // 3, 2)) for name, n in extents.items()} for _ in range(MOST_CASES)]
    return Trial(build, types, [extents, *others * bool(extents)], **fields)


@family(8)
def kernels(dice):
    """Each kernel's own generator."""
    generate, style = GENERATORS[dice.pick(*GENERATORS)]
    dice = Dice(dice.rng, style)
    if style == "float32" and not dice.between(0, 2):
        return freed(dice, generate(dice), check=is_near, precision=dice.pick("bf16", "fp16", "int8"))
    return freed(dice, generate(dice), has_portable_bits=dice.quantized)


@family(2)
def narrow(dice):
    if not importlib.util.find_spec("ai_edge_litert"):  # which writes the file, and which the emulated Python lacks
        return layers(dice)
    from tests.cpu.sweep.tflite_networks import narrow_network

    return freed(
        dice, ulna.load(narrow_network(dice.between(0, 2**31)), backends=["CpuRef"]).graph.imported, check=is_close
    )


def _with_a_few_infinities(types, rng):
    x, *others = random_arrays(types, rng)
    x.flat[rng.integers(x.size, size=2)] = np.inf, np.nan
    return [x, *others]


@family(2)
def pruned(dice):
    """Weights that are mostly zeros, which must not hide an infinity. Their kernel takes only fixed shapes."""
    depth, columns = dice.pick(*CHANNELS[3:], 300, 1100), dice.pick(*CHANNELS[3:], 257, 700)
    x = dice.tensor((dice.pick(1, 1, 3), dice.between(1, 150), depth))
    weights, bias = dice.weights((depth, columns), 1, x, depth)
    weights = constant(weights.data * (dice.rng.random(weights.shape) < dice.pick(0.01, 0.1, 0.3, 0.5)))
    if dice.between(0, 2):
        return freed(dice, dice.layer(MatMul(), x, weights, bias)).fixed()
    return Trial(lambda b, x: [b.matmul(x, weights, bias)], [x], [{}], is_close_or_nan, _with_a_few_infinities)


def _block_matrix(dice, columns, depth):
    bits, size = dice.pick(2, 4, 4, 8), dice.pick(16, 32, 32, 48, 64, 128, 256)
    shape = columns, -(-depth // size)
    levels = dice.rng.integers(0, 256, (*shape, size * bits // 8), np.uint8)
    scales = dice.rng.standard_normal(shape) / 2**bits / math.sqrt(depth)
    tensors = [levels, scales.astype(dice.pick(np.float16, np.float32)).astype(np.float32)]
    if zeros := dice.pick(None, np.uint8, np.float32):
        tensors.append(dice.rng.uniform(0, 2**bits, shape).astype(zeros))
    return BlockMatrix(bits, depth, *map(constant, tensors))


def _exact_in_bytes(types, rng):
    """Whole steps that reach 127 in every block, so that rounding to 8 bits has no ties to break."""
    x, *others = random_arrays(types, rng)
    levels = rng.integers(-127, 128, x.shape)
    levels[..., ::16] = -127
    return [(levels * 2.0 ** rng.integers(-8, -4, (*x.shape[:-1], 1))).astype(np.float32), *others]


@family(3)
def blocks(dice):
    """Products with weights in blocks, which may share their input, and rows that are gathered from one."""
    depth, columns = dice.pick(16, 32, 40, 96, 128, 200, 256, 1100), dice.pick(*CHANNELS, 257)
    products = [(_block_matrix(dice, columns, depth), dice.pick(False, True)) for _ in range(dice.pick(1, 1, 2))]
    rows, sizes = _some_free(dice, batch=dice.pick(1, 1, 3), rows=dice.pick(1, 1, 2, 5, 13, 33, 70))
    tail = dice.pick("", "residual", "tanh", "transposed", "gathered")

    def build(b, x, residual, raw):
        y, *others = (matrix.product(b, x, quantizes=quantizes) for matrix, quantizes in products)
        match tail:
            case "residual":
                y = b.add(y, residual)
            case "tanh":
                y = b.map("tanh", y)
            case "transposed":
                y = b.transpose(y, (1, 2, 0))
            case "gathered":
                others.append(products[0][0].rows(b, b.map("floor_mod", raw, columns)))
        return [y, *others]

    types = declared((*rows, depth), FLOATS), declared((*rows, columns), FLOATS), declared(rows, tensor((), np.int32))
    return Trial(build, types, sizes, arrays=_exact_in_bytes)


def _random_mask(dice, whole):
    """Its type, and a function that makes a `Mask` of it."""
    shape = [dice.pick(n, 1) for n in whole[:-1]] + [dice.pick(whole[-1], whole[-1], whole[-1], 1)]
    kind = dice.pick("added", "boolean", "band")
    fill = dice.pick(-math.inf, LOWEST, -9.0)

    def make(b, x):
        if kind == "band":  # long runs of hidden keys, which the kernel skips
            centres = b.mul(b.slice(x, -1, range(1)), 20)
            sees = b.map("less", b.map("abs", b.sub(b.arange(x.shape[-1], np.float32), centres)), 30)
            return Mask(b.select(sees, b.scalar(0, np.float32), LOWEST))
        return Mask(x, fill if kind == "boolean" else None)

    return declared(shape, FLAG if kind == "boolean" else FLOATS), make


@family(4)
def attending(dice):
    """Every form of attention, as one op or spelled out, on operands that lie by head or by token."""
    (batch, rows, count), sizes = _some_free(
        dice, batch=dice.pick(1, 1, 2), rows=dice.pick(1, 1, 3, 9, 33, 70), keys=dice.pick(3, 20, 70, 140, 200)
    )
    key_heads, group = dice.pick(1, 2, 3), dice.pick(1, 1, 2, 5)
    depth, width = dice.pick((16, 16), (20, 7), (32, 32), (6, 48))
    masks = [_random_mask(dice, (batch, key_heads * group, rows, count)) for _ in range(dice.pick(0, 0, 1, 1, 2))]
    causal, has_lengths, by_token = (dice.pick(False, True) for _ in range(3))
    spelled_out = not dice.between(0, 2)
    turned, interleaved = dice.pick(0, 0, depth // 2, 2), dice.pick(False, True)
    options = {"scale": depth**-0.5, "softcap": dice.pick(0, 0, 0, 3), "window": causal * dice.pick(0, 0, 1, 9, 70)}
    options["zeroed_rows"] = dice.pick("none", "hidden", "nan")

    def heads(number, tokens, size, batch=batch):
        return declared((batch, tokens, number, size) if by_token else (batch, number, tokens, size), FLOATS)

    def build(b, queries, keys, values, raw, angles, *entries):
        queries, keys, values = (b.move_axis(x, 1, 2) if by_token else x for x in (queries, keys, values))
        if turned:
            queries = rotary(b, queries, b.map("cos", angles), b.map("sin", angles), interleaved)
        lengths = b.sub(b.map("floor_mod", raw, keys.shape[2] + 5), 2) if has_lengths else None
        starts = b.sub(lengths or b.scalar(keys.shape[2], np.int32), queries.shape[2]) if causal else None
        own = [make(b, x) for (_, make), x in zip(masks, entries, strict=True)]
        attend = partial(attention, b, queries, keys, values, masks=own, lengths=lengths, starts=starts, **options)
        y = b.matmul(attend(stage="weights"), repeat_heads(b, values, queries.shape[1])) if spelled_out else attend()
        return [b.move_axis(y, 1, 2) if by_token else y]

    key_batch = dice.pick(batch, batch, 1)
    types = [
        heads(key_heads * group, rows, depth),
        heads(key_heads, count, depth, key_batch),
        heads(key_heads, count, width, key_batch),
        declared([batch], tensor((), np.int32)),
        declared([rows, turned], FLOATS),
        *(kind for kind, _ in masks),
    ]
    return Trial(build, types, sizes, is_close_or_nan)


def _conversations(dice, batch):
    """Prompts and steps, past several doublings of a cache's room, with a reset or two."""
    sizes = []
    while len(sizes) < MOST_CASES:
        own = {"batch": dice.between(1, 3)} if batch == "batch" else {}
        sizes.append(own | {"new": dice.pick(2, 5, 20, 63, 64, 70)})
        for _ in range(dice.between(1, 4)):
            sizes += [own | {"new": dice.pick(1, 1, 1, 1, 2, 7, 30)}] * dice.pick(1, 1, 4, 12)
        sizes.append(None)
    return sizes


@family(2)
def appending(dice):
    """A cache that grows along any axis and that random layers read, beside a state that is replaced."""
    dice = Dice(dice.rng, dice.pick(*LAYER_STYLES))
    batch = dice.pick(1, 2, "batch")
    shape = [batch, *(dice.pick(1, 2, 3) for _ in range(dice.between(1, 2))), dice.pick(1, 3, 8, 16, 33)]
    axis, kind, function = dice.between(1, len(shape) - 1), dice.tensor(()), dice.pick("neg", "abs", "")
    new, cache = (declared([*shape[:axis], name, *shape[axis + 1 :]], kind) for name in ("new", LENGTH))
    sizes = _conversations(dice, batch)
    grow = _grown(dice, Layers(dice), [new, cache], sizes[0] | {LENGTH: sizes[0]["new"]})

    def build(b, flag, x, past, count):
        present = b.concat([past, b.convert(b.map(function, x), x.storage) if function else x], axis)
        return [*grow(b, flag, x, present), count, present, b.add(count, present.shape[axis])]

    return Trial(build, [FLAG, new], sizes, is_close, state=[cache, declared([1], FLOATS)])


@family(2)
def decoding(dice):
    """A language model's layer: weights in blocks, rotary embedding, and grouped attention on a cache."""
    batch, key_heads, group, depth = dice.pick(1, 1, "batch"), dice.pick(1, 2), dice.pick(1, 3), dice.pick(16, 32)
    hidden = dice.pick(32, 72)
    projection = _block_matrix(dice, key_heads * (group + 2) * depth, hidden)
    angles = dice.rng.uniform(0, 7, (2000, dice.pick(depth // 2, 4))).astype(np.float32)
    options = {"do_rotary": dice.pick(False, True), "rotary_interleaved": dice.pick(False, True)}
    options |= {"num_heads": key_heads * group, "kv_num_heads": key_heads, "local_window_size": dice.pick(-1, -1, 40)}
    tables, quantizes = [constant(np.cos(angles)), constant(np.sin(angles))], dice.pick(False, True)

    def build(b, x, keys, values):
        total = b.scalar(keys.shape[2] + x.shape[1], np.int32)
        packed, last = projection.product(b, x, quantizes=quantizes), b.broadcast(b.sub(total, 1), x.shape[:1])
        return group_query_attention(b, packed, None, None, keys, values, last, total, *tables, **options)

    cache = declared((batch, key_heads, LENGTH, depth), FLOATS)
    inputs = [declared((batch, "new", hidden), FLOATS)]
    return Trial(build, inputs, _conversations(dice, batch), Case.check, _exact_in_bytes, [cache, cache])
