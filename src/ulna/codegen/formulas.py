"""Every pointwise function, written once for both code emitters, and the emitting of an expression's terms."""

from __future__ import annotations

import operator
from collections.abc import Callable, Container, Sequence
from enum import IntEnum
from typing import Any

from ulna.codegen import powers, sines, transcendentals
from ulna.codegen.scalar import S, Scalar
from ulna.codegen.terms import Expression, Term
from ulna.ir import FLOAT64, INT32, DType
from ulna.ops.indexing import OUT_OF_RANGE


class Fault(IntEnum):
    """Why a kernel stopped the run."""

    INDEX = 1
    DIVISION = 2
    ITERATIONS = 3
    ENTROPY = 4

    @property
    def problem(self) -> str:
        return {
            Fault.INDEX: OUT_OF_RANGE,
            Fault.DIVISION: "integer division by zero",
            Fault.ITERATIONS: "the loop is still running",
            Fault.ENTROPY: "the system gave no seed for random numbers",
        }[self]


def _float32(formula: Callable[[S], S], name: str) -> Callable[[S], S]:
    """`formula`, with the C library's function in its place for float64."""
    return lambda x: x.library(name) if x.dtype == FLOAT64 else formula(x)


def _in_float64(name: str) -> Callable[..., Any]:
    """C libraries agree on a float64 result to far more than float32's precision."""
    return lambda x, *others: x.cast(FLOAT64).library(name, *(y.cast(FLOAT64) for y in others)).cast(x.dtype)


def _is_float(x: Scalar) -> bool:
    return x.dtype.kind == "f"


def _divisor(y: S) -> S:
    """`y`, checked, with 1 for -1: the least integer over -1 would trap."""
    (~y.equals(0)).require(Fault.DIVISION)
    return y if y.dtype.kind == "u" else y.equals(-1).select(y.constant(1), y)


def _divide(x: S, y: S) -> S:
    if _is_float(x):
        return x / y
    quotient = x / _divisor(y)
    return quotient if y.dtype.kind == "u" else y.equals(-1).select(-x, quotient)


def _remainder(x: S, y: S) -> S:
    return x.library("fmod", y) if _is_float(x) else x % _divisor(y)


def _truncated_upward(remainder: S, y: S) -> S:
    """Whether the quotient was negative and inexact, so that truncating it differs from taking its floor."""
    return ~remainder.equals(0) & ((remainder < 0) ^ (y < 0))


def _floor_divide(x: S, y: S) -> S:
    if _is_float(x) and x.has_float64:
        return (x.cast(FLOAT64) / y.cast(FLOAT64)).floor().cast(x.dtype)
    if _is_float(x):
        # A quotient that was rounded up to a whole number leaves nearly all of the divisor as its remainder.
        quotient = x / y
        whole, is_short = quotient.floor(), _floor_remainder(x, y).abs() > y.abs() * 0.5
        return (whole.equals(quotient) & is_short & (whole.abs() <= 2**24)).select(whole - 1, whole)
    return _divide(x, y) - _truncated_upward(_remainder(x, y), y).cast(x.dtype)


def _floor_remainder(x: S, y: S) -> S:
    remainder = _remainder(x, y)
    return _truncated_upward(remainder, y).select(remainder + y, remainder)


def _power(x: S, y: S) -> S:
    if _is_float(x):
        return powers.power(x, y)
    result, square = x.constant(1), x
    for bit in range(8 * x.dtype.itemsize):
        is_clear = ((y >> bit) & 1).equals(0)
        result = is_clear.select(result, result * square)
        square = square * square
    is_fraction = (y < 0) & ~x.abs().equals(1)
    return is_fraction.select(x.constant(0), result)


def _shift(shift: Callable[[S, S], S], keeps_sign: bool) -> Callable[[S, S], S]:
    def shifted(x: S, count: S) -> S:
        last = 8 * x.dtype.itemsize - 1
        everything = x >> last if keeps_sign and x.dtype.kind == "i" else x.constant(0)
        return ((count < 0) | (count > last)).select(everything, shift(x, count & last))

    return shifted


def _extreme(bound: Callable[[S, S], S]) -> Callable[[S, S], S]:
    """`at_least` or `at_most`, for a bound that may be NaN."""
    return lambda x, y: y.equals(y).select(bound(x, y), y) if _is_float(x) else bound(x, y)


FORMULAS: dict[str, Callable[..., Any]] = {
    "abs": lambda x: x.abs(),
    "neg": operator.neg,
    "sign": lambda x: (x > 0).select(x.constant(1), (x < 0).select(-x.constant(1), x)),
    "not": operator.invert,
    "floor": lambda x: x.floor(),
    "ceil": lambda x: -(-x).floor(),
    "round": lambda x: x.rounded(),
    "sqrt": lambda x: x.sqrt(),
    "rsqrt": lambda x: x.constant(1) / x.sqrt(),
    "exp": _float32(transcendentals.exp, "exp"),
    "exp_of_negative": _float32(transcendentals.exp_of_negative, "exp"),
    "log": _float32(transcendentals.log, "log"),
    "sin": sines.sin,
    "cos": sines.cos,
    "tanh": _float32(transcendentals.tanh, "tanh"),
    "erf": _float32(transcendentals.erf, "erf"),
    "sigmoid": transcendentals.sigmoid,
    "swish": transcendentals.swish,
    "softplus": transcendentals.softplus,
    "hard_swish": lambda x: x * (x * (1 / 6) + 0.5).at_least(0).at_most(1),
    "gelu": transcendentals.gelu,
    "gelu_tanh": transcendentals.gelu_tanh,
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": _divide,
    "rem": _remainder,
    "floor_div": _floor_divide,
    "floor_mod": _floor_remainder,
    "pow": _power,
    "atan2": _in_float64("atan2"),
    "max": _extreme(lambda x, y: x.at_least(y)),
    "min": _extreme(lambda x, y: x.at_most(y)),
    "prelu": lambda x, slope: (x < 0).select(x * slope, x),
    "elu": transcendentals.elu,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "shift_left": _shift(operator.lshift, keeps_sign=False),
    "shift_right": _shift(operator.rshift, keeps_sign=True),
    "unchecked_shift_left": operator.lshift,
    "unchecked_shift_right": operator.rshift,
    "sign_mask": lambda x: x >> (8 * x.dtype.itemsize - 1),
    "by_sign": lambda x, if_negative, otherwise: (x < 0).select(if_negative, otherwise),
    "equal": lambda x, y: x.equals(y),
    "not_equal": lambda x, y: ~x.equals(y),
    "less": operator.lt,
    "less_equal": operator.le,
    "greater": operator.gt,
    "greater_equal": operator.ge,
    "select": lambda condition, x, y: condition.select(x, y),
    "at_least": lambda x, bound: x.at_least(bound),
    "at_most": lambda x, bound: x.at_most(bound),
    "clamped": lambda x, low, high: x.clamped(low, high),
}


_POLYNOMIALS = {"exp", "exp_of_negative", "log", "tanh", "erf"}
_POLYNOMIALS |= {"sigmoid", "swish", "softplus", "gelu", "gelu_tanh", "elu"}
_ONE_LANE_AT_A_TIME = {"atan2", "rem", "floor_div", "floor_mod"}
_CYCLES = dict.fromkeys(_ONE_LANE_AT_A_TIME, 100) | dict.fromkeys(_POLYNOMIALS, 10)
_CYCLES |= {"pow": 40, "sin": 40, "cos": 40, "div": 3, "lookup": 3, "multiply_high": 2, "multiply_doubling": 2}
_PLAIN_CYCLES = 0.4


def vector_cycles(expression: Expression) -> float:
    """A guess at the cycles that one register's worth of the expression takes."""
    return sum(_CYCLES.get(term.op, _PLAIN_CYCLES) for term in expression if term.op != "parameter")


def is_slow(expression: Expression) -> bool:
    """Whether it has long chains of dependent instructions, which several registers at once would overlap."""
    return any(term.op in _POLYNOMIALS or term.op == "lookup" for term in expression)


def _quantize(dtype: DType, level: S, zero: S, low: S, high: S) -> S:
    whole = level.rounded().cast(INT32) if _is_float(level) else level
    return (whole + zero).at_least(low).at_most(high).cast(dtype)


def emit_term(term: Term, args: Sequence[S]) -> S | None:
    """The code for `term`, or `None` if it is the kernel's to supply."""
    match term.op:
        case "cast":
            return args[0].cast(term.dtype)
        case "bitcast":
            return args[0].bitcast(term.dtype)
        case "quantize":
            return _quantize(term.dtype, *args)
    return FORMULAS[term.op](*args) if term.op in FORMULAS else None


def emit(expression: Expression, supply: Callable[[Term, Sequence[S]], S]) -> S:
    """The code for the expression's result. `supply` gives inputs, loads and parameters."""
    return emit_terms(expression, [len(expression) - 1], supply)[0]


def emit_terms(
    expression: Expression, wanted: Sequence[int], supply: Callable[[Term, Sequence[S]], S], own: Container[str] = ()
) -> list[S]:
    """The code for some terms, and for none that they don't depend on. `supply` also does the ops in `own`."""
    needed = set(wanted)
    for position in reversed(range(len(expression))):
        if position in needed:
            needed.update(expression[position].args)
    emitted: dict[int, S] = {}
    for position in sorted(needed):
        term = expression[position]
        args = [emitted[arg] for arg in term.args]
        result = None if term.op in own else emit_term(term, args)
        emitted[position] = supply(term, args) if result is None else result
    return [emitted[position] for position in wanted]
