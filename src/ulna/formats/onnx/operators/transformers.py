"""The operators that ONNX Runtime's optimizer and its model builder put into transformers."""

import math
from functools import partial, reduce
from typing import Any, Literal

from ulna.errors import ModelError, UnsupportedError
from ulna.extents import span
from ulna.formats.onnx.operators.attention import additive_mask, join_heads, split_heads, turned_heads
from ulna.formats.onnx.operators.normalization import layer_normalization, rms_normalization
from ulna.formats.onnx.operators.operands import integer, like, positions_along, widened
from ulna.formats.onnx.operators.qlinear import matmul_integer
from ulna.formats.onnx.operators.quantization import dequantize
from ulna.formats.onnx.operators.registry import Ints, operator
from ulna.ir import FLOAT32, INT32, INT64, Shape, Value
from ulna.ops import Builder, ScatterND
from ulna.ops.checks import require
from ulna.ops.compose.attention import Mask, attention


def _refuse(**inputs: Value | None) -> None:
    for name, given in inputs.items():
        if given:
            raise UnsupportedError(f"the input {name!r} is not supported")


# Activations


@operator("com.microsoft.BiasGelu", wide=True)
def bias_gelu(b: Builder, x: Value, bias: Value) -> Value:
    return b.map("gelu", b.add(x, bias))


@operator("com.microsoft.FastGelu", wide=True)
def fast_gelu(b: Builder, x: Value, bias: Value | None = None) -> Value:
    return b.map("gelu_tanh", b.add(x, bias) if bias else x)


@operator("com.microsoft.QuickGelu", wide=True)
def quick_gelu(b: Builder, x: Value, *, alpha: float = 1.702) -> Value:
    return b.mul(x, b.map("sigmoid", x if alpha == 1 else b.mul(x, alpha)))


# Normalization


def _residual_sum(b: Builder, x: Value, skip: Value, bias: Value | None) -> Value:
    """The bias comes first, so that it can join the product that makes `x`."""
    return b.add(b.add(widened(b, x), widened(b, bias)) if bias else widened(b, x), widened(b, skip))


@operator("com.microsoft.SkipLayerNormalization")
def skip_layer_normalization(
    b: Builder,
    x: Value,
    skip: Value,
    gamma: Value,
    beta: Value | None = None,
    bias: Value | None = None,
    *,
    epsilon: float = 1e-12,
    outputs: int,
) -> list[Value]:
    total = _residual_sum(b, x, skip, bias)
    y, *statistics = layer_normalization(b, total, gamma, beta, epsilon=epsilon, outputs=outputs)
    return [like(b, y, x), *statistics, like(b, total, x)][:outputs]


@operator("com.microsoft.SkipSimplifiedLayerNormalization")
def skip_rms_normalization(
    b: Builder, x: Value, skip: Value, gamma: Value, bias: Value | None = None, *, epsilon: float = 1e-12
) -> list[Value]:
    total = _residual_sum(b, x, skip, bias)
    y, reciprocal = rms_normalization(b, total, gamma, epsilon=epsilon)
    return [like(b, y, x), b.full(reciprocal.shape, 0, FLOAT32), reciprocal, like(b, total, x)]


@operator("com.microsoft.EmbedLayerNormalization")
def embed_layer_normalization(
    b: Builder,
    input_ids: Value,
    segment_ids: Value | None,
    word_embedding: Value,
    position_embedding: Value,
    segment_embedding: Value | None,
    gamma: Value,
    beta: Value,
    mask: Value | None = None,
    position_ids: Value | None = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,
) -> list[Value]:
    batch, tokens = input_ids.shape
    lookups = [(word_embedding, input_ids), (position_embedding, position_ids or b.arange(tokens, INT64))]
    if segment_ids and segment_embedding:
        lookups.append((segment_embedding, segment_ids))
    total = reduce(b.add, [widened(b, b.gather(table, ids, 0)) for table, ids in lookups])
    (y,) = layer_normalization(b, total, gamma, beta, epsilon=epsilon, outputs=1)
    if mask:
        lengths = b.reduce("sum", b.cast(b.map("equal", mask, 1), INT32), [1], keep_axes=False)
    else:
        lengths = b.full([batch], 0, INT32)
    return [like(b, y, word_embedding), lengths, like(b, total, word_embedding)]


@operator("com.microsoft.QEmbedLayerNormalization")
def quantized_embed_layer_normalization(
    b: Builder, input_ids: Value, segment_ids: Value | None, *operands: Value | None, epsilon: float = 1e-12
) -> list[Value]:
    """The `operands` are the three tables, gamma and beta, then the mask, their five scales and their zero points."""
    stored, mask, scales, zero_points = operands[:5], operands[5], operands[6:11], operands[11:]
    words, positions, segments, gamma, beta = (
        dequantize(b, x, scale, zero_point) if x and scale else None
        for x, scale, zero_point in zip(stored, scales, zero_points, strict=True)
    )
    if not (words and positions and gamma and beta):
        raise ModelError("a table, gamma or beta is missing, or its scale")
    y, lengths, _ = embed_layer_normalization(
        b, input_ids, segment_ids, words, positions, segments, gamma, beta, mask, epsilon=epsilon
    )
    return [y, lengths]


# Rotary embedding


def _counting_from(b: Builder, firsts: Value, count: int) -> Value:
    """A row of `count` positions for each of `firsts`."""
    return b.add(b.reshape(b.cast(firsts, INT64), (firsts.type.size, 1)), b.arange(count, INT64))


def _in_rows_of(b: Builder, table: Value, width: int) -> Value:
    """ONNX Runtime steps through a table by the number of angles that it needs, even if the table's rows are longer."""
    rows, columns = table.shape
    require(0 < width <= columns, f"a table of shape {list(table.shape)} doesn't hold {width} angles for each position")
    if width == columns:
        return table
    return b.reshape(b.slice(b.reshape(table, [rows * columns]), 0, span(rows * width)), (rows, width))


@operator("com.microsoft.RotaryEmbedding", wide=True)
def rotary_embedding(
    b: Builder,
    x: Value,
    position_ids: Value,
    cos_cache: Value,
    sin_cache: Value,
    *,
    interleaved: bool = False,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1.0,
    is_packed_batching: bool = False,
) -> Value:
    turned = rotary_embedding_dim or 2 * cos_cache.shape[1]
    heads = x if x.rank == 4 else split_heads(b, x, num_heads if rotary_embedding_dim else x.shape[-1] // turned)
    positions = position_ids if position_ids.rank == 2 else _counting_from(b, position_ids, heads.shape[2])
    require(positions.shape[1] == heads.shape[2], f"position_ids {list(position_ids.shape)} don't fit the tokens")
    cos, sin = (b.gather(_in_rows_of(b, table, turned // 2), positions, 0) for table in (cos_cache, sin_cache))
    y = turned_heads(b, heads, cos, sin, bool(interleaved))
    return y if x.rank == 4 else join_heads(b, y)


# Attention with as many heads of keys as of queries


def _seen_keys(b: Builder, mask: Value, batch: int, count: int) -> Value:
    """A padding mask has a flag for each key, or else starts with each item's length.

    The lengths may be followed by each item's first key, or by two lists of offsets that only GPUs' kernels read.
    """
    if mask.rank > 1:
        require(mask.rank <= 3, f"a padding mask can't have rank {mask.rank}")
        return b.unsqueeze(b.map("greater", mask, 0), [1, 2] if mask.rank == 2 else [1])
    place, bounds = b.arange(count, INT64), b.reshape(b.cast(mask, INT64), (mask.type.size, 1, 1, 1))
    if mask.type.size in (batch, 3 * batch + 2):
        return b.map("less", place, b.slice(bounds, 0, span(batch)))
    require(mask.type.size == 2 * batch, f"a padding mask of {mask.type.size} numbers doesn't fit the batch")
    ends, begins = b.split(bounds, 0, [batch, batch])
    return b.map("and", b.map("less", place, ends), b.map("greater_equal", place, begins))


def _seen_among_more_keys(b: Builder, rows: int, count: int, past_length: int) -> Value:
    """ONNX Runtime's causal mask: the first query follows the past keys, but the last sees all, however many."""
    row = b.unsqueeze(b.arange(rows, INT64), [1])
    is_earlier = b.map("less_equal", b.arange(count, INT64), b.add(row, past_length))
    return b.map("or", is_earlier, b.map("equal", row, rows - 1))


def _attend(
    b: Builder,
    queries: Value,
    keys: Value,
    values: Value,
    padding: Value | None,
    bias: Value | None,
    past_length: int,
    *,
    scale: float = 0.0,
    unidirectional: bool = False,
    mask_filter_value: float = -10000.0,
) -> Value:
    (batch, _, rows, depth), count = queries.shape, keys.shape[2]
    masks = [Mask(bias)] if bias else []
    if padding:
        masks.append(additive_mask(b, _seen_keys(b, padding, batch, count), mask_filter_value, keys))
    starts = None
    if unidirectional and count <= past_length + rows:
        starts = b.scalar(past_length, INT32)
    elif unidirectional:
        masks.append(additive_mask(b, _seen_among_more_keys(b, rows, count, past_length), -math.inf, keys))
    y = attention(b, queries, keys, values, scale=scale or 1 / math.sqrt(depth), masks=masks, starts=starts)
    return join_heads(b, y)


@operator("com.microsoft.MultiHeadAttention", wide=True, wraps=_attend)
def multi_head_attention(
    b: Builder,
    query: Value,
    key: Value | None = None,
    value: Value | None = None,
    bias: Value | None = None,
    key_padding_mask: Value | None = None,
    attention_bias: Value | None = None,
    past_key: Value | None = None,
    past_value: Value | None = None,
    past_sequence_length: Value | None = None,
    cache_indirection: Value | None = None,
    *,
    num_heads: int,
    outputs: int,
    **attributes: Any,
) -> list[Value]:
    _refuse(past_sequence_length=past_sequence_length, cache_indirection=cache_indirection)
    if outputs > 3:
        raise UnsupportedError("the output 'qk' is not supported")
    if not (key and value):
        raise UnsupportedError("packed queries, keys and values are not supported; export the model for the CPU")
    operands = [query, key, value]
    if bias:  # keys and values that are already split into heads have had theirs
        biases = b.split(bias, 0, [query.shape[2], query.shape[2], bias.shape[0] - 2 * query.shape[2]])
        operands = [b.add(x, own) if x.rank == 3 else x for x, own in zip(operands, biases, strict=True)]
    queries, keys, values = (x if x.rank == 4 else split_heads(b, x, num_heads) for x in operands)
    require(bool(past_key) == bool(past_value), "past_key and past_value go together")
    if past_key and past_value:
        if key.rank == 4:
            raise UnsupportedError("past_key is not supported beside a key that is split into heads, and so is a cache")
        keys, values = b.concat([past_key, keys], 2), b.concat([past_value, values], 2)
    past_length = past_key.shape[2] if past_key else 0
    y = _attend(b, queries, keys, values, key_padding_mask, attention_bias, past_length, **attributes)
    return [y, keys, values]


def _self_attention(
    b: Builder,
    packed: Value,
    padding: Value | None,
    past: Value | None,
    bias: Value | None,
    num_heads: int,
    sizes: Ints,
    outputs: int,
    **attributes: Any,
) -> list[Value]:
    """`packed` has each token's queries, keys and values. The cache is its keys stacked on its values."""
    parts = b.split(packed, 2, sizes or [packed.shape[2] // 3] * 3)
    queries, keys, values = (split_heads(b, x, num_heads) for x in parts)
    if past:
        keys, values = (b.concat([b.item(past, place), x], 2) for place, x in enumerate((keys, values)))
    if padding and padding.shape[1:] == (1,):  # it would lower all of a query's scores alike
        padding = None
    y = _attend(b, queries, keys, values, padding, bias, past.shape[3] if past else 0, **attributes)
    return [y, b.stack([keys, values], 0)] if outputs > 1 else [y]


@operator("com.microsoft.Attention", wide=True, wraps=_attend)
def projected_attention(
    b: Builder,
    x: Value,
    weights: Value,
    bias: Value | None = None,
    mask_index: Value | None = None,
    past: Value | None = None,
    attention_bias: Value | None = None,
    past_sequence_length: Value | None = None,
    *,
    num_heads: int,
    qkv_hidden_sizes: Ints = (),
    do_rotary: Literal[0] = 0,
    rotary_embedding_dim: int = 0,
    past_present_share_buffer: Literal[0] = 0,
    outputs: int,
    **attributes: Any,
) -> list[Value]:
    packed = b.matmul(x, weights, bias)
    return _self_attention(
        b, packed, mask_index, past, attention_bias, num_heads, qkv_hidden_sizes, outputs, **attributes
    )


@operator("com.microsoft.QAttention", wraps=_attend)
def quantized_attention(
    b: Builder,
    x: Value,
    weights: Value,
    bias: Value,
    input_scale: Value,
    weight_scale: Value,
    mask_index: Value | None = None,
    input_zero_point: Value | None = None,
    weight_zero_point: Value | None = None,
    past: Value | None = None,
    *,
    num_heads: int,
    do_rotary: Literal[0] = 0,
    past_present_share_buffer: Literal[0] = 0,
    outputs: int,
    **attributes: Any,
) -> list[Value]:
    sums = like(b, matmul_integer(b, x, weights, input_zero_point, weight_zero_point), input_scale)
    packed = b.add(b.mul(sums, b.mul(input_scale, weight_scale)), bias)
    return _self_attention(b, packed, mask_index, past, None, num_heads, (), outputs, **attributes)


# Grouped attention, whose cache has a length for each item of the batch


def _with_room(b: Builder, past: Value | None, new: Value, total: int) -> Value:
    """The cache, at least `total` long. What the added places hold doesn't matter."""
    if past and total <= past.shape[2]:
        return past
    cache = b.concat([past, new], 2) if past else new
    if cache.shape[2] == total:
        return cache
    cache = past or b.slice(new, 2, span(0))
    return b.pad(cache, [(0, 0), (0, 0), (0, total - cache.shape[2]), (0, 0)])


def _written(b: Builder, past: Value | None, new: Value, indices: Value, total: int) -> Value:
    cache = _with_room(b, past, new, total)
    return b.apply(ScatterND(), cache, indices, new) if new.shape[2] else cache


def _cache_indices(b: Builder, positions: Value, shape: Shape) -> Value:
    """For `ScatterND`: the item, head and position of each of the new rows, which have this `shape`."""
    coordinates = positions_along(b, shape, 0), positions_along(b, shape, 1), b.unsqueeze(positions, [1])
    return b.stack([b.broadcast(each, shape) for each in coordinates], -1)


def _share_beside_sinks(b: Builder, scores: Value, sinks: Value | float) -> Value:
    """The share of each query's weight that is left to its keys, if a sink with no value competes with them."""
    peak = b.reduce("max", scores, [-1])
    log_total = b.add(b.map("log", b.reduce("sum", b.map("exp", b.sub(scores, peak)), [-1])), peak)
    return b.map("sigmoid", b.sub(log_total, sinks))


@operator("com.microsoft.GroupQueryAttention", wide=True)
def group_query_attention(
    b: Builder,
    query: Value,
    key: Value | None,
    value: Value | None,
    past_key: Value | None,
    past_value: Value | None,
    seqlens_k: Value,
    total_sequence_length: Value,
    cos_cache: Value | None = None,
    sin_cache: Value | None = None,
    position_ids: Value | None = None,
    attention_bias: Value | None = None,
    head_sink: Value | None = None,
    k_scale: Value | None = None,
    v_scale: Value | None = None,
    q_norm_weight: Value | None = None,
    k_norm_weight: Value | None = None,
    query_seqlens: Value | None = None,
    *,
    num_heads: int,
    kv_num_heads: int,
    scale: float = 0.0,
    softcap: float = 0.0,
    causal: bool = True,
    local_window_size: int = -1,
    do_rotary: bool = False,
    rotary_interleaved: bool = False,
    smooth_softmax: int = 0,
    qk_output: Literal[0] = 0,
    sliding_window_cache: Literal[0] = 0,
    k_quant_type: Literal["NONE"] = "NONE",
    v_quant_type: Literal["NONE"] = "NONE",
    kv_cache_bit_width: Literal[0] = 0,
) -> list[Value]:
    _refuse(k_scale=k_scale, v_scale=v_scale, q_norm_weight=q_norm_weight, k_norm_weight=k_norm_weight)
    if local_window_size == 0:
        raise UnsupportedError("local_window_size=0 is not supported: it has meant both every key and none")
    require(bool(key) == bool(value) and bool(past_key) == bool(past_value), "keys and values go together")
    if not (key and value):
        depth = query.shape[2] // (num_heads + 2 * kv_num_heads)
        query, key, value = b.split(query, 2, [heads * depth for heads in (num_heads, kv_num_heads, kv_num_heads)])
    queries = split_heads(b, query, num_heads)
    keys, values = (split_heads(b, x, kv_num_heads) for x in (key, value))
    (batch, _, tokens, depth), total = queries.shape, integer(b, total_sequence_length)
    require(seqlens_k.type.size == batch, "seqlens_k needs one number for each item of the batch")
    require(tokens <= total, f"its {tokens} queries are more than the total length, {total}")
    is_shared = keys.shape[2] == 0 and past_key  # another layer has put these tokens into the cache
    require(is_shared or keys.shape[2] == tokens, "it needs a key for each query")

    # The queries may be padded on the right. Unless `query_seqlens` says by how much, only those of a prompt are.
    lengths = b.add(b.reshape(seqlens_k, [batch]), 1)
    starts = b.map("max", b.sub(lengths, query_seqlens or tokens), 0)
    positions = _counting_from(b, starts, tokens)
    if do_rotary:
        require(cos_cache and sin_cache, "do_rotary needs cos_cache and sin_cache")
        assert cos_cache and sin_cache
        require(total <= cos_cache.shape[0], f"cos_cache has {cos_cache.shape[0]} positions, and not {total}")
        if position_ids and tokens == total and not query_seqlens:  # a prompt's positions count up from the very first
            position_ids = _counting_from(b, b.item(b.item(position_ids, 0), 0), tokens)
        cos, sin = (b.gather(table, position_ids or positions, 0) for table in (cos_cache, sin_cache))
        turn = partial(turned_heads, b, cos=cos, sin=sin, interleaved=bool(rotary_interleaved))
        queries, keys = turn(queries), keys if is_shared else turn(keys)
    indices = _cache_indices(b, b.slice(positions, 1, span(keys.shape[2])), keys.shape[:3])
    keys, values = _written(b, past_key, keys, indices, total), _written(b, past_value, values, indices, total)

    attend = partial(
        attention,
        b,
        queries,
        b.slice(keys, 2, span(total)),
        b.slice(values, 2, span(total)),
        scale=scale or 1 / math.sqrt(depth),
        softcap=max(softcap, 0.0),
        masks=[Mask(b.slice(attention_bias, -1, span(total)))] if attention_bias else [],
        lengths=lengths,
        starts=starts if causal else None,
        window=max(local_window_size, 0),
        zeroed_rows="hidden",
    )
    y = attend()
    if head_sink or smooth_softmax == 1:
        sinks = b.unsqueeze(head_sink, [1, 2]) if head_sink else 0.0
        y = b.mul(y, _share_beside_sinks(b, attend(stage="masked"), sinks))
    return [join_heads(b, y), keys, values]
