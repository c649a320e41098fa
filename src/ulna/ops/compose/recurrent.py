"""Recurrent layers: the loop over time, and the one LSTM cell that every format's LSTMs reduce to."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np

from ulna.errors import ModelError
from ulna.extents import span
from ulna.ir import Quantization, Shape, Storage, Value
from ulna.ops.builder import Builder
from ulna.ops.checks import require
from ulna.ops.reduction import Standardize
from ulna.records import record

Activation: TypeAlias = Callable[[Builder, Value], Value]
Product: TypeAlias = Callable[[Builder, Value, Value, Value | None], Value]
"""`x[rows, k] @ weights[k, n] + bias[n]` as real numbers. A dynamic-range layer quantizes `x` in it."""
Step: TypeAlias = Callable[[Builder, Sequence[Value], Value], Sequence[Value]]
"""The next state, from the state and one item of the sequence. Its first part is also the step's output."""

GATE_SUM = Storage(np.dtype(np.int16), Quantization(2.0**-12))
"""What an integer cell feeds to its activations. It saturates at ±8, and trained models rely on that."""
_ACTIVATED = Storage(np.dtype(np.int16), Quantization(2.0**-15))
_NORM_EPSILON = 1e-8


def sigmoid(builder: Builder, x: Value) -> Value:
    return builder.map("sigmoid", x)


def tanh(builder: Builder, x: Value) -> Value:
    return builder.map("tanh", x)


def join_rows(builder: Builder, parts: Sequence[Value]) -> Value:
    """`parts` concatenated along axis 0. Quantized ones stay integers, with a scale for each row."""
    first, scales, zero_points = parts[0], [], []
    for part in parts:
        quantization = part.quantization
        if quantization is None or quantization.axis not in (None, 0) or part.dtype != first.dtype or not part.rank:
            return builder.concat(parts, 0)
        scales.append(np.broadcast_to(quantization.scales, part.shape[0]))
        zero_points.append(np.broadcast_to(quantization.zero_points, part.shape[0]))
    if all(part.storage == first.storage for part in parts) and first.quantization and first.quantization.axis is None:
        return builder.concat(parts, 0)
    joined = builder.concat([builder.reinterpret(part, None) for part in parts], 0)
    return builder.reinterpret(joined, Quantization(np.concatenate(scales), np.concatenate(zero_points), 0))


def project_sequence(
    builder: Builder, x: Value, weights: Value, bias: Value | None, product: Product = Builder.matmul
) -> Value:
    """`x[time, batch, k] @ weights[k, n] + bias`, as one product ahead of the loop."""
    require(x.rank == 3, f"a sequence has the axes time, batch and features, not the shape {list(x.shape)}")
    time, batch, features = x.shape
    rows = product(builder, builder.reshape(x, (time * batch, features)), weights, bias)
    return builder.reshape(rows, (time, batch, rows.shape[-1]))


def recur(
    builder: Builder,
    step: Step,
    state: Sequence[Value],
    items: Value,
    *,
    reverse: bool = False,
    lengths: Value | None = None,
) -> tuple[Value, Sequence[Value]]:
    """Each step's output, in the order of `items[time, batch, ...]`, and the last state.

    Past its entry in `lengths[batch]`, a sequence keeps its state and outputs zeros.
    """
    sequences = [items]
    if lengths is not None:
        times = builder.unsqueeze(builder.arange(items.shape[0], lengths.dtype), [1, 2])
        sequences.append(builder.map("less", times, builder.reshape(lengths, (items.shape[1], 1))))

    def body(inner: Builder, arguments: Sequence[Value]) -> list[Value]:
        old, (item, *running) = arguments[: len(state)], arguments[len(state) :]
        new = step(inner, old, item)
        output = new[0]
        if running:
            output = inner.convert(inner.select(running[0], output, 0), output.storage)
            new = [inner.convert(inner.select(running[0], y, x), x.storage) for y, x in zip(new, old, strict=True)]
        return [*new, output]

    *last, outputs = builder.scan(body, state, [builder.reverse(x, 0) if reverse else x for x in sequences])
    return builder.reverse(outputs, 0) if reverse else outputs, last


@record
class Gate:
    """The tensors of one gate. Quantized ones, biases included, carry the scales that they really have."""

    input_weights: Value
    """`[units, features]`"""
    recurrent_weights: Value
    """`[units, outputs]`"""
    bias: Value | None = None
    peephole: Value | None = None
    """`[units]`, by which the gate sees the cell state."""
    norm_weights: Value | None = None
    """`[units]`. With them the gate's sum is standardized and scaled before the bias is added."""
    storage: Storage = GATE_SUM
    """How an integer cell holds the gate's input product and sum. Only layer norm calls for another scale."""


@record
class Lstm:
    """An LSTM cell, with the output state `h[batch, outputs]` and the cell state `c[batch, units]`.

    The cell is an integer one if `c` is quantized. The new states have the storage of the old.
    """

    input: Gate | None
    """`None` couples it to the forget gate (CIFG): `input = 1 - forget`."""
    forget: Gate | None
    """`None` couples it the other way round."""
    cell: Gate
    output: Gate
    projection: Value | None = None
    """`[outputs, units]`"""
    projection_bias: Value | None = None
    hidden: Storage | None = None
    """How an integer cell holds what it projects. By default, as `h`."""
    copies_hidden: bool = False
    """Whether, with no projection, `h` takes the integers of `hidden` even if their scales differ."""
    gate_activation: Activation = sigmoid
    cell_activation: Activation = tanh
    """Of the cell gate."""
    hidden_activation: Activation = tanh
    """Of the cell state, on its way out."""
    gate_clip: float = 0
    """The bound on the magnitude of each gate's sum. As for the other clips, 0 is none."""
    cell_clip: float = 0
    projection_clip: float = 0
    rounds_input_product: bool = True
    """False for an integer cell that sums both products before it saturates."""
    product: Product = Builder.matmul

    def step(self, builder: Builder, x: Value, h: Value, c: Value) -> tuple[Value, Value]:
        """The new `h` and `c` after `x[batch, features]`."""
        _, h, c = self.sequence(builder, builder.unsqueeze(x, [0]), h, c)
        return h, c

    def sequence(
        self,
        builder: Builder,
        x: Value,
        h: Value,
        c: Value,
        *,
        time_major: bool = True,
        reverse: bool = False,
        lengths: Value | None = None,
    ) -> tuple[Value, Value, Value]:
        """Every step's `h`, laid out as `x[time, batch, features]` is, and the last `h` and `c`."""
        require(x.rank == 3, f"an LSTM's sequence has 3 axes, not the shape {list(x.shape)}")
        order = (0, 1, 2) if time_major else (1, 0, 2)
        x = builder.transpose(x, order)
        self._check(x, h, c)
        from_input, step = self._input_products_and_step(builder, x, h, c)
        outputs, (h, c) = recur(builder, step, [h, c], from_input, reverse=reverse, lengths=lengths)
        return builder.transpose(outputs, order), h, c

    def _input_products_and_step(self, builder: Builder, x: Value, h: Value, c: Value) -> tuple[Value, Step]:
        """The gates' products with all of `x[time, batch, features]`, and the step that takes each time's."""

        def matrix(parts: Sequence[Value]) -> Value:
            return builder.transpose(join_rows(builder, parts), (1, 0))

        gates = list(self._gates.values())
        # The input product adds the biases only if it can add them all. Layer norm comes before a gate's bias.
        biases = [gate.bias for gate in gates if gate.bias and not gate.norm_weights]
        bias = join_rows(builder, biases) if len(biases) == len(gates) else None
        from_input = project_sequence(builder, x, matrix([gate.input_weights for gate in gates]), bias, self.product)
        recurrent = matrix([gate.recurrent_weights for gate in gates])
        projection = self.projection and matrix([self.projection])

        def step(inner: Builder, state: Sequence[Value], item: Value) -> tuple[Value, Value]:
            h, c = state
            cell = _Update(self, inner, c, item, self.product(inner, h, recurrent, None), bias is not None)
            hidden, c = cell.result()
            if projection:
                hidden = cell.rounded(hidden, self.hidden or h.storage)
                hidden = self.product(inner, hidden, projection, self.projection_bias)
                hidden = _clipped(inner, hidden, self.projection_clip)
            elif self.copies_hidden and self.hidden and self.hidden.dtype == h.dtype:
                hidden = inner.reinterpret(inner.convert(hidden, self.hidden), h.quantization)
            return inner.convert(hidden, h.storage), c

        return from_input, step

    @property
    def _gates(self) -> dict[str, Gate]:
        gates = {"input": self.input, "forget": self.forget, "cell": self.cell, "output": self.output}
        return {name: gate for name, gate in gates.items() if gate}

    def _check(self, x: Value, h: Value, c: Value) -> None:
        require(self.input or self.forget, "an LSTM needs an input gate or a forget gate")
        require(h.rank == c.rank == 2, "an LSTM's states have the axes batch and features")
        (_, batch, features), outputs, units = x.shape, h.shape[1], c.shape[1]
        expected: list[tuple[str, Value | None, Shape]] = [
            ("output state", h, (batch, outputs if self.projection else units)),
            ("cell state", c, (batch, units)),
            ("projection weights", self.projection, (outputs, units)),
        ]
        for name, gate in self._gates.items():
            expected += [
                (f"{name} gate's input weights", gate.input_weights, (units, features)),
                (f"{name} gate's recurrent weights", gate.recurrent_weights, (units, outputs)),
                (f"{name} gate's bias", gate.bias, (units,)),
                (f"{name} gate's peephole weights", gate.peephole, (units,)),
                (f"{name} gate's norm weights", gate.norm_weights, (units,)),
            ]
        for role, value, shape in expected:
            if value and value.shape != shape:
                raise ModelError(f"the LSTM's {role} must have shape {list(shape)}, not {list(value.shape)}")


def _clipped(builder: Builder, x: Value, bound: float) -> Value:
    return builder.clamp(x, -bound, bound) if bound > 0 else x


@record
class _Update:
    """What follows the products in one step. It is pointwise but for layer norm, so a backend can fuse it."""

    lstm: Lstm
    builder: Builder
    c: Value
    from_input: Value
    from_state: Value
    input_has_bias: bool

    def rounded(self, x: Value, storage: Storage) -> Value:
        """`x` in `storage` if the cell is an integer one. A float cell rounds nothing."""
        return self.builder.convert(x, storage) if self.c.quantization else x

    def gate(self, name: str, cell_state: Value, activation: Activation) -> Value:
        b, gates, units = self.builder, self.lstm._gates, self.c.shape[1]
        gate, start = gates[name], list(gates).index(name) * units
        from_input, from_state = (b.slice(x, 1, span(start, start + units)) for x in (self.from_input, self.from_state))
        if gate.bias and not gate.norm_weights and not self.input_has_bias:
            from_input = b.add(from_input, gate.bias)
        if self.lstm.rounds_input_product:
            from_input = self.rounded(from_input, gate.storage)
        total = self.rounded(b.add(from_input, from_state), gate.storage)
        if gate.peephole:
            total = self.rounded(b.add(total, b.mul(cell_state, gate.peephole)), gate.storage)
        if gate.norm_weights:
            total = b.mul(b.apply(Standardize((1,), _NORM_EPSILON), total), gate.norm_weights)
            total = self.rounded(b.add(total, gate.bias) if gate.bias else total, GATE_SUM)
        return self.rounded(activation(b, _clipped(b, total, self.lstm.gate_clip)), _ACTIVATED)

    def result(self) -> tuple[Value, Value]:
        """The hidden state, as real numbers, and the new cell state."""
        lstm, b, c = self.lstm, self.builder, self.c
        if lstm.forget is None:
            input_gate = self.gate("input", c, lstm.gate_activation)
            forget_gate = b.sub(1, input_gate)
        else:
            forget_gate = self.gate("forget", c, lstm.gate_activation)
            input_gate = self.gate("input", c, lstm.gate_activation) if lstm.input else b.sub(1, forget_gate)
        kept = self.rounded(b.mul(forget_gate, c), c.storage)
        added = self.rounded(b.mul(input_gate, self.gate("cell", c, lstm.cell_activation)), c.storage)
        c = b.convert(_clipped(b, b.add(kept, added), lstm.cell_clip), c.storage)
        activated = self.rounded(lstm.hidden_activation(b, c), _ACTIVATED)
        return b.mul(self.gate("output", c, lstm.gate_activation), activated), c
