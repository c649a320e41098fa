"""If, Loop and Scan.

Each is one native op where it can be. Otherwise a branch is chosen at a graph break, a short loop is unrolled, and
any other is driven by the runtime.
"""

from collections.abc import Sequence

from ulna.errors import ModelError, UnsupportedError
from ulna.extents import has_free, is_free
from ulna.formats.onnx.body import Body
from ulna.formats.onnx.driven_loops import (
    InBatches,
    TripByTrip,
    batch_function,
    declared_type,
    index_and_flag,
    scan_function,
    trip_function,
)
from ulna.formats.onnx.operators.operands import integer, number, plain, positions_along
from ulna.formats.onnx.operators.registry import Ints, operator
from ulna.frontend.driving import Call, DriverNeeded, holds_sequence
from ulna.frontend.unrolling import TooLong, trips_to_unroll
from ulna.ir import BOOL, INT64, Value
from ulna.ops import Builder, ValueNeeded, constant
from ulna.ops.checks import require
from ulna.ops.control import DEFAULT_MAX_ITERATIONS
from ulna.ops.shape_tensors import elements_of, is_known

_LARGE_BRANCHES = 500
"""With more layers than this, planning the branch that isn't taken costs more than a graph break does."""
_NO_LIMIT = 2**63 - 1


def _plain_results(b: Builder, results: Sequence[Value | None]) -> list[Value]:
    return [plain(b, y) for y in results if y]


@operator("If")
def branch(b: Builder, condition: Value, *, then_branch: Body, else_branch: Body) -> Sequence[Value]:
    require(condition.type.size == 1, "a branch's condition must be one boolean")
    if not is_known(condition):
        return _native_branch(b, condition, then_branch, else_branch)
    role, body = ("then", then_branch) if number(b, condition) else ("else", else_branch)
    try:
        return body(b, [])
    except ValueNeeded as needed:
        function, operands = body.as_function(role)
        raise DriverNeeded(Call(function), operands, _plain_results, needed) from None


def _native_branch(b: Builder, condition: Value, then: Body, otherwise: Body) -> Sequence[Value]:
    """A model of fixed shapes stays one graph if it can, so that it can be converted."""
    outer = list(then.outer.values())
    is_large = len(then.layers) + len(otherwise.layers) > _LARGE_BRANCHES
    if holds_sequence(outer) or (is_large and not b.is_body and has_free([x.shape for x in outer])):
        raise ValueNeeded(condition)
    try:
        return b.branch(condition, then, otherwise)
    except (ModelError, ValueNeeded):  # the condition may be there to guard the branch that doesn't suit these shapes
        raise ValueNeeded(condition) from None


class _Irregular(Exception):
    """The loop's trips differ in shape."""


class _EndsOnData(Exception):
    """The loop's trips are alike, but their number can't be told before they run."""


def _step(body: Body, b: Builder, index: Value, variables: Sequence[Value]) -> tuple[Value, Sequence[Value]]:
    """Whether to go on, then the new variables and the items of the scan outputs."""
    again, *results = body(b, [*index_and_flag(b, index, body.ranks), *variables])
    return b.reshape(again, ()), results


def _regular_step(body: Body, b: Builder, index: Value, old: Sequence[Value]) -> tuple[Value, Sequence[Value]]:
    again, results = _step(body, b, index, old)
    if [x.type for x in results[: len(old)]] != [x.type for x in old]:
        raise _Irregular
    return again, results


@operator("Loop")
def loop(
    b: Builder, trips: Value | None = None, condition: Value | None = None, *initial: Value, body: Body
) -> Sequence[Value]:
    variables, count = [plain(b, x) for x in initial], len(initial)
    require(len(body.inputs) == 2 + count, f"its subgraph takes {len(body.inputs)} inputs, not {2 + count}")
    require(len(body.outputs) > count, f"its body has too few outputs for {count} variables")
    running = b.reshape(condition, ()) if condition else constant(True)
    require(running.dtype == BOOL, "a loop's condition must be boolean")
    require(not trips or trips.dtype == INT64, "a loop's number of trips must be int64")
    limit = b.reshape(trips, ()) if trips else None
    operands = [limit or constant(_NO_LIMIT, INT64), running, *variables]

    if not holds_sequence([*variables, *body.outer.values()]):
        try:
            if len(body.outputs) == 1 + count:
                return _while(b, limit, running, variables, body)
            return _scan(b, limit, running, variables, body)
        except _EndsOnData:
            if (results := _unrolled(b, limit, running, variables, body)) is not None:
                return results
            batch, outer = batch_function(b, body, count, _step)
            raise DriverNeeded(InBatches(batch, count), [*operands, *outer]) from None
        except ValueNeeded as needed:
            if needed.value in (limit, running, *body.outer.values()):
                raise  # a graph break before the loop can supply it
        except UnsupportedError:
            raise
        except (_Irregular, ModelError):  # a body that doesn't suit these shapes may never run
            pass
        if (results := _unrolled(b, limit, running, variables, body)) is not None:
            return results
    trip, outer = trip_function(b, body)
    raise DriverNeeded(TripByTrip(trip, count, body.declared[1 + count :]), [*operands, *outer], _plain_results)


def _while(b: Builder, limit: Value | None, running: Value, variables: Sequence[Value], body: Body) -> Sequence[Value]:
    def goes_on(inner: Builder, state: Sequence[Value]) -> list[Value]:
        index, again, *_ = state
        return [inner.map("and", again, inner.map("less", index, limit)) if limit else again]

    def trip(inner: Builder, state: Sequence[Value]) -> list[Value]:
        again, new = _regular_step(body, inner, state[0], state[2:])
        return [inner.add(state[0], 1), again, *new]

    return b.loop(goes_on, trip, [constant(0, INT64), running, *variables])[2:]


def _scan(b: Builder, limit: Value | None, running: Value, variables: Sequence[Value], body: Body) -> Sequence[Value]:
    """A loop with scan outputs is one native op only if its number of trips is known, and never cut short."""
    trips = 0
    if number(b, running):
        trips = max(integer(b, limit), 0) if limit else _NO_LIMIT
    is_bounded = trips <= DEFAULT_MAX_ITERATIONS

    def trip(inner: Builder, arguments: Sequence[Value]) -> Sequence[Value]:
        again, results = _regular_step(body, inner, arguments[-1], arguments[:-1])
        if not (is_bounded and again.constant and again.data.item()):
            raise _EndsOnData
        return results

    return b.scan(trip, variables, [positions_along(b, (trips if is_bounded else 0,), 0)])


def _unrolled(
    b: Builder, limit: Value | None, running: Value, variables: Sequence[Value], body: Body
) -> Sequence[Value] | None:
    """The results, if the number of trips is small, and the same for all inputs."""
    if limit and not limit.constant:
        return None
    trips, count = integer(b, limit) if limit else _NO_LIMIT, len(variables)
    if trips > DEFAULT_MAX_ITERATIONS:  # only the condition ends it, and that may count up to a free extent
        operands = [*variables, *body.outer.values()]
        if any(elements_of(x) is not None or any(map(is_free, x.shape)) for x in operands):
            return None
    elif trips > 1 and trips * len(body.layers) > b.budget.max_unrolled_layers:
        return None
    rows: list[Sequence[Value]] = []
    try:
        for index in trips_to_unroll(b):
            if index >= trips or not number(b, running):
                break
            running, results = _step(body, b, constant(index, INT64), variables)
            variables = results[:count]
            rows.append(results[count:])
    except (TooLong, ValueNeeded):
        return None
    if rows:
        return [*variables, *(b.stack(column, 0) for column in zip(*rows, strict=True))]
    try:  # only for the types of the items
        types = [x.type for x in _step(body, b.child(), constant(0, INT64), variables)[1][count:]]
    except (ModelError, ValueNeeded):
        types = [declared_type(declared) for declared in body.declared[1 + count :]]
    return [*variables, *(b.full((0, *item.shape), 0, item.dtype) for item in types)]


@operator("Scan")
def batched_scan(
    b: Builder,
    sequence_lens: Value | None = None,
    *operands: Value,
    body: Body,
    directions: Ints = (),
    num_scan_inputs: int,
) -> Sequence[Value]:
    """Opset 8 gives every operand a batch axis."""
    require(not sequence_lens, "sequence_lens is not supported; convert the model to opset 9 or later")

    def item(inner: Builder, operands: Sequence[Value]) -> Sequence[Value]:
        return scan(inner, *operands, body=body, num_scan_inputs=num_scan_inputs, scan_input_directions=directions)

    try:
        return b.scan(item, [], operands)
    except DriverNeeded as needed:  # it would give the results of one item
        raise ValueNeeded(needed.value) from None


@operator("Scan", since=9)
def scan(
    b: Builder,
    *operands: Value,
    body: Body,
    num_scan_inputs: int,
    scan_input_axes: Ints = (),
    scan_input_directions: Ints = (),
    scan_output_axes: Ints = (),
    scan_output_directions: Ints = (),
) -> Sequence[Value]:
    count = len(operands) - num_scan_inputs
    require(0 <= count < len(operands), f"{num_scan_inputs} of its {len(operands)} inputs can't be scanned")
    variables, sequences = [plain(b, x) for x in operands[:count]], []
    zeros = [0] * num_scan_inputs
    scanned = zip(operands[count:], scan_input_axes or zeros, scan_input_directions or zeros, strict=True)
    for x, axis, backwards in scanned:
        sequences.append(b.move_axis(b.reverse(x, axis) if backwards else x, axis, 0))

    def finish(inner: Builder, outputs: Sequence[Value | None]) -> list[Value]:
        results = _plain_results(inner, outputs)
        zeros = [0] * (len(results) - count)
        stacks = zip(results[count:], scan_output_axes or zeros, scan_output_directions or zeros, strict=True)
        moved = [inner.move_axis(inner.reverse(y, 0) if back else y, 0, axis) for y, axis, back in stacks]
        return [*results[:count], *moved]

    try:
        return finish(b, b.scan(body, variables, sequences))
    except ValueNeeded as needed:
        if needed.value in body.outer.values():
            raise
        require(all(x.shape[0] == sequences[0].shape[0] for x in sequences), "its sequences must have one length")
        trip, outer = scan_function(b, body, count)
        driver = TripByTrip(trip, count, body.declared[count:])
        start = [b.scalar(sequences[0].shape[0], INT64), constant(True)]
        raise DriverNeeded(driver, [*start, *variables, *sequences, *outer], finish, needed) from None
