"""The four kinds of LSTM. Each takes its input and states, then the tensors of `LSTM_TENSORS`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Self, TypeAlias

import numpy as np

from ulna.errors import ModelError, UnsupportedError
from ulna.ir import FLOAT32, Quantization, Storage, Value
from ulna.network.descriptor import Descriptor, Slot
from ulna.network.layers.linear import scaled_bias
from ulna.ops.builder import Builder
from ulna.ops.checks import require
from ulna.ops.compose import recurrent

GATES = ("input", "forget", "cell", "output")


def gate_tensors(gate: str) -> tuple[str, ...]:
    """The names of a gate's input weights, recurrent weights, bias, peephole weights and norm weights."""
    bias = "cell_bias" if gate == "cell" else f"{gate}_gate_bias"
    weights = (f"{source}_to_{gate}_weights" for source in ("input", "recurrent"))
    return *weights, bias, f"cell_to_{gate}_weights", f"{gate}_layer_norm_weights"


LSTM_TENSORS = (
    *(name for gate in GATES for name in gate_tensors(gate) if name != "cell_to_cell_weights"),
    "projection_weights",
    "projection_bias",
)
LSTM_ACTIVATIONS: dict[int, recurrent.Activation] = {
    0: lambda b, x: x,
    1: lambda b, x: b.clamp(x, 0),
    3: lambda b, x: b.clamp(x, 0, 6),
    4: recurrent.tanh,
    6: recurrent.sigmoid,
}
_Tensors: TypeAlias = Sequence[Value | None]


def _held(dtype: type[np.integer], scale: float, zero_point: int = 0) -> Storage:
    return Storage(np.dtype(dtype), Quantization(scale, zero_point)) if scale else Storage(FLOAT32)


@dataclass(frozen=True)
class Gated(Descriptor):
    """Which parts a cell has. The tensors of a part that is off are ignored."""

    cifg_enabled: bool = True
    peephole_enabled: bool = False
    projection_enabled: bool = False
    layer_norm_enabled: bool = False

    def cell(
        self, tensors: _Tensors, adapt: Callable[[str, recurrent.Gate], recurrent.Gate] = lambda name, gate: gate
    ) -> recurrent.Lstm:
        require(len(tensors) == len(LSTM_TENSORS), "it takes 3 inputs")
        given = dict(zip(LSTM_TENSORS, tensors, strict=True))

        def needed(name: str) -> Value:
            if tensor := given[name]:
                return tensor
            raise ModelError(f"it lacks its {name.replace('_', ' ')}")

        def gate(name: str) -> recurrent.Gate:
            *always, peephole, norm = gate_tensors(name)
            from_input, from_state, bias = map(needed, always)
            peephole_weights = needed(peephole) if self.peephole_enabled and name != "cell" else None
            norm_weights = needed(norm) if self.layer_norm_enabled else None
            return adapt(name, recurrent.Gate(from_input, from_state, bias, peephole_weights, norm_weights))

        return recurrent.Lstm(
            input=None if self.cifg_enabled else gate("input"),
            forget=gate("forget"),
            cell=gate("cell"),
            output=gate("output"),
            projection=needed("projection_weights") if self.projection_enabled else None,
            projection_bias=given["projection_bias"] if self.projection_enabled else None,
        )


@dataclass(frozen=True)
class IntegerGated(Gated):
    """A cell on 8-bit inputs with a 16-bit cell state. What has a scale of 0 is not rounded."""

    input_intermediate_scale: float = 0.0
    forget_intermediate_scale: float = 0.0
    cell_intermediate_scale: float = 0.0
    output_intermediate_scale: float = 0.0
    hidden_state_zero_point: int = 0
    hidden_state_scale: float = 0.0

    @property
    def hidden(self) -> Storage:
        return _held(np.int8, self.hidden_state_scale, self.hidden_state_zero_point)

    def integer_cell(self, b: Builder, x: Value, tensors: _Tensors) -> recurrent.Lstm:
        """The scales of the gates' biases follow from the others, whatever their own tensors say."""

        def adapt(name: str, gate: recurrent.Gate) -> recurrent.Gate:
            assert gate.bias
            bias = b.reinterpret(gate.bias, None)
            if not gate.norm_weights:
                return replace(gate, bias=scaled_bias(b, x.storage, gate.input_weights, bias))
            if norm := gate.norm_weights.quantization:
                bias = b.reinterpret(bias, Quantization(norm.scales / 1024, 0, 0))
            return replace(gate, bias=bias, storage=_held(np.int16, getattr(self, f"{name}_intermediate_scale")))

        cell = self.cell(tensors, adapt)
        if cell.projection and cell.projection_bias:
            cell = replace(cell, projection_bias=scaled_bias(b, self.hidden, cell.projection, cell.projection_bias))
        return replace(cell, hidden=self.hidden)


@dataclass(frozen=True)
class Lstm(Gated):
    """One step in floating point. The results are a scratch buffer of zeros, both states and the output."""

    activation_func: int = 1
    clipping_thres_cell: float = 0.0
    clipping_thres_proj: float = 0.0

    @property
    def keeps_range(self) -> bool:
        return True

    def tuned(self, cell: recurrent.Lstm) -> recurrent.Lstm:
        if (activation := LSTM_ACTIVATIONS.get(self.activation_func)) is None:
            raise UnsupportedError(f"an LSTM's activation is one of {[*LSTM_ACTIVATIONS]}, not {self.activation_func}")
        return replace(
            cell,
            cell_activation=activation,
            hidden_activation=activation,
            cell_clip=self.clipping_thres_cell,
            projection_clip=self.clipping_thres_proj,
        )

    def translate(self, b: Builder, x: Value, h: Value, c: Value, *tensors: Value | None) -> Sequence[Value]:
        h, c = self.tuned(self.cell(tensors)).step(b, x, b.cast(h, FLOAT32), b.cast(c, FLOAT32))
        (batch, units), gates = c.shape, 3 if self.cifg_enabled else 4
        return b.full((batch, units * gates), 0, FLOAT32), h, c, h


@dataclass(frozen=True)
class UnidirectionalSequenceLstm(Lstm, IntegerGated):
    """The results are the last states and every step's output or, in older files, only that."""

    time_major: bool = False
    returns_states: bool = True

    @property
    def rounds_by_own_scales(self) -> bool:
        """Whether the descriptor's scales affect the results."""
        gates = any(getattr(self, f"{name}_intermediate_scale") for name in GATES)
        return bool((self.layer_norm_enabled and gates) or (self.projection_enabled and self.hidden_state_scale))

    def fitted(self, outputs: Sequence[Slot]) -> Self:
        return replace(self, returns_states=len(outputs) > 1)

    def translate(self, b: Builder, x: Value, h: Value, c: Value, *tensors: Value | None) -> Sequence[Value]:
        cell = self.integer_cell(b, x, tensors) if c.quantization else self.cell(tensors)
        if cell.projection_bias and cell.projection_bias.storage.real_dtype != FLOAT32:
            raise ModelError("its projection bias needs a scale, or the hidden state one")
        sequence, h, c = self.tuned(cell).sequence(b, x, h, c, time_major=self.time_major)
        return (h, c, sequence) if self.returns_states else (sequence,)


@dataclass(frozen=True)
class QLstm(IntegerGated):
    """One step on signed integers. The results are both states and the output."""

    cell_clip: float = 0.0
    projection_clip: float = 0.0

    def translate(self, b: Builder, x: Value, h: Value, c: Value, *tensors: Value | None) -> Sequence[Value]:
        require(x.quantization and h.quantization and c.quantization, "its input and states must be quantized")
        cell = replace(self.integer_cell(b, x, tensors), cell_clip=self.cell_clip, projection_clip=self.projection_clip)
        h, c = cell.step(b, x, h, c)
        return h, c, h


@dataclass(frozen=True)
class QuantizedLstm(Descriptor):
    """One step of the plain cell on unsigned integers. The cell state comes first, in and out."""

    def translate(self, b: Builder, x: Value, c: Value, h: Value, *tensors: Value | None) -> Sequence[Value]:
        require(x.quantization and h.quantization and c.quantization, "its input and states must be quantized")
        cell = IntegerGated(cifg_enabled=False).integer_cell(b, x, tensors)
        h, c = replace(cell, rounds_input_product=False).step(b, x, h, c)
        return c, h
