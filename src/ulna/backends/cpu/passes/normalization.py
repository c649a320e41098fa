"""Softmax and normalization, as reductions and pointwise ops."""

from ulna.backends.cpu.passes.operands import computable
from ulna.ir import FLOAT64, Shape, Storage, TensorType, Value
from ulna.ops import Builder, Pointwise, Reduce, Softmax, Standardize
from ulna.ops.families import AlongAxes
from ulna.ops.rms_norm import RmsNorm
from ulna.records import record


@record
class ExpOfNegative(Pointwise):
    """`exp`, cheaper for knowing that its operand isn't positive."""

    @property
    def name(self) -> str:
        return "exp_of_negative"

    def infer(self, *operands: TensorType) -> TensorType:
        return operands[0]


@record
class MeanSquare(AlongAxes):
    """Of the first operand or, given a second with a number for each result, of its distance from that."""

    axes: Shape

    def infer(self, *operands: TensorType) -> TensorType:
        return Reduce("mean", self.axes).infer(operands[0])


@record
class MaxOfNumbers(AlongAxes):
    """A maximum that may pass over NaN, and so takes a third of the instructions."""

    axes: Shape

    def infer(self, *operands: TensorType) -> TensorType:
        return Reduce("max", self.axes).infer(*operands)


def softmax(b: Builder, op: Softmax, x: Value) -> Value:
    x = computable(b, x)
    # A NaN reaches the whole row through the sum, so the maximum needn't look for one.
    shifted = b.sub(x, b.apply(MaxOfNumbers((op.axis,)), x) if op.beta >= 0 else b.reduce("min", x, [op.axis]))
    shifted = shifted if op.beta == 1 else b.mul(shifted, op.beta)
    powers = b.apply(ExpOfNegative(), shifted)
    total = b.reduce("sum", powers, [op.axis])
    return b.sub(shifted, b.map("log", total)) if op.log else b.mul(powers, b.div(1, total))


def standardize(b: Builder, op: Standardize, x: Value) -> Value:
    x = computable(b, x)
    # In float64 the mean of a constant row is that constant, so the row centres to exact zeros.
    mean = b.cast(b.apply(Reduce("mean", op.axes), x, storage=Storage(FLOAT64)), x.dtype)
    variance = b.apply(MeanSquare(op.axes), x, mean)
    return b.mul(b.sub(x, mean), b.map("rsqrt", b.add(variance, op.epsilon)))


def rms_norm(b: Builder, op: RmsNorm, x: Value) -> Value:
    return b.mul(x, b.map("rsqrt", b.add(b.apply(MeanSquare(op.axes), x), op.epsilon)))
