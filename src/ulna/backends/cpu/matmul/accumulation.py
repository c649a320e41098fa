"""How a convolution or matrix product adds up: its instruction, its zero points, its bias and its epilogue.

For one output of a quantized layer, with the zero points `zx` of x as it is held and `zw` of the weights, we want

    sum((x - zx) * (w - zw)) + bias

The instruction gives only `sum(x * p)`, for packed weights `p = w - zp` of our choosing. Multiplying out x's factor,
and then writing `w - zw` as `p + (zp - zw)`:

    = sum(x * (w - zw))                 + bias - zx * sum(w - zw)
    = sum(x * p) + (zp - zw) * sum(x)   + bias - zx * sum(w - zw)
      the kernel   the row sums           known at load: the new bias

So x's zero point costs nothing at run time, provided that padding holds `zx`. The row sums vanish if `zp = zw`, which
we choose wherever the instruction's type can hold `w - zw`. Signed bytes usually hold all but a few, which
`outliers.py` deals with. Otherwise `zp` is the middle of the weights' range, 0 for int8 and 128 for uint8, and a layer
with any other `zw` adds the row sums in its epilogue.
"""

from collections.abc import Callable, Hashable
from copy import copy
from dataclasses import replace
from functools import cached_property

import numpy as np

from ulna.backends.cpu.lower.lowering import Lowering
from ulna.backends.cpu.lower.tiled import Results
from ulna.backends.cpu.matmul import outliers
from ulna.backends.cpu.matmul.choice import special_mac
from ulna.backends.cpu.matmul.outer_product import has_lane_dots
from ulna.backends.cpu.matmul.packing import SLAB_BYTES
from ulna.backends.cpu.matmul.problem import ConstantWeights, Outliers
from ulna.backends.cpu.views import View
from ulna.codegen.expression import Encoding, ExpressionBuilder, Number
from ulna.codegen.fusion import Group
from ulna.codegen.terms import MAGIC_BIAS_BITS
from ulna.extents import is_free, surely_equal
from ulna.ir import FLOAT32, INT32, Array, Value
from ulna.jit.targets import Mac, has_matrix_unit
from ulna.jit.values import F64, I8, I16
from ulna.limits import MAX_TENSOR_BYTES
from ulna.ops.compose.fixed_point import reach

_SHALLOW = 640
"""In a sum of no more products than this, the epilogue is a good part of the time."""


def _deepest_in_class(depth: int, product: int, bias: int) -> int:
    """For a free `depth`: the greatest whose sums need no wider type than its own, with a guard to that effect."""
    deepest = [(limit - 1 - bias) // product for limit in (2**24, 2**31)]
    return next((own for own in deepest if depth <= own), MAX_TENSOR_BYTES)


def centred_encoding(value: Value, mac: Mac) -> Encoding:
    return Encoding(mac.x, -value.quantization.zero_point if value.quantization else 0)


class AccumulationPlan:
    """`matrix` turns the weights' array into `[groups, depth, channels of a group]`."""

    def __init__(self, lowering: Lowering, group: Group, depth: int, matrix: Callable[[Array], Array]) -> None:
        self._lowering, self.group, self._matrix, self._depth = lowering, group, matrix, depth
        self.x, self.weights, *bias = group.nodes[0].inputs
        self.channels = group.output.shape[-1]
        self._late_bias = bias[0] if bias else None
        self.bias: Array = np.zeros(1 if is_free(self.channels) else self.channels, np.int64)
        self._scale: Array | float = 1.0
        self._magnitude: Array | float = np.inf
        self._has_magic_bias = False
        if self.x.quantization:
            self._plan_integers()
        else:
            self.mac, self.encoding = Mac.plain(self.x.dtype), Encoding(self.x.dtype)
            if bias and bias[0].constant:
                self.bias, self._late_bias = bias[0].data, None

    def lower_precision(self, run: int) -> None:
        """Use the target's half-precision instruction, if it was asked for and its depth divides a run."""
        half = self._lowering.target.half_mac
        if half and self.x.dtype == FLOAT32 and self.weights.constant and run % half.depth == 0:
            self.mac, self.encoding = half, Encoding(half.x)

    def use_matrix_instruction(self, rows: int, run: int) -> None:
        """Use it if the target has one, unless its pairs of rows and its greater depth would be mostly padding."""
        matrix = self._lowering.target.matrix_form(self.mac)
        is_one_row = surely_equal(self._lowering.whole_batch(rows), 1) and not self._lowering.shares_weights
        if matrix is None or is_one_row or run <= self.mac.depth:
            return
        if matrix.accumulator == INT32 or run % matrix.depth == 0:  # a float past the end of a run could be NaN
            self.mac = matrix

    def in_words(self) -> "AccumulationPlan":
        """This plan with the 16-bit dot product, if the target has one beside its 8-bit one. x is held as before."""
        target, widened = self._lowering.target, copy(self)
        if self.mac == target.byte_mac and target.word_mac.depth > 1:
            widened.mac = target.word_mac
        return widened

    def _plan_integers(self) -> None:
        x, weights, target = self.x, self.weights, self._lowering.target
        assert x.quantization and weights.quantization
        scales = x.quantization.scale * weights.quantization.scales.astype(np.float64)
        self._scale = scales if scales.size > 1 else scales.item()
        is_requantized = self.group.nodes[0].output.dtype != INT32  # only then may a tight bound save work
        if self._late_bias and self._late_bias.constant:
            bias = self._scaled_bias()
            is_whole = (np.abs(bias - np.rint(bias)) <= 1e-6 * np.abs(bias)).all()
            if is_whole and np.abs(bias).max() < (2**30 if is_requantized else 2**31):
                self.bias, self._late_bias = np.rint(bias).astype(np.int64), None
        bias_reach = np.abs(self.bias)
        largest_bias = int(bias_reach.max())
        if is_free(self._depth):
            self._depth = _deepest_in_class(self._depth, reach(x.storage) * reach(weights.storage), largest_bias)
        self._magnitude = most = self._bound(x.quantization.zero_point, min(2**30, 2**31 - largest_bias)) + largest_bias

        if not (weights.constant and weights.dtype.itemsize == 1 and most < 2**31 and x.dtype.char in "bBh"):
            self.mac = Mac.plain(FLOAT32 if most < 2**24 else F64)  # floats hold whole numbers exactly
            self.encoding = centred_encoding(x, self.mac)
            return
        self.mac = target.byte_mac if x.dtype.itemsize == 1 else target.word_mac
        self.mac = special_mac(self._lowering, self.group.nodes[0]) or self.mac
        self.encoding = self._lowering.natural(x, self.mac)
        if is_requantized and self._depth <= _SHALLOW and (target.converts_slowly or most >= 2**22):
            self._magnitude = self._reaches(x.quantization.zero_point).reshape(-1, self.channels).max(0) + bias_reach
        if zero := x.quantization.zero_point + self.encoding.shift:
            sums = self._column_sums(np.asarray)
            self.bias = np.resize(self.bias, sums.size) - zero * sums
        if target.has_fma and is_requantized and np.max(self._magnitude) < 2**22:
            self.bias, self._has_magic_bias = self.bias + MAGIC_BIAS_BITS, True
            if has_lane_dots(target, self.mac) and not has_matrix_unit(target):
                self._scale = np.full(self.channels, self._scale)  # Neon scales by a column in fewer instructions

    def _scaled_bias(self) -> Array:
        """The bias in the units of the accumulator."""
        assert self._late_bias
        return np.asarray(np.clip(self._late_bias.real_data.astype(np.float64), -1e200, 1e200) / self._scale)

    def _reaches(self, zero: int) -> Array:
        """The farthest from 0 that any input, less `zero`, can take each column's sum of products.

        x reaches half its range from its middle. So the sum is at most `half * sum(|w|) + |(middle - zero) * sum(w)|`.
        """
        low, high = self.x.storage.bounds
        sizes, sums = self._column_sums(np.abs), self._column_sums(np.asarray)
        return ((high - low) * sizes + np.abs((high + low - 2 * zero) * sums)) // 2

    def _bound(self, zero: int, enough: int) -> int:
        """A bound on those sums. The weights are read only if their type's range isn't `enough`."""
        low, high = self.x.storage.bounds
        bound = max(high - zero, zero - low) * reach(self.weights.storage) * self._depth
        return int(self._reaches(zero).max()) if bound >= enough and self.weights.constant else bound

    def stays_within(self, limit: int) -> bool:
        """Whether the sums of products do, with x as it is held."""
        return self._bound(-self.encoding.shift, limit) < limit

    @cached_property
    def weight_zeros(self) -> Array:
        """One zero point, or one for each channel."""
        quantization = self.weights.quantization
        zeros = quantization.zero_points if quantization else np.zeros(1, np.int64)
        return zeros if zeros.size > 1 and np.ptp(zeros) else zeros[:1]

    @property
    def _takes_signed_bytes(self) -> bool:
        return self.mac.w == I8 and not self.mac.paired

    @property
    def _middle_weight(self) -> int:
        return self.weights.storage.bounds[0] + 128

    @cached_property
    def _outliers(self) -> Outliers | None:
        """If signed bytes are to hold `w - zw` with their help. The matrix unit's loops have no place for them."""
        zeros = self.weight_zeros
        if zeros.size > 1 or zeros[0] == self._middle_weight or has_matrix_unit(self._lowering.target):
            return None
        return outliers.find(self._matrix(self.weights.data), int(zeros[0]))

    @property
    def packed_zeros(self) -> Array:
        """What packing subtracts from the weights: `zp`."""
        if self._takes_signed_bytes and self._outliers is None:
            return np.array([self._middle_weight])
        return self.weight_zeros

    def matrix(self) -> Array:
        """The constant weights less their zero points, as `[group, K, channel]`."""
        return self._centred(self._matrix(self.weights.data), slice(None))

    def _centred(self, matrix: Array, columns: slice) -> Array:
        """Some columns of `matrix`, less their zero points."""
        zeros, wide = self.weight_zeros, np.int16 if matrix.itemsize == 1 else np.int64
        if not zeros.any():
            return matrix[..., columns]
        if zeros.size > 1:
            zeros = zeros.reshape(-1, 1, matrix.shape[-1])[..., columns]
        return matrix[..., columns] - zeros.astype(wide)

    def constant_weights(self, groups: int) -> ConstantWeights:
        """The weights less `packed_zeros`, for the matrix kernel."""
        op, weights = self.group.nodes[0].op, self.weights
        found = self._outliers if self._takes_signed_bytes else None

        def matrix() -> Array:
            if not self._takes_signed_bytes:
                return self.matrix()
            data = self._matrix(weights.data)
            if found:
                return outliers.clipped(data, int(self.weight_zeros[0]), found)
            return data if data.dtype == I8 else (data ^ 0x80).view(I8)  # less 128, with no wider temporary

        def cache(layout: Hashable, pack: Callable[[], Array]) -> Array:
            return self._lowering.derived(weights, (layout, groups, op.name), pack)

        fits_bytes = weights.dtype == I8 and self.mac.w == I16 and not self.weight_zeros.any()
        return ConstantWeights(matrix, cache, fits_bytes, found if found and found.places.size else None)

    def _column_sums(self, of: Callable[[Array], Array]) -> Array:
        """The sum down each column of each group's matrix."""

        def compute() -> Array:
            matrix, sums = self._matrix(self.weights.data), []
            sum_dtype = np.int32 if matrix.itemsize == 1 and self._depth < 2**23 else np.int64
            width = max(SLAB_BYTES // max(matrix[..., 0].size, 1), 64)
            for first in range(0, matrix.shape[-1], width):
                slab = self._centred(matrix, slice(first, first + width))
                wide = slab.astype(np.int16) if slab.dtype == np.int8 and of is np.abs else slab  # for -128
                sums.append(of(wide).sum(1, sum_dtype))
            return np.concatenate(sums, axis=1, dtype=np.int64).ravel()

        return self._lowering.derived(self.weights, (of, self.group.nodes[0].op), compute)

    def _number(self, builder: ExpressionBuilder, accumulator: int) -> Number:
        """The layer's real result, given the term for its finished sum."""
        if self.x.quantization and self.mac.accumulator.kind == "f":
            accumulator = builder.cast(accumulator, INT32 if np.max(self._magnitude) < 2**31 else FLOAT32)
        number = Number(accumulator, 0, self._scale, magnitude=self._magnitude, has_magic_bias=self._has_magic_bias)
        if self._late_bias is None:
            return number
        if self.x.quantization and self._late_bias.constant:
            bias = self._scaled_bias()
            if np.abs(bias).max() < 2**100:  # still in units of the sum, so that one multiplication follows
                unscaled = builder.cast(builder.real(replace(number, scale=1.0)), FLOAT32)
                biased = builder.map("add", unscaled, builder.data(bias, FLOAT32))
                return Number(biased, 0, self._scale, magnitude=self._magnitude + np.abs(bias))
        real = builder.cast(builder.real(number), FLOAT32) if self.x.quantization else builder.real(number)
        return Number(builder.map("add", real, builder.real(builder.number(self._late_bias))))

    def express(self, builder: ExpressionBuilder, accumulator: int) -> tuple[int, View]:
        """The whole group as a term that follows from the term `accumulator`, and where it is stored."""
        group = self.group
        builder.define(group.nodes[0].output, self._number(builder, accumulator))
        builder.extend(group.epilogue)
        output = self._lowering.place(group.output)
        return builder.stored(group.output, output.encoding), output

    def results(self, builder: ExpressionBuilder, accumulator: int) -> Results:
        """The whole group as an epilogue on the term `accumulator`."""
        result, output = self.express(builder, accumulator)
        return Results.of(self._lowering, builder, result, output, self.bias.astype(self.mac.accumulator))
