"""The lowerings that skip or reorder work: each must take effect where it is right, and only there."""

import numpy as np
import pytest

from tests.cpu.harness import cpu
from tests.support.graphs import graph_of, random_array, tensor
from ulna.ops import ArgReduce, Conv, ScatterND, Softmax, Window, constant, evaluate

ONE_BY_ONE = Conv(Window((1, 1), (1, 1), (1, 1), ((0, 0), (0, 0))))


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape).astype(np.float32)


def checked(graph, inputs=None, **options):
    """The executable, once it has agreed with the reference, and its steps."""
    inputs = inputs or [random_array(x.type, np.random.default_rng(i)) for i, x in enumerate(graph.inputs)]
    executable = cpu(**options).compile(graph)
    outputs, steps = executable.profile(inputs)
    for results in (outputs, executable.run(inputs)):
        for got, want in zip(results, evaluate(graph, inputs), strict=True):
            np.testing.assert_allclose(got, want, rtol=1e-4, atol=1e-4)
    return executable, steps


@pytest.mark.parametrize(("faint", "bias", "gain", "left"), [(0, 1, 1, 8), (1e-30, 1, 1, 8), (1e-30, 0, 1e30, 32)])
def test_a_faint_filter_goes_only_if_its_bias_drowns_it(faint, bias, gain, left):
    first, second, biases = normal(32, 1, 1, 4), normal(16, 1, 1, 32), normal(32)
    first[8:] *= faint
    biases[8:] *= bias
    second[..., 8:] *= gain

    def build(b, x):
        hidden = b.clamp(b.apply(ONE_BY_ONE, x, constant(first), constant(biases)), 0)
        return b.apply(ONE_BY_ONE, hidden, constant(second), constant(normal(16)))

    _, steps = checked(graph_of(build, tensor([1, 5, 5, 4])))
    assert [step.macs for step in steps if step.macs] == [25 * left * 4, 25 * left * 16]  # and no unpruned fallback


@pytest.mark.parametrize("faint", [0, 1e-30])
@pytest.mark.parametrize("pixel", [1, 1e10, 1e31, np.inf, np.nan])
@pytest.mark.parametrize("woken", [0, 1], ids=["first", "second"])
def test_a_dead_filter_wakes_for_an_input_out_of_range(faint, pixel, woken):
    """The live filters all but ignore the channel that holds the pixel, so that the dead ones decide the result."""
    filters = [normal(32, 1, 1, 4), normal(32, 1, 1, 32), normal(16, 1, 1, 32)]
    for weights in filters[:2]:
        weights[8:] *= faint
        weights[:8, ..., 0] = 1e-32
    if woken:  # a live filter hands the pixel on
        filters[0][0, ..., 0] = 1

    def build(b, x):
        for weights, high in zip(filters, [np.inf if woken else 6, 6, np.inf], strict=True):
            x = b.clamp(b.apply(ONE_BY_ONE, x, constant(weights), constant(normal(len(weights)))), 0, high)
        return x

    x = normal(1, 5, 5, 4)
    x[0, 2, 2, 0] = pixel
    _, steps = checked(graph_of(build, tensor(x.shape)), [x])
    assert next(step.macs for step in steps if step.macs) == 25 * 8 * 4


@pytest.mark.parametrize("weight", [1, np.inf])
def test_a_zero_is_skipped_unless_its_weight_is_infinite(weight):
    weights = normal(40, 64)
    weights[0, 0] = weight
    graph = graph_of(lambda b, x: b.matmul(b.clamp(x, 0), constant(weights)), tensor([1, 40]))
    _, steps = checked(graph, [np.arange(-20, 20, dtype=np.float32)[None]])
    assert ("nonzeros" in [step.kernel for step in steps]) == (weight == 1)


@pytest.mark.parametrize("threads", [1, 2])
def test_a_large_batch_needs_the_arena_of_a_small_one(threads):
    def arena(batch, axes):
        def build(b, x):
            return b.sub(hidden := b.apply(ONE_BY_ONE, x, constant(normal(32, 1, 1, 4))), b.reduce("max", hidden, axes))

        return checked(graph_of(build, tensor([batch, 48, 48, 4])), threads=threads)[0].memory_use().arena_bytes

    assert arena(24, [1]) <= 1.01 * arena(2, [1])
    assert arena(24, [0]) >= 24 * 48 * 48 * 32 * 4


@pytest.mark.parametrize("threads", [1, 2])
def test_long_attention_never_holds_all_its_scores(threads):
    def attend(b, x):
        return b.matmul(b.apply(Softmax(2), b.matmul(x, b.transpose(x, [0, 2, 1]))), x)

    executable, steps = checked(graph_of(attend, tensor([2, 1200, 8])), threads=threads)
    assert executable.memory_use().arena_bytes < 2 * 1200 * 1200 * 4 / 5
    assert sum(step.macs for step in steps) == 2 * 2 * 1200 * 1200 * 8


@pytest.mark.parametrize("kind", ["max", "min"])
@pytest.mark.parametrize("length", [9, 64, 1001])
def test_a_search_finds_the_first_extreme_or_nan(kind, length):
    x = np.rint(normal(40, length))
    x[::2, -1] = x[::4, length // 3] = np.nan
    x[1], x[3] = np.inf, -np.inf
    checked(graph_of(lambda b, x: b.apply(ArgReduce(kind, 1), x), tensor(x.shape)), [x])


def test_a_scatter_works_in_place_but_spares_what_others_read():
    def shift_rows(b, old, x):
        new = b.map("abs", x)
        rows = constant(np.arange(1, 41)[:, None])
        return b.apply(ScatterND(), b.concat([old, new], 0), rows, new), b.add(new, 1)

    _, steps = checked(graph_of(shift_rows, tensor([3, 32]), tensor([40, 32])))
    assert len(steps) == 4  # `abs`, the copies of both parts, the scatter and the sum
