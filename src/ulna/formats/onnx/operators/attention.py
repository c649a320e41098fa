"""ONNX's own attention and rotary embedding."""

import math
from functools import partial
from typing import Literal

from ulna.extents import span
from ulna.formats.onnx.operators.operands import like
from ulna.formats.onnx.operators.registry import operator
from ulna.ir import BOOL, INT64, Value
from ulna.ops import Builder
from ulna.ops.checks import require
from ulna.ops.compose.attention import Mask, Stage, attention, rotary

_STAGES: tuple[Stage, ...] = ("scaled", "capped", "masked", "weights")


def split_heads(b: Builder, x: Value, heads: int) -> Value:
    """`[batch, tokens, heads * depth]` as `[batch, heads, tokens, depth]`."""
    require(x.rank == 3 and heads > 0 and x.shape[2] % heads == 0, f"{list(x.shape)} doesn't hold {heads} heads")
    return b.move_axis(b.reshape(x, (*x.shape[:2], heads, x.shape[2] // heads)), 2, 1)


def join_heads(b: Builder, x: Value) -> Value:
    batch, heads, tokens, depth = x.shape
    return b.reshape(b.move_axis(x, 1, 2), (batch, tokens, heads * depth))


def additive_mask(b: Builder, sees: Value, penalty: float, model: Value) -> Mask:
    """0 where a query `sees` a key and `penalty` elsewhere, in the type of `model`."""
    return Mask(b.select(sees, b.scalar(0, model.storage.real_dtype), penalty))


def rotated_heads(b: Builder, x: Value, cos: Value, sin: Value, interleaved: bool) -> Value:
    """`x[batch, head, token, :]`, turned by the angles of `cos[batch, token, :]` and `sin`."""
    require(cos.rank == 3, f"a rotary embedding needs angles for each token, not {list(cos.shape)}")
    cos, sin = (b.unsqueeze(like(b, table, x), [1]) for table in (cos, sin))
    return rotary(b, x, cos, sin, interleaved)


@operator("RotaryEmbedding", wide=True)
def rotary_embedding(
    b: Builder,
    x: Value,
    cos_cache: Value,
    sin_cache: Value,
    position_ids: Value | None = None,
    *,
    interleaved: bool = False,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
) -> Value:
    heads = x if x.rank == 4 else split_heads(b, x, num_heads)
    pairs = span((rotary_embedding_dim or heads.shape[-1]) // 2)
    tables = (b.gather(table, position_ids, 0) if position_ids else table for table in (cos_cache, sin_cache))
    cos, sin = (b.slice(table, -1, pairs) for table in tables)
    y = rotated_heads(b, heads, cos, sin, bool(interleaved))
    return y if x.rank == 4 else join_heads(b, y)


def _given_mask(b: Builder, mask: Value, keys: Value) -> Mask:
    """The keys past the end of a short mask are hidden."""
    added = additive_mask(b, mask, -math.inf, keys).value if mask.dtype == BOOL else like(b, mask, keys)
    missing = keys.shape[2] - mask.shape[-1]
    return Mask(b.pad(added, [*[(0, 0)] * (mask.rank - 1), (0, missing)], fill=-math.inf))


def _window_mask(b: Builder, queries: Value, keys: Value, starts: Value, left: int, right: int) -> Mask:
    positions = b.add(
        b.reshape(starts, (starts.type.size, 1, 1, 1)), b.unsqueeze(b.arange(queries.shape[2], INT64), [1])
    )
    distance = b.sub(positions, b.arange(keys.shape[2], INT64))
    within = b.clamp(distance, -math.inf if right < 0 else -right, math.inf if left < 0 else left)
    return additive_mask(b, b.map("equal", distance, within), -math.inf, keys)


@operator("Attention", wide=True)
def scaled_dot_product_attention(
    b: Builder,
    query: Value,
    key: Value,
    value: Value,
    attn_mask: Value | None = None,
    past_key: Value | None = None,
    past_value: Value | None = None,
    nonpad_kv_seqlen: Value | None = None,
    *,
    is_causal: bool = False,
    q_num_heads: int = 0,
    kv_num_heads: int = 0,
    scale: float | None = None,
    softcap: float = 0.0,
    left_window_size: int = -1,
    right_window_size: int = -1,
    qk_matmul_output_mode: Literal[0, 1, 2, 3] = 0,
    softmax_precision: int = 1,
    outputs: int,
) -> list[Value]:
    require(query.rank == key.rank == value.rank in (3, 4), "its queries, keys and values must all have rank 3 or 4")
    require(bool(past_key) == bool(past_value), "past_key and past_value go together")
    require(not (past_key and nonpad_kv_seqlen), "nonpad_kv_seqlen can't be given with past_key")
    require(min(left_window_size, right_window_size) >= -1, "a window's size can't be less than -1")
    queries, keys, values = query, key, like(b, value, query)
    if query.rank == 3:
        queries = split_heads(b, queries, q_num_heads)
        keys, values = (split_heads(b, x, kv_num_heads) for x in (keys, values))
    if past_key and past_value:
        keys, values = b.concat([past_key, keys], 2), b.concat([like(b, past_value, query), values], 2)

    if nonpad_kv_seqlen:
        starts = b.sub(b.cast(nonpad_kv_seqlen, INT64), queries.shape[2])
    else:
        starts = b.scalar(past_key.shape[2] if past_key else 0, INT64)
    masks = [_given_mask(b, attn_mask, keys)] if attn_mask else []
    if not is_causal and max(left_window_size, right_window_size) >= 0:
        masks.append(_window_mask(b, queries, keys, starts, left_window_size, right_window_size))
    attend = partial(
        attention,
        b,
        queries,
        keys,
        values,
        scale=1 / math.sqrt(queries.shape[3]) if scale is None else scale,
        softcap=max(softcap, 0.0),
        masks=masks,
        lengths=nonpad_kv_seqlen,
        starts=starts if is_causal else None,
        window=left_window_size + 1 if is_causal else 0,
        zeroed_rows="hidden",
    )
    results = [attend() if query.rank == 4 else join_heads(b, attend()), keys, like(b, values, value)]
    return [*results, attend(stage=_STAGES[qk_matmul_output_mode])] if outputs > 3 else results
