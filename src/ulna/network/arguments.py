"""From the arguments that are natural in Python to the fields of Arm NN's descriptors."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from enum import IntEnum
from types import EllipsisType
from typing import Any, Literal, TypeAlias, TypeVar, get_args

import numpy as np

from ulna.errors import ModelError
from ulna.ir import Shape
from ulna.network.assembly import Operand, Scaling, storage_of
from ulna.network.enums import DataLayout, OutputShapeRounding, PaddingMethod, PoolingAlgorithm
from ulna.network.layers import Lstm, Pooling2d, StridedSlice
from ulna.network.layers.linear import Sliding
from ulna.network.layers.recurrent import GATES, LSTM_ACTIVATIONS, LSTM_TENSORS, Gated, IntegerGated, gate_tensors
from ulna.ops.builder import positive_axis
from ulna.ops.checks import require
from ulna.ops.window import Pads, Window

Ints: TypeAlias = int | Sequence[int]
Padding: TypeAlias = Literal["valid", "same"] | int | Sequence[int] | Sequence[Sequence[int]]
"""By name, or a number for every side, or for each spatial axis a number or a pair."""
Index: TypeAlias = int | slice | EllipsisType | None
Layout2d: TypeAlias = Literal["NHWC", "NCHW"]
Layout3d: TypeAlias = Literal["NDHWC", "NCDHW"]
Activation: TypeAlias = (
    Literal["relu", "bounded_relu", "leaky_relu", "soft_relu", "elu", "gelu", "hard_swish"]
    | Literal["sigmoid", "tanh", "linear", "abs", "sqrt", "square"]
)
Unary: TypeAlias = Literal["abs", "exp", "sqrt", "rsqrt", "neg", "logical_not", "log", "sin", "ceil"]
Binary: TypeAlias = Literal["add", "sub", "mul", "div", "maximum", "minimum", "sq_diff", "power", "floor_div"]
Comparison: TypeAlias = Literal["equal", "not_equal", "greater", "greater_or_equal", "less", "less_or_equal"]
LstmActivation: TypeAlias = Literal["none", "relu", "relu6", "tanh", "sigmoid"]

_Choice = TypeVar("_Choice", bound=IntEnum)
_Sliding = TypeVar("_Sliding", bound=Sliding)
_Pooling = TypeVar("_Pooling", bound=Pooling2d)
_Gated = TypeVar("_Gated", bound=Gated)
_FloatLstm = TypeVar("_FloatLstm", bound=Lstm)
_IntegerLstm = TypeVar("_IntegerLstm", bound=IntegerGated)


def choice(options: type[_Choice], word: str, prefix: str = "") -> _Choice:
    """The member of that name, whatever its case and underscores."""
    members = {member.name.removeprefix(prefix).lower(): member for member in options}
    if (member := members.get(str(word).replace("_", "").lower())) is None:
        raise ModelError(f"{word!r} is no {options.__name__}; choose from {', '.join(members)}")
    return member


def integers(values: int | Sequence[int], count: int | None, role: str) -> Shape:
    """`count` integers, or any number of them. A single one stands for them all."""
    numbers = np.asarray(values, dtype=object)
    whole = all(isinstance(n, int | np.integer) for n in numbers.flat)
    if not whole or numbers.ndim > 1 or (numbers.ndim and count not in (None, numbers.size)):
        raise ModelError(f"{role} must be an integer or {count or 'several'} integers, not {values!r}")
    return tuple(map(int, numbers)) if numbers.ndim else (int(numbers),) * (1 if count is None else count)


def axes(given: Ints, shape: Shape) -> Shape:
    return tuple(positive_axis(axis, len(shape)) for axis in integers(given, None, "axes"))


def pairs(given: int | Sequence[int] | Sequence[Sequence[int]], count: int) -> Pads:
    items = [given] * count if isinstance(given, int | np.integer) else given
    require(len(items) == count, f"padding needs a number or a pair for each of {count} axes, not {given!r}")
    return tuple((before, after) for before, after in (integers(item, 2, "padding") for item in items))


def is_same(padding: Padding) -> bool:
    return isinstance(padding, str) and padding.lower() == "same"


def laid_out(kind: _Sliding, layout: str) -> _Sliding:
    chosen = choice(DataLayout, layout)
    require(len(chosen.name) == len(kind.strides) + 2, f"a {len(kind.strides)}-D layer can't be in {chosen.name}")
    return replace(kind, data_layout=chosen)


def sliding(
    kind: _Sliding, shape: Shape, size: Shape, stride: Ints, padding: Padding, dilation: Ints | None = None
) -> _Sliding:
    """`kind` with a window of `size` set to slide over a tensor of `shape`."""
    rank = len(kind.strides)
    strides = integers(stride, rank, "stride")
    dilations = integers(1 if dilation is None else dilation, rank, "dilation")
    require(min(*strides, *dilations) > 0, "strides and dilations must be positive")
    if not isinstance(padding, str):
        pads = pairs(padding, rank)
    elif is_same(padding) and len(size) == len(shape) - 2 == rank:
        pads = Window.unpadded(size, strides, dilations).with_same_pads(kind.data_layout.spatial(shape)).pads
    else:  # a wrong rank is reported by the layer
        require(padding.lower() in ("valid", "same"), f'padding is "valid", "same" or numbers, not {padding!r}')
        pads = pairs(0, rank)
    return kind.placed(pads, strides, None if dilation is None else dilations)


def pooling(
    kind: _Pooling,
    shape: Shape,
    function: str,
    size: Ints,
    stride: Ints | None,
    padding: Padding,
    ceil: bool,
    count_padding: bool,
    layout: str,
) -> _Pooling:
    extents = integers(size, len(kind.strides), "size")
    return replace(
        sliding(laid_out(kind, layout), shape, extents, extents if stride is None else stride, padding).sized(extents),
        pool_type=choice(PoolingAlgorithm, function),
        output_shape_rounding=OutputShapeRounding.Ceiling if ceil else OutputShapeRounding.Floor,
        padding_method=PaddingMethod.IgnoreValue if count_padding else PaddingMethod.Exclude,
    )


def strided_slice(index: Index | tuple[Index, ...], rank: int) -> StridedSlice:
    """Every axis is spelled out, since most versions of Arm NN have no ellipsis."""
    items = list(index) if isinstance(index, tuple) else [index]
    if not all(isinstance(item, int | np.integer | slice | EllipsisType | None) for item in items):
        raise ModelError(f"an index holds integers, slices, None and an ellipsis, not {index!r}")
    rest = [slice(None)] * (rank - sum(item is not None and item is not ... for item in items))
    place = items.index(...) if ... in items else len(items)
    items[place : place + 1] = rest
    require(... not in items, "an index can have only one ellipsis")
    spans = [slice(item, item + 1) if isinstance(item, int | np.integer) else item for item in items]
    parts = [part if isinstance(part, slice) else slice(None) for part in spans]
    starts: list[Any] = [part.start or 0 for part in parts]

    def mask(flags: list[bool]) -> int:
        return sum(flag << axis for axis, flag in enumerate(flags))

    return StridedSlice(
        begin=integers(starts, None, "begin"),
        end=integers([part.stop or 0 for part in parts], None, "end"),
        stride=integers([1 if part.step is None else part.step for part in parts], None, "stride"),
        begin_mask=mask([part.start is None for part in parts]),
        end_mask=mask([part.stop is None for part in parts]),
        shrink_axis_mask=mask([isinstance(item, int | np.integer) for item in items]),
        new_axis_mask=mask([item is None for item in items]),
    )


def lstm_tensors(weights: Mapping[str, Operand]) -> list[Operand | None]:
    if unknown := weights.keys() - set(LSTM_TENSORS):
        raise ModelError(f"an LSTM has no tensor {min(unknown)!r}; its tensors are {', '.join(LSTM_TENSORS)}")
    return [weights.get(name) for name in LSTM_TENSORS]


def with_parts(kind: _Gated, weights: Mapping[str, Operand]) -> _Gated:
    """`kind` with each part switched on that any of `weights` belongs to."""
    return replace(
        kind,
        cifg_enabled=weights.keys().isdisjoint(gate_tensors("input")),
        peephole_enabled=any(name.startswith("cell_to") for name in weights),
        projection_enabled=any(name.startswith("projection") for name in weights),
        layer_norm_enabled=any("layer_norm" in name for name in weights),
    )


def float_lstm(
    kind: _FloatLstm, weights: Mapping[str, Operand], activation: str, cell_clip: float, projection_clip: float
) -> _FloatLstm:
    numbers = dict(zip(get_args(LstmActivation), LSTM_ACTIVATIONS, strict=True))
    require(activation in numbers, f"{activation!r} is no LSTM activation; choose from {', '.join(numbers)}")
    return replace(
        with_parts(kind, weights),
        activation_func=numbers[activation],
        clipping_thres_cell=cell_clip,
        clipping_thres_proj=projection_clip,
    )


def integer_lstm(kind: _IntegerLstm, gate_scales: Sequence[float], hidden: Scaling | None) -> _IntegerLstm:
    require(len(gate_scales) == len(GATES), "give a scale for each of the input, forget, cell and output gates")
    fields: dict[str, Any] = {f"{g}_intermediate_scale": scale for g, scale in zip(GATES, gate_scales, strict=True)}
    if hidden and (quantization := storage_of(np.int8, hidden).quantization):
        fields |= {"hidden_state_scale": quantization.scale, "hidden_state_zero_point": quantization.zero_point}
    return replace(kind, **fields)
