"""Runs that read and replace the state, or that append to it in place."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

from ulna.backends.contract import Executable, Shortcut, StepTiming
from ulna.ir import Array, Shape
from ulna.runtime.arguments import check_output_shapes
from ulna.runtime.chain import execute
from ulna.runtime.plan import Plan, Stage
from ulna.runtime.planner import Planner
from ulna.runtime.result import Result
from ulna.runtime.state.room import COPYING, Room, capacity_for
from ulna.runtime.workspace import Workspace

RunStage: TypeAlias = Callable[[Stage, list[Array], None, list[StepTiming] | None], Sequence[Array]]

_FORESEEN_RUNS = 24


class _Foreseen(NamedTuple):
    """A run that is ready to go, if the state is as it expects."""

    plan: Plan
    input_shapes: list[Shape]
    run: Shortcut
    before: Room
    after: Room


class StatefulRuns:
    def __init__(self, planner: Planner, workspace: Workspace, places: tuple[int, ...]) -> None:
        """`places` says where this entry point's state lies in the workspace's."""
        self._planner, self._workspace, self._places = planner, workspace, places
        self._has_all_state = places == tuple(range(len(workspace.state)))
        self._foreseen: deque[_Foreseen] = deque()
        self._latest: tuple[Plan | None, list[Shape]] = None, []
        """The last run in place: its plan and its inputs' shapes."""

    def next_stage(self, input_shapes: Sequence[Shape], inputs: Sequence[Array] = ()) -> Stage:
        """The first stage that a run on such inputs would have now."""
        self._workspace.wait_for_turn()
        with self._workspace.lock.held:
            room = self._room(input_shapes, inputs)
        return self._planner.first([*input_shapes, *room.shapes], room.capacity)

    def _room(self, input_shapes: Sequence[Shape], inputs: Sequence[Array]) -> Room:
        """The state's shapes for a run on such inputs. The caller holds the workspace's lock."""
        workspace = self._workspace
        if workspace.room and workspace.room.places == self._places:
            return workspace.room
        workspace.drop_room()
        shapes = [None if array is None else array.shape for array in self._arrays()]
        first = self._planner.first_shapes(input_shapes, inputs) if None in shapes else shapes
        room = Room(self._places, [new if old is None else old for old, new in zip(shapes, first, strict=True)])
        return room._replace(capacity=COPYING) if workspace.copies_caches else room

    def shortcut(self, executable: Executable) -> Shortcut | None:
        """A function of the inputs alone, which passes and replaces the state."""
        workspace, places, result_type = self._workspace, self._places, self._planner.result_type
        count, is_all = len(result_type.names), self._has_all_state
        if is_all and not workspace.has_queue and (native := executable.shortcut_on(workspace.cell, result_type)):
            return native
        if (shortcut := executable.shortcut(tuple)) is None:
            return None

        def run(*inputs: object) -> Result | None:
            if workspace.has_queue:
                workspace.wait_for_turn()
            with workspace.lock.held:
                if workspace.room:
                    return None
                state = workspace.state if is_all else map(workspace.state.__getitem__, places)
                if (results := shortcut(*inputs, *state)) is None:
                    return None
                if is_all:
                    workspace.state = results[count:]
                else:
                    workspace.update(places, results[count:])
            return result_type(results[:count])

        return run

    def run(
        self, inputs: list[Array], out: list[Array] | None, steps: list[StepTiming] | None, run_stage: RunStage
    ) -> Sequence[Array]:
        """The outputs, which are sure to fit `out`. `run_stage` runs a plan that gives the whole state anew."""
        workspace, shapes = self._workspace, [array.shape for array in inputs]
        workspace.wait_for_turn()
        with workspace.lock.held:
            room = self._room(shapes, inputs)
            if workspace.room or all(array is not None for array in self._arrays()):
                return self._advance(room, inputs, out, steps, run_stage)
            unstarted = workspace.state
            try:
                self._start(room)
                return self._advance(room, inputs, out, steps, run_stage)
            except BaseException:  # other inputs may call for other first shapes
                workspace.state, workspace.room = unstarted, None
                raise

    def _arrays(self) -> list[Array]:
        return list(map(self._workspace.state.__getitem__, self._places))

    def _start(self, room: Room) -> None:
        parts = zip(self._planner.feedback, room.shapes, self._arrays(), strict=False)
        arrays = [each.zeros(shape) if array is None else array for each, shape, array in parts]
        self._workspace.update(self._places[: len(arrays)], arrays)

    def _advance(
        self,
        room: Room,
        inputs: list[Array],
        out: list[Array] | None,
        steps: list[StepTiming] | None,
        run_stage: RunStage,
    ) -> Sequence[Array]:
        planner, workspace, names = self._planner, self._workspace, self._planner.result_type.names
        shapes = [array.shape for array in inputs]
        while True:
            first = planner.first([*shapes, *room.shapes], room.capacity)
            if not (stage := planner.past_settings(first, inputs) if planner.has_free_state else first).plan.cache_axes:
                break
            axes, result_shapes = stage.plan.cache_axes, stage.plan.result_shapes(stage.values)
            check_output_shapes(out or (), result_shapes, names)
            grown = room._replace(shapes=result_shapes[-len(axes) :])
            if room.axes != axes or stage.plan.longest_cache(stage.values) > room.capacity:
                room = room._replace(axes=axes, capacity=capacity_for(grown.shapes, axes, self._arrays()))
                workspace.make_room(room)
                continue
            planner.latest = (stage,)
            self._foresee(stage.plan, shapes, grown)
            operands = list(map((inputs + self._arrays()).__getitem__, stage.plan.source_places))
            results = execute(workspace.executable(stage), stage.plan.partition.backend, operands, steps)
            if self._keep(stage.plan, results, grown):
                return results[: len(names)]
            room, workspace.copies_caches = room._replace(capacity=COPYING), True
        workspace.drop_room()
        results = run_stage(first, inputs + self._arrays(), None, steps)
        check_output_shapes(out or (), [array.shape for array in results], names)
        workspace.update(self._places, results[len(results) - len(self._places) :])
        return results[: len(names)]

    def _keep(self, plan: Plan, results: Sequence[Array], grown: Room) -> bool:
        """Make the state that of a run in place, unless its inputs called for more than appending."""
        workspace = self._workspace
        if plan.is_speculative:
            *results, only_appends = results
            if not only_appends:
                return False
        state = workspace.state
        if None in grown.axes:
            replaced = [place for place, axis in zip(self._places, grown.axes, strict=True) if axis is None]
            state = workspace.updated(replaced, results[-len(replaced) :])
        workspace.state, workspace.room = state, grown
        return True

    def _foresee(self, plan: Plan, shapes: list[Shape], room: Room) -> None:
        """Fit `plan` to the runs that will follow, if the inputs' shapes go on changing as they just have.

        A run pushes the interpreter out of the CPU's caches, so fitting many at once costs a fraction as much for each.
        """
        (earlier_plan, earlier), self._latest = self._latest, (plan, shapes)
        self._foreseen = foreseen = deque[_Foreseen]()
        if earlier_plan is not plan or plan.depth:
            return
        for _ in range(_FORESEEN_RUNS):
            following = [
                tuple([2 * n - m for n, m in zip(new, old, strict=True)])
                for new, old in zip(shapes, earlier, strict=True)
            ]
            earlier, shapes = shapes, following
            values = self._planner.first_values([*shapes, *room.shapes], room.capacity)
            if not plan.symbols.admit(values) or plan.longest_cache(values) > room.capacity:
                return
            if (run := self._workspace.executable(Stage(plan, values)).shortcut(tuple)) is None:
                return
            grown = Room(room.places, plan.result_shapes(values)[-len(room.axes) :], room.axes, room.capacity)
            foreseen.append(_Foreseen(plan, shapes, run, room, grown))
            room = grown

    def run_foreseen(self, *inputs: object) -> Result | None:
        """The result, if the inputs are exactly those that the next run was fitted to."""
        workspace, result_type = self._workspace, self._planner.result_type
        if workspace.has_queue:
            workspace.wait_for_turn()
        with workspace.lock.held:
            if not self._foreseen or self._foreseen[0].before is not workspace.room:
                return None
            plan, shapes, run, _, grown = self._foreseen.popleft()
            results = run(*inputs, *(workspace.state if self._has_all_state else self._arrays()))
            if results is None or not self._keep(plan, results, grown):
                self._latest = None, []  # so that inputs which follow no rule waste little fitting
                return None
            self._latest = plan, shapes
        return result_type(results[: len(result_type.names)])

    def release(self) -> None:
        self._foreseen, self._latest = deque(), (None, [])
