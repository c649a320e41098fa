"""Recognising attention and rotary embedding in what exporters spell out, and spelling them out for other backends.

Attention is found from its last product, by walking back to its first. Brackets mark what may be missing:

    queries [* scale] ─┐
                       @ ─ [* scale] [softcap] [+ mask] [where(mask)] ─ softmax ─ [NaN as 0] ─┐
    keys [repeated] ───┘                                                                      @
    values [repeated] ────────────────────────────────────────────────────────────────────────┘

Reshapes that only regroup the heads may come anywhere. No mask is taken to be causal: the kernel tests it.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from ulna.extents import is_free, is_whole, surely_same
from ulna.ir import FLOAT32, Node, Shape, Value
from ulna.ir.types import with_rank
from ulna.ops import (
    Attention,
    Broadcast,
    Concat,
    Map,
    MatMul,
    Reduce,
    Reshape,
    Rotary,
    Select,
    Slice,
    Softmax,
    Transpose,
)
from ulna.ops.attention import ZeroedRows
from ulna.ops.compose.attention import Mask, attention, spelled_out_attention, spelled_out_rotary, swap_last_axes
from ulna.passes.matching import either_way, made_by, moved_by, operands_of, plain_float32, scalar
from ulna.passes.rewrite import Rewriter, rule
from ulna.records import record

_MAX_DEPTH = 512
"""Deeper heads would not stay in the cache, and are better left to matrix products."""
_MAX_STEPS = 12
"""Between the first product and the softmax."""


def _is_short(extent: int) -> bool:
    return not is_free(extent) and 0 < extent <= _MAX_DEPTH


def has_fused_form(node: Node) -> bool:
    """Whether a backend that takes `Attention` and `Rotary` must take this one."""
    return node.inputs[0].storage.real_dtype == FLOAT32 and all(_is_short(x.shape[-1]) for x in node.inputs[:3])


@rule(Attention, Rotary)
def spell_out(r: Rewriter, node: Node, op: Attention | Rotary) -> Value:
    if isinstance(op, Attention):
        return r.convert(spelled_out_attention(r, op, *node.inputs), node.output.storage)
    return r.convert(spelled_out_rotary(r, op, *node.inputs), node.output.storage)


@rule(Attention, Rotary)
def spell_out_unusual(r: Rewriter, node: Node, op: Attention | Rotary) -> Value | Sequence[Value] | None:
    return None if has_fused_form(node) else spell_out.rewrite(r, node, op)


def _is_moderate(factor: float) -> bool:
    """Whether it is positive, and can be applied earlier or later without an overflow to speak of."""
    return 2**-16 < factor < 2**16


def _scaled(value: Value) -> tuple[Value, float] | None:
    """`x` and the factor, if `value` is `x` times a moderate number."""
    pairs = [(x, scalar(factor)) for x, factor in either_way(operands_of(value, "mul"))]
    if (quotient := operands_of(value, "div")) and (divisor := scalar(quotient[1])):
        pairs.append((quotient[0], 1 / divisor))
    for x, factor in pairs:
        if factor and _is_moderate(factor) and plain_float32(x) and x.rank == value.rank:
            return x, factor
    return None


def _regrouped(value: Value) -> Value | None:
    """The operand, if `value` is a reshape that leaves each matrix as it is."""
    found = moved_by(value, Reshape)
    return found.source if found and surely_same(found.source.shape[-2:], value.shape[-2:]) else None


def _swapped(value: Value) -> Value | None:
    """The operand, if `value` is a transpose of each of its matrices."""
    found = moved_by(value, Transpose)
    return (
        found.source if found and found.op.order == (*range(value.rank - 2), value.rank - 1, value.rank - 2) else None
    )


@record
class _Scores:
    """What is done to the first product, up to some value."""

    queries: Value
    keys: Value
    """As the product reads them: one to a column."""
    heads: Shape
    """The product's leading axes."""
    scale: float = 1.0
    softcap: float = 0.0
    is_capping: bool = False
    """Whether the last step was the softcap's `tanh`, whose factor is still to come."""
    masks: tuple[Mask, ...] = ()
    masked_heads: Shape | None = None
    """The leading axes of the scores, as the masks saw them."""

    def times(self, factor: float) -> "_Scores | None":
        if factor == 1 and not self.is_capping:
            return self
        if self.masks:
            return None
        softcap = factor if self.is_capping else self.softcap * factor
        return replace(self, scale=self.scale * factor, softcap=softcap, is_capping=False)

    def masked(self, mask: Mask, heads: Shape) -> "_Scores | None":
        if self.is_capping or (self.masks and not surely_same(heads, self.masked_heads)):
            return None
        return replace(self, masks=(*self.masks, mask), masked_heads=heads)


def _scores(r: Rewriter, value: Value, steps: int = _MAX_STEPS) -> _Scores | None:
    node = value.producer
    if not (node and steps and plain_float32(value)):
        return None

    def moved(x: Value) -> _Scores | None:
        return _scores(r, x, steps - 1) if r.used_once(x) else None

    def before(x: Value) -> _Scores | None:
        return moved(x) if surely_same(x.shape, value.shape) else None

    if isinstance(node.op, MatMul):
        return _Scores(node.inputs[0], node.inputs[1], value.shape[:-2]) if len(node.inputs) == 2 else None
    if inner := _regrouped(value):
        return moved(inner)
    if (inner := _swapped(value)) and (found := moved(inner)) and not found.masks:  # Keras has the keys first
        return replace(found, queries=swap_last_axes(r, found.keys), keys=swap_last_axes(r, found.queries))
    if scaled := _scaled(value):
        x, factor = scaled
        return found.times(factor) if (found := before(x)) else None
    if capped := operands_of(value, "tanh"):
        found = before(capped[0])
        is_plain = found and not (found.masks or found.softcap or found.is_capping)
        return replace(found, is_capping=True) if found and is_plain else None
    for x, added in either_way(operands_of(value, "add")):
        if plain_float32(added) and (found := before(x)):
            return found.masked(Mask(added), value.shape[:-2])
    if isinstance(node.op, Select):
        condition, if_true, if_false = node.inputs
        for x, other in either_way((if_true, if_false)):
            if (fill := scalar(other)) is not None and not math.isnan(fill) and (found := before(x)):
                keeps = condition if x is if_true else r.map("not", condition)
                return found.masked(Mask(keeps, fill), value.shape[:-2])
    return None


def _negated(flags: Value) -> Value | None:
    found = made_by(flags, Map)
    return found.operands[0] if found and found.op.function == "not" else None


def _tests_for_hidden_rows(flags: Value, scores: Value) -> bool:
    """Whether it is `not any(scores != -inf)` along the rows, as PyTorch's safe softmax has it."""
    any_seen = _negated(flags)
    reduced = made_by(any_seen, Reduce) if any_seen else None
    if not reduced or reduced.op != Reduce("max", (scores.rank - 1,)):
        return False
    (is_seen,) = reduced.operands
    is_hidden = _negated(is_seen)  # `!=` may be written as `not ==`
    test = made_by(is_hidden or is_seen, Map)
    if not test or test.op.function != ("equal" if is_hidden else "not_equal"):
        return False
    tested, bound = test.operands
    return tested is scores and scalar(bound) == -math.inf


def _softmax_behind(r: Rewriter, weights: Value) -> tuple[Softmax, Value, ZeroedRows] | None:
    """The softmax that makes `weights` and nothing else, its scores, and the rows that become zeros on the way."""
    while r.used_once(weights) and (inner := _regrouped(weights)):
        weights = inner
    if not r.used_once(weights) or not plain_float32(weights):
        return None
    selected = made_by(weights, Select)
    flags, zero, raw = selected.operands if selected else (None, None, weights)
    if not (found := made_by(raw, Softmax)) or not plain_float32(raw) or not surely_same(raw.shape, weights.shape):
        return None
    softmax, (scores,) = found
    if softmax.axis != raw.rank - 1 or softmax.log or softmax.beta <= 0:
        return None
    # The test for NaN reads the softmax twice more, and the test for hidden rows reads the scores once more.
    uses = r.use_count(raw), r.use_count(scores)
    if not (flags and zero):
        return (softmax, scores, "none") if uses == (1, 1) else None
    if not zero.constant or zero.real_data.any():
        return None
    if uses == (3, 1) and made_by(flags, Map) == (Map("not_equal"), (raw, raw)):
        return softmax, scores, "nan"
    return (softmax, scores, "hidden") if uses == (1, 2) and _tests_for_hidden_rows(flags, scores) else None


class _Factor(NamedTuple):
    """An operand of a product is `scale * source`, with its heads regrouped and perhaps its matrices transposed."""

    source: Value
    scale: float
    is_transposed: bool


def _factor(x: Value, takes_scale: bool = True) -> _Factor:
    scale, is_transposed = 1.0, False
    while True:
        if takes_scale and (scaled := _scaled(x)):
            x, factor = scaled
            scale *= factor
        elif inner := _swapped(x):
            x, is_transposed = inner, not is_transposed
        elif inner := _regrouped(x):
            x = inner
        else:
            return _Factor(x, scale, is_transposed)


def _unrepeated(x: Value, heads: Shape) -> tuple[Value, Shape] | None:
    """The source and its leading axes, if `x` repeats each of its heads to make the axes `heads`."""
    found = moved_by(x, Broadcast)
    if not found or x.rank != len(heads) + 3 or not surely_same(x.shape[:-4], heads[:-1]):
        return None
    repeats_only_heads = surely_same(found.source.shape, (*x.shape[:-3], 1, *x.shape[-2:]))
    return (found.source, x.shape[:-3]) if repeats_only_heads else None


def _matrices(r: Rewriter, source: Value, heads: Shape, is_transposed: bool) -> Value:
    x = r.reshape(source, (*heads, *source.shape[-2:]))
    return swap_last_axes(r, x) if is_transposed else x


def _heads(scores: _Scores, last: Node) -> tuple[Shape, Shape] | None:
    """The leading axes of the queries, and those of the keys and values."""
    queries, keys, weights, values, result = (
        x.shape[:-2] for x in (scores.queries, scores.keys, *last.inputs, last.output)
    )
    heads = (scores.masked_heads if scores.masks else queries) or (1,)
    if surely_same(queries, keys) and surely_same(weights, values):
        return heads, heads
    # Keys and values may be broadcast, if both are alike and the heads are never regrouped.
    if not all(surely_same(axes, heads) for axes in (queries, scores.heads, weights, result)):
        return None
    return (heads, with_rank(keys, len(heads))) if surely_same(keys, values) else None


@rule(MatMul, absorbs=True)
def recognise_attention(r: Rewriter, node: Node, op: MatMul) -> Value | None:
    if len(node.inputs) != 2 or node.inputs[1].constant or not (found := _softmax_behind(r, node.inputs[0])):
        return None
    softmax, last_scores, zeroed_rows = found
    scores = _scores(r, last_scores)
    if not scores or scores.is_capping or not (scores := scores.times(softmax.beta)):
        return None
    last_operand = node.inputs[1]
    if not all(map(plain_float32, (scores.queries, scores.keys, last_operand))) or scores.keys.constant:
        return None
    if not (_is_short(scores.queries.shape[-1]) and _is_short(last_operand.shape[-1])):
        return None
    if not (all_heads := _heads(scores, node)):
        return None

    heads, key_heads = all_heads
    queries, keys, values = _factor(scores.queries), _factor(scores.keys), _factor(last_operand, takes_scale=False)
    scale = scores.scale * queries.scale * keys.scale
    if not _is_moderate(scale):
        return None
    key_source, value_source = keys.source, values.source
    grouped_keys, grouped_values = _unrepeated(key_source, key_heads), _unrepeated(value_source, key_heads)
    if grouped_keys and grouped_values and surely_same(grouped_keys[1], grouped_values[1]):
        (key_source, key_heads), (value_source, _) = grouped_keys, grouped_values
    y = attention(
        r,
        _matrices(r, queries.source, heads, queries.is_transposed),
        _matrices(r, key_source, key_heads, not keys.is_transposed),
        _matrices(r, value_source, key_heads, values.is_transposed),
        scale=scale,
        softcap=scores.softcap,
        masks=scores.masks,
        zeroed_rows=zeroed_rows,
    )
    return r.convert(r.reshape(y, node.output.shape), node.output.storage)


def _is_part_of(part: Value, x: Value, columns: range) -> bool:
    found = moved_by(part, Slice)
    if not found or found.source is not x:
        return False
    *outer, last = found.op.ranges
    return surely_same(last, columns) and all(map(is_whole, outer, x.shape))


def _is_turned(turned: Value, x: Value) -> bool:
    """Whether it is `concat(-second_half, first_half)` of the rows of `x`."""
    found, width = made_by(turned, Concat), x.shape[-1] if x.rank else 0
    if not found or found.op.axis != x.rank - 1 or len(found.operands) != 2 or not _is_short(width) or width % 2:
        return False
    negated, first_half = operands_of(found.operands[0], "neg"), found.operands[1]
    if not negated or not plain_float32(turned):
        return False
    return _is_part_of(negated[0], x, range(width // 2, width)) and _is_part_of(first_half, x, range(width // 2))


@rule(Map, absorbs=True)
def recognise_rotary(r: Rewriter, node: Node, op: Map) -> Value | None:
    """`x * cos + concat(-second_half, first_half) * sin`."""
    if op.function != "add":
        return None
    for straight, across in either_way(node.inputs):
        for turned, sin in either_way(operands_of(across, "mul")):
            for x, cos in either_way(operands_of(straight, "mul")):
                if not _is_turned(turned, x) or not all(map(plain_float32, (x, cos, sin))):
                    continue
                is_whole_rows = surely_same(cos.shape, sin.shape) and surely_same(cos.shape[-1:], x.shape[-1:])
                if is_whole_rows and surely_same(x.shape, node.output.shape):
                    cos, sin = (r.reshape(table, with_rank(table.shape, x.rank)) for table in (cos, sin))
                    return r.apply(Rotary(), x, cos, sin, storage=node.output.storage)
    return None
