"""Seeded generators of models that onnx's own cases leave out: odd geometry, constant operands, old opsets."""

import os

import numpy as np
from onnx import helper

from tests.support.onnx_models import Fixed, floats, single, written

GENERATORS = {}
TIMES = int(os.environ.get("ULNA_SAMPLES_TIMES", 1))
"""Multiplies the number of seeds."""


def generator(count):
    def register(function):
        GENERATORS[function.__name__] = function, count
        return function

    return register


def samples(name):
    function, usual = GENERATORS[name]
    made = [function(np.random.default_rng(seed)) for seed in range(usual * TIMES)]
    return [sample for each in made for sample in (each if isinstance(each, list) else [each])]


def pick(rng, *choices):
    return choices[rng.integers(len(choices))]


def noise(rng, *shape):
    return rng.standard_normal(shape).astype(np.float32)


def bytes_of(rng, dtype, *shape):
    return rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)


def scale(rng, *shape, around=0.02):
    return Fixed(around * rng.uniform(0.5, 2, shape), np.float32)


def geometry(rng, *, dilate=True):
    """The extents of an image, and a window's attributes."""
    rank = pick(rng, 1, 2, 2, 3)
    size, strides = rng.integers(1, 4, rank), rng.integers(1, 4, rank)
    attributes = {"kernel_shape": size, "strides": strides}
    if rng.random() < 0.3:
        attributes |= {"auto_pad": pick(rng, "SAME_UPPER", "SAME_LOWER", "VALID"), "strides": np.minimum(strides, size)}
    else:
        attributes["pads"] = rng.integers(0, np.tile(size, 2))
        if dilate:
            attributes["dilations"] = rng.integers(1, 3, rank)
    return rng.integers(5, 9, rank), attributes


@generator(12)
def conv(rng):
    (extents, attributes), groups, depth, outputs = geometry(rng), *map(int, rng.integers(1, 4, 3))
    weights = noise(rng, groups * outputs, depth, *attributes["kernel_shape"])
    bias = pick(rng, None, Fixed(noise(rng, groups * outputs)))
    x = noise(rng, 2, groups * depth, *extents)
    return single("Conv", x, pick(rng, weights, Fixed(weights)), bias, group=groups, **attributes)


@generator(16)
def conv_transpose(rng):
    (extents, attributes), groups, depth, outputs = geometry(rng), *map(int, rng.integers(1, 4, 3))
    if "pads" in attributes:
        attributes["output_padding"] = rng.integers(0, attributes["strides"])
        if rng.random() < 0.4:
            spans = (attributes["kernel_shape"] - 1) * attributes["dilations"] + 1
            attributes["output_shape"] = (extents - 1) * attributes["strides"] + spans - rng.integers(0, 4)
            del attributes["pads"], attributes["output_padding"]
    weights = Fixed(noise(rng, groups * depth, outputs, *attributes["kernel_shape"]))
    x, bias = noise(rng, 1, groups * depth, *extents), Fixed(noise(rng, groups * outputs))
    return single("ConvTranspose", x, weights, bias, group=groups, **attributes)


@generator(20)
def pool(rng):
    kind = pick(rng, "MaxPool", "AveragePool", "AveragePool", "LpPool")
    extents, attributes = geometry(rng, dilate=kind == "MaxPool")
    attributes["ceil_mode"] = int("pads" in attributes and rng.integers(2))
    x = noise(rng, 2, 3, *extents)
    if kind == "MaxPool":
        return single(kind, x.round(), results=(np.float32, np.int64), storage_order=pick(rng, 0, 1), **attributes)
    return single(
        kind,
        x,
        **attributes,
        **{"p" if kind == "LpPool" else "count_include_pad": pick(rng, 1, 2 * (kind == "LpPool"))},
    )


@generator(30)
def resize(rng):
    x, mode = noise(rng, 1, 2, *rng.integers(2, 9, 2)), pick(rng, "nearest", "linear", "cubic")
    attributes = {
        "mode": mode,
        "coordinate_transformation_mode": pick(
            rng, "half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric", "half_pixel_symmetric"
        ),
        "nearest_mode": pick(rng, "round_prefer_floor", "round_prefer_ceil", "floor", "ceil"),
    }
    if rng.random() < 0.5:
        return single("Resize", x, None, None, Fixed([1, 2, *2 ** rng.integers(0, 5, 2)]), **attributes)
    return single("Resize", x, None, Fixed([1, 1, pick(rng, 0.5, 2, 1.25), pick(rng, 1, 3, 0.75)], "f"), **attributes)


@generator(8)
def old_resize(rng):
    x, mode = noise(rng, 1, 2, 5, 6), pick(rng, "nearest", "linear")
    if rng.random() < 0.4:
        return single("Upsample", x, opset=7, mode=mode, scales=[1.0, 1.0, 2.0, 1.5])
    return single("Resize", x, Fixed([1, 1, pick(rng, 0.5, 2.5), pick(rng, 2, 0.75)], "f"), opset=10, mode=mode)


@generator(18)
def recurrent(rng):
    kind, gates, functions = pick(rng, ("RNN", 1, 1), ("GRU", 3, 2), ("LSTM", 4, 3))
    direction = pick(rng, "forward", "reverse", "bidirectional")
    count, time, batch, units = 1 + (direction == "bidirectional"), 4, 3, 5
    shapes = (gates * units, 2), (gates * units, units), (2 * gates * units,)
    operands = [noise(rng, time, batch, 2), *(Fixed(noise(rng, count, *shape) / 2) for shape in shapes)]
    operands += [pick(rng, None, np.array([4, 1, 2], np.int32)), noise(rng, count, batch, units)]
    attributes = {"direction": direction, "hidden_size": units, **pick(rng, {}, {"clip": 0.7})}
    if rng.random() < 0.4:
        attributes["activations"] = ["HardSigmoid", "Softsign", "Tanh"][:functions] * count
        attributes |= {"activation_alpha": [0.3] * count, "activation_beta": [0.4] * count}
    if kind == "LSTM":
        operands += [noise(rng, count, batch, units), pick(rng, None, Fixed(noise(rng, count, 3 * units)))]
        attributes["input_forget"] = pick(rng, 0, 1)
    if kind == "GRU":
        attributes["linear_before_reset"] = pick(rng, 0, 1)
    return single(kind, *operands, results=[np.float32] * (2 + (kind == "LSTM")), **attributes)


@generator(20)
def slices(rng):
    bounds = [pick(rng, -(2**63), 2**63 - 1, *range(-7, 8)) for _ in range(4)]
    steps = [pick(rng, -3, -1, 1, 2, 2**40) for _ in range(2)]
    ends = [min(end, 2**62) for end in bounds[2:]]  # ONNX Runtime gives the greatest end a meaning of its own
    return single("Slice", noise(rng, 5, 2, 6), *map(Fixed, (bounds[:2], ends, [0, -1], steps)))


@generator(10)
def pad(rng):
    mode = pick(rng, "constant", "reflect", "edge", "wrap")
    pads = rng.integers(-1 if mode == "constant" else 0, 3, 6)
    return single("Pad", noise(rng, 4, 5, 6), Fixed(pads), pick(rng, None, noise(rng), Fixed(2.5, "f")), mode=mode)


@generator(12)
def einsum(rng):
    equations = ["bhqd,bhkd->bhqk", "ij,jk,kl->li", "...ij,...jk", "iij,jk->ki", "ab,cd->dacb", "abc,cb->", "ba", "aa"]
    equation = equations[rng.integers(len(equations))]
    terms = equation.partition("->")[0].replace("...", "z").split(",")
    extents = dict(zip("abcdhijklqz", rng.integers(1, 5, 11), strict=True))
    return single("Einsum", *(noise(rng, *map(extents.get, term)) for term in terms), equation=equation)


@generator(12)
def grid_sample(rng):
    attributes = {
        "mode": pick(rng, "nearest", "linear", "cubic"),
        "padding_mode": pick(rng, "zeros", "border", "reflection"),
        "align_corners": pick(rng, 0, 1),
    }
    return single("GridSample", noise(rng, 2, 3, 4, 5), noise(rng, 2, 3, 6, 2) * 1.5, **attributes)


@generator(6)
def roi_align(rng):
    corners = rng.uniform(-2, 8, (4, 2))
    regions = np.hstack([corners, corners + rng.uniform(0.3, 14, (4, 2))]).astype(np.float32)
    attributes = {"sampling_ratio": pick(rng, 0, 2), "output_height": 3, "output_width": 2, "spatial_scale": 0.5}
    return single(
        "RoiAlign", noise(rng, 2, 3, 6, 7), regions, np.array([0, 1, 1, 0]), opset=pick(rng, 10, 16), **attributes
    )


@generator(8)
def qlinear_conv(rng):
    (extents, attributes), dtype, channels = geometry(rng), pick(rng, np.uint8, np.int8), pick(rng, (), (4,))
    # ONNX Runtime's kernels can saturate on 8-bit weights; those of 7 bits are safe on every CPU.
    weights = bytes_of(rng, np.int8, 4, 3, *attributes["kernel_shape"]) // 2
    x = bytes_of(rng, dtype, 1, 3, *extents), scale(rng), Fixed(bytes_of(rng, dtype))
    w = Fixed(weights), scale(rng, *channels), Fixed(np.zeros(channels, np.int8))
    y = scale(rng, around=0.2), Fixed(bytes_of(rng, dtype))
    return single("QLinearConv", *x, *w, *y, Fixed(rng.integers(-999, 999, 4), np.int32), results=[dtype], **attributes)


@generator(12)
def integer_products(rng):
    zero_point = bytes_of(rng, np.uint8)
    zero_point = pick(rng, None, zero_point, Fixed(zero_point))
    if rng.random() < 0.5:
        extents, attributes = geometry(rng)
        weights, own = bytes_of(rng, np.uint8, 4, 3, *attributes["kernel_shape"]), bytes_of(rng, np.uint8)
        operands = bytes_of(rng, np.uint8, 2, 3, *extents), Fixed(weights), zero_point, pick(rng, own, Fixed(own))
        return single("ConvInteger", *operands, results=[np.int32], **attributes)
    own = bytes_of(rng, np.uint8, *pick(rng, (), (5,)))
    operands = bytes_of(rng, np.uint8, 2, 3, 9), Fixed(bytes_of(rng, np.uint8, 9, 5)), zero_point
    return single("MatMulInteger", *operands, pick(rng, None, own, Fixed(own)), results=[np.int32])


@generator(1)
def microsoft(rng):
    dtype = np.uint8

    def parameters(around=0.02):
        return scale(rng, around=around), Fixed(rng.integers(100, 150), dtype)

    def operand(*shape):
        return bytes_of(rng, dtype, *shape or (2, 3, 5, 4)), *parameters()

    def node(name, *operands, **attributes):
        return single(f"com.microsoft.{name}", *operands, results=[dtype], **attributes)

    unit = Fixed(1 / 256, "f"), Fixed(0, dtype)
    weights = Fixed(bytes_of(rng, np.int8, 6, 7) // 2), scale(rng, 6), Fixed(np.zeros(6, np.int8))
    return [
        node("QLinearAdd", *operand(), *operand(4), *parameters()),
        node("QLinearMul", *operand(), *operand(3, 1, 1), *parameters()),
        node("QLinearSigmoid", *operand(), *unit),
        node("QLinearLeakyRelu", *operand(), *parameters(), alpha=0.3),
        node("QLinearGlobalAveragePool", *operand(), *parameters()),
        node("QLinearGlobalAveragePool", *operand(), *parameters(), channels_last=1),
        node("QLinearAveragePool", *operand(), *parameters(), kernel_shape=[2, 2], pads=[1, 0, 0, 1], channels_last=1),
        node("QLinearConcat", *parameters(), *operand(), *operand(), axis=1),
        node("QLinearWhere", rng.random((5, 4)) < 0.5, *operand(), *operand(), *parameters()),
        node(
            "QGemm", *operand(3, 7), *weights, Fixed(np.arange(6) * 99, np.int32), *parameters(0.1), transB=1, alpha=0.5
        ),
        with_attribute(node("QLinearSoftmax", *operand(), *unit, axis=1), opset=13),
        with_attribute(node("QLinearSoftmax", *operand(), *unit, axis=2), opset=11),
    ]


def with_attribute(sample, **attributes):
    sample.model.graph.node[0].attribute.extend(helper.make_attribute(*item) for item in attributes.items())
    return sample


@generator(1)
def old_opsets(rng):
    x = noise(rng, 2, 3, 4)
    return [
        single("Softmax", x, opset=11),
        single("LogSoftmax", x, opset=9, axis=0),
        single("Hardmax", x, opset=11),
        single("Clip", x, opset=7, min=-0.5),
        single("Pad", x, opset=10, pads=[0, 1, 0, 2, 0, 1], value=3.0),
        single("Slice", x, opset=9, starts=[1], ends=[99], axes=[2]),
        single("Split", x, opset=11, axis=2, split=[1, 3], results=["f", "f"]),
        single("Unsqueeze", x, opset=11, axes=[-1, 0]),
        single("ReduceL2", x, opset=11, axes=[0, 2], keepdims=0),
        single("TopK", x, opset=9, k=2, results=["f", np.int64]),
        single("Dropout", x, opset=7, ratio=0.5),
        single("Selu", x, opset=7),
        single("Softsign", x, opset=7),
        single("ThresholdedRelu", x, opset=10, alpha=0.5),
        single("MeanVarianceNormalization", x, opset=9, axes=[0, 2]),
        single("BatchNormalization", x, *(Fixed(abs(noise(rng, 3))) for _ in range(4)), opset=7),
    ]


@generator(1)
def dequantized_values(rng):
    """What `DequantizeLinear` gives is float32 to every operator, though it is still held as integers."""
    bodies = [
        "(float[2,3] y) { D y = Identity(d) }",
        "(int32[2,3] y) { D y = Cast<to = 6>(d) }",
        "(float[2,3] y) { D one = Constant<value_int = 1>() y = CastLike(one, d) }",
        "(float[2,5] y) { D p = Constant<value_ints = [0, 1, 0, 1]>() y = Pad(d, p, odd) }",
        "(int64[2,?] y) { D y = NonZero(d) }",
        "(float[2,3] y) { D y = Trilu(d) }",
        "(float[2,3] y) { D y = Mish(d) }",
        "(float[2,3] y) { D a = Constant<value_int = 1>() y = CumSum<exclusive = 1>(d, a) }",
        "(float[4,3] y) { D e = Neg(d) y = Concat<axis = 0>(d, e) }",
    ]
    x, parameters = (
        np.array([[7, 0, 255], [130, 7, 9]], np.uint8),
        {"s": np.float32(0.3), "z": np.uint8(7), "odd": np.float32(0.123)},
    )
    texts = (f"g (uint8[2,3] x) => {body}".replace("{ D ", "{ d = DequantizeLinear(x, s, z) ") for body in bodies)
    return [written(text, x, **parameters) for text in texts]


@generator(1)
def awkward_scales(rng):
    x, steps = floats(2, 4), bytes_of(rng, np.int8, 2, 4)
    return [
        single("DequantizeLinear", steps, Fixed([0.5, 0, -0.25, 1e-35], "f"), Fixed([1, 2, 3, 4], np.int8)),
        single("QuantizeLinear", x, Fixed(-0.02, "f"), Fixed(3, np.int8), results=[np.int8]),
        single(
            "QuantizeLinear", np.arange(-8, 8, dtype="f") / 2, Fixed(1, "f"), Fixed(2, np.uint8), results=[np.uint8]
        ),
        single("QuantizeLinear", x, Fixed([0.01, 0.1], "f"), Fixed([0, 99], np.int16), results=[np.int16], axis=0),
        single("DynamicQuantizeLinear", x * 0, results=[np.uint8, "f", np.uint8]),
    ]


@generator(1)
def control_flow(rng):
    x, yes, no = floats(2, 3), np.array(True), np.array(False)
    branch = """g (bool c, float[2,3] x) => (float[?,?] y) {
        y = If(c) <then_branch = a () => (float[?,?] p) { p = %s }, else_branch = b () => (float[?,?] q) { q = Neg(x) }>
    }"""
    unsized = """g (bool c, float[2,3] x) => (float[?] y) {
        y = If(c) <
            then_branch = a () => (float[?] p) {
                r = Relu(x) n = NonZero(r) f = Cast<to = 1>(n) p = ReduceSum<keepdims = 0>(f, first)
            },
            else_branch = b () => (float[?] q) { q = ReduceSum<keepdims = 0>(x, first) }>
    }"""
    loop = """g (int64 n, bool c, float[2,3] x) => (%s) {
        %s = Loop(%s, x) <body = b (int64 i, bool go, float[?,?] v) => (bool again, float[?,?] w%s) { %s }>
    }"""
    one, two = ("float[?,?] y", "y"), ("float[?,?] y, float[?,?,?] s", "y, s")
    until = "m = ReduceMax<keepdims = 0>(w) again = Less(m, limit)"
    item, constants = ", float[?,?] item", {"limit": np.float32(40), "first": np.array([0]), "step": np.array([1])}
    loops = [
        (*one, "n, c", "", "w = Add(v, x) again = Identity(go)"),
        (*one, '"", c', "", f"w = Add(v, v) {until}"),
        (*two, "n, c", item, "w = Add(v, x) again = Identity(go) f = Cast<to = 1>(i) item = Mul(v, f)"),
        (*two, "n, c", item, f"w = Mul(v, limit) {until} item = Neg(v)"),
        (*one, 'n, ""', "", "w = Concat<axis = 0>(v, x) again = Identity(go)"),
        (
            *one,
            "n, c",
            "",
            "j = Unsqueeze(i, first) k = Add(j, step) r = Slice(x, j, k, step) w = Add(v, r) again = Identity(go)",
        ),
        (
            *one,
            "n, c",
            "",
            "again = Identity(go) t = Cast<to = 9>(i) w = If(t) <"
            "then_branch = a () => (float[?,?] p) { p = Mul(v, x) },"
            "else_branch = e () => (float[?,?] q) { q = Neg(v) }>",
        ),
    ]
    scan = """g (float[1,3] h, float[1,2,3] x) => (float[1,3] last, float[1,2,3] all) {
        last, all = Scan("", h, x) <num_scan_inputs = 1, directions = [1],
            body = b (float[3] s, float[3] v) => (float[3] t, float[3] u) { t = Add(s, v) u = Mul(t, v) }>
    }"""
    return [
        *(written(branch % then, c, x) for then in ("Relu(x)", "Transpose(x)") for c in (yes, no)),
        *(written(unsized, c, x, **constants) for c in (yes, no)),
        *(written(loop % parts, 3, yes, x, **constants) for parts in loops),
        written(loop % loops[0], 3, no, x, **constants),
        written(scan, x[:1], x[None], opset=8),
    ]


@generator(1)
def functions_and_sequences(rng):
    functions = """g (float[2,3] x) => (float[2,3] y, float[2,3] z) {
        t = local.Twice<slope = 0.25>(x)
        y, z = local.Pair(t, x)
    }
    <domain: "local", opset_import: ["": 21, "local": 1]>
    Twice <slope> (x) => (y) { t = local.Leak<slope: float = @slope>(x) y = local.Leak(t) }
    <domain: "local", opset_import: ["": 21]>
    Leak <slope: float = 0.5> (x) => (y) { y = LeakyRelu<alpha: float = @slope>(x) }
    <domain: "local", opset_import: ["": 21]>
    Pair (a, b, low) => (x, t) { x = Add(a, b) t = Clip(a, low) }
    """
    sequences = """g (float[4,3] x, int64 i) => (float[3] y, float[3,4] z, int64 n) {
        rows = SplitToSequence<keepdims = 0>(x)
        y = SequenceAt(rows, i)
        more = SequenceInsert(rows, y, zero)
        fewer = SequenceErase(more)
        z = ConcatFromSequence<axis = 1, new_axis = 1>(fewer)
        n = SequenceLength(more)
    }"""
    return [written(functions, floats(2, 3)), written(sequences, floats(4, 3), -2, zero=np.int64(0))]


@generator(1)
def corners(rng):
    """Where ONNX's function bodies stray from its formulas, and an attribute that later opsets dropped."""
    statistics = [Fixed(rng.uniform(0.5, 2, (3, 4)), np.float32) for _ in range(4)]
    return [
        *(single("Celu", x, alpha=2.0) for x in (np.array(-1, np.float32), noise(rng, 9))),
        single("Shrink", np.arange(-4, 5, dtype=np.int32), results=[np.int32], bias=1.5, lambd=1.5),
        single("Shrink", np.arange(5, dtype=np.uint8), results=[np.uint8], bias=0.5, lambd=1.5),
        single("BatchNormalization", noise(rng, 2, 3, 4), *statistics, spatial=0, opset=7),
    ]
