"""Operators that call subgraphs. The variables that their subgraphs use travel as trailing arguments and results."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from itertools import zip_longest
from typing import Any, NoReturn

from ulna.errors import ModelError, RunError, UnsupportedError
from ulna.extents import is_free
from ulna.formats.tflite.operators.operands import as_declared
from ulna.frontend import Key, Layer, Subgraph
from ulna.frontend.driving import (
    Call,
    DriverNeeded,
    Forms,
    Function,
    Runner,
    Tensors,
    Variables,
    flag_of,
    helper_layer,
    variables_and_constants,
)
from ulna.frontend.unrolling import TooLong, trips_to_unroll
from ulna.ir import Storage, Value
from ulna.ops import Builder, ValueNeeded
from ulna.ops.checks import require
from ulna.ops.control import too_many_iterations
from ulna.ops.shape_tensors import is_known
from ulna.records import record


@record
class Body(Subgraph):
    """A subgraph as a function. Resource handles are resolved, and are not among its inputs and outputs."""

    storages: tuple[Storage, ...]
    """Those of the inputs."""
    state: tuple[Key, ...]
    """The variables that it reads or writes."""

    def call(self, b: Builder, arguments: Sequence[Value], state: Sequence[Key]) -> list[Value]:
        """The outputs and then the new `state`, from the inputs and then the old."""
        count = len(arguments) - len(state)
        variables = dict(zip(state, arguments[count:], strict=True))
        tensors = self.trace(b, _declared(b, arguments[:count], self.storages), variables)
        return [tensors[key] for key in (*self.outputs, *state)]

    def as_function(
        self,
        b: Builder,
        role: str,
        state: Sequence[Key],
        fixed: Mapping[Key, Value],
        results: Sequence[Storage],
        returned: Sequence[int],
    ) -> Function:
        """`call`, for the runtime to drive. It isn't given the arguments whose places are in `fixed`, the constants.

        Its results have the storages `results`, and it gives those whose places are `returned`.
        """
        arguments = [("argument", place) for place in range(len(self.inputs) + len(state))]
        written = [*self.outputs, *state]
        outputs = [("result", place) for place in range(len(written))]
        read = {*(written[place] for place in returned), *(key for layer in self.layers for key in layer.inputs)}
        entering = zip_longest(arguments, [*self.inputs, *state], self.storages)
        leaving = [
            (written[place], outputs[place], results[place] if place < len(results) else None) for place in returned
        ]
        layers = [
            *(_renaming(b, old, new, storage) for old, new, storage in entering if new in read),
            *self.layers,
            *(_renaming(b, *each) for each in leaving),
        ]
        constants = dict(self.constants)
        constants.update((("argument", place), value) for place, value in fixed.items())
        inputs = [key for key in arguments if key not in constants]
        return Function(role, inputs, [outputs[place] for place in returned], layers, constants)

    def call_or_drive(
        self, b: Builder, role: str, arguments: Sequence[Value], state: Sequence[Key], results: Sequence[Storage]
    ) -> list[Value]:
        """`call`, with outputs in the storages `results`. With a graph break inside, the runtime makes it."""
        require(len(self.outputs) == len(results), "its subgraph has the wrong number of outputs")
        require(len(arguments) == len(self.inputs) + len(state), "its subgraph has the wrong number of inputs")
        try:
            return _declared(b, self.call(b, arguments, state), results)
        except ValueNeeded as needed:
            given, fixed = variables_and_constants(dict(enumerate(arguments)))
            function = self.as_function(b, role, state, fixed, results, range(len(results) + len(state)))
            raise DriverNeeded(Call(function), list(given.values()), cause=needed) from None


@record
class Composite:
    """A named operator that comes with a subgraph of ordinary ones, which takes its place."""

    body: Body
    state: tuple[Key, ...]
    storages: tuple[Storage, ...]

    def translate(self, b: Builder, inputs: Sequence[Value | None]) -> Sequence[Value]:
        return self.body.call_or_drive(b, "body", _given(inputs, 0), self.state, self.storages)


@record
class Branch:
    then: Body
    otherwise: Body
    state: tuple[Key, ...]
    storages: tuple[Storage, ...]
    """Those of the outputs."""

    def translate(self, b: Builder, inputs: Sequence[Value | None]) -> Sequence[Value]:
        condition, *arguments = _given(inputs, 1)
        require(condition.type.size == 1, "a branch's condition must be one boolean")
        if is_known(condition):
            role, body = ("then", self.then) if b.known(condition).item() else ("else", self.otherwise)
            return body.call_or_drive(b, role, arguments, self.state, self.storages)

        def taking(body: Body, inner: Builder) -> list[Value]:
            require(len(body.outputs) == len(self.storages), "a branch has the wrong number of outputs")
            return _declared(inner, body.call(inner, arguments, self.state), self.storages)

        try:
            return b.branch(
                condition, lambda inner, _: taking(self.then, inner), lambda inner, _: taking(self.otherwise, inner)
            )
        except UnsupportedError:
            raise
        except (ModelError, ValueNeeded):  # the branch that doesn't fit these shapes may not be taken
            raise ValueNeeded(condition) from None


@record
class _TripByTrip:
    """Drives a WHILE. Both functions take the variables that aren't constants, and the body gives them anew."""

    condition: Function
    body: Function

    def __call__(self, runner: Runner, forms: Forms, operands: Sequence[Any]) -> Tensors:
        variables, trips, has_changed = Variables(forms, operands), 0, True
        while True:
            if has_changed:
                condition, body = (runner.bind(function, variables.forms) for function in (self.condition, self.body))
            if not flag_of(condition(variables.arrays)[1][0]):
                return variables.forms, variables.arrays
            if trips == runner.max_iterations:
                raise RunError(too_many_iterations(trips))
            has_changed, trips = variables.update(*body(variables.arrays)), trips + 1


@record
class Loop:
    """Native if its shapes are the same on each trip. Otherwise it is unrolled if it is short, or else driven."""

    condition: Body
    body: Body
    state: tuple[Key, ...]
    storages: tuple[Storage, ...]

    def translate(self, b: Builder, inputs: Sequence[Value | None]) -> Sequence[Value]:
        values = _given(inputs, 0)
        counts = {len(self.storages), len(self.body.inputs), len(self.body.outputs), len(values) - len(self.state)}
        require(len(counts) == 1 and len(self.condition.outputs) == 1, "its subgraphs don't fit its variables")
        try:
            results = self._native(b, values)
        except UnsupportedError:
            raise
        except (ModelError, ValueNeeded):
            results = self._unrolled(b, values) or self._drive(b, values)
        return _declared(b, results, self.storages)

    @property
    def _invariant(self) -> set[int]:
        """The places of the variables that the body never changes, such as weights."""
        written = {key for layer in self.body.layers for key in layer.outputs}
        return {i for i, key in enumerate(self.body.inputs) if self.body.outputs[i] == key and key not in written}

    def _unrolled(self, b: Builder, values: Sequence[Value]) -> list[Value] | None:
        """The results, if the number of trips is small, and the same for all inputs."""
        if any((is_known(x) and not x.constant) or any(map(is_free, x.shape)) for x in values):
            return None  # the condition may count up to a free extent
        try:
            for _ in trips_to_unroll(b):
                if not self._goes_on(b, values):
                    break
                values = self._next(b, values)
        except (TooLong, ValueNeeded):
            return None
        return list(values)

    def _drive(self, b: Builder, first: Sequence[Value]) -> NoReturn:
        fixed: dict[Key, Value] = {i: first[i] for i in sorted(self._invariant) if first[i].constant}
        carried = [i for i in range(len(first)) if i not in fixed]
        driver = _TripByTrip(
            self.condition.as_function(b, "condition", self.state, fixed, [], [0]),
            self.body.as_function(b, "body", self.state, fixed, [x.storage for x in first], carried),
        )
        raise DriverNeeded(driver, [first[i] for i in carried], partial(self._finish, fixed))

    def _finish(self, fixed: Mapping[Key, Value], b: Builder, results: Sequence[Value | None]) -> list[Value]:
        carried = iter(_given(results, 0))
        values = [fixed.get(i) or next(carried) for i in range(len(fixed) + len(results))]
        return _declared(b, values, self.storages)

    def _goes_on(self, b: Builder, values: Sequence[Value]) -> bool:
        flag = self.condition.call(b, values, self.state)[0]
        require(flag.type.size == 1, "a loop's condition must be one boolean")
        return bool(b.known(flag).item())

    def _next(self, b: Builder, values: Sequence[Value]) -> list[Value]:
        return _declared(b, self.body.call(b, values, self.state), [value.storage for value in values])

    def _native(self, b: Builder, first: Sequence[Value]) -> list[Value]:
        """The invariant variables are read from outside the loop, so that constants stay constants."""
        carried = sorted(set(range(len(first))) - self._invariant)

        def complete(variables: Sequence[Value]) -> list[Value]:
            changed = dict(zip(carried, variables, strict=True))
            return [changed.get(i, value) for i, value in enumerate(first)]

        def test(inner: Builder, variables: Sequence[Value]) -> list[Value]:
            return self.condition.call(inner, complete(variables), self.state)[:1]

        def step(inner: Builder, variables: Sequence[Value]) -> list[Value]:
            results = self._next(inner, complete(variables))
            return [results[i] for i in carried]

        return complete(b.loop(test, step, [first[i] for i in carried]))


def _renaming(b: Builder, old: Key, new: Key, storage: Storage | None) -> Layer:
    return helper_layer(b, [old], [new], lambda inner, x: [as_declared(inner, x, storage) if storage else x])


def _given(inputs: Sequence[Value | None], least: int) -> list[Value]:
    values = [value for value in inputs if value]
    require(len(values) == len(inputs) >= least, "an input that it needs is missing")
    return values


def _declared(b: Builder, values: Sequence[Value], storages: Sequence[Storage]) -> list[Value]:
    """`values`, with the leading ones in `storages`."""
    leading = [as_declared(b, value, storage) for value, storage in zip(values, storages, strict=False)]
    return [*leading, *values[len(leading) :]]
