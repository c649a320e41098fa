"""Loops that the runtime drives: their shapes change, or their number of trips decides the shape of a result."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from ulna.errors import ModelError, RunError
from ulna.formats.onnx.body import Body
from ulna.frontend import Key
from ulna.frontend.custom import Declared
from ulna.frontend.driving import (
    Form,
    Forms,
    Function,
    Runner,
    Tensors,
    Variables,
    flag_of,
    helper_layer,
    variables_and_constants,
)
from ulna.ir import BOOL, FLOAT32, INT64, Array, Storage, TensorType, Value
from ulna.ops import Builder, constant
from ulna.ops.control import too_many_iterations
from ulna.records import record

_INDEX_KEY, _LIMIT_KEY, _RUNNING_KEY = ("loop", "index"), ("loop", "limit"), ("loop", "running")
_INDEX, _FLAG = Form(Storage(INT64)), Form(Storage(BOOL))

Step: TypeAlias = Callable[[Body, Builder, Value, Sequence[Value]], tuple[Value, Sequence[Value]]]
"""Traces one trip of a body, given its index and the variables: whether to go on, then the variables and the items."""


def declared_type(declared: Declared) -> TensorType:
    """That of the items of a loop that makes no trips. As in ONNX Runtime, an extent that the file leaves free is 0."""
    return TensorType(tuple(max(n, 0) for n in declared.shape or ()), declared.storage or Storage(FLOAT32))


def index_and_flag(b: Builder, index: Value, ranks: Sequence[int]) -> list[Value]:
    """The first two arguments of a Loop's body, in the ranks that it declares."""
    return [b.reshape(x, [1] * rank) for x, rank in zip((index, constant(True)), ranks, strict=False)]


@record
class TripByTrip:
    """Operands: the limit on trips, whether to start, `count` variables, then what the body reads from outside.

    `trip` takes the index, the variables and the rest. It gives the variables, the items, and whether to go on.
    """

    trip: Function
    count: int
    items: Sequence[Declared]

    def __call__(self, runner: Runner, forms: Forms, operands: Sequence[Any]) -> Tensors:
        end = 2 + self.count
        limit, running, outer = operands[0].item(), flag_of(operands[1]), operands[end:]
        variables, rows = Variables(forms[2:end], operands[2:end]), []
        index, most, has_changed = 0, runner.max_iterations, True
        while running and index < limit:
            if index == most:
                raise RunError(too_many_iterations(most))
            if has_changed:
                trip = runner.bind(self.trip, (_INDEX, *variables.forms, *forms[end:]))
            result_forms, results = trip([np.array(index, INT64), *variables.arrays, *outer])
            has_changed, running = variables.update(result_forms, results), flag_of(results[-1])
            if self.items:
                rows.append(results[self.count : -1])
            index += 1
        if rows:
            stacks = list(map(_stacked, result_forms[self.count : -1], zip(*rows, strict=True)))
        else:
            types = map(declared_type, self.items)
            stacks = [(Form(x.storage, (0, *x.shape)), np.empty((0, *x.shape), x.dtype)) for x in types]
        return (*variables.forms, *(form for form, _ in stacks)), [*variables.arrays, *(array for _, array in stacks)]


def _stacked(form: Form, items: Sequence[Array]) -> tuple[Form, Array]:
    if not isinstance(items[0], np.ndarray) or any(item.shape != items[0].shape for item in items):
        raise ModelError("the items of a scan output must be tensors of one shape")
    if form.storage.quantization:
        items = [form.storage.decode(item).astype(FLOAT32) for item in items]
    return Form(Storage(items[0].dtype), (None, *form.shape)), np.stack(items)


def trip_function(b: Builder, body: Body) -> tuple[Function, list[Value]]:
    """For `TripByTrip`: the function, and the values from outside that it takes."""
    start = helper_layer(b, [_INDEX_KEY], body.inputs[:2], partial(index_and_flag, ranks=body.ranks))
    inputs, outputs = (_INDEX_KEY, *body.inputs[2:]), (*body.outputs[1:], body.outputs[0])
    return replace(body, inputs=inputs, outputs=outputs, layers=(start, *body.layers)).as_function("trip")


def scan_function(b: Builder, body: Body, count: int) -> tuple[Function, list[Value]]:
    """As `trip_function`, for a Scan of `count` variables. Its sequences come before the values from outside."""
    sequences = [("sequence", key) for key in body.inputs[count:]]

    def items(inner: Builder, index: Value, *scanned: Value) -> list[Value]:
        return [*(inner.gather(x, index, 0) for x in scanned), constant(True)]

    start = helper_layer(b, [_INDEX_KEY, *sequences], [*body.inputs[count:], _RUNNING_KEY], items)
    inputs, outputs = (_INDEX_KEY, *body.inputs[:count], *sequences), (*body.outputs, _RUNNING_KEY)
    return replace(body, inputs=inputs, outputs=outputs, layers=(start, *body.layers)).as_function("trip")


@record
class InBatches:
    """A loop of steady shapes, with scan outputs. It runs natively, a batch of trips at a time, until it ends.

    So memory follows the trips that are taken, whatever the limit. The operands are those of `TripByTrip`. `batch`
    takes the index and then the operands. It gives the next index, whether to go on, the variables and the stacks.
    """

    batch: Function
    count: int

    def __call__(self, runner: Runner, forms: Forms, operands: Sequence[Any]) -> Tensors:
        end, limit = 2 + self.count, operands[0].item()
        bound = min(limit, runner.max_iterations)
        batch = runner.bind(self.batch, (_INDEX, _INDEX, _FLAG, *forms[2:]))
        index, state = 0, [np.array(flag_of(operands[1])), *operands[2:end]]
        batches: list[list[Array]] = []
        while not batches or (state[0] and index < bound):
            result_forms, results = batch([np.array(index, INT64), np.array(bound, INT64), *state, *operands[end:]])
            taken = results[0].item() - index
            index, state = index + taken, list(results[1:end])
            batches.append([stack[:taken] for stack in results[end:]])
        if state[0] and index < limit:
            raise RunError(too_many_iterations(bound))
        stacks = [np.concatenate(parts) for parts in zip(*batches, strict=True)]
        stack_forms = [Form(form.storage, (None, *form.shape[1:])) for form in result_forms[end:]]
        return (*forms[2:end], *stack_forms), [*state[1:], *stacks]


def batch_function(b: Builder, body: Body, count: int, step: Step) -> tuple[Function, list[Value]]:
    """For `InBatches`, as `trip_function`."""
    outer, constants = variables_and_constants(body.captures)
    captured = [*outer, *constants]

    def batch(inner: Builder, index: Value, limit: Value, running: Value, *operands: Value) -> Sequence[Value]:
        closed = body.closed(dict(zip(captured, operands[count:], strict=True)))

        def goes_on(builder: Builder, index: Value, running: Value) -> Value:
            return builder.map("and", running, builder.map("less", index, limit))

        def trip(builder: Builder, state: Sequence[Value]) -> list[Value]:
            _, index, _, *variables = state
            again, results = step(closed, builder, index, variables)
            following = builder.add(index, 1)
            return [goes_on(builder, following, again), following, again, *results]

        return inner.scan_while(trip, [goes_on(inner, index, running), index, running, *operands[:count]])[1:]

    inputs: list[Key] = [_INDEX_KEY, _LIMIT_KEY, _RUNNING_KEY, *body.inputs[2:], *outer]
    outputs = [("result", place) for place in range(1 + len(body.outputs))]
    layer = helper_layer(b, [*inputs, *constants], outputs, batch)
    return Function("batch", inputs, outputs, [layer], constants), list(outer.values())
