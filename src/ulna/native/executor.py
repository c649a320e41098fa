"""The executor: the native loop that runs a step table, and divides its steps among threads.

A small model's step takes a few microseconds, about as long as handing a job to a thread pool. So the threads are
called on once for a whole *parallel region* of steps, and go through it side by side, where a barrier costs one
cache miss.

The steps between two barriers are a *group*, and a *task* is one fraction of the items of each step of a group.
Each thread has a *share* of every group's tasks. It is the same fraction each time, so a thread mostly reads rows
that are still in its own cache. With two threads, and `|` for a barrier:

    steps       conv, halo  |  depthwise  |  mean, scale  |  conv  |  jump
    thread 0    task 0      |  tasks 0-3  |  task 0       |  task 0
    thread 1    task 1      |  tasks 4-7  |               |  task 1
                <---------------- parallel region --------------->

Here `halo` needs no barrier before it, `depthwise` is long, and `mean` and `scale` are too short to divide.

A thread counts its share's claimed and finished tasks, and a barrier is a wait for every share's count. Whoever waits
for a thread that is absent or slow claims its tasks, so a worker that is asleep or has lost its CPU stalls no one.
All of this is worked out from the rows as they are reached, in a few nanoseconds each.
"""

from typing import NamedTuple

from ulna.jit.language import Function, Module
from ulna.jit.values import BOOL, I32, I64, Pointer, Vec
from ulna.native.pool import LINE, THREAD_COUNT, spin
from ulna.native.steps import JUMP, WORD, Row, Table
from ulna.records import record

PAUSED = -2
"""What the executor returns when its budget is spent. Calling it again resumes."""

MAX_POOL_THREADS = 64
"""The most threads of a pool that is counted at run time."""

_TASK_NANOSECONDS, _MAX_TASKS_PER_THREAD = 200_000, 8
"""A long step's shares are cut into tasks of about this length, so that a fast thread can help a slow one."""
_PATIENCE = 128
"""Spins before claiming a task of a thread that is present, whose own cache holds the task's rows."""

# A job, which lies on the caller's stack: one line of fields, then two for each share. Only a share's owner usually
# touches its first line, while the others poll its second.
_TABLE, _KERNELS, _BASES, _FIRST_STEP, _END_STEP, _FAULT, _FAILED_STEP, _THREADS = (WORD * field for field in range(8))
_SHARES, _SHARE_BYTES = LINE, 2 * LINE
_CLAIMED, _FINISHED, _PRESENT = 0, LINE, LINE + WORD


class _Runner(NamedTuple):
    """What it takes to run a step."""

    function: Function
    table: Table
    kernels: Pointer
    bases: Pointer

    @classmethod
    def of_job(cls, function: Function, job: Pointer) -> "_Runner":
        table, kernels, bases = ((job + field).load_pointer() for field in (_TABLE, _KERNELS, _BASES))
        return cls(function, Table(function, table), kernels, bases)

    def run_items(self, row: Row[Vec], begin: Vec, end: Vec) -> Vec:
        """Call the step's kernel, unless there are no items. The result is its status."""
        status = self.function.variable(self.function.constant(0, I32))
        with self.function.when(begin < end):
            kernel = (self.kernels + row.kernel * row.kernel.nbytes).load_pointer()
            arguments = self.table.start + row.arguments, self.bases, begin * row.grain, end * row.grain
            status.set(self.function.call(kernel, arguments, I32))
        return status.get()

    def run_task(self, job: Pointer, first: Vec, end: Vec, task: Vec, tasks: Vec) -> None:
        """One of the `tasks` tasks of the group from step `first` up to `end`. After a fault, tasks do nothing."""
        function = self.function
        with function.loop(end, start=first) as step, function.when((job + _FAULT).atomic_load(I32).equals(0)):
            row = self.table.row(step)
            status = self.run_items(row, _fraction(row.items, task, tasks), _fraction(row.items, task + 1, tasks))
            with function.when(~status.equals(0)):
                (job + _FAILED_STEP).store(step)
                (job + _FAULT).atomic_store(status)

    def is_parallel(self, row: Row[Vec]) -> Vec:
        may_divide = (row.items > 1) & row.ordered.equals(0) & row.target.equals(0)
        return may_divide & (row.cost >= self.table.min_parallel_cost())

    def task_count(self, step: Vec, threads: Vec | int) -> Vec:
        """Of the group that starts at `step`."""
        row = self.table.row(step)
        per_thread = (row.cost / threads / _TASK_NANOSECONDS).at_least(1).at_most(_MAX_TASKS_PER_THREAD)
        chosen = (per_thread * threads).at_most(row.items)
        return self.is_parallel(row).select(chosen, chosen.constant(1))

    def group_end(self, first: Vec, tasks: Vec, limit: Vec) -> Vec:
        """The step after the group that starts at `first`, and `limit` at most."""
        step = self.function.variable(first)
        with self.function.forever() as stop_if:
            step.set(step.get() + 1)
            stop_if(step.get() >= limit)
            row = self.table.row(step.get())
            # One task runs its steps in order, so undivided steps need no barrier between them.
            stop_if(tasks.equals(1).select(self.is_parallel(row), row.no_barrier.equals(0)))
        return step.get()

    def region_end(self, first: Vec, budget: Vec) -> Vec:
        """The step after the last parallel one that comes before any jump, and within the budget."""
        step, end, left = (self.function.variable(value) for value in (first, first, budget))
        with self.function.forever() as stop_if:
            row = self.table.row(step.get())
            stop_if(row.target > 0)
            step.set(step.get() + 1)
            ends_group = (row.no_barrier > 0) & (end.get() + 1).equals(step.get())
            end.set((self.is_parallel(row) | ends_group).select(step.get(), end.get()))
            left.set(left.get() - _charge(row))
            stop_if((left.get() <= 0) | (step.get() >= self.table.length()))
        return end.get()


def _fraction(items: Vec, task: Vec, tasks: Vec) -> Vec:
    """The first item of a task."""
    if items.dtype == I64:
        return items * task / tasks
    return items / tasks * task + items % tasks * task / tasks  # the same, with no product that overflows 32 bits


def _charge(row: Row[Vec]) -> Vec:
    """What a step takes from the budget. No step is free, so that an endless loop pauses too."""
    return row.cost.cast(I64) + 1


@record
class Executor:
    """`int execute(table, kernels, bases, cursor, parallel_for, pool, int64 budget)`.

    It starts at step `*cursor`, and leaves there the step to resume at or the one that failed. It returns 0, a fault,
    or `PAUSED` once the steps' costs have used up `budget`. `parallel_for(pool, task, job, count)` must call
    `task(job, i)` for each `i` below `count`, in any order and on any threads. If it is null, the caller works alone.
    """

    threads: int | None = 1
    """For how many threads steps are divided. With `None`, for as many as the pool says that it has."""
    spins: bool = True
    """Whether threads may spin at barriers. A C program's threads are not ours to keep waiting, so there each region
    is one group, `parallel_for` deals out its tasks, and its return is the barrier."""

    def emit(self, module: Module, name: str) -> None:
        function = module.function(name)
        table, kernels, bases, cursor, parallel_for, pool = function.pointers(6)
        runner = _Runner(function, Table(function, table), kernels, bases)
        budget = function.variable(function.parameter(I64))
        with function.forever() as stop_if:
            step = cursor.load(module.target.index)
            stop_if(step >= runner.table.length())
            with function.when(budget.get() <= 0):
                function.leave(function.constant(PAUSED, I32))
            row, last = runner.table.row(step), function.variable(step)
            status, alone = function.variable(function.constant(0, I32)), function.constant(True, BOOL)
            if self.threads != 1:
                alone = parallel_for.is_null() | ~runner.is_parallel(row)
                with function.when(~alone):
                    fault, reached = self._run_region(runner, step, budget.get(), parallel_for, pool)
                    status.set(fault)
                    last.set(reached)
            with function.when(alone):
                status.set(runner.run_items(row, function.index(0), row.items))
            with function.when(status.get() > 0):
                cursor.store(last.get())
                function.leave(status.get())
            cursor.store(status.get().equals(JUMP).select(row.target, last.get() + 1))
            with function.loop(last.get() + 1, start=step) as done:
                budget.set(budget.get() - _charge(runner.table.row(done)))
        function.leave(function.constant(0, I32))

    def _run_region(
        self, runner: _Runner, first: Vec, budget: Vec, parallel_for: Pointer, pool: Pointer
    ) -> tuple[Vec, Vec]:
        """Run the region that starts at `first`. The results are its fault, or 0, and the last step reached."""
        function = runner.function
        job = function.stack(_SHARES + (self.threads or MAX_POOL_THREADS) * _SHARE_BYTES, LINE)
        if self.threads is None:
            (job + _THREADS).store((pool + THREAD_COUNT).load(first.dtype))
        threads = self._thread_count(function, job)
        if self.spins:
            calls, end = function.index(threads), runner.region_end(first, budget)
            with function.loop(threads) as thread:
                for field in (_CLAIMED, _FINISHED, _PRESENT):
                    (job + _SHARES + thread * _SHARE_BYTES + field).store(function.index(0))
        else:
            calls = runner.task_count(first, threads)
            end = runner.group_end(first, calls, runner.table.length())
        for field, address in {_TABLE: runner.table.start, _KERNELS: runner.kernels, _BASES: runner.bases}.items():
            (job + field).store(address)
        for field, number in {_FIRST_STEP: first, _END_STEP: end, _FAULT: function.constant(0, I32)}.items():
            (job + field).store(number)
        callback = self._emit_callback(function.module, f"{function.name}_task")
        function.run(parallel_for, [pool, function.symbol(callback), job, calls.cast(I32)])
        fault = (job + _FAULT).load(I32)
        return fault, fault.equals(0).select(end - 1, (job + _FAILED_STEP).load(first.dtype))

    def _thread_count(self, function: Function, job: Pointer) -> Vec | int:
        return self.threads or (job + _THREADS).load(function.target.index)

    def _emit_callback(self, module: Module, name: str) -> str:
        """`void callback(job, int i)`, for `parallel_for`. `i` is a thread's number, or without spinning a task's."""
        function = module.function(name)
        function.exported = False
        (job,), number = function.pointers(1), function.index(function.parameter(I32))
        runner = _Runner.of_job(function, job)
        first, end = ((job + field).load(number.dtype) for field in (_FIRST_STEP, _END_STEP))
        if self.spins:
            self._take_part(runner, job, number, first, end)
        else:
            runner.run_task(job, first, end, number, runner.task_count(first, self._thread_count(function, job)))
        function.leave()
        return name

    def _take_part(self, runner: _Runner, job: Pointer, own: Vec, start: Vec, region_end: Vec) -> None:
        """Go through a region as thread `own`: in each group, see every share finished, starting with its own."""
        function, threads, zero = runner.function, self._thread_count(runner.function, job), own.constant(0)
        (job + _SHARES + own * _SHARE_BYTES + _PRESENT).atomic_store(own.constant(1))
        # The counts run on from group to group, so nobody has to reset them. A goal is a count at a group's end.
        goals = function.stack((self.threads or MAX_POOL_THREADS) * WORD)
        with function.loop(threads) as thread:
            (goals + thread * WORD).store(zero)
        step = function.variable(start)
        with function.forever() as stop_if:
            first = step.get()
            tasks = runner.task_count(first, threads)
            end = runner.group_end(first, tasks, region_end)
            with function.loop(threads) as turn:
                thread = (own + turn) % threads
                share = job + _SHARES + thread * _SHARE_BYTES
                # Rounding up gives a lone task to thread 0, the caller, which is always there.
                first_task, end_task = ((tasks * n + (threads - 1)) / threads for n in (thread, thread + 1))
                goal = (goals + thread * WORD).load(own.dtype) + (end_task - first_task)
                (goals + thread * WORD).store(goal)
                spins = function.variable(zero)
                with function.forever() as move_on_if:
                    move_on_if((share + _FINISHED).atomic_load(own.dtype) >= goal)
                    is_absent = (share + _PRESENT).atomic_load(own.dtype).equals(0)
                    unclaimed = _claim(function, share, goal, turn.equals(0) | is_absent | (spins.get() > _PATIENCE))
                    with function.when(unclaimed > 0):
                        runner.run_task(job, first, end, end_task - unclaimed, tasks)
                        (share + _FINISHED).atomic_update("add", own.constant(1))
                    with function.when(unclaimed.equals(0)):
                        spins.set(spins.get() + 1)
                        spin(function, spins.get())
            step.set(end)
            stop_if(end >= region_end)


def _claim(function: Function, share: Pointer, goal: Vec, may_claim: Vec) -> Vec:
    """Try for a share's next task. The result is how many were unclaimed, that one included, or 0 on failure."""
    unclaimed = function.variable(goal.constant(0))
    with function.when(may_claim):
        claimed = (share + _CLAIMED).atomic_load(goal.dtype)
        with function.when(claimed < goal), function.when((share + _CLAIMED).atomic_replace(claimed, claimed + 1)):
            unclaimed.set(goal - claimed)
    return unclaimed.get()
