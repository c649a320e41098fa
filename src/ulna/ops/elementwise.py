"""Operations on each element by itself. Operands broadcast as in NumPy."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ulna.errors import ModelError, RunError
from ulna.ir import BOOL, Array, DType, Op, Permuted, Shape, Split, Storage, TensorType, is_float
from ulna.ops.checks import broadcast, real_storage, require
from ulna.records import record


class Function(NamedTuple):
    arity: int
    kinds: str
    """The element kinds it is defined on: `f`loat, `i`nteger, `b`oolean."""
    reference: Callable[..., Array]
    is_predicate: bool = False


def _erf(x: Array) -> Array:
    return np.vectorize(math.erf, otypes=[np.float64])(x)


def _refusing_zero(divide: Callable[[Array, Array], Array]) -> Callable[[Array, Array], Array]:
    def checked(x: Array, y: Array) -> Array:
        if y.dtype.kind in "iu" and x.size and not y.all():
            raise RunError("integer division by zero")
        return divide(x, y)

    return checked


def _divide(x: Array, y: Array) -> Array:
    """Integers divide toward zero."""
    return (x - np.fmod(x, y)) // y if x.dtype.kind in "iu" else x / y


def _floor_divide(x: Array, y: Array) -> Array:
    return x // y if x.dtype.kind in "iu" else np.floor(x.astype(np.float64) / y)


def _power(x: Array, y: Array) -> Array:
    """A negative power of an integer is truncated, as a quotient is."""
    if x.dtype.kind not in "iu":
        return np.power(x, y)
    return np.where(y < 0, np.where(np.abs(x) == 1, np.power(x, y & 1), 0), np.power(x, np.maximum(y, 0)))


def _gelu_tanh(x: Array) -> Array:
    return 0.5 * x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))


FUNCTIONS: dict[str, Function] = {
    "abs": Function(1, "fi", np.abs),
    "neg": Function(1, "fi", np.negative),
    "sign": Function(1, "fi", np.sign),
    "not": Function(1, "ib", np.invert),
    "floor": Function(1, "f", np.floor),
    "ceil": Function(1, "f", np.ceil),
    "round": Function(1, "f", np.rint),
    "sqrt": Function(1, "f", np.sqrt),
    "rsqrt": Function(1, "f", lambda x: 1 / np.sqrt(x)),
    "exp": Function(1, "f", np.exp),
    "log": Function(1, "f", np.log),
    "sin": Function(1, "f", np.sin),
    "cos": Function(1, "f", np.cos),
    "tanh": Function(1, "f", np.tanh),
    "erf": Function(1, "f", _erf),
    "sigmoid": Function(1, "f", lambda x: 1 / (1 + np.exp(-x))),
    "softplus": Function(1, "f", lambda x: np.logaddexp(x, 0)),
    "hard_swish": Function(1, "f", lambda x: x * np.clip(x + 3, 0, 6) / 6),
    "gelu": Function(1, "f", lambda x: 0.5 * x * (1 + _erf(x / math.sqrt(2)))),
    "gelu_tanh": Function(1, "f", _gelu_tanh),
    "add": Function(2, "fi", np.add),
    "sub": Function(2, "fi", np.subtract),
    "mul": Function(2, "fi", np.multiply),
    "div": Function(2, "fi", _refusing_zero(_divide)),
    "rem": Function(2, "fi", _refusing_zero(np.fmod)),
    "floor_div": Function(2, "fi", _refusing_zero(_floor_divide)),
    "floor_mod": Function(2, "fi", _refusing_zero(np.mod)),
    "pow": Function(2, "fi", _power),
    "atan2": Function(2, "f", np.arctan2),
    "max": Function(2, "fi", np.maximum),
    "min": Function(2, "fi", np.minimum),
    "prelu": Function(2, "fi", lambda x, slope: np.where(x < 0, x * slope, x)),
    "elu": Function(2, "f", lambda x, alpha: np.where(x < 0, alpha * np.expm1(x), x)),
    "and": Function(2, "ib", np.bitwise_and),
    "or": Function(2, "ib", np.bitwise_or),
    "xor": Function(2, "ib", np.bitwise_xor),
    "shift_left": Function(2, "i", np.left_shift),
    "shift_right": Function(2, "i", np.right_shift),
    "equal": Function(2, "fib", np.equal, is_predicate=True),
    "not_equal": Function(2, "fib", np.not_equal, is_predicate=True),
    "less": Function(2, "fi", np.less, is_predicate=True),
    "less_equal": Function(2, "fi", np.less_equal, is_predicate=True),
    "greater": Function(2, "fi", np.greater, is_predicate=True),
    "greater_equal": Function(2, "fi", np.greater_equal, is_predicate=True),
}


DIVISIONS = frozenset({"div", "rem", "floor_div", "floor_mod"})
"""The functions that stop the run if an integer divisor is 0."""


def _kind(dtype: DType) -> str:
    return "f" if is_float(dtype) else dtype.kind.replace("u", "i")


class Pointwise(Op, abstract=True):
    """An op whose result at each position depends only on its operands at that position."""

    def permuted(self, order: Shape, *operands: TensorType) -> Permuted | None:
        return Permuted(self, len(operands))

    def split(self, axis: int, extent: int, *operands: TensorType) -> Split | None:
        rank = max(x.rank for x in operands)

        def own_axis(x: TensorType) -> int | None:
            own = axis - (rank - x.rank)
            is_broadcast = own < 0 or x.shape[own] == 1
            return None if is_broadcast else own

        return Split(self, tuple(map(own_axis, operands)))


@record
class Map(Pointwise):
    """One of `FUNCTIONS`."""

    function: str

    @property
    def name(self) -> str:
        return self.function

    def infer(self, *operands: TensorType) -> TensorType:
        function, storage = FUNCTIONS[self.function], real_storage(*operands)
        if len(operands) != function.arity:
            raise ModelError(f"{self.function} takes {function.arity} operands, not {len(operands)}")
        if _kind(storage.dtype) not in function.kinds:
            raise ModelError(f"{self.function} is not defined on {storage.dtype}")
        shape = broadcast(*(operand.shape for operand in operands))
        return TensorType(shape, Storage(BOOL) if function.is_predicate else storage)

    def reference(self, *operands: Array) -> Array:
        return FUNCTIONS[self.function].reference(*operands)


@record
class Clamp(Pointwise):
    """`min(max(x, low), high)`: ReLU and its bounded kin. NaN stays NaN."""

    low: float = -math.inf
    high: float = math.inf

    def infer(self, *operands: TensorType) -> TensorType:
        (x,) = operands
        require(is_float(x.storage.real_dtype), "Clamp needs a floating-point or quantized operand")
        require(self.low <= self.high, f"the bounds {self.low} and {self.high} are out of order")
        return TensorType(x.shape, real_storage(x))

    def reference(self, *operands: Array) -> Array:
        return np.clip(operands[0], self.low, self.high)


@record
class Select(Pointwise):
    """`condition ? x : y`."""

    def infer(self, *operands: TensorType) -> TensorType:
        condition, x, y = operands
        require(condition.dtype == BOOL, "a condition must be boolean")
        return TensorType(broadcast(condition.shape, x.shape, y.shape), real_storage(x, y))

    def reference(self, *operands: Array) -> Array:
        condition, x, y = operands
        return np.where(condition, x, y)


@record
class Convert(Pointwise):
    """The same numbers in another storage: quantize, dequantize, requantize or cast.

    A float becomes a plain integer by truncating and saturating, with NaN as 0. Integers wrap.
    """

    storage: Storage

    def infer(self, *operands: TensorType) -> TensorType:
        (x,) = operands
        if x.dtype.kind == "c" and self.storage.dtype.kind not in "cb":
            raise ModelError(f"complex numbers can't be held as {self.storage.dtype}")
        return TensorType(x.shape, self.storage)

    def reference(self, *operands: Array) -> Array:
        (x,) = operands
        if self.storage.quantization and self.storage.dtype.itemsize >= 4:
            return x.astype(np.float64)  # a float32 quotient would skip levels
        if self.storage.quantization or self.storage.dtype.kind not in "iu" or not is_float(x.dtype):
            return x
        low, high = self.storage.bounds
        x = np.nan_to_num(x.astype(np.float64))
        inside = np.clip(x, low, np.nextafter(high + 1.0, 0)).astype(self.storage.dtype)
        return np.where(x >= high, self.storage.dtype.type(high), inside)


@record
class Reinterpret(Pointwise):
    """The same bits under another storage of equal width: attach or strip a quantization, or bit-cast."""

    storage: Storage
    on_stored = True

    def infer(self, *operands: TensorType) -> TensorType:
        (x,) = operands
        if x.dtype.itemsize != self.storage.dtype.itemsize or BOOL in (x.dtype, self.storage.dtype):
            raise ModelError(f"{x.dtype} can't be reinterpreted as {self.storage.dtype}")
        return TensorType(x.shape, self.storage)

    def reference(self, *operands: Array) -> Array:
        return operands[0].view(self.storage.dtype)
