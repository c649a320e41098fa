"""The weights that aren't zero, as a list for each slice of K and each channel.

A few lists make a bundle, which the kernel goes through side by side. Lists are sorted by length first, so a bundle
needs little padding, and each loop is about as long as the one before, which the CPU then predicts. A bundle is a
header and then its trips, all of one size:

    header   each list's channel, in its range       the bytes of the trips
    trip     each weight's offset in the panel       the weights

Channels and offsets have 16 bits, so one load brings all of a trip's. Padding is a zero weight for the row of zeros
that follows the panel.
"""

from collections.abc import Sequence
from itertools import pairwise, product, starmap
from typing import TypeAlias

import numpy as np

from ulna.backends.cpu.matmul.sparse.shape import PanelShape
from ulna.ir import Array

OFFSET_BYTES, WEIGHT_BYTES = 2, 4

Directory: TypeAlias = dict[tuple[range, range], range]
"""For a slice of K and a range of channels, the bytes of their bundles."""


def trip_bytes(lists: int) -> int:
    return lists * (OFFSET_BYTES + WEIGHT_BYTES)


def _by_slice(matrix: Array, slices: Sequence[range], length: int, lists: int) -> Array:
    """`[slice, channel, k]`, padded with zeros to slices of one `length` and to whole bundles."""
    channels = matrix.shape[1]
    filters = np.zeros((len(slices), channels + -channels % lists, length), np.float32)
    for own, ks in zip(filters, slices, strict=True):
        own[:channels, : len(ks)] = matrix[ks.start : ks.stop].T
    return filters


def pack(matrix: Array, shape: PanelShape, row_bytes: int, slices: Sequence[range], ranges: Sequence[range]) -> Array:
    """Words: the `directory`, and then the bundles."""
    length, lists, firsts = shape.slice_length, shape.lists, [channels.start for channels in ranges]
    filters = _by_slice(matrix, slices, length, lists)
    is_listed = filters != 0
    counts = is_listed.sum(2, np.int32)
    bounds = [*firsts, filters.shape[1]]
    in_range = np.hstack([counts[:, first:end].argsort(kind="stable") for first, end in pairwise(bounds)])
    order = in_range + np.repeat(firsts, np.diff(bounds))

    trips = np.take_along_axis(counts, order, 1)[:, lists - 1 :: lists].clip(1)  # a loop runs at least once
    headers = np.cumsum(1 + trips).reshape(trips.shape) - (1 + trips)
    offsets = np.full((trips.size + trips.sum(), lists), length * row_bytes, np.uint16)
    weights = np.zeros(offsets.shape, np.float32)
    offsets[headers] = in_range.reshape(*trips.shape, lists)
    weights.view(np.int32)[headers, 0] = trips * trip_bytes(lists)

    list_starts = np.empty_like(order)
    np.put_along_axis(list_starts, order, ((headers[..., None] + 1) * lists + np.arange(lists)).reshape(order.shape), 1)
    sources, counts = np.flatnonzero(is_listed), counts.ravel()
    earlier = np.cumsum(counts) - counts
    places = np.repeat(list_starts.ravel() - lists * earlier, counts) + np.arange(0, lists * len(sources), lists)
    weights.ravel()[places] = filters.take(sources)
    offsets.ravel()[places] = (sources - np.repeat(np.arange(0, filters.size, length), counts)) * row_bytes

    starts = np.append(headers[:, np.array(firsts) // lists], len(offsets))
    bundles = np.hstack([offsets.view(np.int32), weights.view(np.int32)])
    return np.concatenate([4 * len(starts) + starts * trip_bytes(lists), bundles.ravel()], dtype=np.int32)


def directory(packed: Array, slices: Sequence[range], ranges: Sequence[range]) -> Directory:
    starts = packed[: len(slices) * len(ranges) + 1].tolist()
    return dict(zip(product(slices, ranges), starmap(range, pairwise(starts)), strict=True))
