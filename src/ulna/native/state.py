"""A model's state, kept where the entry can read and replace it with no Python in between."""

from __future__ import annotations

from threading import RLock
from typing import Any

ARRAYS, MAKER, SPARE, IS_OPEN, ACQUIRE, RELEASE = range(6)


class StateCell(list[Any]):
    """It is a list only because that is what emitted code reads fastest.

    ARRAYS             the state, as a tuple
    MAKER              stands for the entry that made those arrays, and so needn't check them. It is None if none did
    SPARE              the state before, if that entry made it too. It is written into unless something else holds it
    IS_OPEN            whether the entry may use the cell. If not, it declines to run
    ACQUIRE, RELEASE   the methods of the lock that guards the state
    """

    def __init__(self, arrays: tuple[Any, ...]) -> None:
        super().__init__([arrays, None, None, False, None, None])

    @property
    def arrays(self) -> tuple[Any, ...]:
        return self[ARRAYS]

    @arrays.setter
    def arrays(self, arrays: tuple[Any, ...]) -> None:
        self[:IS_OPEN] = arrays, None, None

    def guard_with(self, lock: RLock) -> None:
        self[ACQUIRE], self[RELEASE] = lock.acquire, lock.release

    def set_open(self, is_open: bool) -> None:
        self[IS_OPEN] = is_open
