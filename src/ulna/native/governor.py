"""Deciding by the clock whether a short run should use threads.

Whether they help depends on what no model knows: how far apart the cores are, how busy, and whether the workers
have gone to sleep between runs. So now and then a few runs are tried each way, and the rest follow the faster.
"""

import numpy as np

from ulna.jit.language import Module
from ulna.jit.values import I32, I64, Pointer
from ulna.native.steps import WORD
from ulna.native.system.calls import system_calls
from ulna.records import record

GOVERNED_NANOSECONDS = 3_000_000
"""Longer runs always use their threads."""
GOVERNOR_BYTES = 6 * WORD

_THREADED_TRIALS, _LONE_TRIALS = 12, 3
_TRIALS = _THREADED_TRIALS + _LONE_TRIALS
_LEAST_WAIT, _MOST_WAIT = 16, 512
"""Runs between trials. Threads often lose only for a moment, so after a loss the wait starts short and doubles."""
_BRIEF_WAIT_NANOSECONDS = 15_000_000
"""A wait whose runs take less than this doubles further, since waking the workers costs as much as many of them."""
_LEAST_RUN_NANOSECONDS = 2_000
"""A coarse clock may not tick during a run."""
_EXECUTOR, _TABLE, _WAIT, _RUNS, _BEST_THREADED, _BEST_ALONE = (WORD * field for field in range(6))


class Governor:
    """What a `GovernedExecutor` takes in place of a table. Runs that overlap can only blur its records."""

    def __init__(self, executor: int, table: int) -> None:
        self._words = np.array([executor, table, _LEAST_WAIT, 0, 0, 0], np.uint64)
        self.address = self._words.ctypes.data


def prepare_governor(governor: Pointer, executor: Pointer, table: Pointer) -> None:
    """Emit what `Governor` does, for memory that was zeroed once. Doing it again changes nothing."""
    (governor + _EXECUTOR).store(executor)
    (governor + _TABLE).store(table)
    (governor + _WAIT).store((governor + _WAIT).load(I64).at_least(_LEAST_WAIT))


@record
class GovernedExecutor:
    """A cycle is some timed runs with threads, some without, and then a wait in which the winner runs."""

    def emit(self, module: Module, name: str) -> None:
        function = module.function(name)
        governor, kernels, bases, cursor, parallel_for, pool = function.pointers(6)
        budget = function.parameter(I64)
        turn, wait = (governor + _RUNS).load(I64), (governor + _WAIT).load(I64)
        best_alone = (governor + _BEST_ALONE).load(I64)
        threads_won = (governor + _BEST_THREADED).load(I64) < best_alone
        is_trial = turn < _TRIALS
        (governor + _RUNS).store(turn + 1)
        with function.when(turn >= threads_won.select(wait.constant(_MOST_WAIT), wait) + _TRIALS):
            (governor + _RUNS).store(turn.constant(0))
            waiting = wait * best_alone.at_least(_LEAST_RUN_NANOSECONDS)
            may_grow = (wait < _MOST_WAIT) | (waiting < _BRIEF_WAIT_NANOSECONDS)
            after_loss = may_grow.select(wait * 2, wait)
            (governor + _WAIT).store(threads_won.select(wait.constant(_LEAST_WAIT), after_loss))
        threaded = is_trial.select(turn < _THREADED_TRIALS, threads_won)

        chosen = function.variable(function.null)
        with function.when(threaded):
            chosen.set(parallel_for)
        executor, table = (governor + _EXECUTOR).load_pointer(), (governor + _TABLE).load_pointer()
        now = system_calls(function).now
        start = function.variable(turn.constant(0))
        with function.when(is_trial):
            start.set(now())
        status = function.call(executor, [table, kernels, bases, cursor, chosen.get(), pool, budget], I32)
        with function.when(is_trial):
            taken = now() - start.get()
            best = governor + threaded.select(turn.constant(_BEST_THREADED), turn.constant(_BEST_ALONE))
            is_first = turn.equals(0) | turn.equals(_THREADED_TRIALS)
            best.store(is_first.select(taken, taken.at_most(best.load(I64))))
        function.leave(status)
