"""The few weights that don't fit a signed byte once their zero point is taken out.

A tensor's range is set by its largest weights, which are rare. So nearly all of `w - zw` fit, even if `zw` is far from
the middle. The others are clipped, and what they lose goes into K iterations of its own, which read x again:

    w - zw = [3, -20, 141, 7]   ->   [3, -20, 127, 7] with the rest, and then [0, 0, 14, 0]

Only the blocks that have an outlier make that trip.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from ulna.backends.cpu.kernels.tiled import Walk
from ulna.backends.cpu.lower.lowering import Arguments, Lowering, table_for
from ulna.backends.cpu.matmul.microkernel import Microkernel
from ulna.backends.cpu.matmul.problem import ConstantWeights, Outliers, Problem, Runs
from ulna.backends.cpu.views import grid
from ulna.ir import Array
from ulna.jit.values import I8, I32, Pointer, Vec
from ulna.native.kernel import ADDRESS, Layout

LAYOUT: Layout = {"outlier_weights": ADDRESS, "outlier_trips": ADDRESS}
_LEAST, _GREATEST = -128, 127
_TRIP_BYTES = 8


def find(matrix: Array, zero: int) -> Outliers | None:
    """In `matrix[group, K, channel]`, unless they would cost more than the row sums that they replace."""
    groups, depth, channels = matrix.shape
    lowest, highest = (extreme.astype(np.int16) - zero for extreme in (matrix.min((0, 2)), matrix.max((0, 2))))
    places = np.flatnonzero((lowest < _LEAST) | (highest > _GREATEST))
    affordable = groups * (4 + channels // 32 + depth // 128)
    if len(places) > affordable:
        return None
    centred = matrix[:, places].astype(np.int16) - zero
    excess = centred - centred.clip(_LEAST, _GREATEST)
    if np.count_nonzero(excess) > affordable or (excess > _GREATEST).any():
        return None
    return Outliers(places, excess.astype(I8))


def clipped(matrix: Array, zero: int, outliers: Outliers) -> Array:
    """`matrix - zero` in signed bytes, with no wider temporary."""
    wrapped = (matrix - matrix.dtype.type(zero)).view(I8)
    wrapped[:, outliers.places] -= outliers.excess
    return wrapped


def _trip_table(runs: Runs, run_numbers: Array, within_run: Array, is_used: Array, iteration_bytes: int) -> Array:
    """Where each block's trips start in this table, and then the trips: an offset in a row, and one in the weights."""
    blocks, iterations = np.nonzero(is_used)
    in_x = (grid(runs.shape, runs.byte_strides)[run_numbers] + within_run)[iterations]
    in_weights = (blocks * is_used.shape[1] + iterations) * iteration_bytes
    starts = 4 * (len(is_used) + 1) + _TRIP_BYTES * np.searchsorted(blocks, np.arange(len(is_used) + 1))
    return np.concatenate([starts, np.stack([in_x, in_weights], axis=1).ravel()])


def arguments(lowering: Lowering, problem: Problem, microkernel: Microkernel) -> Arguments:
    """Each outlier's iteration is packed as if it were a run."""
    constant, depth = problem.constant_weights, problem.mac.depth
    assert constant.outliers
    (places, excess), count = constant.outliers, len(constant.outliers.places)
    run_length = int(problem.runs.length)
    run_numbers, elements = np.divmod(places, run_length)
    iterations = np.zeros((len(excess), count, depth, problem.channels), I8)
    iterations[:, np.arange(count), elements % depth] = excess
    own_weights = ConstantWeights(
        lambda: iterations.reshape(len(excess), count * depth, -1),
        lambda layout, pack: constant.cache(("outliers", run_length, layout), pack),
    )
    own_problem = replace(problem, runs=Runs(depth, (count,), (0,)), weights=own_weights)
    address = microkernel.pack_weights(lowering, own_problem).address
    packed = address.buffer.constant
    assert packed is not None
    is_used = packed.view(I8).any(-1).reshape(-1, count)
    within_run = elements - elements % depth
    trips = table_for(_trip_table, problem.runs, run_numbers, within_run, is_used, packed[0, 0, 0].nbytes)
    return {"outlier_weights": address, "outlier_trips": trips}


def for_each_trip(walk: Walk, emit: Callable[[Vec, Pointer], object]) -> None:
    """Loop over this block's outliers. `emit` takes the offset in the rows, and the weights."""
    kernel, function = walk.kernel, walk.kernel.function
    table = kernel.address("outlier_trips")
    first, last = (function.index((table + walk.block * 4 + entry).load(I32)) for entry in (0, 4))
    with function.when(first < last), function.loop(last, start=first, step=_TRIP_BYTES) as trip:
        in_x, in_weights = (function.index((table + trip + field).load(I32)) for field in (0, 4))
        emit(in_x, kernel.address("outlier_weights") + in_weights)
