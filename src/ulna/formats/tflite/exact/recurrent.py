"""Integer LSTMs and SVDF. Gates are fractions of 16 bits, and the sums before them have 3 integer bits."""

import math
from collections.abc import Sequence
from functools import cache

import numpy as np

from ulna.formats.tflite import options as o
from ulna.formats.tflite.exact import series
from ulna.formats.tflite.exact.linear import as_int32, sums_of_products
from ulna.formats.tflite.exact.operands import no_exact_form, require_quantized, scale, scale32
from ulna.formats.tflite.exact.registry import exact
from ulna.formats.tflite.operators import recurrent
from ulna.formats.tflite.operators.registry import Use
from ulna.ir import INT32, INT64, Array, Storage, Value
from ulna.ops import Builder, MatMul
from ulna.ops.compose import fixed_point as fixed
from ulna.ops.compose.fixed_point import Integers, Multiplier, rounding_shift_right
from ulna.ops.compose.recurrent import Gate, Lstm, Step, join_rows
from ulna.records import record

_INT16_BOUNDS = -(2**15), 2**15 - 1
_GATE_INTEGER_BITS = 3


def _every_int16() -> Array:
    """In the order of an index that counts from the end if it is negative."""
    return np.arange(2**16).astype(np.int16).astype(INT64)


@cache
def _logistic_table() -> Array:
    return series.logistic(_every_int16(), _GATE_INTEGER_BITS, 16).astype(np.int16)


@cache
def _tanh_table(integer_bits: int) -> Array:
    return series.tanh(_every_int16(), integer_bits, 16).astype(np.int16)


def _plain(b: Builder, x: Value) -> Integers:
    return Integers(b, b.reinterpret(x, None)).astype(INT32)


def _scaled(x: Integers, ratio: float | np.float32, largest: float = math.inf) -> Integers:
    return Integers(x.builder, fixed.scaled(x.builder, x.value, Multiplier.of(ratio), largest))


def _product(
    b: Builder, x: Value, weights: Sequence[Value], bias: Value | None, results: Sequence[Storage]
) -> Integers:
    """`x[rows, k]` times several matrices `[n, k]` at once, each scaled to the levels of its own result."""
    require_quantized("int8", x, *weights)
    sums = sums_of_products(b, MatMul(), x, b.transpose(join_rows(b, weights), (1, 0)), bias)
    ratios = [scale32(own) * scale32(x) / scale32(result) for own, result in zip(weights, results, strict=True)]
    factor = Multiplier.of(np.repeat(ratios, weights[0].shape[0]))
    return Integers(b, fixed.scaled(b, as_int32(b, sums), factor, sums.largest))


def _normalized(x: Integers, weights: Value, bias: Value | None) -> Integers:
    """Layer normalization, with 10 more bits for the mean and the standardized sums."""
    b, count, wide = x.builder, int(weights.type.size), x.astype(INT64)
    mean = (wide.sum() * 1024).over(count)
    variance = ((wide * wide).sum() * (2**20 // count) - mean * mean).over(2**20)
    least = int(np.clip(10000 * scale32(weights), 1, 2**30))
    variance = Integers(b, b.select(b.map("less", variance.value, 1), least, variance.value))
    standard = series.over_square_root(wide * 1024 - mean, variance)
    weighted = standard.astype(INT32) * _plain(b, weights)
    biased = weighted + _plain(b, bias) if bias else weighted
    return _scaled(rounding_shift_right(biased.astype(INT64), 10).astype(INT32), scale(weights) * 2**12).clip(
        *_INT16_BOUNDS
    )


@record
class FixedPointLstm(Lstm):
    def _input_products_and_step(self, b: Builder, x: Value, h: Value, c: Value) -> tuple[Value, Step]:
        require_quantized("int8", x, h, self.hidden or h)
        require_quantized("int16", c, *(gate.storage for gate in self._gates.values()))
        gates, (time, batch, features) = list(self._gates.values()), x.shape
        storages, zeros = [gate.storage for gate in gates], b.full(c.shape[1:], 0, INT32)
        biases = [_plain(b, gate.bias).value if gate.bias and not gate.norm_weights else zeros for gate in gates]
        rows, weights = b.reshape(x, (time * batch, features)), [gate.input_weights for gate in gates]
        from_input = _product(b, rows, weights, b.concat(biases, 0), storages).clip(*_INT16_BOUNDS).value

        def step(inner: Builder, state: Sequence[Value], item: Value) -> tuple[Value, Value]:
            h, c = state
            sums = _product(inner, h, [gate.recurrent_weights for gate in gates], None, storages)
            parts = inner.split((sums + Integers(inner, item)).clip(*_INT16_BOUNDS).value, 1, [c.shape[1]] * len(gates))
            by_gate = {name: Integers(inner, part) for name, part in zip(self._gates, parts, strict=True)}
            return self._update(by_gate, h, c)

        return b.reshape(from_input, (time, batch, from_input.shape[1])), step

    def _update(self, sums: dict[str, Integers], h: Value, c: Value) -> tuple[Value, Value]:
        b, exponent = sums["cell"].builder, round(math.log2(scale(c)))
        if not -15 <= exponent <= -9:
            raise no_exact_form(f"a cell state with a scale of {scale(c)}")

        def gate(name: str, cell: Integers) -> Integers:
            table = _tanh_table(_GATE_INTEGER_BITS) if name == "cell" else _logistic_table()
            return _before_activation(self._gates[name], sums[name], cell, exponent).index_into(table)

        old = _plain(b, c)
        forget_gate = gate("forget", old)
        input_gate = gate("input", old) if self.input else _INT16_BOUNDS[1] - forget_gate
        new = (
            rounding_shift_right(forget_gate * old, 15)
            + rounding_shift_right(input_gate * gate("cell", old), 30 + exponent)
        ).clip(*_INT16_BOUNDS)
        if limit := _clip_level(self.cell_clip, c):
            new = new.clip(-limit, limit)
        gated = gate("output", new) * new.index_into(_tanh_table(15 + exponent))
        return self._output(gated, h), b.reinterpret(new.astype(c.dtype).value, c.quantization)

    def _output(self, gated: Integers, h: Value) -> Value:
        """The new `h`, from the gated cell state, which has 30 bits after the point."""
        b, storage = gated.builder, self.hidden or h.storage
        factor = Multiplier.of(np.float32(2.0**-30 / scale(storage)))
        hidden = fixed.scaled(b, gated.value, factor, storage=storage)
        if not self.projection:
            return b.reinterpret(hidden, h.quantization)
        projected = _product(b, hidden, [self.projection], self.projection_bias, [h.storage])
        limit = _clip_level(self.projection_clip, h)
        zero = fixed.zero_point(h.storage)  # the clip is of the stored integers
        return fixed.saturated(b, projected.value, h.storage, (-limit - zero, limit - zero) if limit else None)


def _clip_level(clip: float, state: Value) -> int:
    """The clip as a stored integer of the state. 0 is none."""
    return int(np.minimum(clip / scale32(state), state.storage.bounds[1])) if clip > 0 else 0


def _before_activation(gate: Gate, total: Integers, cell: Integers, cell_exponent: int) -> Integers:
    if gate.peephole:
        require_quantized("int16", gate.peephole)
        ratio = np.float32(2.0**cell_exponent * scale(gate.peephole) / scale(gate.storage))
        total = (total + _scaled(cell * _plain(cell.builder, gate.peephole), ratio)).clip(*_INT16_BOUNDS)
    if gate.norm_weights:
        require_quantized("int16", gate.norm_weights)
        total = _normalized(total, gate.norm_weights, gate.bias)
    return total


@exact("LSTM")
def lstm(b: Builder, use: Use[o.LSTMOptions], *inputs: Value | None) -> Sequence[Value]:
    return recurrent.lstm(b, use, *inputs, kind=FixedPointLstm)


@exact("UNIDIRECTIONAL_SEQUENCE_LSTM")
def sequence_lstm(b: Builder, use: Use[o.UnidirectionalSequenceLSTMOptions], *inputs: Value | None) -> Sequence[Value]:
    return recurrent.sequence_lstm(b, use, *inputs, kind=FixedPointLstm)


@exact("SVDF")
def svdf(b: Builder, use: Use[o.SVDFOptions], *inputs: Value | None) -> Sequence[Value]:
    x, features, times, state = recurrent.svdf_operands(use.options, inputs)
    require_quantized("int8", x, features, use.storage)
    require_quantized("int8 int16", state, times)
    sums = sums_of_products(b, MatMul(), x, b.transpose(features, (1, 0)))
    to_state = Multiplier.of(scale(x) * scale(features) / scale(state))
    newest = fixed.scaled(b, as_int32(b, sums), to_state, sums.largest, state.storage)
    remembered = recurrent.remember(b, state, newest, times)
    weighed = b.mul(fixed.levels(b, remembered), _plain(b, times).value)
    total = Integers(b, recurrent.sum_by_unit(b, weighed, use.options.rank))
    if bias := inputs[3]:
        total += _plain(b, b.reshape(bias, [-1]))
    factor = Multiplier.of(scale(state) * scale(times) / scale(use.storage))
    return fixed.scaled(b, total.value, factor, storage=use.storage), b.reshape(remembered, state.shape)
