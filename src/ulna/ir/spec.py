"""What users are told of a model's inputs and outputs."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from ulna.errors import InputError
from ulna.ir.graph import Value
from ulna.ir.types import UNKNOWN, Array, DType, Quantization, Storage


@dataclass(frozen=True)
class TensorSpec:
    """A named tensor at a model's edge. A `None` in `shape` is a free dimension."""

    name: str
    shape: tuple[int | None, ...]
    dtype: DType
    quantization: Quantization | None = None
    extent_names: tuple[str | None, ...] = field(default=(), compare=False, repr=False)
    """For each extent, what the file calls it. `None` for one that is fixed or has no name."""
    has_rank: bool = field(default=True, compare=False, repr=False)
    """False if the file leaves the rank to each run. `shape` is then empty."""
    has_type: bool = field(default=True, compare=False, repr=False)
    """False if the file leaves the element type to each run. `dtype` is then float32."""

    def __post_init__(self) -> None:
        # After `replace(spec, shape=...)` the names are those of the old shape.
        given = self.extent_names if len(self.extent_names) == len(self.shape) else [None] * len(self.shape)
        names = tuple(name if extent is None else None for name, extent in zip(given, self.shape, strict=True))
        object.__setattr__(self, "extent_names", names)

    def __getstate__(self) -> list[Any]:
        return [self.name, self.shape, self.dtype, self.quantization, self.extent_names, self.has_rank, self.has_type]

    def __setstate__(self, state: list[Any]) -> None:
        """Older pickles end after the quantization."""
        TensorSpec.__init__(self, *state)

    @classmethod
    def of(cls, name: str, value: Value) -> Self:
        """An extent of `value` that depends on data is free."""
        return cls(name, tuple(None if n == UNKNOWN else n for n in value.shape), value.dtype, value.quantization)

    @property
    def storage(self) -> Storage:
        return Storage(self.dtype, self.quantization)

    def quantize(self, real: ArrayLike) -> Array:
        """Real numbers as this tensor stores them."""
        return self.storage.encode(self._numbers(real))

    def dequantize(self, stored: ArrayLike) -> Array:
        """The real numbers that this tensor's elements stand for."""
        storage = self.storage
        return storage.decode(self._numbers(stored)).astype(storage.real_dtype, copy=False)

    def _numbers(self, given: ArrayLike) -> Array:
        try:
            array = np.asarray(given)
        except (TypeError, ValueError) as error:
            raise InputError(f"what was given for {self.name!r} is not an array: {error}") from None
        if array.dtype.kind in "OSUMm" or (array.dtype.kind == "c" and self.dtype.kind != "c"):
            raise InputError(f"{self.name!r} takes numbers that {self.dtype} can stand for, not {given!r:.40}")
        if (q := self.quantization) and q.axis is not None and array.shape[q.axis : q.axis + 1] != q.scales.shape:
            raise InputError(f"{self.name!r} has {q.scales.size} scales on axis {q.axis}, unlike {list(array.shape)}")
        return array


def shape_text(shape: Sequence[int | str | None]) -> str:
    """A shape as messages show it, with `?` for a free dimension."""
    return f"[{', '.join('?' if n is None else str(n) for n in shape)}]"


def fits(shape: Sequence[int | None], pattern: Sequence[int | None]) -> bool:
    """Whether `shape` is one of those that `pattern` allows."""
    return len(shape) == len(pattern) and all(want in (None, n) for n, want in zip(shape, pattern, strict=True))
