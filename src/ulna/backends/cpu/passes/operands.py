"""Converting operands into storages that the kernels take."""

from ulna.ir import FLOAT32, Op, Storage, Value, is_float
from ulna.ops import Builder, Conv, MatMul, Reduce


def is_narrow_float(value: Value) -> bool:
    return is_float(value.dtype) and value.dtype.itemsize < 4


def computable(b: Builder, x: Value) -> Value:
    return b.cast(x, FLOAT32) if x.quantization or is_narrow_float(x) else x


def all_computable(b: Builder, op: Op, *operands: Value) -> list[Value]:
    return [computable(b, x) for x in operands]


def per_tensor(b: Builder, op: Op, *operands: Value) -> list[Value]:
    """Most kernels read any storage that has one scale for the whole tensor."""
    return [computable(b, x) if x.storage.is_per_axis else x for x in operands]


def as_stored(b: Builder, op: Op, *operands: Value) -> list[Value]:
    return list(operands)


def reduction_operands(b: Builder, op: Reduce, x: Value) -> list[Value]:
    """Sums and extremes can be taken of quantized integers, but products can't."""
    return all_computable(b, op, x) if op.kind == "prod" else per_tensor(b, op, x)


def sort_operands(b: Builder, op: Op, x: Value) -> list[Value]:
    return all_computable(b, op, x) if is_narrow_float(x) else per_tensor(b, op, x)


def sums_integers(op: Op, x: Value, weights: Value) -> bool:
    """Whether it is a product whose factors are quantized in a way that integer sums can follow."""
    if not (isinstance(op, Conv | MatMul) and x.quantization and weights.quantization) or x.storage.is_per_axis:
        return False
    channel_axis = 0 if isinstance(op, Conv) else weights.rank - 1
    return weights.quantization.axis in ((None, channel_axis) if weights.constant else (None,))


def product_operands(b: Builder, op: Conv | MatMul, x: Value, weights: Value, *bias: Value) -> list[Value]:
    """Both factors quantized, or both of one plain type."""
    return [x, weights, *bias] if sums_integers(op, x, weights) else all_computable(b, op, x, weights, *bias)


def product(b: Builder, op: Conv | MatMul, *operands: Value, storage: Storage | None = None) -> Value:
    return b.apply(op, *product_operands(b, op, *operands), storage=storage)
