"""ONNX Runtime's attention operators that have as many heads of keys as of queries."""

import math
from typing import Any, Literal

from ulna.errors import UnsupportedError
from ulna.extents import span
from ulna.formats.onnx.operators.attention import additive_mask, join_heads, split_heads
from ulna.formats.onnx.operators.operands import like, refuse_inputs
from ulna.formats.onnx.operators.qlinear import matmul_integer
from ulna.formats.onnx.operators.registry import Ints, operator
from ulna.ir import INT32, INT64, Value
from ulna.ops import Builder
from ulna.ops.checks import require
from ulna.ops.compose.attention import Mask, attention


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
    refuse_inputs(past_sequence_length=past_sequence_length, cache_indirection=cache_indirection)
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
