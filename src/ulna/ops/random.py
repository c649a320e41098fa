"""Random bits: a pure function of a key and a counter, and the streams that hand out counters."""

import os
import threading

import numpy as np

from ulna.ir import Array, Storage, TensorType
from ulna.ops.checks import require
from ulna.ops.families import Opaque
from ulna.ops.host import Host
from ulna.records import record

BLOCK = 4
"""How many 32-bit words each count of the generator gives."""
MULTIPLIERS, KEY_STEPS, ROUNDS = (0xD2511F53, 0xCD9E8D57), (0x9E3779B9, 0xBB67AE85), 10
POSITION = TensorType((3,), Storage(np.dtype(np.uint64)))
"""A place in the generator's output: the low and high halves of a 128-bit counter, and the key."""

_WORD = 2**32 - 1


@record
class Philox(Opaque):
    """`[blocks, 4]` random words, from a `POSITION` on: Philox-4x32-10, of Salmon and others (2011)."""

    blocks: int

    def infer(self, *operands: TensorType) -> TensorType:
        require(operands == (POSITION,), f"a generator's position must be {POSITION}")
        return TensorType((self.blocks, BLOCK), Storage(np.dtype(np.uint32)))

    def reference(self, *operands: Array) -> Array:
        first, high, key = operands[0]
        low = first + np.arange(self.blocks, dtype=np.uint64)
        words, keys = [low & _WORD, low >> 32, high & _WORD, high >> 32], [key & _WORD, key >> 32]
        for _ in range(ROUNDS):
            left, right = words[0] * MULTIPLIERS[0], words[2] * MULTIPLIERS[1]
            words = [(right >> 32) ^ words[1] ^ keys[0], right & _WORD, (left >> 32) ^ words[3] ^ keys[1], left & _WORD]
            keys = [(key + step) & _WORD for key, step in zip(keys, KEY_STEPS, strict=True)]
        return np.stack(words, 1)


class Stream:
    """Hands out positions that are 2⁶⁴ blocks apart. It outlives plans, so a new shape doesn't repeat old numbers."""

    def __init__(self, seed: int | None) -> None:
        self.seed = seed
        self.position = self.first_position()
        """Kernels advance it in place."""
        self.renew()

    def first_position(self) -> Array:
        """Without a seed, the key is 0 until one is drawn."""
        return np.array([0, 0, self.seed or 0], np.uint64)

    def renew(self) -> None:
        self._lock = threading.Lock()
        if self.seed is None:
            self.position[2] = int.from_bytes(os.urandom(8), "little")

    def __call__(self) -> list[Array]:
        with self._lock:
            position = self.position.copy()
            self.position[1] += 1
        return [position]

    def __reduce__(self) -> str | tuple[type, tuple[int]]:
        return "UNSEEDED" if self.seed is None else (Stream, (self.seed,))


UNSEEDED = Stream(None)
"""It serves every model of the process. A forked child gets a key of its own."""
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=UNSEEDED.renew)


@record
class Draw(Host):
    """A stream's next position. As with any host function, no pass folds it or merges it with another."""

    function: Stream

    @classmethod
    def of(cls, stream: Stream) -> "Draw":
        return cls("Draw", stream, (POSITION,))
