"""Questions that rules ask about values."""

from collections.abc import Iterator, Sequence
from typing import Generic, NamedTuple, TypeVar

from ulna.ir import FLOAT32, Op, Shape, Value, is_float
from ulna.ops import Map, Reshape

AnOp = TypeVar("AnOp", bound=Op)


class Made(NamedTuple, Generic[AnOp]):
    op: AnOp
    operands: tuple[Value, ...]


class Moved(NamedTuple, Generic[AnOp]):
    op: AnOp
    source: Value


def per_axis(value: Value) -> bool:
    return value.type.storage.is_per_axis


def plain_float32(value: Value) -> bool:
    """Whether storing a result in `value` rounds it no more than computing it does."""
    return value.type.storage.dtype == FLOAT32


def same_shape(x: Value, y: Value) -> bool:
    """Ranks first: tuples of different lengths would compare unrelated extents, and guard on those that are free."""
    return x.rank == y.rank and x.shape == y.shape


def made_by(value: Value, kind: type[AnOp]) -> Made[AnOp] | None:
    """The op and operands that make `value`, if the op is a `kind`."""
    node = value.producer
    return Made(node.op, node.inputs) if node is not None and isinstance(node.op, kind) else None


def moved_by(value: Value, kind: type[AnOp]) -> Moved[AnOp] | None:
    """The op and first operand that make `value`, if the op is a `kind` that leaves the storage alone."""
    node = value.producer
    if node is None or not isinstance(node.op, kind) or node.inputs[0].storage != value.storage or per_axis(value):
        return None
    return Moved(node.op, node.inputs[0])


def before_reshape(value: Value) -> Value:
    found = moved_by(value, Reshape)
    return found.source if found else value


def operands_of(value: Value, function: str) -> tuple[Value, ...]:
    """The operands, if `value` is the unrounded result of `function`."""
    node = value.producer
    if node is not None and isinstance(node.op, Map) and node.op.function == function and plain_float32(value):
        return node.inputs
    return ()


def either_way(operands: Sequence[Value]) -> Iterator[tuple[Value, Value]]:
    """The two operands of a commutative op, in both orders."""
    if len(operands) == 2:
        yield operands[0], operands[1]
        yield operands[1], operands[0]


def scalar(value: Value) -> float | None:
    """The number, if `value` is a real constant of one element."""
    if value.constant is None or value.type.size != 1 or not is_float(value.storage.real_dtype):
        return None
    return float(value.real_data.item())


def moves_data(shape: Shape, order: Sequence[int]) -> bool:
    """Whether transposing a tensor of `shape` changes the order of its elements in memory."""
    axes = [axis for axis in order if shape[axis] != 1]
    return axes != sorted(axes)


def inverse(order: Sequence[int]) -> Shape:
    return tuple(sorted(range(len(order)), key=order.__getitem__))


def reshape_blocks(old: Shape, new: Shape) -> list[tuple[list[int], list[int]]]:
    """The shortest runs of axes, before and after a reshape, that hold the same elements.

    Axes of extent 1 are left out. No extent may be 0.
    """
    olds = (axis for axis, n in enumerate(old) if n != 1)
    news = (axis for axis, n in enumerate(new) if n != 1)
    blocks = []
    for first in olds:
        before, after, size, new_size = [first], list[int](), old[first], 1
        while size != new_size:
            if new_size < size:
                after.append(next(news))
                new_size *= new[after[-1]]
            else:
                before.append(next(olds))
                size *= old[before[-1]]
        blocks.append((before, after))
    return blocks
