"""PyArmNN's descriptor classes, made from the table of layers."""

from __future__ import annotations

import dataclasses
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from enum import IntEnum
from typing import Any, ClassVar

import numpy as np

from ulna.dropin.pyarmnn.errors import ArmnnError, SubscriptError, as_armnn_error, item_at
from ulna.dropin.pyarmnn.tensors import TensorShape
from ulna.formats.armnn.table import LAYERS, Row
from ulna.network import layers
from ulna.network.descriptor import Descriptor

_NOT_IN_FILES = {"TransposeConvolution2d": ("output_shape_enabled", "output_shape")}
_ODD_DEFAULTS = {"TransposeConvolution2d": {"m_StrideX": 0, "m_StrideY": 0}}
"""PyArmNN's mark for a member that was never set. The layer then has its own default."""
_PAIRS = ("m_Crops", "m_PadList")
_SIGNED = "StridedSliceDescriptor"
"""The only descriptor whose lists may hold negative numbers."""
_ODD_NAMES = {("Reduce", "axis"): "m_vAxis"}


def member_name(field: str) -> str:
    return "m_" + field.title().replace("_", "")


def _members(row: Row) -> dict[str, dataclasses.Field[Any]]:
    """The fields of the row's layer, by their names in PyArmNN."""
    exposed = {*row.fields, *_NOT_IN_FILES.get(row.name, ())}
    fields = [field for field in dataclasses.fields(row.kind) if field.name in exposed]  # type: ignore[arg-type]
    return {_ODD_NAMES.get((row.name, field.name), member_name(field.name)): field for field in fields}


def _as_list(descriptor: str, member: str, items: Iterable[Any]) -> list[Any]:
    """A copy, as a C++ vector of integers, or of pairs of them, reads back."""
    try:
        if member in _PAIRS:
            return [(operator.index(before), operator.index(after)) for before, after in items]
        numbers = list(map(operator.index, items))
    except (TypeError, ValueError) as error:
        raise TypeError(f"{member} of the {descriptor} can't be {items!r}: {error}") from None
    if descriptor != _SIGNED and min(numbers, default=0) < 0:
        raise TypeError(f"{member} of the {descriptor} can't be negative, as {numbers} is")
    return numbers


class _Struct:
    """It is equal to another of its type that has equal attributes."""

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and vars(other) == vars(self)


class _Members(_Struct):
    """A record of `m_` attributes. A constructor's arguments are the first of them."""

    _defaults: ClassVar[Mapping[str, Any]]

    def __init__(self, *values: Any) -> None:
        if len(values) > len(self._defaults):
            raise TypeError(f"{type(self).__name__} takes at most {len(self._defaults)} arguments")
        for name, default in self._defaults.items():
            setattr(self, name, _OBJECTS[name](default) if name in _OBJECTS else default)
        for name, value in zip(self._defaults, values, strict=False):
            setattr(self, name, value)

    def __setattr__(self, name: str, value: Any) -> None:
        default = self._defaults.get(name)
        if isinstance(default, tuple) and name not in _OBJECTS:
            value = _as_list(type(self).__name__, name, value)
        elif isinstance(default, float):
            value = float(np.float32(value))
        super().__setattr__(name, value)


def _record(name: str, defaults: Mapping[str, Any]) -> type:
    plain = {member: int(x) if isinstance(x, IntEnum) else x for member, x in defaults.items()}
    return type(name, (_Members,), {"_defaults": plain, "__module__": __name__})


def _typed(value: Any, default: Any) -> Any:
    if isinstance(default, tuple):
        return tuple(_typed(item, ()) if isinstance(item, Iterable) else int(item) for item in value)
    return float(np.float32(value)) if isinstance(default, float) else type(default)(value)


def as_layer(row: Row, given: object) -> Descriptor:
    """The layer that a PyArmNN descriptor describes as it is now."""
    settings = {}
    for name, field in _members(row).items():
        try:
            settings[field.name] = _typed(getattr(given, name), field.default)
        except AttributeError:
            raise TypeError(f"Add{row.name}Layer needs a {row.name}Descriptor, not {type(given).__name__}") from None
        except (TypeError, ValueError) as error:
            raise ArmnnError(f"{name} of the {row.name}Descriptor is wrong: {error}") from None
        if name in _ODD_DEFAULTS.get(row.name, ()) and not settings[field.name]:
            settings[field.name] = field.default
    return row.kind(**settings, **row.implied)


class PermutationVector:
    def __init__(self, mappings: Iterable[int]) -> None:
        self._mappings = tuple(map(int, mappings))
        if sorted(self._mappings) != list(range(len(self._mappings))):
            raise ArmnnError(f"Invalid dimension mappings: {self._mappings} is not a permutation")

    def GetSize(self) -> int:
        return len(self._mappings)

    def IsInverse(self, other: PermutationVector) -> bool:
        return tuple(np.argsort(self._mappings)) == other._mappings

    def __getitem__(self, index: int) -> int:
        return self._mappings[item_at(index, self.GetSize(), "dimension", SubscriptError)]

    def __iter__(self) -> Iterator[int]:
        return iter(self._mappings)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, PermutationVector) and self._mappings == other._mappings


_OBJECTS: dict[str, Callable[[Any], object]] = {
    "m_TargetShape": TensorShape,
    "m_InputShape": TensorShape,
    "m_DimMappings": PermutationVector,
}
"""The members whose sequences are not lists."""


class _Views(_Struct):
    def __init__(self, numViews: int = 0, numDimensions: int = 4) -> None:
        self._rank = numDimensions if numViews else 0
        self.m_ViewOrigins = [[0] * numDimensions for _ in range(numViews)]

    def _view(self, view: int) -> int:
        return item_at(view, self.GetNumViews(), "view")

    def GetNumViews(self) -> int:
        return len(self.m_ViewOrigins)

    def GetNumDimensions(self) -> int:
        return self._rank

    def SetViewOriginCoord(self, view: int, coord: int, value: int) -> None:
        self.m_ViewOrigins[self._view(view)][item_at(coord, self._rank, "dimension")] = value

    def GetViewOrigin(self, idx: int) -> list[int]:
        return list(self.m_ViewOrigins[self._view(idx)])


class ConcatDescriptor(_Views):
    def __init__(self, numViews: int = 0, numDimensions: int = 4) -> None:
        super().__init__(numViews, numDimensions)
        self.m_ConcatAxis = 1

    def SetConcatAxis(self, concatAxis: int) -> None:
        self.m_ConcatAxis = concatAxis

    def GetConcatAxis(self) -> int:
        return self.m_ConcatAxis


class SplitterDescriptor(_Views):
    def __init__(self, numViews: int = 0, numDimensions: int = 4) -> None:
        super().__init__(numViews, numDimensions)
        self.m_ViewSizes = [[0] * numDimensions for _ in range(numViews)]

    def SetViewSize(self, view: int, coord: int, value: int) -> None:
        self.m_ViewSizes[self._view(view)][item_at(coord, self._rank, "dimension")] = value

    def GetViewSizes(self, idx: int) -> list[int]:
        return list(self.m_ViewSizes[self._view(idx)])

    def GetOrigins(self) -> ConcatDescriptor:
        return _concat_descriptor(self.m_ViewOrigins)


def _concat_descriptor(origins: Sequence[Sequence[int]], axis: int = 1) -> ConcatDescriptor:
    descriptor = ConcatDescriptor(len(origins), len(origins[0]) if origins else 0)
    descriptor.m_ViewOrigins, descriptor.m_ConcatAxis = [list(origin) for origin in origins], axis
    return descriptor


@as_armnn_error()
def CreateDescriptorForConcatenation(shapes: Iterable[TensorShape], concatenationDimension: int) -> ConcatDescriptor:
    parts = [tuple(TensorShape(shape)) for shape in shapes]
    layer = layers.Concat.along(concatenationDimension, parts)
    if len({part[: layer.concat_axis] + part[layer.concat_axis + 1 :] for part in parts}) > 1:
        raise ArmnnError(f"the shapes {parts} may differ only in dimension {layer.concat_axis}")
    return _concat_descriptor(layer.view_origins, layer.concat_axis)


def _descriptors() -> Iterator[tuple[str, Mapping[str, Any]]]:
    for row in LAYERS:
        if row.fields and row.kind not in (layers.Concat, layers.Splitter):
            defaults = {name: field.default for name, field in _members(row).items()}
            yield f"{row.name}Descriptor", defaults | _ODD_DEFAULTS.get(row.name, {})
        if row.kind in (layers.Lstm, layers.QuantizedLstm):
            yield f"{row.name}InputParams", dict.fromkeys(map(member_name, row.held))
    yield "FakeQuantizationDescriptor", {"m_Min": layers.FakeQuantization.min, "m_Max": layers.FakeQuantization.max}


DESCRIPTORS = {name: _record(name, defaults) for name, defaults in _descriptors()}
