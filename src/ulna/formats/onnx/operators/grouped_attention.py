"""ONNX Runtime's rotary embedding, and its grouped attention, whose cache has a length for each item of the batch."""

import math
from functools import partial
from typing import Literal

from ulna.errors import ModelError, UnsupportedError
from ulna.extents import span
from ulna.formats.onnx.operators.attention import join_heads, rotated_heads, split_heads
from ulna.formats.onnx.operators.operands import integer, positions_along, refuse_inputs
from ulna.formats.onnx.operators.registry import operator
from ulna.ir import INT64, Shape, Value
from ulna.ops import Builder, ScatterND
from ulna.ops.checks import require
from ulna.ops.compose.attention import Mask, attention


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
    rotary_width = rotary_embedding_dim or 2 * cos_cache.shape[1]
    heads = x if x.rank == 4 else split_heads(b, x, num_heads if rotary_embedding_dim else x.shape[-1] // rotary_width)
    positions = position_ids if position_ids.rank == 2 else _counting_from(b, position_ids, heads.shape[2])
    require(positions.shape[1] == heads.shape[2], f"position_ids {list(position_ids.shape)} don't fit the tokens")
    cos, sin = (b.gather(_in_rows_of(b, table, rotary_width // 2), positions, 0) for table in (cos_cache, sin_cache))
    y = rotated_heads(b, heads, cos, sin, bool(interleaved))
    return y if x.rank == 4 else join_heads(b, y)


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
    refuse_inputs(k_scale=k_scale, v_scale=v_scale, q_norm_weight=q_norm_weight, k_norm_weight=k_norm_weight)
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
        if not (cos_cache and sin_cache):
            raise ModelError("do_rotary needs cos_cache and sin_cache")
        require(total <= cos_cache.shape[0], f"cos_cache has {cos_cache.shape[0]} positions, and not {total}")
        if position_ids and tokens == total and not query_seqlens:  # a prompt's positions count up from the very first
            position_ids = _counting_from(b, b.item(b.item(position_ids, 0), 0), tokens)
        cos, sin = (b.gather(table, position_ids or positions, 0) for table in (cos_cache, sin_cache))
        turn = partial(rotated_heads, b, cos=cos, sin=sin, interleaved=bool(rotary_interleaved))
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
