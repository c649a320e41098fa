"""One entry point of a model, and its plans: trace, simplify, partition, compile, remember."""

from __future__ import annotations

import logging
import os
import sys
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property

from ulna.backends.contract import CompileFault, own_faults
from ulna.errors import InputError, ModelError, OptionError, UnsupportedError
from ulna.extents import Symbols
from ulna.frontend import ImportedGraph, Key
from ulna.frontend.driving import Tensors
from ulna.ir import UNKNOWN, Array, Graph, Shape, TensorSpec, TensorType, Value, shape_text
from ulna.ops import constant
from ulna.passes import simplify
from ulna.runtime import ports, shape_faults
from ulna.runtime.arguments import check_shape
from ulna.runtime.engine import Engine, without_cycle_collection
from ulna.runtime.free_extents import FreeExtents
from ulna.runtime.output_specs import OutputSpecs
from ulna.runtime.partition import Partition
from ulna.runtime.plan import Plan, PlanCache, Stage
from ulna.runtime.result import result_type
from ulna.runtime.state import appending
from ulna.runtime.state.feedback import Feedback
from ulna.runtime.state.first_shapes import FirstShapes
from ulna.runtime.state.room import COPYING, LEAST_CAPACITY
from ulna.runtime.tracing import Trace, TraceSpec, first_stage, next_stage

log = logging.getLogger("ulna.runtime")


class Planner:
    def __init__(
        self,
        engine: Engine,
        imported_graph: ImportedGraph,
        shapes: Mapping[str, Sequence[int | None]],
        kept: Mapping[Key, str],
        watched: Sequence[Key] = (),
        feedback: Sequence[Feedback] = (),
    ) -> None:
        """A run gives the outputs and the `kept` tensors, then the `watched` ones, then the state.

        The state is the `feedback`, whose ports the imported graph no longer has, and then that graph's own.
        """
        self.engine, self.imported_graph, self.feedback = engine, imported_graph, feedback
        self._ports = [
            ports.reshaped(p, shapes[p.spec.name]) if p.spec.name in shapes else p for p in imported_graph.inputs
        ]
        self.inputs = tuple(port.spec for port in self._ports)
        self.optional_inputs = {port.spec.name: port.spec for port in imported_graph.optional_inputs}
        self.watched = tuple(watched)
        self._shapes, self._kept = shapes, kept
        self._variants: dict[Hashable, Planner] = {}
        self.latest: tuple[Stage, ...] = ()
        """The stages of the default plan or, without one, of the last run."""
        self.has_default = False
        self._trace_spec = TraceSpec(
            replace(imported_graph, inputs=(*imported_graph.inputs, *(each.input for each in feedback))),
            (
                *((port.key, port.spec.storage if port.spec.has_type else None) for port in imported_graph.outputs),
                *((key, None) for key in (*kept, *watched)),
                *((each.output.key, each.spec.storage) for each in feedback),
                *((key, value.storage) for key, value in imported_graph.state.items()),
            ),
        )
        self._cache = PlanCache()
        self._free = FreeExtents([*self.inputs, *(each.spec for each in feedback)])
        self.has_free_state = any(None in each.spec.shape for each in feedback)
        self._first_shapes = FirstShapes(feedback, self.inputs)
        self._may_free_extents = True
        self._as_declared = all(
            all(old in (None, new) for old, new in zip(port.spec.shape, spec.shape, strict=False))
            for port, spec in zip(imported_graph.inputs, self.inputs, strict=True)
        )
        declared = [port.spec for port in imported_graph.outputs]
        self.outputs = OutputSpecs(declared, list(kept.values()), self._as_declared)
        self.result_type = result_type(self.outputs.names)

    @cached_property
    def _may_grow(self) -> bool:
        return self.engine.takes_free_extents and not self.watched

    @property
    def first_state(self) -> dict[Key, Array | None]:
        """`None` is an array whose shape the first run decides."""
        fed: dict[Key, Array | None] = {each.key: each.first_value for each in self.feedback}
        return fed | {key: value.data for key, value in self.imported_graph.state.items()}

    def first_shapes(self, input_shapes: Sequence[Shape], inputs: Sequence[Array] = ()) -> list[Shape]:
        """Those of the state, for a first run on such inputs."""
        own = [value.shape for value in self.imported_graph.state.values()]
        fed = slice(-len(own) - len(self.feedback), -len(own) or None)
        for shape, spec in zip(input_shapes, self.inputs, strict=True):
            check_shape(shape, spec)

        def probe(shapes: Sequence[Shape]) -> list[Shape] | None:
            arguments = list(self._arguments([*input_shapes, *shapes, *own]))
            for place, array in enumerate(inputs):
                if array.size == 1 and array.ndim <= 1:  # it may pick a branch, as a sampling rate does
                    arguments[place] = constant(array.copy(), quantization=arguments[place].quantization)
            with self.engine.planning.held, without_cycle_collection():
                trace = first_stage(self._trace_spec, arguments)
            results = [value.shape for value in trace.graph.outputs]
            return None if trace.graph_break else results[fed] + results[: len(self.imported_graph.outputs)]

        def confirm(shapes: Sequence[Shape]) -> list[Shape] | None:
            plan, values = self._first([*input_shapes, *shapes, *own])
            return probe(shapes) if plan.graph_break else plan.result_shapes(values)[fed]

        return [*self._first_shapes.find(input_shapes, probe, confirm), *own]

    def overriding(self, names: frozenset[str]) -> Planner:
        """The planner for runs that are given these optional inputs. This one's plans fold their defaults in."""
        return self._variant(names, self.imported_graph.overriding(names))

    def declaring(self, specs: tuple[TensorSpec, ...]) -> Planner:
        """The planner for runs whose inputs have these ranks and types, some of which the file leaves unsaid."""
        inputs = tuple(
            port if ports.is_declared(port.spec) else replace(port, spec=spec)
            for port, spec in zip(self.imported_graph.inputs, specs, strict=True)
        )
        return self._variant(specs, replace(self.imported_graph, inputs=inputs))

    def fixing(self, values: Mapping[str, object]) -> Planner:
        """A planner in which the inputs of these names are constants."""
        graph = self.imported_graph.overriding(values)
        constants = {p.key: ports.fixed(p, values[p.spec.name]) for p in graph.inputs if p.spec.name in values}
        inputs = tuple(port for port in graph.inputs if port.key not in constants)
        graph = replace(graph, inputs=inputs, constants={**graph.constants, **constants})
        return Planner(self.engine, graph, self._shapes, self._kept, self.watched, self.feedback)

    def _variant(self, key: Hashable, imported_graph: ImportedGraph) -> Planner:
        with self.engine.planning.held:
            self.engine.check_open()
            if key not in self._variants:
                self._variants[key] = Planner(
                    self.engine, imported_graph, self._shapes, self._kept, self.watched, self.feedback
                )
            return self._variants[key]

    def prepare(self) -> None:
        """Build the plan for the stored shapes, where there are any."""
        try:
            shapes = self.default_shapes()
        except (InputError, OptionError):  # the first run's inputs may show what the stored shapes don't
            return
        if shapes is None:
            return
        try:
            stage = self._first(shapes)
        except UnsupportedError:
            raise
        except ModelError as error:
            if self._free:  # a file may store any placeholder for a free extent
                log.info("the stored shapes %s make no plan: %s", shapes, error)
                return
            if self._as_declared:
                raise
            raise OptionError(f"the model doesn't work with the shapes given in shapes=: {error}") from None
        self.latest, self.has_default = (stage,), not stage.plan.graph_break and not stage.plan.cache_axes

    def first(self, shapes: Sequence[Shape], capacity: int = LEAST_CAPACITY) -> Stage:
        """The first stage, for inputs and state of these shapes, and for caches in arrays of this `capacity`."""
        try:
            return self._first(shapes, capacity)
        except UnsupportedError:
            raise
        except ModelError as error:
            if not self._free:
                raise
            raise InputError(self._misfit(shapes, str(error))) from None

    def blame_shapes(self, stage: Stage, input_shapes: Sequence[Shape]) -> None:
        """After a run of `stage` has stopped, raise an `InputError` if other shapes would have let it go on."""
        if self._free and (problem := shape_faults.find(stage)):
            raise shape_faults.ShapeFault(self._misfit(input_shapes, problem)) from None

    def _misfit(self, shapes: Sequence[Shape], problem: str) -> str:
        given = ", ".join(shape_text(shape) for shape in shapes[: len(self.inputs)])
        remedy = ". They must fit the state that earlier runs left, which reset() clears" * self.has_free_state
        return f"the model doesn't work on inputs of shape {given}: {problem}{remedy}"

    def first_values(self, shapes: Sequence[Shape], capacity: int) -> tuple[int, ...]:
        """Those of the first stage's symbols."""
        values = self._free.values(shapes[: len(self.inputs) + len(self.feedback)])
        return (*values, capacity if self._may_grow else COPYING) if self.has_free_state else values

    def following(self, stage: Stage, arrays: Mapping[Value, Array], driven: Tensors) -> Stage:
        """The stage after `stage`, given what has been computed, and what its driver gave if it has one."""
        plan = stage.plan
        graph_break = plan.graph_break
        assert graph_break
        exact, integers = graph_break.learn(arrays, driven)

        def trace(symbols: Symbols) -> Trace:
            origins = (
                tuple(map(plan.origins.__getitem__, graph_break.waiting.inputs))
                if self._needs_only_inputs(plan)
                else None
            )
            return replace(next_stage(graph_break, arrays, driven[0], plan.symbols, symbols), origins=origins)

        try:
            return self.stage((plan, exact), (*stage.values, *integers), plan.depth + 1, trace)
        except UnsupportedError:
            raise
        except ModelError as error:
            raise InputError(f"the model doesn't work on these inputs' values: {error}") from None

    def past_settings(self, stage: Stage, inputs: Sequence[Array]) -> Stage:
        """The first stage from `stage` on that has work to do, or that waits to see the state."""
        while self._needs_only_inputs(plan := stage.plan):
            stage = self.following(stage, {value: inputs[place] for value, place in plan.settings.items()}, ((), ()))
        return stage

    def _needs_only_inputs(self, plan: Plan) -> bool:
        return bool(plan.settings) and max(plan.settings.values()) < len(self.inputs)

    def pin_extents(self, fault: CompileFault) -> None:
        """After a fault in Ulna's handling of free extents, plan each shape by itself."""
        log.warning("each shape will now have a plan of its own, after %s", fault)
        with self.engine.planning.held:
            self._may_free_extents = False
            self._cache.clear()

    def unrolled_trace(self, shapes: Sequence[Shape]) -> Trace:
        """The first stage for fixed shapes, with even long loops written out if that keeps the model one graph."""
        return first_stage(self._trace_spec, self._arguments(shapes), unrolls_all=True)

    def close(self) -> None:
        for planner in self._variants.values():
            planner.close()
        self._cache.clear()
        self.latest = ()
        self.imported_graph = replace(self.imported_graph, layers=(), constants={})
        self._trace_spec = TraceSpec(self.imported_graph, ())

    def default_shapes(self) -> tuple[Shape, ...] | None:
        """Those of the inputs and the state, if the file or `shapes=` gives them all."""
        shapes = [shape for port in self._ports if (shape := ports.default_shape(port)) is not None]
        if len(shapes) < len(self._ports):
            return None
        return (*shapes, *self.first_shapes(shapes))

    def _arguments(self, shapes: Sequence[Shape]) -> tuple[Value, ...]:
        kinds: list[TensorSpec | Value] = [*self.inputs, *(each.spec for each in self.feedback)]
        kinds += self.imported_graph.state.values()
        return tuple(Value(TensorType(shape, x.storage), x.name) for shape, x in zip(shapes, kinds, strict=True))

    def _first(self, shapes: Sequence[Shape], capacity: int = LEAST_CAPACITY) -> Stage:
        state = tuple(shapes[len(self.inputs) + len(self.feedback) :])

        def trace(symbols: Symbols) -> Trace:
            arguments = self._arguments([*self._free.shapes(symbols), *state])
            return replace(first_stage(self._trace_spec, arguments), origins=tuple(range(len(arguments))))

        return self.stage(state, self.first_values(shapes, capacity), 0, trace)

    def stage(self, key: Hashable, values: tuple[int, ...], depth: int, trace: Callable[[Symbols], Trace]) -> Stage:
        """A plan under `key` that serves these values of its symbols. If there is none, `trace` makes one."""
        if plan := self._cache.find(key, values):
            return Stage(plan, values)
        with self.engine.planning.held, _memory_as_error(), without_cycle_collection():
            self.engine.check_open()
            if (plan := self._cache.find(key, values)) is None:
                self._cache.add(key, plan := self._free_or_pinned_plan(values, depth, trace))
            return Stage(plan, values)

    def _free_or_pinned_plan(self, values: tuple[int, ...], depth: int, trace: Callable[[Symbols], Trace]) -> Plan:
        symbols = Symbols(values, free=self._may_free_extents and self.engine.takes_free_extents)
        if not symbols.has_free:
            return self._plan(symbols, depth, trace)
        try:
            with own_faults():
                return self._plan(symbols, depth, trace)
        except CompileFault as fault:
            self.pin_extents(fault)
            return self._plan(Symbols(values, free=False), depth, trace)

    def _plan(self, symbols: Symbols, depth: int, trace_stage: Callable[[Symbols], Trace]) -> Plan:
        engine = self.engine
        with engine.phase("trace"):
            trace = trace_stage(symbols)
        is_last = not trace.graph_break and trace.returned is None
        if is_last:
            self._check_feedback(trace.graph.outputs)
        with engine.phase("simplify"):
            graph = simplify(trace.graph, engine.passes)
        with engine.phase("compile"):
            partition = Partition(graph, symbols, engine, self._appending(trace, graph, symbols) if is_last else None)
        plan = Plan(trace, symbols, partition, depth)
        if is_last:
            self.outputs.learn(trace.graph.outputs, serves_every_run=not depth and not self._free)
        symbols.seal()
        if os.environ.get("ULNA_DEBUG"):
            print(f"== guards\n{symbols}", file=sys.stderr)
        log.info("planned %d nodes on %s", len(graph.nodes), [piece.backend for piece in partition.pieces])
        engine.note_weights(plan.memory.weight_bytes)
        return plan

    def _check_feedback(self, results: Sequence[Value]) -> None:
        first = len(results) - len(self.imported_graph.state) - len(self.feedback)
        for each, value in zip(self.feedback, results[first:], strict=False):
            each.check_shape([None if n == UNKNOWN else n for n in value.shape])

    def _appending(self, trace: Trace, graph: Graph, symbols: Symbols) -> appending.Appending | None:
        """`graph` is the last stage's, simplified."""
        if not self.has_free_state or trace.origins is None or any(UNKNOWN in y.shape for y in graph.outputs):
            return None
        capacity, origins = symbols.extents[len(self._free)], dict(zip(trace.arguments, trace.origins, strict=True))
        places = {origins[value]: place for place, value in enumerate(trace.graph.inputs)}
        if capacity == COPYING:
            return None
        count = len(self.feedback) + len(self.imported_graph.state)
        return appending.find(graph, [places.get(len(self.inputs) + part) for part in range(count)], capacity)


@contextmanager
def _memory_as_error() -> Iterator[None]:
    try:
        yield
    except MemoryError as error:
        raise UnsupportedError(f"there is not enough memory to compile the model: {error}") from None
