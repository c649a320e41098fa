"""State of a fixed shape, which CpuAcc's entry passes from run to run by itself."""

import multiprocessing
import pickle
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import ulna
from tests.runtime.models import layer, port
from tests.support.onnx_models import written
from tests.support.systems import needs_posix
from ulna.frontend import ImportedGraph, ImportedModel
from ulna.native.cpython import HAS_GIL
from ulna.ops import constant

FIRST, SECOND, OUT_OF_RANGE = (np.array([n]) for n in (0, 1, 2))


def tally(size=3):
    """Each run adds 1 or 10 to the state, and gives its largest element. A bad index fails after the addition."""
    text = f"""g (int64[1] index, float[{size}] total) => (float[1] y, float[{size}] next) {{
        known = Mod(index, two)
        step = Gather(steps, known)
        next = Add(total, step)
        largest = ReduceMax(next)
        checked = Gather(zeros, index)
        y = Add(largest, checked)
    }}"""
    data = written(text, steps=np.float32([1, 10]), zeros=np.float32([0, 0]), two=np.int64(2)).data
    return ulna.load(data, state={"total": "next"}, backends=["CpuAcc"], threads=1)


def warmed(model, runs=4):
    for _ in range(runs):
        model.run(FIRST)
    return model


def test_two_sets_of_arrays_take_turns_and_results_stay_the_callers_own():
    model, results, addresses = warmed(tally()), [], set()
    for _ in range(6):
        results.append(model.run(FIRST))
        addresses.add(model._workspace.state[0].ctypes.data)
    assert [result["y"][0] for result in results] == [5, 6, 7, 8, 9, 10]
    assert len(addresses) == 2 or not HAS_GIL  # without one, counts of references can't show that an array is free


@pytest.mark.parametrize("hold", [lambda x: x, lambda x: x[1:], memoryview], ids=["array", "view", "buffer"])
def test_state_that_the_caller_holds_is_never_overwritten(hold):
    model = warmed(tally())
    (key,) = model._planner.first_state
    held = hold(model.variable(key))
    assert warmed(model).run(FIRST)[0] == 9 and set(np.asarray(held)) == {4}


def test_the_first_state_and_pickles_outlast_later_runs():
    model, buffers = warmed(tally()), []
    saved = pickle.dumps(model, protocol=5, buffer_callback=buffers.append)
    warmed(model).reset()
    assert warmed(model).run(SECOND)[0] == 14
    for _ in range(2):  # both copies start out on the same memory
        assert warmed(pickle.loads(saved, buffers=buffers)).run(SECOND)[0] == 18


def test_a_failed_run_leaves_the_state_and_frees_the_lock():
    model = warmed(tally())
    for _ in range(3):
        with pytest.raises(ulna.RunError, match="index"):
            model.run(OUT_OF_RANGE)
        with pytest.raises(ulna.InputError):
            model.run(np.zeros(2, np.int64))
    with ThreadPoolExecutor(1) as other:
        assert other.submit(model.run, SECOND).result(10)[0] == 14


@pytest.mark.parametrize("size", [3, 300_000], ids=["keeping the GIL", "dropping the GIL"])
def test_threads_lose_no_run(size):
    model = tally(size)
    with ThreadPoolExecutor(4) as pool:
        totals = list(pool.map(lambda _: model.run(FIRST)[0][0], range(400)))
    assert sorted(totals) == list(range(1, 401))


def test_runs_keep_their_order_once_some_are_queued():
    model = warmed(tally())
    for done in range(4, 100, 11):
        job = model.submit(SECOND)
        assert model.run(FIRST)[0] == done + 11 and job.result()[0] == done + 10


def test_runs_leak_no_references():
    model, dtype = warmed(tally()), np.dtype(np.float32)
    watched = dtype, FIRST, type(model.run(FIRST)), model._workspace.lock.held
    before = list(map(sys.getrefcount, watched))
    warmed(model, 1000)
    assert np.abs(np.subtract(list(map(sys.getrefcount, watched)), before)).max() < 100


def test_ctrl_c_leaves_the_state(ctrl_c):
    def count_to(b, limit, total):
        return b.loop(lambda b, v: [b.map("less", v[0], limit)], lambda b, v: [b.add(v[0], 1)], [total])[0]

    layers, state = (layer("count", "limit total", "total", count_to),), {"total": constant(0.0, "f4")}
    graph = ImportedGraph((port("limit", []),), (port("total", []),), layers, {}, state)
    model = ulna.load(ImportedModel("test", graph), backends=["CpuAcc"], max_iterations=2**62)
    two, endless = np.array(2, np.float32), np.array(np.inf, np.float32)
    assert [model.run(two)[0] for _ in range(3)] == [2] * 3
    with pytest.raises(KeyboardInterrupt):
        threading.Timer(0.05, ctrl_c).start()
        model.run(endless)
    assert model.run(two)[0] == 2


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@needs_posix("fork")
def test_a_forked_child_goes_on_though_another_thread_held_the_state():
    model = warmed(tally())
    child = multiprocessing.get_context("fork").Process(
        target=lambda: sys.exit(int(model.run(FIRST)[0][0])), daemon=True
    )
    with ThreadPoolExecutor(1) as other:
        other.submit(model._workspace.lock.held.acquire).result()
        child.start()
        other.submit(model._workspace.lock.held.release).result()
    child.join(30)
    assert child.exitcode == 5
