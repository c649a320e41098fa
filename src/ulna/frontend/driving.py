"""Layers that the runtime drives from Python, because no one graph can hold them.

A loop whose shapes change from trip to trip is such a layer, and so is a branch with a graph break inside. Its
translation raises `DriverNeeded`, which ends the stage. In each run the driver is then given the operands' arrays, and
calls the layer's bodies as `Function`s. Those are planned like models of their own, with free extents.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import compress
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np

from ulna.errors import ModelError
from ulna.extents import example, is_free
from ulna.frontend.imported import ImportedGraph, Key, Layer, Translation
from ulna.ir import UNKNOWN, Array, Storage, TensorType, Value
from ulna.ops.builder import Builder
from ulna.ops.tracer import ValueNeeded
from ulna.records import record

SEQUENCE = Storage(np.dtype(object))
"""The storage of a scalar that stands for a tuple of arrays. Only drivers can read one."""


class Form(NamedTuple):
    """What a plan takes for granted of a tensor. An extent of `None` is free."""

    storage: Storage
    shape: tuple[int | None, ...] = ()

    @classmethod
    def of(cls, value: Value) -> Form:
        return cls(value.storage, tuple([None if is_free(n) or n == UNKNOWN else example(n) for n in value.shape]))

    @classmethod
    def free(cls, array: Array) -> Form:
        return cls(Storage(array.dtype), (None,) * array.ndim)

    def widened(self, other: Form) -> Form:
        """The form of `other`, in which any extent that differs from this one's is free."""
        if len(self.shape) != len(other.shape):
            return other
        return Form(other.storage, tuple([n if n == m else None for n, m in zip(self.shape, other.shape, strict=True)]))

    def type_with(self, extents: Iterable[int]) -> TensorType:
        """The free extents are taken in turn from the iterator `extents`."""
        free = iter(extents)
        return TensorType(tuple([next(free) if n is None else n for n in self.shape]), self.storage)


Forms: TypeAlias = tuple[Form, ...]
Tensors: TypeAlias = tuple[Forms, Sequence[Any]]
"""Forms, and for each an array or a sequence's tuple. The arrays are contiguous, and are never written to."""


class Function:
    """Layers that are planned by themselves. Equal functions share their plans."""

    def __init__(
        self,
        role: str,
        inputs: Sequence[Key],
        outputs: Sequence[Key],
        layers: Sequence[Layer],
        constants: Mapping[Key, Value],
    ) -> None:
        self.role = role
        """It tells apart the functions of one layer."""
        read = {*outputs, *(key for layer in layers for key in layer.inputs)}
        self.is_read = [key in read for key in inputs]
        self.inputs = tuple(compress(inputs, self.is_read))
        """Only those that are read, so that the shapes of the others cause no new plans."""
        self.outputs = tuple(outputs)
        self.imported_graph = ImportedGraph((), (), tuple(layers), constants)
        contents = [(key, value.type, value.constant.key) for key, value in constants.items() if value.constant]
        self._identity = role, self.inputs, tuple(contents)
        self._hash = hash(self._identity)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Function) and self._identity == other._identity


class Runner(Protocol):
    """What the runtime lends to a driver."""

    @property
    def max_iterations(self) -> int: ...

    def bind(self, function: Function, forms: Forms) -> Callable[[Sequence[Any]], Tensors]:
        """`function`, compiled for arguments of these forms."""


Driver: TypeAlias = Callable[[Runner, Forms, Sequence[Any]], Tensors]
"""Computes a layer's results from its operands. It serves many shapes, so it must hold no free extent."""


class DriverNeeded(ValueNeeded):
    """The layer's outputs are what `driver` makes of `operands` in each run, passed through `finish` if there is one.

    Where no stage can end, as inside a native loop, it is a plain `ValueNeeded` for the `cause`.
    """

    def __init__(
        self,
        driver: Driver,
        operands: Sequence[Value],
        finish: Translation | None = None,
        cause: ValueNeeded | None = None,
    ) -> None:
        super().__init__(cause.value if cause else Value(TensorType((), SEQUENCE)))
        self.driver, self.operands, self.finish = driver, tuple(operands), finish


def holds_sequence(values: Iterable[Value | None]) -> bool:
    return any(value and value.storage == SEQUENCE for value in values)


def variables_and_constants(tensors: Mapping[Key, Value]) -> tuple[dict[Key, Value], dict[Key, Value]]:
    """The variables, which a function must be given, and the constants, which it can hold."""
    constants = {key: value for key, value in tensors.items() if value.constant}
    return {key: value for key, value in tensors.items() if key not in constants}, constants


@record
class Call:
    """The driver of a body that runs once."""

    function: Function

    def __call__(self, runner: Runner, forms: Forms, operands: Sequence[Any]) -> Tensors:
        return runner.bind(self.function, forms)(operands)


class Variables:
    """A loop's variables. An extent becomes free once it has changed, so that a few plans serve all trips.

    Each run starts again from the first forms, so its plans don't depend on earlier runs.
    """

    def __init__(self, forms: Forms, arrays: Sequence[Any]) -> None:
        self.forms, self.arrays = forms, arrays
        self._latest: Forms = forms

    def update(self, forms: Forms, arrays: Sequence[Any]) -> bool:
        """Take the leading results of a trip. Returns whether the forms have changed."""
        self.arrays = arrays[: len(self.forms)]
        if forms is self._latest:
            return False
        old, self._latest = self.forms, forms
        self.forms = tuple(map(Form.widened, old, forms))
        return self.forms != old


def flag_of(array: Any) -> bool:
    if not isinstance(array, np.ndarray | np.generic) or array.size != 1 or array.dtype != bool:
        raise ModelError("a loop's condition must be one boolean")
    return bool(array.item())


def helper_layer(
    b: Builder, inputs: Sequence[Key], outputs: Sequence[Key], translate: Callable[..., Sequence[Value]]
) -> Layer:
    """A layer that the file lacks, for a `Function`. It takes the name of the layer that `b` is tracing.

    `translate` is called with a builder and then the inputs' values.
    """
    name = b.layers[0] if b.layers else ""
    return Layer(name, "body", tuple(inputs), tuple(outputs), lambda inner, values: translate(inner, *values))
