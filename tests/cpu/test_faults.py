"""What a run can't do is an error in Python and a status in C. Empty tensors are no fault."""

import numpy as np
import pytest

import ulna
from tests.cpu.guards import Guarded
from tests.cpu.harness import NATIVE, cpu
from tests.cpu.objects import CROSS_TARGETS, run_in_c
from tests.support.free_shapes import free_model
from tests.support.graphs import graph_of, tensor
from ulna.backends.cpu import plan
from ulna.codegen.formulas import Fault
from ulna.native.steps import CURSORS
from ulna.ops import Conv, CumSum, GatherND, ScatterND, Softmax, Window, constant, evaluate

TABLE = np.arange(15, dtype=np.float32).reshape(5, 3)
MESSAGES = {Fault.INDEX: "out of range", Fault.DIVISION: "division by zero", Fault.ITERATIONS: "max_iterations=50"}


def scatter(b, x):
    return b.apply(ScatterND("add"), constant(TABLE), b.unsqueeze(x, [1]), constant(np.ones((37, 3), np.float32)))


def count_down(b, x):
    going = lambda b, v: [b.map("not_equal", v[0], 0)]  # noqa: E731
    return b.loop(going, lambda b, v: [b.sub(v[0], 1)], [b.reduce("max", x, [0])])


def faulty(kind, function, dtype, *culprits):
    """A graph, an input that it accepts, and inputs with one culprit at the start or the end."""
    good, bad = np.ones(37, dtype), np.ones((len(culprits), 37), dtype)
    for number, culprit in enumerate(culprits):
        bad[number, -(number % 2)] = culprit
    return kind, graph_of(function, tensor(good.shape, dtype)), good, list(bad)


WIDE = (np.int64, 5, -6, 2**32, -(2**32), 2**63 - 1, -(2**63))
FAULTS = {
    "gather": faulty(Fault.INDEX, lambda b, x: b.gather(constant(TABLE), x, 0), *WIDE),
    "gather int32": faulty(Fault.INDEX, lambda b, x: b.gather(constant(TABLE), x, 1), np.int32, 3, -4, -(2**31)),
    "gather_nd": faulty(Fault.INDEX, lambda b, x: b.apply(GatherND(), constant(TABLE), b.unsqueeze(x, [1])), *WIDE),
    "scatter": faulty(Fault.INDEX, scatter, *WIDE),
    "div": faulty(Fault.DIVISION, lambda b, x: b.map("div", 9, x), np.int32, 0, 0),
    "rem": faulty(Fault.DIVISION, lambda b, x: b.map("rem", 9, x), np.uint8, 0, 0),
    "floor_div": faulty(Fault.DIVISION, lambda b, x: b.map("floor_div", 9, x), np.int64, 0, 0),
    "floor_mod": faulty(Fault.DIVISION, lambda b, x: b.map("floor_mod", 9, x), np.int16, 0, 0),
    "loop": faulty(Fault.ITERATIONS, count_down, np.int64, 51, 2**62),
}


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_names_its_layer_and_the_next_run_works(name, threads, monkeypatch):
    monkeypatch.setattr(plan, "MIN_TASK_NANOSECONDS", 0.01)
    monkeypatch.setattr(plan, "MIN_THREADED_NANOSECONDS", 0)
    fault, graph, good, bad = FAULTS[name]
    executable = Guarded(cpu(threads=threads, max_iterations=50), graph)
    for x in bad:
        with pytest.raises(ulna.RunError, match=f"layer 'layer'.*{MESSAGES[fault]}"):
            executable.run([x])
        np.testing.assert_array_equal(executable.run([good]), evaluate(graph, [good]))


@pytest.mark.parametrize("target", dict.fromkeys([NATIVE, CROSS_TARGETS[1], "armv7"]))
def test_a_fault_is_a_status_in_c(target, tmp_path):
    jobs = [(graph, (), [[x] for x in (*bad, good)]) for _, graph, good, bad in FAULTS.values()]
    for (fault, graph, good, bad), (*statuses, outputs) in zip(
        FAULTS.values(), run_in_c(tmp_path, target, jobs, max_iterations=50), strict=True
    ):
        assert statuses == [fault] * len(bad)
        np.testing.assert_array_equal(outputs, evaluate(graph, [good]))


PADDED = Window((3,), (1,), (1,), ((2, 2),))
ON_NOTHING = {
    "add": lambda b, x: b.add(x, 1),
    "transpose": lambda b, x: b.transpose(x, [2, 0, 1]),
    "pad": lambda b, x: b.pad(x, [(1, 1)] * 3, fill=2),
    "concat": lambda b, x: b.concat([x, b.pad(x, [(0, 0), (1, 1), (0, 0)], fill=2), x], 1),
    "sum": lambda b, x: b.reduce("sum", x, [1]),
    "mean": lambda b, x: b.reduce("mean", x, [1, 2]),
    "max": lambda b, x: b.reduce("max", x, [0, 1, 2]),
    "softmax": lambda b, x: b.apply(Softmax(1, 1.0), x),
    "cumsum": lambda b, x: b.apply(CumSum(1), x),
    "matmul": lambda b, x: b.matmul(b.transpose(x, [0, 2, 1]), x),
    "conv": lambda b, x: b.apply(Conv(PADDED), x, constant(np.ones((4, 3, x.shape[2]), "f")), constant(TABLE[:4, 1])),
    "gather": lambda b, x: b.gather(constant(TABLE), b.cast(x, np.int32), 0),
}


@pytest.mark.parametrize("kind", [(np.float32,), (np.int8, 0.5, 3)], ids=["float", "quantized"])
@pytest.mark.parametrize("name", ON_NOTHING)
def test_empty_tensors(name, kind):
    for shape in [(0, 2, 3), (2, 0, 3), (2, 3, 0)]:
        graph, x = graph_of(ON_NOTHING[name], tensor(shape, *kind)), np.empty(shape, kind[0])
        np.testing.assert_array_equal(Guarded(cpu(), graph).run([x])[0], evaluate(graph, [x])[0], strict=True)


def test_a_scan_of_more_sequences_than_there_are_cursors_runs_on_the_reference():
    def build(b, x):
        stacks = b.scan(lambda inner, items: [inner.mul(items[0], n + 2.0) for n in range(CURSORS)], [], [x])
        return b.concat(stacks, 1)

    loaded, x = ulna.load(free_model(build, [(None, 2)])), np.arange(600, dtype=np.float32).reshape(300, 2)
    np.testing.assert_array_equal(loaded.run(x)[0], np.concatenate([x * (n + 2) for n in range(CURSORS)], 1))
    assert "CpuRef" in {step.backend for step in loaded.profile(x).steps}
