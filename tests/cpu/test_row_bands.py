"""Chains of layers that run a band of rows at a time give what they give layer by layer."""

import numpy as np
import pytest

from tests.cpu.guards import GuardedCpuAcc
from tests.cpu.harness import BOTH_ENDS, cpu
from tests.support.free_shapes import check_shapes, free_model
from tests.support.graphs import graph_of, random_array, tensor
from ulna.backends.contract import Options
from ulna.backends.cpu.passes import band_chain, row_bands, row_reach
from ulna.ir import Quantization
from ulna.ops import Conv, Pool, Resize, TransposedConv, Window, constant, evaluate, same_pads
from ulna.passes import simplify

LEVELS = tensor([], np.int8, 1 / 16, -7).storage


@pytest.fixture
def small_cache(monkeypatch):
    """So that small images run in bands."""
    monkeypatch.setattr(row_bands, "UNCACHED_BYTES", 1)
    monkeypatch.setattr(row_bands, "FREE_UNCACHED_BYTES", 1)
    monkeypatch.setattr(row_reach, "MANY_ROWS", 1)
    monkeypatch.setattr(band_chain, "BAND_BYTES", 24_000)
    monkeypatch.setattr(band_chain, "MAX_WASTE", 1)


class Layers:
    def __init__(self, b, rng, quantized):
        self.b, self.rng, self.quantized = b, rng, quantized

    def stored(self, x):
        return self.b.convert(x, LEVELS) if self.quantized else x

    def filtered(self, op, x, channels):
        shape = (channels, *op.window.size, x.shape[-1] // op.groups)
        weights, bias = self.rng.standard_normal(shape) / np.sqrt(np.prod(shape[1:])), self.rng.uniform(1, 2, channels)
        if not self.quantized:
            return self.b.apply(op, x, constant(weights, np.float32), constant(bias, np.float32))
        weights = constant(np.clip(np.round(weights * 64), -127, 127), np.int8, Quantization(1 / 64, 0))
        return self.b.apply(op, x, weights, constant(bias * 1024, np.int32, Quantization(1 / 1024, 0)), storage=LEVELS)

    def conv(self, x, channels, size=1, stride=1, dilation=1, groups=1, pads=None):
        spans, strides = ((size - 1) * dilation + 1,) * 2, (stride, stride)
        window = Window((size, size), strides, (dilation, dilation), pads or same_pads(x.shape[1:3], spans, strides))
        return self.filtered(Conv(window, groups), x, channels)

    def depthwise(self, x, size, **options):
        return self.conv(x, x.shape[-1], size, groups=x.shape[-1], **options)

    def inverted_residual(self, x, size=3, **options):
        y = self.conv(self.depthwise(self.conv(x, 3 * x.shape[-1]), size, **options), x.shape[-1])
        return y if options.get("stride") else self.stored(self.b.add(x, y))

    def separable_residual(self, x, sizes):
        """Two layers read `x`, and the sum may lag behind it by fewer rows than the first window does, or by more."""
        y = x
        for size in sizes:
            y = self.conv(self.depthwise(y, int(size)), x.shape[-1])
        return self.stored(self.b.add(x, y))

    def random_block(self, x):
        b, pick, channels = self.b, self.rng.choice, int(self.rng.choice([3, 8, 13, 16]))
        halves = Window((2, 2), (2, 2), (1, 1), ((0, 0), (0, 0)))
        doubled = (x.shape[0], 2 * x.shape[1], 2 * x.shape[2], x.shape[3])
        any_pads = tuple(map(tuple, self.rng.integers(0, 3, (2, 2)).tolist()))
        blocks = [
            lambda: self.inverted_residual(x, int(pick([2, 3, 5])), dilation=int(pick([1, 1, 2]))),
            lambda: self.separable_residual(x, pick([2, 3, 5], int(pick([1, 2])))),
            lambda: self.conv(self.depthwise(x, 3, pads=any_pads), channels),
            lambda: b.concat([self.depthwise(x, 5), self.conv(x, channels), x], 3),
            lambda: self.stored(b.mul(x, b.reduce("mean", x, [1, 2]))),
        ]
        if min(x.shape[1:3]) >= 12:
            blocks += [
                lambda: self.conv(x, channels, int(pick([1, 2, 3])), stride=int(pick([2, 3]))),
                lambda: self.stored(b.apply(Pool(str(pick(["max", "mean"])), halves), x)),
            ]
        if x.shape[1] < 60:
            blocks += [
                lambda: b.apply(Resize(doubled, "floor", "asymmetric"), x),
                lambda: self.filtered(TransposedConv(halves), x, channels),
            ]
        return blocks[self.rng.integers(len(blocks))]()


def random_chain(seed):
    rng, quantized = np.random.default_rng(seed), seed % 2

    def build(b, x):
        layers, results = Layers(b, rng, quantized), []
        x = layers.conv(x, 8, size=3 if seed % 4 > 1 else 1)
        for _ in range(4):
            results.append(x := layers.random_block(x))
        return layers.conv(x, 3), layers.conv(results[rng.integers(4)], 2, size=3)

    shape = [int(rng.choice([1, 1, 2])), int(rng.integers(30, 90)), int(rng.integers(12, 20)), 3]
    kind = tensor(shape, np.int8, 1 / 16, -7) if quantized else tensor(shape, np.float32)
    return simplify(graph_of(build, kind)), [random_array(kind, rng)]


def kernels(executable, inputs):
    return [step.kernel for step in executable.profile(inputs)[1]]


@pytest.mark.parametrize("seed", range(10))
def test_random_chains_give_the_same_results_on_any_number_of_threads(seed, request):
    graph, inputs = random_chain(seed)
    layer_by_layer = cpu(threads=1).compile(graph).run(inputs)
    request.getfixturevalue("small_cache")
    executable = cpu(threads=1).compile(graph)
    assert "nextpart" in kernels(executable, inputs)
    results = executable.run(inputs)
    for got, whole, wanted in zip(results, layer_by_layer, evaluate(graph, inputs), strict=True):
        if got.dtype == np.int8:
            np.testing.assert_array_equal(got, whole)
        else:
            np.testing.assert_allclose(got, wanted, atol=1e-5 * np.abs(wanted).max())
    for other in cpu(threads=3), GuardedCpuAcc(Options(threads=2)):
        assert [y.tobytes() for y in other.compile(graph).run(inputs)] == [y.tobytes() for y in results]


@pytest.mark.parametrize("target", BOTH_ENDS)
def test_a_large_image_runs_in_bands_with_the_same_bits_in_less_memory(target, monkeypatch):
    def build(b, x):
        layers = Layers(b, np.random.default_rng(0), quantized=True)
        return layers.inverted_residual(layers.inverted_residual(x), stride=2)

    kind = tensor([1, 301, 150, 16], np.int8, 1 / 16, -7)
    graph, inputs = simplify(graph_of(build, kind)), [random_array(kind, np.random.default_rng(1))]
    banded = cpu(target, threads=1).compile(graph)
    monkeypatch.setattr(row_bands, "UNCACHED_BYTES", 2**40)
    whole = cpu(target, threads=1).compile(graph)
    assert "nextpart" not in kernels(whole, inputs)
    np.testing.assert_array_equal(banded.run(inputs)[0], whole.run(inputs)[0])
    assert banded.memory_use().arena_bytes < 0.6 * whole.memory_use().arena_bytes


@pytest.mark.parametrize("threads", [1, 2])
def test_one_plan_runs_any_large_image_in_bands(threads, small_cache):
    def build(b, x):
        layers = Layers(b, np.random.default_rng(0), quantized=False)
        x = layers.inverted_residual(layers.conv(x, 8, 3, stride=2, pads=((1, 1), (1, 1))))
        doubled = b.apply(Resize((1, 2 * x.shape[1], 2 * x.shape[2], 8), "floor", "asymmetric"), x)
        return layers.conv(doubled, 2)

    shapes = [[(1, *sides, 3)] for sides in [(60, 12), (61, 17), (64, 33), (97, 12), (83, 50), (130, 31)]]
    loaded = check_shapes(free_model(build, [(1, None, None, 3)]), shapes, most_plans=1, threads=threads)
    assert "nextpart" in [step.kernel for step in loaded.profile(np.zeros(shapes[0][0], np.float32)).steps]
