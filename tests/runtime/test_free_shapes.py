import inspect
import mmap
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import ulna
from tests.runtime import models
from tests.support.free_shapes import EDGES, check_shapes, free_model, plans_of
from tests.support.onnx_models import floats, written
from ulna.backends.ref import CpuRef
from ulna.extents import deferred_int
from ulna.memory import allocate
from ulna.ops import constant

SMALL = (0, 1, 2, 3, 5, 8, 17, 40)


def _transposed(b, x):
    return b.map("neg", b.transpose(x, [2, 0, 1]))


def _joined(b, x, y):
    return b.mul(b.concat([x, b.map("abs", y), x], 1), 2)


def _padded(b, x):
    return b.pad(b.add(x, 1), [(1, 2), (x.shape[0], 3)], fill=7)


def _causal_mask(b, x):
    rows, columns = (b.arange(n, np.int64) for n in x.shape)
    return b.select(b.map("less_equal", columns, b.unsqueeze(rows, [1])), x, -1)


def _halves(b, x):
    half = x.shape[1] // 2
    first, _, last = b.split(x, 1, [half, x.shape[1] - 2 * half, half])
    return b.sub(first, b.reverse(last, 1))


def _scaled_by_length(b, x):
    return b.mul(x, b.map("sqrt", b.scalar(x.shape[0] * x.shape[1], np.float32)))


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("build", [_padded, _causal_mask, _halves, _scaled_by_length])
def test_pointwise_work_and_movement_on_two_free_extents(build, threads):
    shapes = [[(rows, columns)] for rows in SMALL for columns in (*SMALL, 64, 130)]
    check_shapes(free_model(build, [(None, None)]), shapes, most_plans=18, threads=threads)


def test_a_transpose_of_free_extents():
    shapes = [[(n, 3, m)] for n in SMALL for m in SMALL]
    check_shapes(free_model(_transposed, [(None, 3, None)]), shapes, most_plans=12)


def test_a_cache_that_grows():
    shapes = [[(2, n, 8), (2, 1, 8)] for n in EDGES]
    check_shapes(free_model(_joined, [(2, None, 8), (2, 1, 8)]), shapes, most_plans=3)


def test_a_shape_that_breaks_a_rule_names_the_layer_after_others_have_run():
    loaded = ulna.load(models.arithmetic((None, 3)))
    loaded.run(np.ones((4, 3), np.float32), np.ones((4, 3), np.float32))
    with pytest.raises(ulna.InputError, match=r"\[5, 3\], \[4, 3\]: layer 'add'"):
        loaded.run(np.ones((5, 3), np.float32), np.ones((4, 3), np.float32))


def test_a_size_past_the_limit_is_refused_before_memory_is_taken():
    sizes = []

    def allocator(size, alignment):
        sizes.append(size)
        return allocate(size, alignment)

    def outer_product(b, x):
        return b.reduce("max", b.map("exp", b.mul(x, b.unsqueeze(x, [1]))), [0])

    loaded = ulna.load(free_model(outer_product, [(None,)]), allocator=allocator)
    loaded.run(np.ones(40, np.float32))
    with pytest.raises(ulna.InputError, match="past the limit"):
        loaded.run(np.ones(30_000, np.float32))
    assert max(sizes) < 100_000


def test_working_memory_follows_the_largest_shape_and_not_the_number_of_shapes():
    alive = weakref.WeakValueDictionary()

    def allocator(size, alignment):
        memory = mmap.mmap(-1, size)
        alive[id(memory)] = memory
        return memory

    loaded = ulna.load(free_model(_joined, [(2, None, 8), (2, 1, 8)]), allocator=allocator, threads=1)
    for n in [*range(400), *range(400, 0, -1)]:
        loaded.run(np.ones((2, n, 8), np.float32), np.ones((2, 1, 8), np.float32))
    largest = 4 * 2 * 801 * 8
    assert len(alive) == 1 and largest <= len(next(iter(alive.values()))) <= 2 * largest


def test_threads_run_new_shapes_while_another_plans():
    loaded = ulna.load(models.arithmetic((None, 3)), threads=1)
    loaded.run(np.ones((64, 3), np.float32), np.ones((64, 3), np.float32))

    def total(rows):
        return loaded.run(np.ones((rows, 3), np.float32), np.ones((rows, 3), np.float32))["product"].sum()

    with loaded._planner.engine.planning.held, ThreadPoolExecutor(4) as pool:
        assert list(pool.map(total, range(2, 300), timeout=60)) == [12 * rows for rows in range(2, 300)]


def test_a_count_that_depends_on_data_needs_no_plan_of_its_own():
    loaded, rng = ulna.load(models.filtering(), shapes=[(None,)]), np.random.default_rng(0)
    for size in range(20, 60):
        x = rng.standard_normal(size).astype(np.float32)
        kept, y = loaded.run(x)
        np.testing.assert_array_equal(kept, x[x > 0])
        np.testing.assert_allclose(y, 2 * x[x > 0] + x.sum(), atol=1e-5)
    assert len(plans_of(loaded)) == 2


def test_a_fallback_backend_is_shown_only_plain_integers():
    seen = []

    class Fallback(CpuRef):
        name = "Fallback"

        def refusal(self, node):
            seen.extend(n for x in node.inputs for n in x.shape)

        def compile(self, graph):
            seen.extend(n for x in graph.inputs for n in x.shape)
            return super().compile(graph)

    def sort(b, x):
        return b.map("neg", b.host("Sort", lambda array: [np.sort(array)], [x], [x.type])[0])

    loaded = ulna.load(free_model(sort, [(None,)]), backends=["CpuAcc", Fallback])
    for size in (5, 9, 3):
        assert loaded.run(-np.arange(size, dtype=np.float32))[0].tolist() == list(range(size))[::-1]
    assert {type(n) for n in seen} == {int} and set(seen) == {3, 5, 9} and len(plans_of(loaded)) == 1


@pytest.mark.allows_faults
@pytest.mark.parametrize("when", ["planning", "fitting"])
def test_a_fault_with_free_extents_falls_back_on_plain_integers(when, caplog):
    def only_for_five(n):
        assert n == 5 or inspect.stack()[1].function == "deferred_int"
        return n

    def build(b, x):
        if when == "planning":
            return b.mul(x, int.__mul__(x.shape[0], 1))
        return b.mul(x, deferred_int(only_for_five, x.shape[0], within=(0, 100)))

    loaded = ulna.load(free_model(build, [(None,)]))
    assert [loaded.run(np.ones(n, np.float32))[0][0] for n in (5, 7, 4)] == [5, 7, 4]
    assert loaded.placement[0].backend == "CpuAcc" and "a plan of its own" in caplog.text


def test_an_index_made_of_an_extent_fails_only_where_a_run_reaches_it():
    def scaled_if_positive(b, x):
        def scaled(b, _):
            return [b.mul(x, b.gather(constant(np.arange(12, dtype=np.float32)), b.scalar(x.shape[0], np.int64), 0))]

        return b.branch(b.map("greater", b.reduce("sum", x, [0]), 0), scaled, lambda b, _: [b.map("neg", x)])[0]

    loaded = ulna.load(free_model(scaled_if_positive, [(None,)]))
    assert [loaded.run(np.full(n, x, np.float32))[0][0] for n, x in [(7, 1), (33, -1), (9, 1)]] == [7, 1, 9]
    with pytest.raises(ulna.RunError, match=r"layer 'all'.*out of range"):
        loaded.run(np.ones(12, np.float32))


@pytest.mark.parametrize("sides", [(8, 7, 6), (7, 8, 9)])
@pytest.mark.parametrize("kind", ["MaxPool", "AveragePool"])
def test_pads_that_follow_the_extents_may_be_zero(kind, sides):
    text = f"""g (float[1,4,h,w] x) => (float[1,4,?,?] y) {{
        y = {kind}<kernel_shape=[2,2], strides=[2,2], ceil_mode=1>(x)
    }}"""
    source = written(text).model.SerializeToString()
    loaded, reference = ulna.load(source), ulna.load(source, backends=["CpuRef"])
    for side in sides:
        x = np.random.default_rng(side).standard_normal((1, 4, side, side), np.float32)
        np.testing.assert_allclose(loaded.run(x)[0], reference.run(x)[0], atol=1e-6)
    assert len(plans_of(loaded)) == 1


def test_a_custom_operator_needs_no_plan_for_each_shape():
    text = "g (float[n,c] x) => (float[?,?] y) { r = Relu(x) t = local.Twice(r) y = Neg(t) }"
    loaded = ulna.load(written(text).model.SerializeToString(), custom_ops={"Twice": lambda x: np.tile(x, (2, 1))})
    for shape in [(5, 3), (9, 4), (2, 7), (20, 20)]:
        x = np.random.default_rng(shape).standard_normal(shape, np.float32)
        np.testing.assert_array_equal(loaded.run(x)[0], -np.maximum(np.concatenate([x, x]), 0))
    assert len(plans_of(loaded)) == 2


POSITIONS = """g (int64[n] ids, float[p, 4] past) => (float[n, 4] y, float[t, 4] present) {
    words = Gather(table, ids)
    present = Concat <axis = 0> (past, words)
    first = Shape <end = 1> (past)
    end = Shape <end = 1> (present)
    start = Squeeze(first)
    stop = Squeeze(end)
    places = Range(start, stop, one)
    positions = Gather(table, places)
    y = Add(words, positions)
}"""


def test_a_sentence_longer_than_the_table_of_positions_is_the_inputs_fault(backend):
    loaded = ulna.load(written(POSITIONS, table=floats(8, 4), one=np.int64(1)).data, backends=[backend])
    ids, past = np.zeros(9, np.int64), floats(0, 4)
    for run in (loaded.run, loaded.run, loaded.profile, lambda *inputs: loaded.bind(*inputs).run()):
        with pytest.raises(ulna.InputError, match=r"\[9\].*'positions'.*index 8 is out of range for an axis of 8"):
            run(ids, past)
    with pytest.raises(ulna.RunError) as raised:
        loaded.run(ids[:8] + 8, past)
    assert not isinstance(raised.value, ulna.InputError)


def test_so_is_a_step_past_the_last_position(backend):
    data = written(POSITIONS, table=floats(40, 4), one=np.int64(1)).data
    loaded = ulna.load(data, backends=[backend], state={"past": "present"})
    for _ in range(40):
        loaded.run([3])
    with pytest.raises(ulna.InputError, match=r"index 40 is out of range.*reset"):
        loaded.run([3])
