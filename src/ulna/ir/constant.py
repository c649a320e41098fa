"""The contents of constant tensors."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Hashable

from ulna.ir.types import Array
from ulna.memory.loans import borrower

SMALL = 1024
"""Constants of up to this many elements are compared by content, and folded at once."""


class Constant:
    """An array that is either held, or recomputed from other constants whenever nobody holds it.

    Equal keys mean equal contents. A backend caches its packed weights by key, so a new plan neither folds
    nor packs them again, and the folded copy between the file's weights and the packed ones is not kept.
    """

    __slots__ = ("_compute", "_fetch", "cost", "depth", "key")

    def __init__(self, compute: Callable[[], Array], key: Hashable, depth: int = 0, cost: int = 0) -> None:
        self.key = key
        self.depth = depth
        """How many deferred computations lie between this array and held ones."""
        self.cost = cost
        """The work that they take, as constant folding counts it."""
        self._compute = compute
        self._fetch: Callable[[], Array | None] = lambda: None

    @classmethod
    def holding(cls, array: Array) -> Constant:
        key = (array.dtype, array.shape, array.tobytes()) if array.size <= SMALL else object()
        return cls(borrower(array) or (lambda: array), key)

    def array(self) -> Array:
        array = self._fetch()
        if array is None:
            array = self._compute()
            self._fetch = weakref.ref(array)
        return array

    def __reduce__(self) -> tuple[object, ...]:
        return Constant.holding, (self.array(),)
