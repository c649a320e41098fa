"""Constants as a file stores them, and the room that a compiled model takes."""

from typing import NamedTuple

from ulna.ir import Array
from ulna.memory import aligned


class Sizes(NamedTuple):
    """In bytes. The first two make up the file."""

    code: int
    weights: int
    """With the tables that are derived from them and from the shapes."""
    workspace: int
    unpacked: int = 0
    """The most memory that a fleet's weights take, once they are laid out for one of its targets."""


class Blob:
    """Arrays one after another, each aligned."""

    def __init__(self) -> None:
        self.contents = bytearray()
        self._offsets: dict[bytes, int] = {}

    def append(self, array: Array) -> int:
        offset = len(self.contents)
        self.contents += array.tobytes().ljust(aligned(array.nbytes), b"\0")
        return offset

    def locate(self, array: Array) -> int:
        """The offset of an equal array. If there is none yet, this one is appended."""
        key = array.tobytes()
        if key not in self._offsets:
            self._offsets[key] = self.append(array)
        return self._offsets[key]
