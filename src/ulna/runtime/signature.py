"""Running one entry point of a model."""

from __future__ import annotations

import time
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, TypeAlias

from ulna import checks
from ulna.backends.contract import CompileFault, Executable, MemoryUse, Shortcut, StepTiming
from ulna.errors import Error, OptionError, RunError
from ulna.ir import Array, TensorSpec
from ulna.ops.indexing import OUT_OF_RANGE
from ulna.runtime import arguments
from ulna.runtime.chain import deliver, total_use
from ulna.runtime.model_graph import ModelGraph, model_graph
from ulna.runtime.partition import LayerPlacement
from ulna.runtime.plan import Plan, Stage
from ulna.runtime.planner import Planner
from ulna.runtime.ports import declared_like, inner_tensors, is_declared
from ulna.runtime.result import Result
from ulna.runtime.stages import StagedRun
from ulna.runtime.stateful import StatefulRuns
from ulna.runtime.workspace import Workspace

if TYPE_CHECKING:
    from concurrent.futures import Future

    from ulna.runtime.profiling import Profile
    from ulna.runtime.queueing import Job, Priority

DebugCallback: TypeAlias = Callable[[str, TensorSpec, Array], object]
"""Called with a layer's name, and the spec and elements of one of its outputs."""


def _no_shortcut(*inputs: object) -> None:
    return None


class Signature:
    """A function from input arrays to output arrays. Any number of threads may run it at once."""

    def __init__(self, planner: Planner, workspace: Workspace, debug: DebugCallback | None) -> None:
        self._planner, self._workspace, self._debug = planner, workspace, debug
        self._arity = len(planner.inputs)
        self._places = workspace.places(planner.first_state)
        """Where this entry point's state lies in the workspace's."""
        self._state = StatefulRuns(planner, workspace, self._places)
        self._plain = not self._places and not planner.watched
        self._shortcut: Callable[..., Any] = _no_shortcut
        """Runs the latest shape if the arguments are exactly what that takes."""
        self._is_declared = all(map(is_declared, planner.inputs))
        self._variants: dict[Hashable, Signature] = {}
        """For each set of optional inputs that has been given, and each choice of undeclared ranks and types."""
        self._described = planner
        """Whose outputs and plans are reported: that of the latest ranks and types, if the file declares none."""

    @property
    def inputs(self) -> tuple[TensorSpec, ...]:
        return self._planner.inputs

    @property
    def optional_inputs(self) -> tuple[TensorSpec, ...]:
        """Inputs that have defaults. A run takes them by name."""
        return tuple(self._planner.optional_inputs.values())

    @property
    def outputs(self) -> tuple[TensorSpec, ...]:
        return self._described.outputs.known

    @property
    def graph(self) -> ModelGraph:
        """The core ops for the stored shapes, or for those of `shapes=`. It is traced anew on each access."""
        return model_graph(self._planner)

    def graph_with(self, fixed: Mapping[str, Any]) -> ModelGraph:
        """As `graph`, with these values in place of the inputs of those names."""
        return model_graph(self._planner.fixing(fixed))

    @property
    def placement(self) -> tuple[LayerPlacement, ...]:
        """Each layer's backend, and why earlier ones refused. Layers that fold away are not listed."""
        layers = self._planner.imported_graph.layers
        entries = [entry for plan, _ in self._described_stages() for entry in plan.partition.placement(layers)]
        return tuple({(entry.layer, entry.backend): entry for entry in entries}.values())

    @property
    def memory(self) -> MemoryUse:
        """The bytes of weights, arena and code, for the same plan as `placement`."""
        return total_use([self._workspace.executable(stage).memory_use() for stage in self._described_stages()])

    def run(self, *inputs: Any, out: Any = None) -> Result:
        """The outputs for `inputs`: arrays in the file's order, or one dict by name.

        They are fresh arrays, unless `out` gives buffers to write them into.
        """
        try:
            if out is None and len(inputs) == self._arity:
                result = self._shortcut(*inputs)
                if result is not None:
                    return result
            variant, ordered = self._variant_for(inputs)
            if out is not None:
                result = variant._shortcut(*ordered, *out) if variant._writes_directly(ordered, out) else None
            else:
                result = None if ordered is inputs and variant is self else variant._shortcut(*ordered)
            return variant._run(variant._arrays(ordered), variant._buffers(out)) if result is None else result
        except (MemoryError, RunError) as error:
            self._explain(error, inputs)
            raise

    def submit(
        self,
        *inputs: Any,
        priority: Priority = "medium",
        out: Any = None,
        callback: Callable[[Future[Result]], object] | None = None,
    ) -> Job:
        """Queue a run, on a copy of the inputs. `callback` is called with the future when that is done."""
        self._check_open()
        checks.instance(callback, checks.Function | None, "callback", "a function")
        variant, ordered = self._variant_for(inputs)
        arrays = [array.copy() for array in variant._arrays(ordered)]
        for array, spec in zip(arrays, variant.inputs, strict=True):
            arguments.check_shape(array.shape, spec)
        job = self._workspace.queue.submit(partial(variant.run, *arrays, out=variant._buffers(out)), priority)
        if callback:
            job.add_done_callback(callback)
        return job

    def profile(self, *inputs: Any, runs: int = 1) -> Profile:
        """Run `runs` times, with the very plan that `run` uses, and time each step."""
        from ulna.runtime.profiling import Profile, Run

        variant, ordered = self._variant_for(inputs)
        arrays, timed = variant._arrays(ordered), []
        for _ in range(checks.whole(runs, "runs", 1)):
            steps: list[StepTiming] = []
            start = time.perf_counter()
            try:
                result = variant._run(arrays, None, steps)
            except (MemoryError, RunError) as error:
                variant._explain(error, arrays)
                raise
            timed.append(Run(start, time.perf_counter(), steps))
        return Profile(tuple(self._planner.engine.phases), tuple(timed), result)

    def bind(self, *inputs: Any, out: Any = None) -> Binding:
        """Check buffers once, to run on whatever they hold later."""
        variant, ordered = self._variant_for(inputs)
        return Binding(variant, list(map(arguments.bound_array, ordered, variant.inputs)), variant._buffers(out))

    def _variant_for(self, inputs: Sequence[Any]) -> tuple[Signature, Sequence[Any]]:
        """The signature that runs on `inputs`, and those in its order.

        It requires the optional inputs that are among them, and declares the ranks and types that the file doesn't.
        """
        planner = self._planner
        may_override = planner.optional_inputs and len(inputs) == 1 and isinstance(inputs[0], Mapping)
        if may_override and (names := frozenset(filter(planner.optional_inputs.__contains__, inputs[0]))):
            return self._variant(names, partial(planner.overriding, names))._variant_for(inputs)
        ordered = arguments.in_order(inputs, planner.inputs)
        if self._is_declared:
            return self, ordered
        arrays = list(map(arguments.view, ordered, planner.inputs))
        variant = self._variant(
            tuple([(array.ndim, array.dtype) for array in arrays]),
            lambda: planner.declaring(tuple(map(declared_like, planner.inputs, arrays))),
        )
        self._described = variant._planner
        return variant, ordered

    def _variant(self, key: Hashable, planner: Callable[[], Planner]) -> Signature:
        if key not in self._variants:
            self._variants[key] = Signature(planner(), self._workspace, self._debug)
        return self._variants[key]

    def _arrays(self, inputs: Sequence[Any]) -> list[Array]:
        return list(map(arguments.input_array, inputs, self._planner.inputs))

    def _writes_directly(self, inputs: Sequence[Any], out: Any) -> bool:
        """Whether the shortcut may be given `out`."""
        fits = self._plain and type(out) in (list, tuple) and len(out) == len(self._planner.result_type.names)
        return fits and arguments.usable_in_place(out, inputs)

    def _buffers(self, out: Any) -> list[Array] | None:
        return None if out is None else arguments.output_arrays(out, self._planner.outputs.known)

    def _check_open(self) -> None:
        if self._workspace.closed:
            self._planner.engine.check_open()
            raise Error("the context is closed; ask the model for another")

    def _explain(self, error: MemoryError | RunError, inputs: Sequence[Any]) -> None:
        """Raise a clearer error than the one that stopped a run, if there is one."""
        if isinstance(error, MemoryError):
            raise RunError(f"there is not enough memory for this run: {error}") from None
        if str(error).endswith(OUT_OF_RANGE):
            variant, ordered = self._variant_for(inputs)
            planner, arrays = variant._planner, variant._arrays(ordered)
            shapes = [array.shape for array in arrays]
            planner.blame_shapes(planner.past_settings(variant._state.next_stage(shapes, arrays), arrays), shapes)

    def _run(self, arrays: list[Array], out: list[Array] | None, steps: list[StepTiming] | None = None) -> Result:
        self._check_open()
        try:
            return self._plan_and_run(arrays, out, steps)
        except CompileFault as fault:  # met while a plan with free extents was fitted to these shapes
            self._planner.pin_extents(fault)
            return self._plan_and_run(arrays, out, steps)

    def _plan_and_run(self, arrays: list[Array], out: list[Array] | None, steps: list[StepTiming] | None) -> Result:
        result_type = self._planner.result_type
        if self._plain:
            return result_type(self._run_stage(self._planner.first([x.shape for x in arrays]), arrays, out, steps))
        results = self._state.run(arrays, out, steps, self._run_stage)
        if self._workspace.room:
            self._shortcut = self._state.run_foreseen
        return result_type(deliver(results, out))

    def _run_stage(
        self, stage: Stage, arrays: list[Array], out: list[Array] | None, steps: list[StepTiming] | None
    ) -> Sequence[Array]:
        planner = self._planner
        if not stage.plan.is_whole or steps is not None or self._debug:
            results = self._run_stages(stage, arrays, steps)
            if out is not None:
                arguments.check_output_shapes(out, [array.shape for array in results], planner.result_type.names)
            return deliver(results, out)
        if not planner.has_default:
            planner.latest = (stage,)
        executable = self._workspace.executable(stage)
        if shortcut := self._shortcut_to(executable):
            self._shortcut = shortcut
            if self._plain and out is None and (quick := shortcut(*arrays)) is not None:
                return quick
        if out is not None:
            arguments.check_output_shapes(out, stage.plan.result_shapes(stage.values), planner.result_type.names)
            if arguments.usable_in_place(out, arrays):
                return executable.run(arrays, out)
        return deliver(executable.run(arrays), out)

    def _shortcut_to(self, executable: Executable) -> Shortcut | None:
        if self._plain:
            return executable.shortcut(self._planner.result_type)
        return None if self._planner.watched else self._state.shortcut(executable)

    def _run_stages(self, stage: Stage, inputs: Sequence[Array], steps: list[StepTiming] | None) -> Sequence[Array]:
        run = StagedRun(self._planner, self._workspace, steps)
        plan, results = run.finish(stage, inputs)
        if not self._planner.has_default:
            self._planner.latest = tuple(run.stages.values())
        if self._debug:
            self._call_debug(self._debug, plan, results)
        return results

    def _call_debug(self, debug: DebugCallback, plan: Plan, results: Sequence[Array]) -> None:
        names, first = inner_tensors(self._planner.imported_graph), len(self._planner.result_type.names)
        for key, value, array in zip(self._planner.watched, plan.results[first:], results[first:], strict=False):
            tensor, layer = names[key]
            debug(layer, TensorSpec(tensor, array.shape, value.dtype, value.quantization), array)

    def _described_stages(self) -> tuple[Stage, ...]:
        planner = self._described
        planner.engine.check_open()
        if not planner.latest:
            planner.prepare()
        if not planner.latest:
            raise OptionError(
                "the model has free dimensions and no plan yet; run it, or pin them with shapes= or --shape"
            )
        return planner.latest

    def _release(self) -> None:
        self._shortcut = _no_shortcut
        self._variants = {}
        self._state.release()


class Binding:
    """Input and output buffers that were checked once. Fill `inputs` in place, call `run`, and read the result."""

    def __init__(self, signature: Signature, inputs: list[Array], out: list[Array] | None) -> None:
        self._signature, self._inputs, self._out = signature, inputs, out
        self._direct = (*inputs, *(out or ())) if out is None or signature._writes_directly(inputs, out) else None

    @property
    def inputs(self) -> tuple[Array, ...]:
        return tuple(self._inputs)

    @property
    def out(self) -> tuple[Array, ...] | None:
        return None if self._out is None else tuple(self._out)

    def run(self) -> Result:
        try:
            if self._direct is not None and (result := self._signature._shortcut(*self._direct)) is not None:
                return result
            return self._signature._run(self._inputs, self._out)
        except (MemoryError, RunError) as error:
            self._signature._explain(error, self._inputs)
            raise
