"""Attention and the other operators of transformers, against ONNX Runtime, with free lengths."""

import numpy as np
import pytest

import ulna
from tests.support.free_shapes import plans_of
from tests.support.onnx_models import Fixed, floats, single, written
from tests.support.oracles import reference_outputs

BATCH, HEADS, KEY_HEADS, DEPTH = 2, 4, 2, 16
HIDDEN = HEADS * DEPTH
ANGLES = floats(80, DEPTH // 2)
COS, SIN = Fixed(np.cos(ANGLES)), Fixed(np.sin(ANGLES))
LENGTHS = [(5, 3), (37, 9), (7, 33), (1, 20), (1, 64)]
"""The new tokens and the past ones."""
CASES = []


def case(*variants):
    """A function of the lengths and a variant's keywords, which gives a sample."""

    def register(function):
        for variant in variants or [{}]:
            CASES.append(pytest.param(function, variant, id="-".join([function.__name__, *variant])))
        return function

    return register


def microsoft(op, *operands, outputs=1, **attributes):
    return single(f"com.microsoft.{op}", *operands, **({"results": [np.float32] * outputs} | attributes))


def weights(*shape, seed=0):
    return Fixed(floats(*shape, seed=seed) / 4)


def tokens(count, width=HIDDEN, seed=0):
    return floats(BATCH, count, width, seed=seed)


def caches(count, heads=HEADS):
    return [floats(BATCH, heads, count, DEPTH, seed=seed) for seed in (5, 6)]


def padding(kind, new, total):
    flags = (floats(BATCH, new, total) > -0.5).astype(np.int32)
    flags[..., 0] = 1
    bounds = np.int32([total, total - 1, 0, 1])
    offsets = np.int32([*bounds[:2], 0, new, 2 * new, 0, total, 2 * total])
    masks = {None: None, "lengths": bounds[:2], "bounds": bounds, "offsets": offsets, "items": np.int32([[0], [1]])}
    return (masks | {"keys": flags[:, 0].copy(), "pairs": flags})[kind]


@case({"op": "BiasGelu"}, {"op": "FastGelu"})
def biased_gelu(new, past, op):
    return microsoft(op, tokens(new), weights(HIDDEN))


@case({}, {"alpha": 1.0})
def quick_gelu(new, past, **attributes):
    return microsoft("QuickGelu", tokens(new), **attributes)


@case()
def simplified_norm(new, past):
    return single("SimplifiedLayerNormalization", tokens(new), weights(HIDDEN), epsilon=0.01)


@case({"op": "SkipLayerNormalization", "parameters": 3}, {"op": "SkipSimplifiedLayerNormalization", "parameters": 2})
def skip_norm(new, past, op, parameters):
    stored = [weights(HIDDEN, seed=seed) for seed in range(parameters)]
    sample = microsoft(op, tokens(new), tokens(new, seed=1), *stored, outputs=4, epsilon=0.01)
    sample.model.graph.node[0].output[1:3] = "", ""
    del sample.model.graph.output[1:3]
    return sample


@case({}, {"has_positions": True})
def embed_norm(new, past, has_positions=False):
    ids = np.random.default_rng(new).integers(0, 40, (BATCH, new), np.int32)
    tables = [weights(40, HIDDEN, seed=seed) for seed in range(3)]
    operands = ids, ids % 2, *tables, weights(HIDDEN), weights(HIDDEN, seed=1), padding("keys", new, new)
    return microsoft("EmbedLayerNormalization", *operands, *[39 - ids] * has_positions, results=["f", "i", "f"])


@case({}, {"interleaved": 1}, {"has_offset": True}, {"rotary_embedding_dim": 8, "num_heads": HEADS})
def rotary(new, past, has_offset=False, **attributes):
    positions = np.int64([past]) if has_offset else np.arange(BATCH * new).reshape(BATCH, new)
    tables = [Fixed(table.value[:, : attributes.get("rotary_embedding_dim", DEPTH) // 2]) for table in (COS, SIN)]
    return microsoft("RotaryEmbedding", tokens(new), positions, *tables, **attributes)


@case()
def rotary_with_wider_tables(new, past):
    return microsoft(
        "RotaryEmbedding", tokens(new), np.int64([past]), COS, SIN, rotary_embedding_dim=8, num_heads=HEADS
    )


@case({}, {"interleaved": 1})
def standard_rotary(new, past, **attributes):
    positions = np.arange(BATCH * new).reshape(BATCH, new)
    return single("RotaryEmbedding", caches(new)[0], COS, SIN, positions, opset=23, **attributes)


@case({}, {"is_causal": 1}, {"softcap": 2.0})
def standard_attention(new, past, **attributes):
    mask = None if "is_causal" in attributes else padding("pairs", new, new + past)[0] > 0
    operands = tokens(new), *(tokens(new, KEY_HEADS * DEPTH, seed) for seed in (1, 2)), mask, *caches(past, KEY_HEADS)
    heads = {"q_num_heads": HEADS, "kv_num_heads": KEY_HEADS}
    return single("Attention", *operands, opset=23, results=["f"] * 3, **heads, **attributes)


@case({}, {"mask": "lengths"}, {"mask": "pairs", "has_bias": True}, {"unidirectional": 1, "scale": 0.1})
def multi_head(new, past, mask=None, has_bias=False, **attributes):
    bias = floats(1, HEADS, new, new + past) if has_bias else None
    operands = *(tokens(new, seed=seed) for seed in range(3)), weights(3 * HIDDEN), padding(mask, new, new + past), bias
    return microsoft("MultiHeadAttention", *operands, *caches(past), outputs=3, num_heads=HEADS, **attributes)


@case({}, {"has_more_keys": True})
def causal_cross_attention(new, past, has_more_keys=False):
    count = new + past if has_more_keys else 1
    operands = tokens(new), tokens(count, seed=1), tokens(count, seed=2), None, None, None, *caches(2)
    return microsoft("MultiHeadAttention", *operands, outputs=3, num_heads=HEADS, unidirectional=1)


@case()
def cross_attention(new, past):
    return microsoft("MultiHeadAttention", tokens(new), *caches(past), weights(3 * HIDDEN), num_heads=HEADS)


@case(
    *({"mask": mask, "mask_filter_value": -3.4e38} for mask in ("lengths", "offsets", "items")),
    {"mask": "bounds"},
    {"mask": "keys", "unidirectional": 1},
)
def projected(new, past, mask, **attributes):
    operands = tokens(new, 24), weights(24, 3 * HIDDEN), weights(3 * HIDDEN), padding(mask, new, new + past)
    return microsoft("Attention", *operands, np.stack(caches(past)), outputs=2, num_heads=HEADS, **attributes)


@case()
def projected_with_narrow_values(new, past):
    operands = tokens(new, 24), weights(24, 152), weights(152), None, None, floats(BATCH, HEADS, new, new)
    return microsoft("Attention", *operands, num_heads=HEADS, qkv_hidden_sizes=[64, 64, 24])


@case({"scales": ()}, {"scales": (3 * HIDDEN,), "unidirectional": 1})
def quantized(new, past, scales, **attributes):
    rng = np.random.default_rng(0)
    stored = Fixed(rng.integers(-63, 64, (24, 3 * HIDDEN), np.int8)), weights(3 * HIDDEN)
    factors = np.array(0.01, "f"), Fixed(rng.uniform(0.002, 0.008, scales), "f")
    zero_points = np.array(120, np.uint8), Fixed(np.zeros(scales, np.int8))
    x, mask = rng.integers(0, 256, (BATCH, new, 24), np.uint8), padding("keys", new, new + past)
    operands = x, *stored, *factors, mask, *zero_points, np.stack(caches(past))
    return microsoft("QAttention", *operands, outputs=2, num_heads=HEADS, **attributes)


def with_free_lengths(samples):
    """The first sample's model, in which each extent that differs among the samples is free."""
    model = samples[0].model
    for port, *arrays in zip(model.graph.input, *(sample.inputs for sample in samples), strict=True):
        for axis, extent in enumerate(port.type.tensor_type.shape.dim):
            if len({array.shape[axis] for array in arrays}) > 1:
                extent.dim_param = f"{port.name}_{axis}"
    return model.SerializeToString()


def assert_few_plans(model, most):
    assert not {pin for plan in plans_of(model) for pin in plan.symbols.pins}
    assert len(plans_of(model)) <= most


@pytest.mark.parametrize(("function", "variant"), CASES)
def test_an_operator_agrees_with_onnx_runtime(function, variant, backend):
    samples = [function(*lengths, **variant) for lengths in LENGTHS]
    data = with_free_lengths(samples)
    model = ulna.load(data, backends=[backend])
    for sample in samples:
        for got, expected in zip(model.run(*sample.inputs), reference_outputs(data, *sample.inputs), strict=True):
            np.testing.assert_allclose(got, expected, 2e-5, 2e-5, strict=True)
    if backend == "CpuAcc":
        assert_few_plans(model, 2)


def grouped_model(attributes, is_packed=True, extras=""):
    """As ONNX Runtime's model builder writes it, with the lengths worked out from the mask."""
    text = f"""g (float[b, n, 128] x, float[b, 2, p, 16] past_key, float[b, 2, p, 16] past_value, int32[b, t] mask)
        => (float[b, n, 64] y, float[b, 2, c, 16] key, float[b, 2, c, 16] value) {{
        q, k, v = Split <axis = 2> (x, sizes)
        lengths = ReduceSum <keepdims = 0> (mask, axes)
        last = Sub(lengths, one)
        shape = Shape(mask)
        wide_total = Gather(shape, one)
        total = Cast <to = 6> (wide_total)
        y, key, value = com.microsoft.GroupQueryAttention <num_heads = 4, kv_num_heads = 2 {attributes}> (
            {'x, "", ""' if is_packed else "q, k, v"}, past_key, past_value, last, total {extras})
    }}"""
    stored = {"cos": COS.value, "sin": SIN.value, "sinks": floats(HEADS)}
    return written(text, sizes=[64, 32, 32], axes=[1], one=np.int32(1), **stored).data


GROUPED = {
    "plain": ("", False),
    "rotary": (", do_rotary = 1, scale = 0.2", True, ", cos, sin"),
    "window": (", do_rotary = 1, rotary_interleaved = 1, local_window_size = 6, softcap = 3.0", True, ", cos, sin"),
    "sinks": ("", True, ', "", "", "", "", sinks'),
    "smooth": (", smooth_softmax = 1",),
}


@pytest.mark.parametrize("capacity", [0, 70], ids=["growing", "shared buffer"])
@pytest.mark.parametrize("form", GROUPED)
@pytest.mark.parametrize(("prompts", "steps"), [([21], [1, 1, 9, 1]), ([21, 13], [1, 1])], ids=["one", "ragged"])
def test_grouped_attention_decodes_as_onnx_runtime_does(form, capacity, prompts, steps, backend):
    data, batch = grouped_model(*GROUPED[form]), len(prompts)
    model = ulna.load(data, backends=[backend])
    ours = theirs = [np.zeros((batch, KEY_HEADS, capacity, DEPTH), np.float32)] * 2
    lengths = np.zeros(batch, int)
    for step, added in enumerate([prompts, *([count] * batch for count in steps)]):
        lengths += added
        x, mask = floats(batch, max(added), 128, seed=step), np.int32(np.arange(lengths.max()) < lengths[:, None])
        (got, *ours), (expected, *theirs) = model.run(x, *ours, mask), reference_outputs(data, x, *theirs, mask)
        assert [cache.shape for cache in ours] == [cache.shape for cache in theirs]
        for item, (count, length) in enumerate(zip(added, lengths, strict=True)):
            np.testing.assert_allclose(got[item, :count], expected[item, :count], 2e-5, 2e-5)
            for own, other in zip(ours, theirs, strict=True):
                np.testing.assert_allclose(own[item, :, :length], other[item, :, :length], 2e-5, 2e-5)
                own[item, :, length:] = np.nan  # the rest of a cache is never read
    if backend == "CpuAcc":
        assert_few_plans(model, 3)


def test_a_length_past_the_cache_is_an_error(backends):
    operands = tokens(1, 128), None, None, *caches(8, KEY_HEADS), np.int32([3, 8]), Fixed(8, np.int32)
    sample = microsoft("GroupQueryAttention", *operands, outputs=3, num_heads=HEADS, kv_num_heads=KEY_HEADS)
    with pytest.raises(ulna.RunError, match="out of range"):
        ulna.load(sample.data, backends=backends).run(*sample.inputs)


def grouped(new, added, lengths, *extras, **attributes):
    """One step on caches of 12 places. `added` of the `new` tokens bring keys and values."""
    keys, values = (tokens(added, KEY_HEADS * DEPTH, seed) for seed in (1, 2))
    operands = tokens(new), keys, values, *caches(12, KEY_HEADS), np.int32(lengths) - 1, Fixed(12, np.int32), *extras
    return microsoft("GroupQueryAttention", *operands, outputs=3, num_heads=HEADS, kv_num_heads=KEY_HEADS, **attributes)


def test_grouped_attention_takes_padded_chunks(backend):
    counts = np.int32([4, 2])
    sample = grouped(4, 4, [9, 5], COS, SIN, *[None] * 7, counts, do_rotary=1)
    got = ulna.load(sample.data, backends=[backend]).run(*sample.inputs)[0]
    for own, other, count in zip(got, reference_outputs(sample.data, *sample.inputs)[0], counts, strict=True):
        np.testing.assert_allclose(own[:count], other[:count], 2e-5, 2e-5)


def test_grouped_attention_reads_a_cache_that_another_layer_wrote(backend):
    sample = grouped(1, 0, [12, 7], COS, SIN, do_rotary=1)
    got = ulna.load(sample.data, backends=[backend]).run(*sample.inputs)[0]
    np.testing.assert_allclose(got, reference_outputs(sample.data, *sample.inputs)[0], 2e-5, 2e-5)


@pytest.mark.parametrize(
    ("extras", "attributes", "name"),
    [
        ([*[None] * 7, weights(DEPTH), weights(DEPTH)], {}, "q_norm_weight"),
        ([], {"local_window_size": 0}, "local_window_size"),
        ([], {"kv_cache_bit_width": 8}, "kv_cache_bit_width"),
        ([Fixed(COS.value[:11]), Fixed(SIN.value[:11])], {"do_rotary": 1}, "cos_cache has 11 positions"),
    ],
)
def test_what_grouped_attention_cannot_honour_is_refused_by_name(extras, attributes, name):
    with pytest.raises(ulna.ModelError, match=name):
        ulna.load(grouped(1, 1, [12, 7], *extras, **attributes).data)
