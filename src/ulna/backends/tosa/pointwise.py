"""Element-wise ops: a table, 32-bit fixed point, or the operators for real numbers."""

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from ulna.backends.tosa.numbers import Operand, hold, in_8_bits, narrow, requantize, store
from ulna.backends.tosa.tensor import Tensor, constant, expect
from ulna.ir import BOOL, FLOAT32, INT8, INT32, UINT8, Node, TensorType, Value
from ulna.ops import Clamp, Map, evaluate_node


def _native(name: str) -> Callable[[Tensor], Tensor]:
    return lambda x: x.apply(name)


def _round(x: Tensor) -> Tensor:
    """Adding 2²³ leaves no room for a fraction, and addition rounds ties to even."""
    size = x.apply("ABS")
    rounded = (size + 2.0**23 - 2.0**23).where(size < 2.0**23, size)
    return (-rounded).where(x < 0, rounded)


def _power(x: Tensor, y: Tensor) -> Tensor:
    """POW is defined only for a finite exponent and a finite, positive base. EXP and LOG give the limits."""
    expect(x.dtype == FLOAT32, "TOSA has no integer power")
    one, base = x.like(1), x.apply("ABS")
    defined = (base > 0) & (base < math.inf) & (y.apply("ABS") < math.inf)
    limit = one.where(y.equals(0) | base.equals(1), (base.apply("LOG") * y).apply("EXP"))
    size = base.where(defined, 1).combine("POW", y.where(defined, 1)).where(defined, limit)
    even = ((y * 0.5).apply("FLOOR") * 2).equals(y)
    of_root = size.where(base.equals(math.inf), math.nan)
    of_negative_base = size.where(even, (-size).where(y.apply("FLOOR").equals(y), of_root))
    return of_negative_base.where(x < 0, size)


def _divide(x: Tensor, y: Tensor) -> Tensor:
    if x.dtype == FLOAT32:
        return x / y
    overflows = x.equals(-(2**31)) & y.equals(-1)
    return x / y.requiring(~(y.equals(0) | overflows), 1)


def _floor_divide(x: Tensor, y: Tensor) -> Tensor:
    expect(x.dtype != FLOAT32, "TOSA divides floats by a reciprocal, which is too inexact to take the floor of")
    quotient = _divide(x, y)
    remainder = x - quotient * y
    overshot = ~remainder.equals(0) & ((remainder ^ y) < 0)
    return (quotient - 1).where(overshot, quotient)


def _gelu_tanh(x: Tensor) -> Tensor:
    inner = (x + x * x * x * 0.044715) * math.sqrt(2 / math.pi)
    return x * 0.5 * (inner.apply("TANH") + 1)


_ORDERINGS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "equal": Tensor.equals,
    "not_equal": lambda x, y: ~x.equals(y),
    "less": operator.lt,
    "less_equal": lambda x, y: y >= x,
    "greater": operator.gt,
    "greater_equal": operator.ge,
}
_SCALE_FREE: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "add": operator.add,
    "sub": operator.sub,
    "max": Tensor.maximum,
    "min": Tensor.minimum,
    **_ORDERINGS,
}
"""The functions that work as well on multiples of a common unit as on real numbers."""
_NATIVE = ("abs", "ceil", "floor", "exp", "log", "rsqrt", "sin", "cos", "tanh", "erf", "sigmoid")
FORMULAS: dict[str, Callable[..., Tensor]] = {
    **{name: _native(name.upper()) for name in _NATIVE},
    **_SCALE_FREE,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "mul": operator.mul,
    "div": _divide,
    "floor_div": _floor_divide,
    "floor_mod": lambda x, y: x - _floor_divide(x, y) * y,
    "pow": _power,
    "neg": operator.neg,
    "not": operator.invert,
    "sign": lambda x: x.like(1).where(x > 0, x.like(-1).where(x < 0, x)),
    "round": _round,
    "sqrt": lambda x: x.apply("RSQRT").apply("RECIPROCAL"),
    "softplus": lambda x: x.maximum(0) + ((-x.apply("ABS")).apply("EXP") + 1).apply("LOG"),
    "hard_swish": lambda x: x * (x + 3).clamp(0, 6) * (1 / 6),
    "gelu": lambda x: x * 0.5 * ((x * math.sqrt(0.5)).apply("ERF") + 1),
    "gelu_tanh": _gelu_tanh,
    "prelu": lambda x, slope: (x * slope).where(x < 0, x),
    "elu": lambda x, alpha: ((x.apply("EXP") - 1) * alpha).where(x < 0, x),
}


def _table(node: Node, operands: Sequence[Operand]) -> Tensor | None:
    """A function of one 8-bit tensor, as the 256 results that the reference gives."""
    computed = {x.value: x for x in operands if x.computed}
    scalars = all(x.computed or x.value.type.size == 1 for x in operands)
    if len(computed) != 1 or not scalars or not in_8_bits(*computed, node.output):
        return None
    (source,) = computed.values()
    domain = np.arange(256, dtype=np.int32) + source.storage.bounds[0]
    arrays = [domain.astype(x.storage.dtype) if x.computed else x.value.data.ravel() for x in operands]
    (results,) = evaluate_node(replace(node, outputs=(Value(TensorType((256,), node.output.storage)),)), arrays)
    return source.held.apply("TABLE", constant(hold(results), INT8)).reshape(node.output.shape)


def _fixed_point(function: str, x: Operand, y: Operand, result: Value) -> Tensor | None:
    """A function of two 8-bit tensors, computed in int32."""
    if function in _SCALE_FREE and (function in _ORDERINGS or in_8_bits(result)):
        unit = max(x.scale, y.scale) / 2**20
        multiples = _SCALE_FREE[function](x.multiples_of(unit), y.multiples_of(unit))
        if function in _ORDERINGS:
            return store(multiples, result.storage)
        return narrow(multiples, unit, 2**29, result.storage)
    if function in ("mul", "prelu") and in_8_bits(result):
        multiples = x.multiples_of(x.scale)
        product = narrow(multiples * y.multiples_of(y.scale), x.scale * y.scale, 2**16, result.storage)
        if function == "mul":
            return product
        return product.where(multiples < 0, requantize(x.held, x.storage, result.storage))
    return None


def lower_map(node: Node, *operands: Operand) -> Tensor:
    assert isinstance(node.op, Map)
    function, result = node.op.function, node.output
    if table := _table(node, operands):
        return table
    if len(operands) == 2 and in_8_bits(*operands) and (y := _fixed_point(function, operands[0], operands[1], result)):
        return y
    expect(function in FORMULAS, f"TOSA has no operator for {function}")
    reals = [x.real for x in operands]
    if function in _ORDERINGS and reals[0].dtype == BOOL:
        reals = [x.cast(INT32) for x in reals]
    return store(FORMULAS[function](*reals), result.storage)


def lower_clamp(node: Node, x: Operand) -> Tensor:
    assert isinstance(node.op, Clamp)
    storage, bounds = node.output.storage, (node.op.low, node.op.high)
    if not in_8_bits(x, node.output):
        return store(x.real.clamp(*bounds), storage)
    y, (low, high) = x.converted(storage), hold(storage.encode(np.array(bounds)))
    return y if (low, high) == (-128, 127) else y.clamp(low, high)


def lower_select(node: Node, condition: Operand, x: Operand, y: Operand) -> Tensor:
    storage = node.output.storage
    return x.converted(storage).where(condition.held, y.converted(storage))


def lower_convert(node: Node, x: Operand) -> Tensor:
    return x.converted(node.output.storage)


def lower_reinterpret(node: Node, x: Operand) -> Tensor:
    dtypes = {x.storage.dtype, node.output.dtype}
    expect(len(dtypes) == 1 or dtypes == {INT8, UINT8}, "TOSA can't reinterpret bits as another type")
    return x.held if len(dtypes) == 1 else x.held ^ -128
