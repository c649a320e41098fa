"""A few seconds of the sweep, and the shapes with which it has found faults."""

import numpy as np
import pytest

from tests.cpu.cases import Case, Dice
from tests.cpu.harness import BOTH_ENDS, cpu, run
from tests.cpu.sweep.families import LAYER_STYLES
from tests.support.free_shapes import check_shapes, free_model
from tests.support.fuzzing import outcomes
from tests.support.graphs import graph_of, random_array
from ulna.ir import Quantization
from ulna.ops import Conv, TransposedConv, Window, constant, evaluate


@pytest.mark.slow
@pytest.mark.parametrize("first", [0, 15, 30])
def test_the_sweep_finds_no_fault(first):
    """In a process of its own, with a limit on each graph's time, since LLVM can crash or loop for ever."""
    tally = outcomes("tests.cpu.sweep", first, 15)
    assert tally["graphs"] >= 15 and tally["cases"] > 5 * tally["graphs"]


@pytest.mark.parametrize("seed", range(5))
def test_one_set_of_weights_serves_many_shapes(seed):
    """Plans for other sizes, and layers with the same weights, share what is packed only where they may."""
    dice = Dice(seed, LAYER_STYLES[seed % len(LAYER_STYLES)])
    backend, plans = cpu(threads=dice.between(1, 3)), []
    outputs, size, depth = dice.pick(3, 8, 20, 40, 72), dice.pick(1, 1, 2, 3, 3), dice.pick(1, 1, 3, 16, 36, 64)
    weights = dice.weights((outputs, size, size, depth), 0, dice.tensor(()), size * size * depth)
    for _ in range(6):
        groups, stride = dice.pick(1, 1, outputs if depth == 1 else 2 - outputs % 2), dice.pick(1, 1, 2)
        window = Window((size, size), (stride,) * 2, (dice.pick(1, 1, 2),) * 2, ((size - 1, dice.pick(0, 2)),) * 2)
        x = dice.tensor((dice.pick(1, 1, 3), dice.pick(3, 4, 11, 30), dice.pick(3, 4, 11, 30), groups * depth))
        graph = dice.layer(dice.pick(Conv, Conv, Conv, TransposedConv)(window, groups), x, *weights)
        inputs = [random_array(value.type, dice.rng) for value in graph.inputs]
        plans.append(backend.compile(graph))
        Case(graph, inputs, evaluate(graph, inputs), dice.quantized).check(plans[-1].run(inputs))
    backend.close()


def test_a_product_of_nothing_is_its_bias_with_a_scale_for_each_channel():
    weights = constant(np.ones((2, 3, 4), np.int8), quantization=Quantization([0.5, 0.25], 0, 0))
    bias = constant(np.int32([-7, 900]), quantization=weights.quantization)
    op = Conv(Window((3,), (1,), (1,), ((1, 2),)))
    source = free_model(
        lambda b, x: b.apply(op, b.reinterpret(x, Quantization(1.0)), weights, bias), [(None, None, 4)], np.int8
    )
    check_shapes(source, [[(batch, 0, 4)] for batch in (2, 3)], most_plans=1)


@pytest.mark.parametrize("target", BOTH_ENDS)
@pytest.mark.parametrize("channels", [4, 12, 66])
def test_an_epilogues_columns_may_have_elements_of_any_size(channels, target):
    """A column of bytes leaves the next one's 8-byte elements at no multiple of their size."""
    dice = Dice(0, "float32")
    x, offsets = dice.tensor((26, 40)), dice.rng.standard_normal(channels)
    weights, flags = dice.weights((40, channels), 1, x, 40), constant(np.arange(channels) % 3 > 0)
    graph = graph_of(lambda b, x: b.add(b.cast(b.select(flags, b.matmul(x, *weights), 0), np.float64), offsets), x)
    inputs = [random_array(x, dice.rng)]
    np.testing.assert_allclose(run(graph, inputs, target)[0], evaluate(graph, inputs)[0], atol=1e-5)
