"""Pointwise nodes as one expression over scalars, with all of quantization's arithmetic written out.

CpuAcc and GpuAcc both run the pointwise ops that follow a product or a reduction on its result in registers. This
module decides that arithmetic once, so that all their kernels round alike.

An `Expression` holds structure only, so that it can be part of a kernel's cache key. The numbers go to the kernel as
parameters. Each node's arithmetic depends only on that node, so grouping never changes a result.

The builder keeps each tensor's element as a `Number`, and emits nothing until it must. Scales then merge into one
factor, and a clamp into the saturation. A *level* is a quantized value less its zero point: a count of its scale.
An int8 convolution with a ReLU6 comes to four terms, besides the parameters:

    the accumulator      Number(input, scale=input_scale * weight_scale)
    rounded into int8    Number(mul(cast(input), factor), scale=output_scale, pending=(-128 - zero, 127 - zero))
    after ReLU6          the same, with pending=(0, 6 / output_scale)
    stored               quantize(mul(cast(input), factor), zero, low, high)
"""

import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ulna.codegen import fixed_point
from ulna.codegen.terms import MAGIC_BIAS, MAGIC_BIAS_BITS, Expression, Narrowing, Term
from ulna.extents import Deferred, Extent, deferred
from ulna.ir import BOOL, FLOAT32, FLOAT64, INT32, INT64, Array, DType, Node, Op, Storage, Value, is_float
from ulna.ops import FUNCTIONS, Clamp, Convert, Map, Reinterpret, Select, constant
from ulna.ops.composite import Formula
from ulna.ops.requantize import Lookup, Requantize
from ulna.records import record

INT16 = np.dtype(np.int16)
_LARGEST_FACTOR = 2.0**127
_LARGEST_LEVEL = 2**31 - 128
"""The largest float32 that an int32 can hold."""


class Encoding(NamedTuple):
    """How a backend keeps a tensor in memory: as `dtype`, with `shift` added to each stored integer."""

    dtype: DType
    shift: int = 0


@record
class Number:
    """The real number `(term - offset) * scale`, with the arithmetic put off so that factors can merge."""

    term: int
    offset: Array | int = 0
    scale: Array | float = 1.0
    storage: Storage | None = None
    """The quantized storage that the number is, or is about to be, rounded into."""
    pending: tuple[int, int] | None = None
    """If set, `term` has yet to be clamped to these bounds and, if it is a float, rounded."""
    magnitude: Array | float = math.inf
    """A bound on `abs(term - offset)`."""
    has_magic_bias: bool = False
    """Whether `term` is a small int32 plus `MAGIC_BIAS_BITS`, which needs no conversion to be read as a float."""


def _all(numbers: Array | float, value: float) -> bool:
    return bool((numbers == value).all()) if isinstance(numbers, np.ndarray) else numbers == value


def _largest(numbers: Array | float) -> float:
    return float(numbers.max()) if isinstance(numbers, np.ndarray) else numbers


def accumulator_factor(factors: Array | float, accumulator: DType) -> Array:
    """What scales a sum. An int32's factors are rounded to 22 bits, so that their products with `MAGIC_BIAS` are exact
    in float32, and the sum gives the same bits with a magic bias as without."""
    fractions, exponents = np.frexp(np.minimum(factors, _LARGEST_FACTOR))
    return np.ldexp(np.rint(fractions * 2**22) / 2**22 if accumulator == INT32 else fractions, exponents)


def scale_and_zero(value: Value) -> tuple[Array | float, Array | int]:
    """A value's quantization, as numbers or as arrays that broadcast against it."""
    quantization = value.quantization
    if quantization is None:
        return 1.0, 0
    if quantization.axis is None:
        return quantization.scale, quantization.zero_point
    scales, zero_points = quantization.broadcastable(value.rank)
    return scales.astype(np.float64), zero_points


def has_wide_levels(value: Value) -> bool:
    """Whether it is quantized to more levels than a float32 can count."""
    return value.quantization is not None and value.dtype.itemsize >= 4


def _as_stored(term: int, value: Value, shift: int = 0) -> Number:
    if value.quantization is None:
        return Number(term)
    scale, zero = scale_and_zero(value)
    return Number(term, zero + shift, scale, value.storage, magnitude=2.0 ** (8 * value.dtype.itemsize))


def _scalar(number: Array | float, dtype: DType) -> Array:
    return np.asarray(number).astype(dtype).reshape(())


class ExpressionBuilder:
    """Collects an expression, the tensors that it loads and the scalars that it needs.

    Operands broadcast against the result. `encoding` says how each is held. `Narrowing.fits_words` is
    set only for a backend that `notes_words`, since it tells apart kernels that could be shared.
    A backend without float64 names another `widest_float`. One that `has_fixed_point` instructions says so.
    """

    def __init__(
        self,
        encoding: Callable[[Value], Encoding] = lambda value: Encoding(value.dtype),
        *,
        notes_words: bool = False,
        widest_float: DType = FLOAT64,
        has_fixed_point: bool = False,
    ) -> None:
        self._has_fixed_point = has_fixed_point
        self._widest_float = widest_float
        self._notes_words = notes_words
        self.operands: list[Value] = []
        self.parameters: list[Array] = []
        self._encoding = encoding
        self._terms: dict[Term, int] = {}
        self._dtypes: list[DType] = []
        self._numbers: dict[Value, Number] = {}

    def expression(self, result: int) -> Expression:
        return tuple(self._terms)[: result + 1]

    # Terms

    def term(self, op: str, dtype: DType, *args: int, detail: Hashable = None) -> int:
        position = self._terms.setdefault(Term(op, dtype, args, detail), len(self._terms))
        if position == len(self._dtypes):
            self._dtypes.append(dtype)
        return position

    def map(self, op: str, *args: int) -> int:
        predicate = op in FUNCTIONS and FUNCTIONS[op].is_predicate
        return self.term(op, BOOL if predicate else self._dtypes[args[-1]], *args)

    def cast(self, term: int, dtype: DType) -> int:
        return term if self._dtypes[term] == dtype else self.term("cast", dtype, term)

    def operand(self, value: Value) -> int:
        if value not in self.operands:
            self.operands.append(value)
        return self.operands.index(value)

    def load(self, value: Value) -> int:
        """The element of `value` as it is held."""
        dtype = value.dtype if value.constant else self._encoding(value).dtype
        if value.constant and value.type.size == 1:
            return self.data(value.data, dtype)
        return self.term("load", dtype, detail=self.operand(value))

    def data(self, numbers: Array | float, dtype: DType) -> int:
        """A scalar, which may depend on free extents, as a parameter, or an array as a constant operand."""
        if isinstance(numbers, Extent | Deferred):
            self.parameters.append(deferred(_scalar, numbers, dtype))
        elif np.size(numbers) == 1:
            self.parameters.append(_scalar(numbers, dtype))
        else:
            return self.load(constant(np.asarray(numbers).astype(dtype)))
        return self.term("parameter", dtype, detail=len(self.parameters) - 1)

    def scalar(self, number: float, dtype: DType) -> int:
        return self.data(number, dtype)

    # Numbers

    def held(self, term: int, like: Value) -> Number:
        """The number that `term` stands for, if it is an element of `like` as held."""
        return _as_stored(term, like, 0 if like.constant else self._encoding(like).shift)

    def number(self, value: Value) -> Number:
        if value not in self._numbers:
            self._numbers[value] = self.held(self.load(value), value)
        return self._numbers[value]

    def define(self, value: Value, number: Number) -> None:
        """Say that `value` is `number`, rounded into its storage."""
        self._numbers[value] = self._rounded(number, value)

    def real(self, number: Number) -> int:
        """The number as one term: float32 if it was quantized or a narrower float."""
        is_term_itself = _all(number.scale, 1) and _all(number.offset, 0)
        if number.storage or number.has_magic_bias or not is_term_itself:
            return self._scaled(number, 1.0)
        dtype = self._dtypes[number.term]
        return self.cast(number.term, FLOAT32) if is_float(dtype) and dtype.itemsize < 4 else number.term

    def _precise(self, number: Number, unit: Array | float = 1.0) -> int:
        """The number as a count of `unit`s in the widest float, since float32 can't tell 32-bit levels apart."""
        term, factor = self.cast(self.centred(number), self._widest_float), number.scale / unit
        return term if _all(factor, 1) else self.map("mul", term, self.data(factor, self._widest_float))

    def centred(self, number: Number) -> int:
        """`term - offset`: exact, in an integer type if `term` is an integer."""
        term, dtype = number.term, self._dtypes[number.term]
        if number.pending and dtype == INT32:
            return self._bounded(term, Clamp(*number.pending))
        if number.pending:
            return self.map("round", self._clamped(term, *number.pending))
        if number.has_magic_bias:
            return self.map("sub", term, self.data(MAGIC_BIAS_BITS, INT32))
        if self._notes_words and dtype.kind in "iu" and dtype.itemsize == 1 and not _all(number.offset, 0):
            # Neon widens bytes and adds words to them in one instruction.
            return self.cast(self.map("add", self.cast(term, INT16), self.data(-number.offset, INT16)), INT32)
        if dtype.kind in "iu" and dtype.itemsize < 4:
            dtype = INT32
        elif dtype.kind in "iu" and _largest(number.magnitude) >= 2**31 and not _all(number.offset, 0):
            dtype = INT64
        term = self.cast(term, dtype)
        return term if _all(number.offset, 0) else self.map("sub", term, self.data(number.offset, dtype))

    def _scaled(self, number: Number, unit: Array | float) -> int:
        """The number as a float32 count of `unit`s."""
        factor = np.minimum(number.scale / unit, _LARGEST_FACTOR)
        if _all(factor, 1):
            return self.cast(self.centred(number), FLOAT32)
        if number.storage is None and self._dtypes[number.term] == INT32:
            factor = accumulator_factor(factor, INT32)
        if number.has_magic_bias and 2.0**-100 < np.min(factor) <= np.max(factor) < 2.0**100:
            # (n + bias) * factor - bias * factor is n * factor, rounded once, where the second product is exact.
            factors = self.data(factor, FLOAT32), self.data(-MAGIC_BIAS * factor, FLOAT32)
            return self.map("fma", self.term("bitcast", FLOAT32, number.term), *factors)
        return self.map("mul", self.cast(self.centred(number), FLOAT32), self.data(factor, FLOAT32))

    def _clamped(self, term: int, low: float, high: float) -> int:
        bounds = (self.data(min(max(bound, -_LARGEST_LEVEL), _LARGEST_LEVEL), FLOAT32) for bound in (low, high))
        return self.map("clamped", term, *bounds)

    def _rounded(self, number: Number, value: Value) -> Number:
        storage = value.storage
        if storage.quantization is None:
            return Number(self.cast(self.real(number), storage.dtype))
        if number.storage == storage:
            return number
        (scale, zero), (low, high) = scale_and_zero(value), storage.bounds
        if self._only_moves_zero(number, value):
            return replace(number, storage=storage)
        if self._is_accumulator_of(number, value):
            return Number(self.cast(self.centred(number), INT32), 0, scale, storage, magnitude=number.magnitude)
        if has_wide_levels(value):
            zero_point, *bounds = (self.data(n, self._widest_float) for n in (zero, low, high))
            level = self.map("add", self.map("round", self._precise(number, scale)), zero_point)
            return _as_stored(self.cast(self.map("clamped", level, *bounds), storage.dtype), value)
        level = self._scaled(number, scale)
        if isinstance(zero, np.ndarray):  # per-axis zero points give no one pair of bounds to leave pending
            stored = self._clamped(self.map("add", self.map("round", level), self.data(zero, FLOAT32)), low, high)
            return Number(self.cast(stored, INT32), zero, scale, storage)
        magnitude = _largest(number.magnitude * number.scale / scale)
        return Number(level, 0, scale, storage, (low - zero, high - zero), magnitude)

    def _only_moves_zero(self, number: Number, value: Value) -> bool:
        """Whether the storage of `value` has all the levels of the number's, as when uint8 becomes int8."""
        if number.storage is None or number.storage.is_per_axis or value.storage.is_per_axis:
            return False
        old, new = number.storage.quantization, value.quantization
        if old is None or new is None or old.scale != new.scale:
            return False
        (low, high), (least, greatest) = number.storage.level_bounds, value.storage.level_bounds
        return least <= low and high <= greatest

    def _is_accumulator_of(self, number: Number, value: Value) -> bool:
        """Whether the number is an exact sum, which the int32 `value` holds as it is."""
        dtype = self._dtypes[number.term]
        is_whole = dtype.kind in "iu" or dtype == FLOAT64  # wide sums of integers are kept in float64
        fits = value.dtype == INT32 and _largest(number.magnitude) < 2**31
        return is_whole and fits and _all(number.scale / scale_and_zero(value)[0], 1)

    def stored(self, value: Value, encoding: Encoding) -> int:
        """`value` as memory in `encoding` holds it."""
        number, dtype = self.number(value), encoding.dtype
        zero = scale_and_zero(value)[1] + encoding.shift
        if number.pending is None:
            term, change = self.cast(number.term, dtype), zero - number.offset
            return term if _all(change, 0) else self.map("add", term, self.data(change, dtype))
        assert isinstance(zero, int)
        return self._quantized(number.term, number.pending, number.magnitude, zero, dtype)

    def _quantized(self, level: int, bounds: tuple[int, int], magnitude: Array | float, zero: int, dtype: DType) -> int:
        """Round, add the zero point and saturate, with as little clamping as the level's magnitude allows."""
        (low, high), (least, greatest) = bounds, Storage(dtype).bounds
        is_whole = self._dtypes[level] == INT32
        if is_whole or magnitude < 2**30:
            clamps_low, clamps_high = low + zero > least, high + zero < greatest
        else:  # it might overflow an int32, so it is clamped while still a float
            level, magnitude = self._clamped(level, low, high), max(-low, high)
            clamps_low = clamps_high = False
        narrowing = Narrowing(zero != 0, clamps_low, clamps_high)
        is_small = magnitude < 2**15 - 2**9 and abs(zero) < 2**8 and dtype.name in ("int8", "uint8", "int16")
        if self._notes_words and is_small and not is_whole and zero % 2 == 0:
            narrowing, offset = narrowing._replace(fits_words=True), self.data(zero + MAGIC_BIAS, FLOAT32)
        else:
            offset = self.data(zero, INT32)
        operands = offset, self.data(low + zero, INT32), self.data(high + zero, INT32)
        return self.term("quantize", dtype, level, *operands, detail=narrowing)

    # Nodes

    def extend(self, nodes: Iterable[Node]) -> None:
        for node in nodes:
            self.define(node.output, self._compute(node))

    def _compute(self, node: Node) -> Number:
        op, first, result = node.op, node.inputs[0], node.output
        per_tensor = result.quantization is not None and result.quantization.axis is None
        if isinstance(op, Reinterpret):
            return self._reinterpreted(first, result)
        if isinstance(op, Lookup):
            return self._looked_up(first, op.entries, result)
        if isinstance(op, Requantize):
            return self._requantized(op, *node.inputs)
        if isinstance(op, Formula):
            return Number(op.formula(self, *[self.stored(value, Encoding(value.dtype)) for value in node.inputs]))
        numbers = [self._levels(value) or self.number(value) for value in node.inputs]
        if isinstance(op, Convert):
            return self._converted(numbers[0], first, result)
        if has_wide_levels(result):
            return self._applied(op, [n.term if self._dtypes[n.term] == BOOL else self._precise(n) for n in numbers])
        if isinstance(op, Clamp) and per_tensor:
            return self._narrowed(numbers[0], op, result)
        if per_tensor and op in (Map("add"), Map("sub")) and all(number.storage for number in numbers):
            unit = scale_and_zero(result)[0]
            magnitude = sum(_largest(self._reach(number) * number.scale / unit) for number in numbers)
            if magnitude < 2**30:  # scale each operand straight to the result's levels
                level = self.map(op.name, *(self._scaled(number, unit) for number in numbers))
                return Number(level, 0, unit, magnitude=magnitude)
        if op == Map("mul") and all(number.storage and number.storage.dtype.itemsize < 4 for number in numbers):
            x, y = numbers
            product = self.map("mul", *(self.cast(self.centred(number), FLOAT32) for number in numbers))
            return Number(product, 0, x.scale * y.scale, magnitude=self._reach(x) * self._reach(y))
        return self._applied(op, [self.real(number) for number in numbers])

    def _levels(self, value: Value) -> Number | None:
        """A quantized constant for each channel, such as a slope, is centred and converted once, here."""
        if not (value.constant and value.quantization and value.dtype.itemsize == 1) or value.storage.is_per_axis:
            return None
        if not 1 < value.type.size == value.shape[-1]:
            return None
        levels = value.data.astype(FLOAT32) - value.quantization.zero_point
        return Number(self.data(levels, FLOAT32), 0, value.quantization.scale, value.storage, magnitude=256.0)

    def _converted(self, number: Number, source: Value, result: Value) -> Number:
        """The number, ready to be rounded into the storage of `result`."""
        if result.quantization and is_float(source.dtype):
            dtype, scale = self._widest_float if has_wide_levels(result) else FLOAT32, scale_and_zero(result)[0]
            level = self.cast(self.real(number), dtype)
            if not _all(scale, 1):  # a true quotient, and no product with a reciprocal, keeps exact ties exact
                level = self.map("div", level, self.data(scale, dtype))
            return Number(level, 0, scale)
        holds_every_digit = result.dtype.itemsize >= 4 and result.storage.real_dtype != FLOAT32
        if has_wide_levels(source) and holds_every_digit:
            return Number(self._precise(number))
        return number

    def _applied(self, op: Op, terms: Sequence[int]) -> Number:
        if isinstance(op, Clamp):
            return Number(self._bounded(terms[0], op))
        return Number(self.map("select" if isinstance(op, Select) else op.name, *terms))

    @staticmethod
    def _reach(number: Number) -> Array | float:
        """A bound on the size of its level, once that is rounded."""
        return max(map(abs, number.pending)) if number.pending else number.magnitude

    def _bounded(self, term: int, bounds: Clamp) -> int:
        if bounds.low != -math.inf:
            term = self.map("at_least", term, self.data(bounds.low, self._dtypes[term]))
        if bounds.high != math.inf:
            term = self.map("at_most", term, self.data(bounds.high, self._dtypes[term]))
        return term

    def _narrowed(self, number: Number, bounds: Clamp, result: Value) -> Number:
        """Rounding is monotonic, so a clamp before it only tightens the saturation."""
        if not (number.pending and number.storage == result.storage):
            number = self._rounded(replace(number, storage=None), result)
        if number.pending is None:
            return Number(self._bounded(self.real(number), bounds))
        clamp_levels = np.rint(np.array([bounds.low, bounds.high]) / number.scale)
        tightened = np.clip(number.pending, *clamp_levels)
        low, high = np.clip(tightened, *result.storage.level_bounds).tolist()
        return replace(number, pending=(int(low), int(high)))

    def _requantized(self, op: Requantize, x: Value, *factor: Value) -> Number:
        term = self.stored(x, Encoding(INT32))
        if factor:
            term = fixed_point.scaled(self, op, term, [value.data for value in factor], self._has_fixed_point)
        quantization = op.storage.quantization
        return Number(term, 0, quantization.scale, op.storage, op.bounds) if quantization else Number(term)

    def _looked_up(self, value: Value, entries: bytes, result: Value) -> Number:
        index = self.stored(value, Encoding(np.dtype(np.uint8), -value.storage.bounds[0]))
        term = self.term("lookup", result.dtype, index, detail=len(self.parameters))
        self.parameters += [np.asarray(word) for word in np.frombuffer(entries, INT64)]
        return _as_stored(term, result)

    def _reinterpreted(self, value: Value, result: Value) -> Number:
        bits = self.stored(value, Encoding(value.dtype))
        return _as_stored(bits if value.dtype == result.dtype else self.term("bitcast", result.dtype, bits), result)
