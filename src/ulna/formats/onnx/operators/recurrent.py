"""LSTM, GRU and the plain RNN."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Literal, TypeAlias

from ulna.formats.onnx.operators.activations import named_activation
from ulna.formats.onnx.operators.operands import plain
from ulna.formats.onnx.operators.quantization import dequantize, quantize_by_range
from ulna.formats.onnx.operators.registry import Floats, Strings, operator
from ulna.ir import FLOAT32, Value
from ulna.ops import Builder, MatMul
from ulna.ops.checks import require
from ulna.ops.compose.integer import integer_product
from ulna.ops.compose.recurrent import Activation, Gate, Lstm, Product, project_sequence, recur
from ulna.records import record

Direction: TypeAlias = Literal["forward", "reverse", "bidirectional"]


def _activations(names: Strings, alphas: Floats, betas: Floats) -> list[Activation]:
    """Each function takes the next alpha and beta only if it has a use for them."""
    given = {"alpha": iter(alphas), "beta": iter(betas)}
    functions: list[Activation] = []
    for name in names:
        function, defaults = named_activation(name)
        keywords = {key: next(given[key], default) for key, default in defaults.items() if key in given}
        functions.append(partial(function, **keywords))
    return functions


@record
class _Sweep:
    """One direction of a layer. The gates' weights and biases are stacked along the first axis."""

    index: int
    x: Value
    input_weights: Value
    recurrent_weights: Value
    input_bias: Value
    recurrent_bias: Value
    state: Sequence[Value]
    activations: Sequence[Activation]
    clip: float
    reverse: bool
    lengths: Value | None

    def activate(self, b: Builder, which: int, x: Value) -> Value:
        return self.activations[which](b, b.clamp(x, -self.clip, self.clip) if self.clip > 0 else x)

    def run(self, b: Builder, bias: Value, step: Callable[[Builder, Value, Value], Value]) -> Sequence[Value]:
        """Every state and the last, where `step` makes a state from the one before and the input's product."""
        items = project_sequence(b, self.x, b.transpose(self.input_weights, (1, 0)), bias)
        every, last = recur(
            b,
            lambda inner, state, item: [step(inner, state[0], item)],
            self.state,
            items,
            reverse=self.reverse,
            lengths=self.lengths,
        )
        return every, *last


def _layer(
    b: Builder,
    cell: Callable[[_Sweep], Sequence[Value]],
    gates: int,
    operands: tuple[Value, Value, Value, Value | None, Value | None],
    initial: Sequence[Value | None],
    usual_activations: Strings,
    *,
    activation_alpha: Floats = (),
    activation_beta: Floats = (),
    activations: Strings = (),
    clip: float = 0.0,
    direction: Direction = "forward",
    hidden_size: int = 0,
    layout: bool = False,
) -> list[Value]:
    """Run `cell` in each direction, and lay its results out as ONNX does."""
    x, w, r, bias, lengths = operands
    batch_first, directions = layout, 2 if direction == "bidirectional" else 1
    functions = _activations(_named(activations, usual_activations * directions), activation_alpha, activation_beta)
    require(x.rank == w.rank == r.rank == 3, "the input and the weights must each have 3 axes")
    x = b.transpose(x, (1, 0, 2)) if batch_first else x
    batch, units, dtype = x.shape[1], r.shape[2], x.storage.real_dtype
    require(hidden_size in (0, units), f"hidden_size is {hidden_size}, but the weights are for {units} units")
    rows, state_shape = gates * units, (directions, batch, units)
    bias = bias or b.full((directions, 2 * rows), 0, dtype)
    fits = w.shape[:2] == r.shape[:2] == (directions, rows) and bias.shape == (directions, 2 * rows)
    require(fits, f"the weights and biases don't fit {directions} direction(s) of {gates} gate(s) with {units} units")
    states = [state and plain(b, b.move_axis(state, 1, 0) if batch_first else state) for state in initial]
    require(all(state.shape == state_shape for state in states if state), "an initial state doesn't fit")
    zeros, per_direction = b.full(state_shape, 0, dtype), len(usual_activations)

    def sweep(index: int) -> _Sweep:
        input_bias, recurrent_bias = b.split(b.item(bias, index), 0, [rows, rows])
        return _Sweep(
            index=index,
            x=x,
            input_weights=b.item(w, index),
            recurrent_weights=b.item(r, index),
            input_bias=input_bias,
            recurrent_bias=recurrent_bias,
            state=[b.item(state or zeros, index) for state in states],
            activations=functions[index * per_direction : (index + 1) * per_direction],
            clip=clip,
            reverse=direction == "reverse" or index == 1,
            lengths=lengths,
        )

    results = [cell(sweep(index)) for index in range(directions)]
    every, *last = (b.stack(parts, -3) for parts in zip(*results, strict=True))
    if lengths:
        started = b.reshape(b.map("greater", lengths, 0), (batch, 1))
        last = [b.select(started, state, 0) for state in last]
    return [b.move_axis(y, -2, 0) if batch_first else y for y in (every, *last)]


def _named(names: Strings, defaults: Strings) -> Strings:
    require(not names or len(names) >= len(defaults), f"it needs {len(defaults)} activations, not {len(names)}")
    return names[: len(defaults)] or defaults


@operator("RNN", wraps=_layer)
def rnn(
    b: Builder,
    x: Value,
    w: Value,
    r: Value,
    bias: Value | None = None,
    sequence_lens: Value | None = None,
    initial_h: Value | None = None,
    **attributes: Any,
) -> list[Value]:
    def cell(sweep: _Sweep) -> Sequence[Value]:
        recurrent = b.transpose(sweep.recurrent_weights, (1, 0))

        def step(inner: Builder, h: Value, item: Value) -> Value:
            return sweep.activate(inner, 0, inner.add(inner.matmul(h, recurrent), item))

        return sweep.run(b, b.add(sweep.input_bias, sweep.recurrent_bias), step)

    return _layer(b, cell, 1, (x, w, r, bias, sequence_lens), [initial_h], ("Tanh",), **attributes)


@operator("GRU", wraps=_layer)
def gru(
    b: Builder,
    x: Value,
    w: Value,
    r: Value,
    bias: Value | None = None,
    sequence_lens: Value | None = None,
    initial_h: Value | None = None,
    *,
    linear_before_reset: bool = False,
    **attributes: Any,
) -> list[Value]:
    def cell(sweep: _Sweep) -> Sequence[Value]:
        units = r.shape[2]
        recurrent, biases = b.transpose(sweep.recurrent_weights, (1, 0)), sweep.recurrent_bias
        # Unless the reset gate comes last, the candidate's product has to wait for it.
        early = 3 if linear_before_reset else 2
        parts = [early * units, (3 - early) * units]
        (weights, late_weights), (bias, late_bias) = b.split(recurrent, 1, parts), b.split(biases, 0, parts)

        def step(inner: Builder, h: Value, item: Value) -> Value:
            from_x = inner.split(item, 1, [units] * 3)
            from_h = inner.split(inner.matmul(h, weights, bias), 1, [units] * early)
            update, reset = (sweep.activate(inner, 0, inner.add(from_x[gate], from_h[gate])) for gate in (0, 1))
            if linear_before_reset:
                recalled = inner.mul(reset, from_h[2])
            else:
                recalled = inner.matmul(inner.mul(reset, h), late_weights, late_bias)
            candidate = sweep.activate(inner, 1, inner.add(from_x[2], recalled))
            return inner.add(inner.mul(inner.sub(1, update), candidate), inner.mul(update, h))

        return sweep.run(b, sweep.input_bias, step)

    return _layer(b, cell, 3, (x, w, r, bias, sequence_lens), [initial_h], ("Sigmoid", "Tanh"), **attributes)


def _lstm_cell(
    b: Builder, peepholes: Value | None, input_forget: bool, product: Product, sweep: _Sweep
) -> Sequence[Value]:
    units = sweep.recurrent_weights.shape[1]
    stacked = sweep.input_weights, sweep.recurrent_weights, b.add(sweep.input_bias, sweep.recurrent_bias)
    parts = [b.split(tensor, 0, [units] * 4) for tensor in stacked]
    peephole_parts = b.split(b.item(peepholes, sweep.index), 0, [units] * 3) if peepholes else [None] * 3
    input_gate, output_gate, forget_gate, cell_gate = map(Gate, *parts, [*peephole_parts, None])
    gate_activation, cell_activation, hidden_activation = sweep.activations
    layer = Lstm(
        input=input_gate,
        forget=None if input_forget else forget_gate,
        cell=cell_gate,
        output=output_gate,
        gate_activation=gate_activation,
        cell_activation=cell_activation,
        hidden_activation=hidden_activation,
        gate_clip=sweep.clip,
        product=product,
    )
    return layer.sequence(b, sweep.x, *sweep.state, reverse=sweep.reverse, lengths=sweep.lengths)


@operator("LSTM", wraps=_layer)
def lstm(
    b: Builder,
    x: Value,
    w: Value,
    r: Value,
    bias: Value | None = None,
    sequence_lens: Value | None = None,
    initial_h: Value | None = None,
    initial_c: Value | None = None,
    peepholes: Value | None = None,
    *,
    input_forget: bool = False,
    **attributes: Any,
) -> list[Value]:
    cell = partial(_lstm_cell, b, peepholes, input_forget, Builder.matmul)
    operands, initial = (x, w, r, bias, sequence_lens), [initial_h, initial_c]
    return _layer(b, cell, 4, operands, initial, ("Sigmoid", "Tanh", "Tanh"), **attributes)


def _dynamic_product(b: Builder, x: Value, weights: Value, bias: Value | None) -> Value:
    """All of `x` is quantized over one range, then multiplied as integers."""
    levels, scale, zero_point = quantize_by_range(b, x)
    if not weights.quantization:  # its scales are known only at run time
        return b.matmul(dequantize(b, levels, scale, zero_point), weights, bias)
    sums = b.cast(integer_product(b, MatMul(), levels, zero_point, weights), FLOAT32)
    y = b.mul(sums, b.mul(scale, weights.quantization.scales))
    return b.add(y, bias) if bias else y


@operator("com.microsoft.DynamicQuantizeLSTM", wraps=_layer)
def dynamic_quantize_lstm(
    b: Builder,
    x: Value,
    w: Value,
    r: Value,
    bias: Value | None,
    sequence_lens: Value | None,
    initial_h: Value | None,
    initial_c: Value | None,
    peepholes: Value | None,
    w_scale: Value,
    w_zero_point: Value,
    r_scale: Value,
    r_zero_point: Value,
    *,
    input_forget: bool = False,
    **attributes: Any,
) -> list[Value]:
    """Its weights are transposed, and have scales for each direction."""

    def cell(sweep: _Sweep) -> Sequence[Value]:
        def real(weights: Value, scale: Value, zero_point: Value) -> Value:
            return dequantize(b, weights, b.item(scale, sweep.index), b.item(zero_point, sweep.index), axis=0)

        sweep = replace(
            sweep,
            input_weights=real(sweep.input_weights, w_scale, w_zero_point),
            recurrent_weights=real(sweep.recurrent_weights, r_scale, r_zero_point),
        )
        return _lstm_cell(b, peepholes, input_forget, _dynamic_product, sweep)

    operands = x, b.transpose(w, (0, 2, 1)), b.transpose(r, (0, 2, 1)), bias, sequence_lens
    return _layer(b, cell, 4, operands, [initial_h, initial_c], ("Sigmoid", "Tanh", "Tanh"), **attributes)
