"""Copies that are too short to be worth a loop nest each."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from ulna.backends.cpu.kernels.copies import ShortCopies
from ulna.backends.cpu.lower.loop_nests import power_of_two_tile
from ulna.backends.cpu.lower.lowering import Arguments, Lowering
from ulna.backends.cpu.views import View
from ulna.extents import has_free
from ulna.ir import Storage, Value

_MAX_BYTES = 8192
_BYTES_AT_A_TIME = 64
_MAX_IN_A_STEP = 8
"""Each has a loop of its own in the kernel, which takes time to compile."""


class Copy(NamedTuple):
    """`value` is to be written to `destination`, rounded into `storage`, and credited to `layers`."""

    value: Value
    destination: View
    storage: Storage
    layers: tuple[str, ...]


def _bytes(view: View) -> int:
    return math.prod(view.shape) * view.dtype.itemsize


def is_short(lowering: Lowering, copy: Copy) -> bool:
    """Whether it moves a few contiguous bytes, and at most changes whether they are signed."""
    destination = copy.destination
    if copy.value.storage != copy.storage or has_free(destination.shape) or _bytes(destination) > _MAX_BYTES:
        return False
    source = lowering.view(copy.value)
    if has_free(source.shape) or source.shape != destination.shape:
        return False
    are_bytes = source.dtype.itemsize == destination.dtype.itemsize == 1
    return (are_bytes or source.encoding == destination.encoding) and source.is_dense and destination.is_dense


def add_short_copies(lowering: Lowering, copies: Sequence[Copy]) -> None:
    for first in range(0, len(copies), _MAX_IN_A_STEP):
        together = copies[first : first + _MAX_IN_A_STEP]
        pairs = [(lowering.view(copy.value), copy.destination) for copy in together]
        sizes = [_bytes(source) for source, _ in pairs]
        arguments: Arguments = {
            "sources": [source.address for source, _ in pairs],
            "destinations": [destination.address for _, destination in pairs],
            "sizes": sizes,
            "shifts": [destination.encoding.shift - source.encoding.shift for source, destination in pairs],
        }
        kernel = ShortCopies(tuple(power_of_two_tile(size, _BYTES_AT_A_TIME) for size in sizes))
        lowering.layers = tuple(dict.fromkeys(layer for copy in together for layer in copy.layers))
        lowering.add(kernel, 1, arguments, sum(sizes) // _BYTES_AT_A_TIME)
