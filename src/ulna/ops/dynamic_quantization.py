"""The composite ops around an integer product whose input is quantized at run time, by its own range.

    scale, zero = ChooseScale(x)                          one pass over x
    levels = QuantizeBy(x, scale, zero)                   a second pass
    sums = MatMul(levels, weights)
    y = Rescale(sums, scale, weight_scales, zero, columns)    in the product's registers

The product takes the levels as they are. `sum((levels - zero) * weights)` is `sums - zero * columns`, where `columns`
holds the sum of each column of the weights.
"""

from collections.abc import Sequence

from ulna.ir import FLOAT32, INT32, DType, Split, Storage, TensorType, Value
from ulna.ops.builder import Builder
from ulna.ops.checks import require
from ulna.ops.composite import Arithmetic, Composite, Formula, T
from ulna.ops.families import FixedLayout
from ulna.records import record


@record
class ChooseScale(Composite, FixedLayout):
    """The scale and the zero point with which the 8-bit `dtype` spans both 0 and all of a float32 tensor.

    Each position on the first `batch_axes` axes has its own. With no such axes they are scalars.
    """

    dtype: DType
    batch_axes: int = 0
    symmetric: bool = False
    """Whether the levels are -127 to 127, with a zero point of 0."""

    @property
    def steps(self) -> int:
        return 127 if self.symmetric else 255

    def infer(self, *operands: TensorType) -> tuple[TensorType, TensorType]:
        (x,), batch = operands, self.batch_axes
        require(x.dtype == FLOAT32, f"only float32 is quantized by its range, not {x.dtype}")
        shape = (*x.shape[:batch], *[1] * (x.rank - batch)) if batch else ()
        return TensorType(shape, x.storage), TensorType(shape, Storage(self.dtype))

    def split(self, axis: int, extent: int, *operands: TensorType) -> Split | None:
        return Split(self, (axis,)) if axis < self.batch_axes else None

    def decomposed(self, b: Builder, *operands: Value) -> Sequence[Value]:
        (x,), keep_axes = operands, self.batch_axes > 0
        axes = range(self.batch_axes, x.rank)
        below_zero = b.map("neg", b.map("min", b.reduce("min", x, axes, keep_axes), 0))
        above_zero = b.map("max", b.reduce("max", x, axes, keep_axes), 0)
        span = b.map("max" if self.symmetric else "add", above_zero, below_zero)
        scale = b.select(b.map("equal", span, 0), 1, b.div(span, self.steps))
        if self.symmetric:
            return scale, b.full(scale.shape, 0, self.dtype)
        least, _ = Storage(self.dtype).bounds
        return scale, b.cast(b.add(b.map("round", b.div(below_zero, scale)), least), self.dtype)


@record
class QuantizeBy(Formula):
    """`round(x / scale) + zero_point`, saturated. The zero point is optional."""

    dtype: DType
    uses_reciprocal: bool = False
    """TFLite multiplies by the scale's reciprocal, where ONNX divides."""

    def formula(self, b: Arithmetic[T], *operands: T) -> T:
        x, scale, *zero_point = operands
        if self.uses_reciprocal:
            levels = b.map("round", b.map("mul", x, b.map("div", b.scalar(1, FLOAT32), scale)))
        else:
            levels = b.map("round", b.map("div", x, scale))
        return b.map("add", levels, b.cast(zero_point[0], FLOAT32)) if zero_point else levels


@record
class LessZeroPoint(Formula):
    """`sums - zero_point * columns`, exactly."""

    dtype = INT32

    def formula(self, b: Arithmetic[T], *operands: T) -> T:
        sums, zero_point, columns = operands
        return b.map("sub", sums, b.map("mul", b.cast(zero_point, INT32), columns))


@record
class Rescale(Formula):
    """`sums * (scale * weight_scales)`. If a zero point and columns follow, the sums are first `LessZeroPoint`."""

    dtype = FLOAT32

    def formula(self, b: Arithmetic[T], *operands: T) -> T:
        sums, scale, weight_scales, *correction = operands
        if correction:
            sums = LessZeroPoint().formula(b, sums, *correction)
        return b.map("mul", b.cast(sums, FLOAT32), b.map("mul", scale, weight_scales))
