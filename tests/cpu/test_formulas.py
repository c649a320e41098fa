"""Every pointwise function and cast against NumPy, over each type's whole range and its special values."""

from itertools import product

import numpy as np
import pytest
from ml_dtypes import bfloat16, finfo

from tests.cpu.harness import BOTH_ENDS, EVERYTHING
from tests.cpu.objects import CROSS_TARGETS, run_anywhere
from tests.support.graphs import graph_of, random_array, tensor
from ulna.ir import is_float
from ulna.ops import FUNCTIONS, evaluate

HALVES = [np.dtype(np.float16), np.dtype(bfloat16)]
FLOATS = [*HALVES, np.dtype(np.float32), np.dtype(np.float64)]
INTEGERS = [np.dtype(f"{sign}int{bits}") for sign in ("", "u") for bits in (8, 16, 32, 64)]
DTYPES = [*FLOATS, *INTEGERS, np.dtype(bool)]
DIVISIONS = {"div", "rem", "floor_div", "floor_mod"}

ULPS = dict.fromkeys(["rsqrt", "sin", "cos", "pow", "atan2"], 2)
ULPS |= dict.fromkeys(["exp", "log", "tanh", "erf", "softplus", "elu", "sigmoid", "gelu", "gelu_tanh", "hard_swish"], 4)
"""Units in the last place. Other functions are exact, down to the sign of zero."""
ABSOLUTE = dict.fromkeys(["sigmoid", "gelu", "gelu_tanh", "hard_swish"], 2.5)
"""What these may be out by as well, in units of the last place of 1."""
EITHER_ZERO = {"sign", "max", "min", "floor_mod"}

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


@pytest.fixture(params=dict.fromkeys(BOTH_ENDS + CROSS_TARGETS[:1] * EVERYTHING))  # not Armv7, which has no subnormals
def run(request, tmp_path):
    return lambda graph, inputs: run_anywhere(tmp_path, request.param, [(graph, inputs)])[0]


def special(dtype):
    if dtype.kind == "b":
        return np.array([False, True])
    if is_float(dtype):
        info = finfo(dtype)
        edges = np.array([info.smallest_subnormal, info.smallest_normal, info.max], np.float64)
        magnitudes = np.array([0, 0.5, 1, 1.5, 2, 2.5, 3, 88.7, 103, 2**23 - 0.5, 2**31, 2**63, np.inf, np.nan, *edges])
        return np.concatenate([magnitudes, -magnitudes]).astype(dtype)
    info = np.iinfo(dtype)
    numbers = [info.min, info.min + 1, -3, -2, -1, 0, 1, 2, 3, info.bits - 1, info.bits, info.max - 1, info.max]
    return np.array([n for n in numbers if n >= info.min], dtype)


def varied(dtype, rng, count):
    """Any bits at all, then numbers of ordinary sizes."""
    if dtype.kind == "b":
        return random_array(tensor([2 * count], dtype), rng)
    ordinary = rng.standard_normal(count) * 10 ** rng.uniform(-2, 2, count)
    ordinary = ordinary.astype(dtype) if is_float(dtype) else ordinary.astype(np.int64).astype(dtype)
    return np.concatenate([np.frombuffer(rng.bytes(count * dtype.itemsize), dtype), ordinary])


def operands(dtype, arity):
    rng = np.random.default_rng(0)
    if arity == 1 and dtype.itemsize == 2:
        return [np.arange(2**16, dtype=np.uint16).view(dtype)]
    grids = np.meshgrid(*[special(dtype)] * arity)
    return [np.concatenate([grid.ravel(), varied(dtype, rng, 20_000 // arity)]) for grid in grids]


def assert_near(inputs, got, want, allowed=0, either_zero=False):
    right = got == want
    if is_float(got.dtype):
        got, want = got.astype(np.float64), want.astype(np.float64)
        right &= either_zero or np.signbit(got) == np.signbit(want)
        right |= np.isnan(got) & np.isnan(want) | np.isfinite(want) & (np.abs(got - want) < allowed)
    wrong = np.flatnonzero(~right)
    assert not wrong.size, [(*(x[i].item() for x in inputs), got[i].item(), want[i].item()) for i in wrong[:4]]


def kind(dtype):
    return "f" if is_float(dtype) else dtype.kind.replace("u", "i")


@pytest.mark.parametrize(
    ("name", "dtype"), [(n, d) for n, d in product(FUNCTIONS, DTYPES) if kind(d) in FUNCTIONS[n].kinds], ids=str
)
def test_function(name, dtype, run):
    function = FUNCTIONS[name]
    inputs = operands(dtype, function.arity)
    if name in DIVISIONS and not is_float(dtype):
        inputs[1][inputs[1] == 0] = 7
    graph = graph_of(lambda b, *xs: b.map(name, *xs), *(tensor(x.shape, dtype) for x in inputs))
    (got,) = run(graph, inputs)
    if name not in ULPS or not is_float(dtype):
        assert_near(inputs, got, *evaluate(graph, inputs), either_zero=name in EITHER_ZERO)
        return
    want, info = function.reference(*(x.astype(np.float64) for x in inputs)).astype(dtype), finfo(dtype)
    if name == "hard_swish":  # the reference overflows on the way
        want = np.where(inputs[0] > 3, inputs[0], want)
    if name == "gelu" and dtype != np.float64:  # the limit, where the reference has infinity times zero
        want[inputs[0] == -np.inf] = 0
    last_place = np.abs(want.astype(np.float64)) * float(info.eps) + float(info.smallest_subnormal)
    allowed = (1.01 if dtype in HALVES else ULPS[name]) * last_place
    allowed += ABSOLUTE.get(name, 0) * np.finfo(np.result_type(dtype, np.float32)).eps
    assert_near(inputs, got, want, allowed)


def test_powers_that_a_float_can_hold_are_exact(run):
    x, y = (grid.ravel() for grid in np.meshgrid(np.float32([-7, -2, 0.25, 3, 9, 10]), np.float32([0, 1, 2, 3, 7])))
    (got,) = run(graph_of(lambda b, x, y: b.map("pow", x, y), tensor(x.shape), tensor(y.shape)), [x, y])
    assert_near([x, y], got, (x.astype(np.float64) ** y).astype(np.float32))


def test_swish(run):
    (x,) = operands(np.dtype(np.float32), 1)
    (got,) = run(graph_of(lambda b, x: b.mul(x, b.map("sigmoid", x)), tensor(x.shape)), [x])
    want = (x / (1 + np.exp(-x.astype(np.float64)))).astype(np.float32)
    assert_near([x], got, want, (4 * np.abs(want) + ABSOLUTE["sigmoid"]) * np.finfo(np.float32).eps)


@pytest.mark.parametrize("source", DTYPES, ids=str)
def test_casts(source, run):
    (x,) = operands(source, 1)
    graph = graph_of(lambda b, x: [b.cast(x, dtype) for dtype in DTYPES], tensor(x.shape, source))
    for got, want in zip(run(graph, [x]), evaluate(graph, [x]), strict=True):
        assert_near([x], got, want)


@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_rounding_to_a_half_at_and_beside_every_tie(dtype, run):
    halves = np.arange(2**16, dtype=np.uint16).view(dtype).astype(np.float64)
    ties = ((halves[:-1] + halves[1:]) / 2).astype(np.float32)
    x = np.concatenate([np.nextafter(ties, -np.inf), ties, np.nextafter(ties, np.inf), np.float32([65519.996, 65520])])
    assert_near([x], *run(graph_of(lambda b, x: b.cast(x, dtype), tensor(x.shape)), [x]), x.astype(dtype))


@pytest.mark.parametrize("bounds", [(0, np.inf), (-np.inf, 1), (0, 6), (np.inf, np.inf), (-np.inf, -np.inf)], ids=str)
def test_clamp_and_select(bounds, run):
    (x,) = operands(np.dtype(np.float32), 1)
    graph = graph_of(lambda b, x: b.select(b.map("equal", x, 2), 7, b.clamp(x, *bounds)), tensor(x.shape))
    assert_near([x], *run(graph, [x]), np.where(x == 2, 7, np.clip(x, *bounds)), either_zero=True)


@pytest.mark.parametrize("name", ["sin", "cos"])
def test_sines_are_accurate_next_to_their_zeros(name, run):
    hardest = [16367173 * 2.0**72, 10741887 * 2.0**11]  # the first is the float32 nearest to any multiple of π/2
    x = np.float32([*hardest, *np.multiply(hardest, 2), *np.arange(1, 20_000) * np.pi / 2])
    (got,) = run(graph_of(lambda b, x: b.map(name, x), tensor(x.shape)), [x])
    np.testing.assert_array_max_ulp(got, FUNCTIONS[name].reference(x.astype(np.float64)).astype(np.float32), 1)
