"""A compiled plan, loaded into this process."""

from __future__ import annotations

import copy
import time
from collections.abc import Sequence
from functools import partial
from typing import NoReturn

import numpy as np

from ulna.backends.contract import Executable, MemoryUse, Options, Shortcut, StepTiming
from ulna.backends.cpu.plan import CompiledPlan, StepInfo
from ulna.codegen.formulas import Fault
from ulna.errors import RunError
from ulna.ir import Array, Graph
from ulna.jit.lock import LOCK
from ulna.jit.targets import Target
from ulna.memory import address_of
from ulna.native import entry, loader
from ulna.native.arenas import Arenas
from ulna.native.executor import Executor
from ulna.native.governor import GOVERNED_NANOSECONDS, GovernedExecutor, Governor
from ulna.native.pool import ThreadPool
from ulna.native.state import StateCell
from ulna.native.steps import MAX_COST
from ulna.native.stopwatch import Stopwatch, TimedExecutor


def _fail(steps: Sequence[StepInfo], max_iterations: int, code: int) -> NoReturn:
    layers, fault = steps[code >> 8].layers, Fault(code & 0xFF)
    problem = f"{fault.problem} after max_iterations={max_iterations}" if fault == Fault.ITERATIONS else fault.problem
    raise RunError(f"layer {', '.join(map(repr, layers))}: {problem}" if layers else problem)


class Process:
    """What a model's plans share in this process, weights apart: the threads, and the code around kernels."""

    def __init__(self, target: Target, options: Options) -> None:
        self.target, self.options = target, options
        self._code: dict[loader.Routine, loader.Code] = {}
        self._pool: ThreadPool | None = None

    def code(self, routine: loader.Routine) -> loader.Code:
        if routine not in self._code:
            (self._code[routine],) = loader.load([routine], self.target)
        return self._code[routine]

    def pool(self) -> ThreadPool:
        if self._pool is None:
            with LOCK:
                self._pool = self._pool or ThreadPool(self.target, self.options.threads, self.options.cpus)
        return self._pool

    def close(self) -> None:
        if self._pool:
            self._pool.close()


class CpuExecutable(Executable):
    """A plan for one set of shapes. `table` is its step table, with the constants' addresses in it."""

    def __init__(
        self,
        graph: Graph,
        plan: CompiledPlan,
        kernels: Sequence[loader.Code],
        table: Array,
        process: Process,
        arenas: Arenas,
    ) -> None:
        super().__init__(graph)
        self._plan, self._kernels, self._table, self._process, self._arenas = plan, kernels, table, process, arenas
        self._kernel_addresses = np.array([code.address for code in kernels], np.uintp)
        self._entry = process.code(entry.Entry())
        self._executor = process.code(Executor(plan.threads))
        self._pool = process.pool() if plan.threads > 1 else None
        self._governed = process.code(GovernedExecutor()) if self._pool and plan.cost < GOVERNED_NANOSECONDS else None
        self._shortcuts: dict[tuple[type, int], Shortcut] = {}

    @classmethod
    def of(cls, graph: Graph, plan: CompiledPlan, process: Process, arenas: Arenas) -> CpuExecutable:
        table = plan.table([address_of(array) for array in plan.constants])
        return cls(graph, plan, loader.load(plan.kernels, process.target), table, process, arenas)

    def _bind(
        self, result_type: type, executor: loader.Code, table: int, table_owner: object, cell: StateCell | None = None
    ) -> Shortcut:
        """The native entry as a Python function, which calls `executor` on `table`."""
        plan, pool = self._plan, self._pool
        environment = entry.Environment(
            executor=executor.address,
            table=table,
            kernels=address_of(self._kernel_addresses),
            parallel_for=pool.parallel_for if pool else 0,
            pool=pool.address if pool else 0,
            nanoseconds=int(min(plan.cost, MAX_COST)),
            free_arenas=self._arenas.free_list,
            arena_bytes=plan.arena_bytes,
            new_arena=partial(self._arenas.replace, plan.arena_bytes),
            fail=partial(_fail, plan.steps, self._process.options.max_iterations),
            result_type=result_type,
            cell=cell,
        )
        # The function may outlive this object. It holds the parts and not the whole, which would make a cycle.
        parts = (plan, self._process, self._kernels, self._kernel_addresses, self._table, table_owner)
        return entry.bind(self._entry, environment, plan.inputs, plan.outputs, keep=parts)

    def shortcut(self, result_type: type[tuple[Array, ...]]) -> Shortcut:
        return self.shortcut_on(None, result_type)

    def shortcut_on(self, cell: StateCell | None, result_type: type[tuple[Array, ...]]) -> Shortcut:
        key = result_type, id(cell)  # the function keeps its cell alive
        if key not in self._shortcuts:
            executor, table, governor = self._executor, address_of(self._table), None
            if self._governed:
                governor = Governor(executor.address, table)
                executor, table = self._governed, governor.address
            self._shortcuts[key] = self._bind(result_type, executor, table, governor, cell)
        return self._shortcuts[key]

    def _call(self, function: Shortcut, arrays: Sequence[Array]) -> Sequence[Array]:
        results = function(*arrays)
        if results is None:  # a subclass, or an equal dtype that isn't NumPy's own object
            results = function(*(np.asarray(array).view(entry.canonical(array.dtype)) for array in arrays))
        assert results is not None, "the arrays don't meet the contract of `run`"
        return results

    def run(self, inputs: Sequence[Array], out: Sequence[Array] | None = None) -> Sequence[Array]:
        results = self._call(self.shortcut(tuple), [*inputs, *(out or ())])
        return results if out is None else out

    def profile(self, inputs: Sequence[Array]) -> tuple[Sequence[Array], list[StepTiming]]:
        """A step inside a loop is reported once, with the time of all its rounds. One that didn't run is left out."""
        watch = Stopwatch(self._executor.address, address_of(self._table), len(self._plan.steps))
        function = self._bind(tuple, self._process.code(TimedExecutor()), watch.address, watch)
        start, timings = time.perf_counter(), []
        outputs = self._call(function, inputs)
        for step, macs, seconds in zip(self._plan.steps, self._plan.macs, watch.seconds(), strict=True):
            if seconds:
                timings.append(StepTiming(step.kernel, step.layers, start, start + seconds, macs))
            start += seconds
        return outputs, timings

    def with_own_memory(self) -> Executable:
        twin = copy.copy(self)
        twin._arenas, twin._shortcuts = Arenas(self._process.options.allocator), {}
        return twin

    def memory_use(self) -> MemoryUse:
        plan = self._plan
        weights = self._table.nbytes + sum(array.nbytes for array in plan.constants)
        return MemoryUse(weights, plan.arena_bytes, sum(code.size for code in self._kernels), plan.blocks)
