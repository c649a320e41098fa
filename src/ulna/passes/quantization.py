"""Moving conversions into the ops beside them, so that every style of quantized file gives one graph.

Each rounding into a quantized storage stays. Only the float32 tensors on either side of an op go.
"""

import numpy as np

from ulna.ir import Node, Op, Storage, Value, is_float
from ulna.ops import Clamp, Concat, Convert, Map, Movement, Pad, Pool, Reinterpret, Resize
from ulna.passes.matching import made_by, per_axis, plain_float32
from ulna.passes.rewrite import Rewriter, rule

_STEP_FUNCTIONS = frozenset(
    {"floor", "ceil", "round", "rem", "floor_div", "floor_mod"}
    | {"equal", "not_equal", "less", "less_equal", "greater", "greater_equal"}
)
"""Functions whose result can jump with the last bit of an operand."""
_MAX_HOIST = 16


def _picks_elements(op: Op) -> bool:
    """Whether each result is one of the operands' elements, whatever increasing scale they are on."""
    return (
        isinstance(op, Movement)
        or (isinstance(op, Pool) and op.kind == "max")
        or (isinstance(op, Resize) and op.method != "linear")
    )


def _data_operands(node: Node) -> range | tuple[int, ...]:
    return node.op.data(len(node.inputs)) if isinstance(node.op, Movement) else (0,)


@rule(Reinterpret)
def cancel_reinterprets(r: Rewriter, node: Node, op: Reinterpret) -> Value | None:
    (x,) = node.inputs
    if x.storage == node.output.storage:
        return x
    inner = made_by(x, Reinterpret)
    return r.apply(op, *inner.operands) if inner else None


@rule(Movement, Pool, Resize)
def keep_quantized_through_movement(r: Rewriter, node: Node, op: Op) -> Value | None:
    """Strip a quantization after moving elements rather than before, where it can meet its opposite."""
    first = made_by(node.inputs[0], Reinterpret)
    if not first or not _picks_elements(op) or node.output.storage != node.inputs[0].storage:
        return None
    source = first.operands[0]
    if node.output.quantization or not source.quantization or per_axis(source) or source.dtype != node.output.dtype:
        return None
    operands = list(node.inputs)
    for index in _data_operands(node):
        stripped = made_by(operands[index], Reinterpret)
        if not operands[index].constant and not (stripped and stripped.operands[0].storage == source.storage):
            return None
        operands[index] = stripped.operands[0] if stripped else r.reinterpret(operands[index], source.quantization)
    return r.reinterpret(r.apply(op, *operands), None)


def _before_dequantizing(value: Value) -> Value:
    node = value.producer
    if node and type(node.op) is Convert and node.inputs[0].quantization and plain_float32(value):
        return node.inputs[0]
    return value


@rule(Op)
def merge_dequantize(r: Rewriter, node: Node, op: Op) -> Value | None:
    """An op reads quantized operands itself. One that only moves them leaves them quantized."""
    operands = tuple(map(_before_dequantizing, node.inputs))
    if operands == node.inputs or op.on_stored or isinstance(op, Convert):
        return None
    if isinstance(op, Map) and op.function in _STEP_FUNCTIONS:
        return None
    if _picks_elements(op):
        return r.convert(r.apply(op, *operands), node.output.storage)
    return r.apply(op, *operands, storage=node.output.storage)


@rule(Convert, absorbs=True)
def merge_converts(r: Rewriter, node: Node, op: Convert) -> Value | None:
    """Go straight to the last storage, where the one between holds every value."""
    (x,), target = node.inputs, node.output.storage
    if x.storage == target:
        return x
    inner = made_by(x, Convert)
    if not inner or not is_float(x.dtype) or not is_float(target.real_dtype):
        return None
    (source,) = inner.operands
    widened = is_float(source.dtype) and source.dtype.itemsize < x.dtype.itemsize
    dequantized = source.quantization and plain_float32(x) and target.quantization
    return r.convert(source, target) if widened or dequantized else None


@rule(Pad, Concat)
def pad_in_own_storage(r: Rewriter, node: Node, op: Op) -> Value | None:
    """Constants that are joined to a quantized tensor take its storage, if that holds them exactly."""
    if node.output.quantization or len(storages := {x.storage for x in node.inputs if not x.constant}) != 1:
        return None
    (storage,), constants = storages, [x for x in node.inputs if x.constant]
    if not storage.quantization or storage.quantization.axis is not None or not constants:
        return None
    for x in constants:
        if x.type.size != 1 or not np.array_equal(storage.decode(storage.encode(x.real_data)), x.real_data):
            return None
    return r.convert(r.apply(op, *(r.convert(x, storage) for x in node.inputs)), node.output.storage)


@rule(Convert)
def merge_quantize(r: Rewriter, node: Node, op: Convert) -> Value | None:
    """The op that computes a float32 tensor rounds it into the quantized storage itself.

    Rounding never reverses the order of two numbers, so it may go before clamps as well as before movement.
    """
    (x,), storage = node.inputs, node.output.storage
    if not storage.quantization or per_axis(node.output) or not _can_take_storage(r, x):
        return None
    assert x.producer
    path = [x.producer]
    while _passes_elements_on(path[-1]) and len(path) < _MAX_HOIST and _can_take_storage(r, path[-1].inputs[0]):
        assert path[-1].inputs[0].producer
        path.append(path[-1].inputs[0].producer)
    while path and _passes_elements_on(path[-1]) and not isinstance(path[-1].op, Clamp):
        path.pop()  # nothing is computed up there, so converting earlier gains nothing
    if not path:
        return None
    return _requantized(r, path, storage, node)


def _requantized(r: Rewriter, path: list[Node], storage: Storage, convert: Node) -> Value:
    *between, producer = path
    y = r.redo(producer, *producer.inputs, storage=storage)
    r.credit(y, convert.layers)
    for mover in reversed(between):
        rest = [r.convert(x, storage) if isinstance(mover.op, Pad) else x for x in mover.inputs[1:]]
        y = r.redo(mover, y, *rest, storage=storage)
    return y


def _can_take_storage(r: Rewriter, value: Value) -> bool:
    node = value.producer
    if node is None or node.op.on_stored or isinstance(node.op, Convert):
        return False
    return plain_float32(value) and r.used_once(value)


def _passes_elements_on(node: Node) -> bool:
    moves = isinstance(node.op, Movement) and not isinstance(node.op, Concat)
    return (moves or isinstance(node.op, Clamp)) and plain_float32(node.inputs[0])
