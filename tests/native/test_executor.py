"""The executor on tables written by hand, with kernels that count what was done."""

import ctypes
from dataclasses import dataclass

import numpy as np
import pytest

from ulna.jit.values import I32, I64
from ulna.native import loader
from ulna.native.executor import PAUSED, Executor
from ulna.native.host import host_target
from ulna.native.pool import ThreadPool
from ulna.native.steps import JUMP, WORD, Row, table_words

ITEMS, LONG, FAULT = 240, 10**6, 3
POINTER = ctypes.c_void_p
EXECUTE = ctypes.CFUNCTYPE(ctypes.c_int, *[POINTER] * 6, ctypes.c_int64)
TASK = ctypes.CFUNCTYPE(None, POINTER, ctypes.c_int)


@dataclass(frozen=True)
class Add:
    """Item `i` of the destination gains one more than item `i`, or `items - 1 - i`, of the source."""

    mirrored: bool = False
    status: int = 0

    def emit(self, module, name):
        function = module.function(name)
        arguments, bases = function.pointers(2)
        begin, end = function.parameter(I64), function.parameter(I64)
        source, destination = (bases.load_pointer() + (arguments + i * WORD).load(I64) for i in range(2))
        with function.loop(end, start=begin) as item:
            read = (source + (-item + (ITEMS - 1) if self.mirrored else item) * WORD).load(I64)
            (destination + item * WORD).atomic_update("add", read + 1)
        function.leave(function.constant(self.status, I32))


KERNELS = SAME, MIRRORED, FAILING, JUMPING = Add(), Add(mirrored=True), Add(status=FAULT), Add(status=JUMP)


def step(kernel=MIRRORED, items=ITEMS, cost=LONG, ordered=False, no_barrier=False, target=0):
    return Row(KERNELS.index(kernel), 0, items, cost, int(ordered), int(no_barrier), target, 1)


def in_reverse(counts):
    """A caller's parallel-for with no threads at all. It records each call's count."""

    @ctypes.CFUNCTYPE(None, POINTER, TASK, POINTER, ctypes.c_int)
    def parallel_for(pool, task, job, count):
        counts.append(count)
        for number in reversed(range(count)):
            task(job, number)

    return parallel_for


def run(rows, executor, parallel_for=None, pool=None, budget=2**62):
    """Step `n` reads line `n` and writes line `n + 1`. Returns the status, the cursor and the lines."""
    code, *kernels = loader.load([executor, *KERNELS], host_target())
    lines, cursor = np.zeros((len(rows) + 1, ITEMS), np.int64), np.zeros(1, np.int64)
    lines[0] = np.arange(ITEMS)
    table = np.int64(table_words(rows, [[n * ITEMS * WORD, (n + 1) * ITEMS * WORD] for n in range(len(rows))], 1000))
    arrays = table, np.uintp([kernel.address for kernel in kernels]), np.uintp([lines.ctypes.data]), cursor
    status = EXECUTE(code.address)(*(array.ctypes.data for array in arrays), parallel_for, pool, budget)
    return status, cursor[0], lines


@pytest.fixture(params=["alone", "2 threads", "5 threads", "closed pool", "in turn", "in turn, spinning"])
def threads(request):
    """The arguments of `run` that follow the rows."""
    if request.param == "alone":
        yield (Executor(),)
    elif request.param.startswith("in turn"):
        yield Executor(4, spins="spinning" in request.param), in_reverse([])
    else:
        count = 2 if request.param == "2 threads" else 5
        pool = ThreadPool(host_target(), count)
        if request.param == "closed pool":
            pool.close()
        yield Executor(count), pool.parallel_for, pool.address
        pool.close()


def test_each_item_is_done_once_and_after_what_it_reads(threads):
    rng = np.random.default_rng(0)
    for _ in range(100):
        rows = [
            step(SAME if no_barrier else MIRRORED, items, cost, ordered, no_barrier)
            for items, cost, ordered, no_barrier in zip(
                rng.choice([0, ITEMS, ITEMS, ITEMS], 12),
                rng.choice([0, 999, 1000, LONG, 10 * LONG], 12),
                rng.choice([False, False, True], 12),
                rng.choice([False, True], 12),
                strict=True,
            )
        ]
        status, cursor, lines = run(rows, *threads)
        assert (status, cursor) == (0, len(rows))
        for row, source, destination in zip(rows, lines, lines[1:], strict=False):
            read = source if row.no_barrier else source[::-1]
            assert np.array_equal(destination, read + 1 if row.items else np.zeros(ITEMS))


def test_a_fault_names_its_step_and_ends_the_run(threads):
    status, cursor, lines = run([step(), step(FAILING), step()], *threads)
    assert (status, cursor) == (FAULT, 1) and not lines[3].any()


def test_a_jump_skips_steps_between_parallel_ones(threads):
    status, _, lines = run([step(), step(JUMPING, target=3), step(), step()], *threads)
    assert status == 0 and lines.any(axis=1).tolist() == [True, True, True, False, True]


def test_a_spent_budget_pauses_a_region(threads):
    status, cursor, lines = run([step()] * 5, *threads, budget=int(1.5 * LONG))
    assert (status, cursor) == (PAUSED, 2) and lines[2].all() and not lines[3].any()


def test_the_rows_decide_how_a_step_is_divided():
    counts = []
    undivided = [step(cost=999), step(ordered=True), step(items=1), step(items=0)]
    joined = [step(items=2), step(SAME, no_barrier=True)]
    rows = [*undivided, step(cost=1000), step(items=3), step(cost=100 * LONG), *joined]
    run(rows, Executor(4, spins=False), in_reverse(counts))
    assert counts == [4, 3, 32, 2]
