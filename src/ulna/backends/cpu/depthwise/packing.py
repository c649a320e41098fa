"""Depthwise weights, in the order in which the kernel loads them.

A dot product takes signed bytes, but uint8 weights less their zero point may reach ±255. Those are split into *planes*
of bytes that add up to them. Few of a layer's weights are so large, so of the later planes the kernel gets only the
registers that aren't zero.
"""

from collections.abc import Sequence
from functools import cache

import numpy as np

from ulna.backends.cpu.depthwise.block import Block
from ulna.backends.cpu.depthwise.tile import Filter
from ulna.backends.cpu.lower.lowering import Lowering, aligned_copy
from ulna.backends.cpu.matmul.accumulation import AccumulationPlan
from ulna.ir import Array
from ulna.jit.targets import Mac
from ulna.jit.values import I8


def _planes(weights: Array, mac: Mac) -> list[Array]:
    if mac.w != I8 or mac.depth == 1:
        return [weights]
    plane = np.clip(weights, -128, 127)
    return [plane, *_planes(weights - plane, mac)] if (plane != weights).any() else [plane]


def _registers(weights: Array, filters: Sequence[Filter], channels: Array, parts: int) -> Array:
    """`[block, register, element]` from `weights[tap, channel]`."""
    with_zero = np.concatenate([weights, np.zeros_like(weights[:1])])
    picks = np.array([[len(weights) if tap is None else tap for tap in taps] for taps in filters])
    by_lane = with_zero[picks][..., channels].transpose(2, 0, 3, 1)
    return by_lane.reshape(len(channels), len(filters) * parts, -1)


def pack(
    lowering: Lowering, plan: AccumulationPlan, block: Block, filters: tuple[Filter, ...], channels: Array
) -> tuple[Array, tuple[int, ...]]:
    """Each block's weights for `channels[block, lane]`, and the kernel's `excess`."""
    layout = (block, filters, channels.tobytes())

    @cache
    def planes() -> list[Array]:
        weights, parts = plan.matrix().transpose(1, 0, 2).reshape(-1, plan.channels), block.parts(lowering.target)
        return [_registers(plane, filters, channels, parts) for plane in _planes(weights, plan.mac)]

    def find_excess() -> Array:
        """The plane and the place of each such register."""
        is_excess = np.array([plane.any(axis=(0, 2)) for plane in planes()])
        is_excess[0] = False
        return np.argwhere(is_excess)

    excess = lowering.derived(plan.weights, ("excess", layout), find_excess)

    def packed() -> Array:
        registers = [planes()[plane][:, place : place + 1] for plane, place in excess]
        return aligned_copy(np.concatenate([*registers, planes()[0]], axis=1), plan.mac.w)

    return lowering.derived(plan.weights, layout, packed), tuple(excess[:, 1].tolist())
