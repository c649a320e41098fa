"""The attention kernel, against the op's float64 reference and against its spelled-out form on CpuRef."""

import itertools

import numpy as np
import pytest

from tests.cpu.guards import Guarded
from tests.cpu.harness import BOTH_ENDS, cpu
from tests.support.free_shapes import check_shapes, free_model
from tests.support.graphs import graph_of, tensor
from ulna.backends.cpu import plan
from ulna.ops import constant, evaluate
from ulna.ops.compose.attention import Mask, attention
from ulna.passes import simplify

LOWEST = float(np.finfo(np.float32).min)


def operands(rows, count, depth=16, batch=1, seed=0):
    rng = np.random.default_rng(seed)
    shapes = (batch, 4, rows, depth), (batch, 2, count, depth), (batch, 2, count, depth)
    return [rng.standard_normal(shape, np.float32) for shape in shapes]


def graph_for(function, arrays):
    return graph_of(function, *(tensor(x.shape, x.dtype) for x in arrays))


def checked(function, *cases, target=None):
    """The last case's result."""
    graph = graph_for(function, cases[0])
    executable, spelled_out = Guarded(cpu(target), graph), simplify(graph)
    for arrays in cases:
        (result,) = executable.run(arrays)
        for oracle in (graph, spelled_out):
            np.testing.assert_allclose(result, evaluate(oracle, arrays)[0], rtol=2e-6, atol=2e-6)
    return result


def band(rows, count, width=70):
    """Whether each query sees each key, in a sliding window that ends at the last key."""
    distance = np.arange(count - rows, count)[:, None] - np.arange(count)
    return (distance >= 0) & (distance < width)


HIDING = {
    "minus infinity": lambda b, sees: {"masks": [Mask(b.select(sees, b.scalar(0, np.float32), -np.inf))]},
    "lowest float": lambda b, sees: {"masks": [Mask(b.select(sees, b.scalar(0, np.float32), LOWEST))]},
    "boolean": lambda b, sees: {"masks": [Mask(sees, LOWEST)]},
    "nan as zero": lambda b, sees: {"masks": [Mask(sees, -np.inf)], "zeroed_rows": "nan"},
    "hidden as zero": lambda b, sees: {"masks": [Mask(sees, -np.inf)], "zeroed_rows": "hidden"},
    "causal": lambda b, sees: {"starts": b.scalar(sees.shape[1] - sees.shape[0], np.int32), "window": 70},
}


@pytest.mark.parametrize("hiding", HIDING)
@pytest.mark.parametrize("rows", [1, 80])
def test_hidden_keys_matter_just_as_they_do_when_spelled_out(hiding, rows):
    def attend(b, queries, keys, values, sees):
        return attention(b, queries, keys, values, scale=0.25, **HIDING[hiding](b, sees))

    def variants():
        yield [*operands(rows, 200), band(rows, 200)]
        for position, place, number in itertools.product(range(3), (0, -1), (np.nan, np.inf)):
            arrays = [*operands(rows, 200), band(rows, 200)]
            arrays[position][0, 1, place, 3] = number
            yield arrays
        blind = band(rows, 200)
        blind[:: rows // 2 + 1] = False
        yield [*operands(rows, 200), blind]

    checked(attend, *variants())


def test_a_huge_score_makes_up_for_a_finite_mask():
    queries, keys, values = operands(20, 200)
    queries[..., 0], keys[..., 0], keys[:, :, -1, 0] = 1e19, 0, 3e19
    mask = np.where(np.arange(200) < 50, 0, -1e38).astype(np.float32)
    y = checked(lambda b, *xs: attention(b, *xs[:3], scale=1, masks=[Mask(xs[3])]), [queries, keys, values, mask])
    np.testing.assert_array_equal(y[0, 0, 0], values[0, 0, -1])


@pytest.mark.parametrize("target", BOTH_ENDS)
@pytest.mark.parametrize(("rows", "window"), [(1, 0), (3, 9), (40, 0), (40, 9)])
def test_nothing_past_the_length_is_read(target, rows, window):
    queries, keys, values = operands(rows, 140, batch=4)
    lengths = np.int32([0, 65, 140, 1000])
    for item, length in enumerate(lengths):
        keys[item, :, length:] = values[item, :, length:] = np.nan

    def attend(b, queries, keys, values, lengths):
        starts = b.sub(b.clamp(lengths, 0, 140), rows)
        return attention(b, queries, keys, values, scale=0.25, lengths=lengths, starts=starts, window=window)

    assert np.isfinite(checked(attend, [queries, keys, values, lengths], target=target)).all()


@pytest.mark.parametrize("rows", [1, 3, 117])
def test_the_bits_are_the_same_on_any_number_of_threads(rows, monkeypatch):
    monkeypatch.setattr(plan, "MIN_THREADED_NANOSECONDS", 0)
    arrays = [*operands(rows, 260, batch=3), band(rows, 260)]

    def attend(b, queries, keys, values, sees):
        return attention(b, queries, keys, values, scale=0.25, **HIDING["lowest float"](b, sees))

    graph = graph_for(attend, arrays)
    assert len({cpu(threads=threads).compile(graph).run(arrays)[0].tobytes() for threads in (1, 2, 3, 5)}) == 1


@pytest.mark.parametrize("rows", [1, 20])
def test_long_sums_stay_accurate(rows):
    queries, keys, values = operands(rows, 20_000)
    arrays = [queries, keys, values + 10]
    graph = graph_for(lambda b, *xs: attention(b, *xs, scale=0.01), arrays)
    np.testing.assert_allclose(cpu().compile(graph).run(arrays)[0], evaluate(graph, arrays)[0], rtol=1.5e-6)


def test_one_plan_serves_all_lengths():
    def attend(b, queries, keys):
        starts = b.scalar(keys.shape[2] - queries.shape[2], np.int32)
        return attention(b, queries, keys, keys, scale=0.25, starts=starts, zeroed_rows="hidden")

    lengths = itertools.product((1, 2, 6, 7, 16, 17, 65, 97), (2, 15, 16, 31, 32, 64, 65, 130))
    shapes = [[(1, 4, rows, 24), (1, 2, count, 24)] for rows, count in lengths]
    check_shapes(free_model(attend, [(1, 4, None, 24), (1, 2, None, 24)]), shapes, most_plans=2)


def test_attention_with_a_window_folds_where_its_operands_are_constants():
    queries, keys, values = operands(3, 3)

    def attend(b, x):
        constants = map(constant, (queries, keys, values))
        return b.add(x, attention(b, *constants, scale=0.25, starts=constant(0), window=1))

    np.testing.assert_allclose(checked(attend, [np.zeros_like(queries)]), values.repeat(2, axis=1))
