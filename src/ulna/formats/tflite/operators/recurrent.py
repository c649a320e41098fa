"""LSTMs, simple recurrent layers and SVDF. Their state is in variable tensors, and lasts between runs."""

from collections.abc import Sequence
from functools import partial
from typing import TypeAlias

from ulna.errors import ModelError, UnsupportedError
from ulna.formats.tflite import options as o
from ulna.formats.tflite.operators.linear import as_weights, product, scaled_bias
from ulna.formats.tflite.operators.operands import SIGMOID, activate, require_rank
from ulna.formats.tflite.operators.registry import Use, operator
from ulna.ir import Value
from ulna.ops import Builder, MatMul
from ulna.ops.checks import require
from ulna.ops.compose.recurrent import GATE_SUM, Activation, Gate, Lstm, Product, project_sequence, recur, sigmoid, tanh

LstmOptions: TypeAlias = o.LSTMOptions | o.UnidirectionalSequenceLSTMOptions | o.BidirectionalSequenceLSTMOptions
RnnOptions: TypeAlias = o.RNNOptions | o.SequenceRNNOptions | o.BidirectionalSequenceRNNOptions
Inputs: TypeAlias = Sequence[Value | None]


def _activation(code: int) -> Activation:
    return sigmoid if code == SIGMOID else partial(activate, activation=code)


def _product(options: LstmOptions | RnnOptions | o.SVDFOptions) -> Product:
    return lambda b, *operands: product(b, MatMul(), *operands, symmetric=not options.asymmetric_quantize_inputs)


def _present(inputs: Inputs, *places: int) -> list[Value]:
    values = [value for place in places if place < len(inputs) and (value := inputs[place])]
    require(len(values) == len(places), "an input that it needs is missing")
    return values


def _lstm(
    b: Builder, use: Use[LstmOptions], x: Value, tensors: Inputs, norms: Inputs = (), kind: type[Lstm] = Lstm
) -> Lstm:
    """`tensors` are four input weights, four recurrent weights, three peepholes, four biases and the projection."""
    p, is_integer = use.options, x.quantization is not None
    if is_integer and len(use.intermediates) != 5:
        raise UnsupportedError("an integer LSTM is supported only with a 16-bit cell and 5 intermediates")
    hidden = use.intermediates[4].storage if is_integer else None
    peepholes = (tensors[8], tensors[9], None, tensors[10])

    def gate(index: int) -> Gate:
        weights, recurrent = (as_weights(b, w, x) for w in _present(tensors, index, index + 4))
        peephole, bias, norm = peepholes[index], tensors[11 + index], norms[index] if index < len(norms) else None
        if bias:
            bias = scaled_bias(b, bias, 2**-10, norm) if norm else scaled_bias(b, bias, x, weights)
        storage = use.intermediates[index].storage if is_integer and norm else GATE_SUM
        return Gate(weights, recurrent, bias, peephole and as_weights(b, peephole, x), norm, storage)

    projection, bias = tensors[15] and as_weights(b, tensors[15], x), tensors[16]
    hidden_scale = hidden.quantization.scales[0] if hidden and hidden.quantization else 1
    activation = tanh if is_integer else _activation(p.fused_activation_function)
    return kind(
        input=gate(0) if tensors[0] else None,
        forget=gate(1),
        cell=gate(2),
        output=gate(3),
        projection=projection,
        projection_bias=scaled_bias(b, bias, hidden_scale, projection) if bias and projection else None,
        hidden=hidden,
        copies_hidden=True,
        cell_activation=activation,
        hidden_activation=activation,
        cell_clip=p.cell_clip,
        projection_clip=p.proj_clip,
        product=_product(p),
    )


@operator("LSTM", o.LSTMOptions, variables=(18, 19), note="not the BASIC kernel, nor 8-bit cell state")
def lstm(b: Builder, use: Use[o.LSTMOptions], *inputs: Value | None, kind: type[Lstm] = Lstm) -> Sequence[Value]:
    if use.options.kernel_type:
        raise UnsupportedError("the BASIC kernel is not supported; convert the model again with a current converter")
    x, h, c = _present(inputs, 0, 18, 19)
    cell = _lstm(b, use, x, inputs[1:18], inputs[20:], kind)
    if x.rank == 3:
        return cell.sequence(b, x, h, c)
    h, c = cell.step(b, x, h, c)
    return h, h, c


@operator("UNIDIRECTIONAL_SEQUENCE_LSTM", o.UnidirectionalSequenceLSTMOptions, variables=(18, 19))
def sequence_lstm(
    b: Builder, use: Use[o.UnidirectionalSequenceLSTMOptions], *inputs: Value | None, kind: type[Lstm] = Lstm
) -> Sequence[Value]:
    if use.options.diagonal_recurrent_tensors:
        raise UnsupportedError("diagonal recurrent weights are not supported")
    x, h, c = _present(inputs, 0, 18, 19)
    return _lstm(b, use, x, inputs[1:18], inputs[20:], kind).sequence(b, x, h, c, time_major=use.options.time_major)


def _directions(x: Value, auxiliary: Inputs) -> tuple[Value, Value]:
    """What the forward and the backward layer read. An auxiliary input with no weights is the backward one's."""
    if any(weights and weights.type.size for weights in auxiliary[1:]):
        raise UnsupportedError("weights for an auxiliary input are not supported")
    return x, auxiliary[0] if auxiliary and auxiliary[0] and auxiliary[0].type.size else x


def _merged(b: Builder, outputs: Sequence[Value], merge: bool) -> Sequence[Value]:
    return [b.concat(outputs, -1)] if merge else outputs


@operator(
    "BIDIRECTIONAL_SEQUENCE_LSTM",
    o.BidirectionalSequenceLSTMOptions,
    variables=(35, 36, 37, 38),
    note="not auxiliary weights",
)
def bidirectional_lstm(
    b: Builder, use: Use[o.BidirectionalSequenceLSTMOptions], *inputs: Value | None
) -> Sequence[Value]:
    first, *states = _present(inputs, 0, 35, 36, 37, 38)
    forward, backward = _directions(first, inputs[39:])

    def direction(x: Value, tensors: Inputs, h: Value, c: Value, *, reverse: bool) -> tuple[Value, Value, Value]:
        return _lstm(b, use, x, tensors).sequence(b, x, h, c, time_major=use.options.time_major, reverse=reverse)

    forward_y, *forward_state = direction(forward, inputs[1:18], states[0], states[1], reverse=False)
    backward_y, *backward_state = direction(backward, inputs[18:35], states[2], states[3], reverse=True)
    return [*_merged(b, [forward_y, backward_y], use.options.merge_outputs), *forward_state, *backward_state]


def _rnn(
    b: Builder, p: RnnOptions, x: Value, tensors: Sequence[Value], *, time_major: bool, reverse: bool = False
) -> tuple[Value, Value]:
    """Every step's output and the last state. `tensors` are the two weights, the bias and the first state."""
    require_rank(x, 3)
    require(x.dtype.kind == "f", f"it takes floating-point numbers, not {x.dtype}")
    weights, recurrent = (b.transpose(as_weights(b, w, x), (1, 0)) for w in tensors[:2])
    multiply, activation = _product(p), _activation(p.fused_activation_function)

    def step(inner: Builder, state: Sequence[Value], item: Value) -> list[Value]:
        return [activation(inner, inner.add(item, multiply(inner, state[0], recurrent, None)))]

    order = (0, 1, 2) if time_major else (1, 0, 2)
    items = project_sequence(b, b.transpose(x, order), weights, tensors[2], multiply)
    require(tensors[3].shape == items.shape[1:], f"a state of {list(tensors[3].shape)} doesn't fit the weights")
    outputs, (state,) = recur(b, step, tensors[3:], items, reverse=reverse)
    return b.transpose(outputs, order), state


@operator("RNN", o.RNNOptions, variables=(4,))
def rnn(b: Builder, use: Use[o.RNNOptions], *inputs: Value | None) -> Sequence[Value]:
    x, *tensors = _present(inputs, *range(5))
    _, state = _rnn(b, use.options, b.unsqueeze(x, [0]), tensors, time_major=True)
    return state, state


@operator("UNIDIRECTIONAL_SEQUENCE_RNN", o.SequenceRNNOptions, variables=(4,))
def sequence_rnn(b: Builder, use: Use[o.SequenceRNNOptions], *inputs: Value | None) -> Sequence[Value]:
    x, *tensors = _present(inputs, *range(5))
    return _rnn(b, use.options, x, tensors, time_major=use.options.time_major)


@operator(
    "BIDIRECTIONAL_SEQUENCE_RNN", o.BidirectionalSequenceRNNOptions, variables=(4, 8), note="not auxiliary weights"
)
def bidirectional_rnn(
    b: Builder, use: Use[o.BidirectionalSequenceRNNOptions], *inputs: Value | None
) -> Sequence[Value]:
    p, (first, *tensors) = use.options, _present(inputs, *range(9))
    sides = [
        _rnn(b, p, x, tensors[4 * side : 4 * side + 4], time_major=p.time_major, reverse=side == 1)
        for side, x in enumerate(_directions(first, inputs[9:]))
    ]
    outputs, states = zip(*sides, strict=True)
    return [*_merged(b, outputs, p.merge_outputs), *states]


def svdf_operands(p: o.SVDFOptions, inputs: Inputs) -> list[Value]:
    """The input, the weights for its features, those for time, and the state."""
    x, features, times, state = _present(inputs, 0, 1, 2, 4)
    for operand in (x, features, times):
        require_rank(operand, 2)
    filters, memory = times.shape
    if p.rank < 1 or filters % p.rank or not memory:
        raise ModelError(f"{filters} filters of length {memory} don't form units of rank {p.rank}")
    return [x, features, times, state]


def remember(b: Builder, state: Value, newest: Value, times: Value) -> Value:
    """`[batch, filter, memory]`: the state without its oldest responses, and with the `newest`."""
    older = b.slice(b.reshape(state, (newest.shape[0], *times.shape)), 2, range(1, times.shape[1]))
    return b.concat([older, b.unsqueeze(newest, [2])], 2)


def sum_by_unit(b: Builder, weighed: Value, rank: int) -> Value:
    batch, filters, memory = weighed.shape
    return b.reduce("sum", b.reshape(weighed, (batch, filters // rank, rank * memory)), [2], keep_axes=False)


@operator("SVDF", o.SVDFOptions, variables=(4,))
def svdf(b: Builder, use: Use[o.SVDFOptions], *inputs: Value | None) -> Sequence[Value]:
    """Each filter remembers its last few responses to the input, and weighs them over time."""
    p, (x, features, times, state) = use.options, svdf_operands(use.options, inputs)
    newest = _product(p)(b, x, b.transpose(as_weights(b, features, x), (1, 0)), None)
    remembered = remember(b, state, b.convert(newest, state.storage), times)
    y = sum_by_unit(b, b.mul(remembered, as_weights(b, times, x)), p.rank)
    if bias := inputs[3]:
        y = b.add(y, scaled_bias(b, bias, state, times))
    if not x.quantization:  # LiteRT's integer kernel leaves the activation to the output's range
        y = _activation(p.fused_activation_function)(b, y)
    return y, b.reshape(remembered, state.shape)
