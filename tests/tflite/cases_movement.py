"""Shapes, rearrangements and indexing. A small operand is sometimes an input, and known only at run time."""

import numpy as np

from tests.support.tflite_cases import FLOAT, NUMBERS, case
from tests.support.tflite_models import Op, const, fed, like, result

MOVED = "float32 q-int8 int64"


def small(d, numbers):
    return d.pick(const, const, fed)(np.asarray(numbers, np.int32))


def moving(d, x, *operands, options=None, **fields):
    return Op(d.kind, [x, *(small(d, numbers) for numbers in operands)], [like(x)], options, **fields)


@case("SHAPE RANK ZEROS_LIKE", NUMBERS)
def describing(d):
    x = d.x(d.shape())
    if d.kind == "SHAPE":
        return Op(d.kind, [x], [result(np.int32)], "Shape", outType=2)
    return Op(d.kind, [x], [result(np.int32) if d.kind == "RANK" else like(x)])


@case("BROADCAST_ARGS", "int32")
def broadcast_args(d):
    return Op(d.kind, [fed(np.int32(shape or [1])) for shape in d.broadcasting()], [d.y()])


@case("BROADCAST_TO", MOVED)
def broadcast_to(d):
    first, second = d.broadcasting()
    return moving(d, d.x(first), np.broadcast_shapes(first, second, [1]))


@case("FILL", f"{MOVED} bool")
def fill(d):
    x = d.x([])
    return Op(d.kind, [small(d, d.shape()), x], [like(x)])


@case("RANGE", NUMBERS)
def arange(d):
    sign = d.pick(1, -1)
    return Op(
        d.kind, [d.x([], *sorted((low * sign, high * sign))) for low, high in ((-2, 0), (1, 4), (0.3, 1))], [d.y()]
    )


@case("RESHAPE", f"{MOVED} bool")
def reshape(d):
    x = d.x(d.shape())
    shape = [-1, *x.shape[:0:-1]]
    return moving(d, x, shape) if d.flag() else moving(d, x, options="Reshape", newShape=shape)


@case("SQUEEZE", MOVED)
def squeeze(d):
    return moving(d, d.x([1, d.int(1, 3), 1, 2]), options="Squeeze", squeezeDims=d.pick([], [0], [-2, 0]))


@case("EXPAND_DIMS", MOVED)
def expand_dims(d):
    x = d.x(d.shape(0))
    return moving(d, x, d.axis(len(x.shape) + 1))


@case("TRANSPOSE", MOVED)
def transpose(d):
    x = d.x(d.shape(1, 5))
    return moving(d, x, d.rng.permutation(len(x.shape)))


@case("REVERSE_V2", MOVED)
def reverse(d):
    x = d.x(d.shape(2))
    return moving(d, x, d.pick([d.axis(len(x.shape))], [0, 1]))


@case("TILE", MOVED)
def tile(d):
    x = d.x(d.shape())
    return moving(d, x, d.ints(1, 3, len(x.shape)))


@case("CONCATENATION", f"{MOVED} q-uint8 q-int16")
def concatenation(d):
    x = d.x(d.shape())
    axis, parts = d.axis(len(x.shape)), [x]
    for _ in range(d.int(0, 3)):
        shape = list(x.shape)
        shape[axis] = d.int(1, 4)
        parts.append(d.operand(shape, -3, 5, like=None if d.style == "q-uint8" else x))
    return Op(d.kind, parts, [like(x)], "Concatenation", axis=axis)


@case("PACK", MOVED)
def pack(d):
    x = d.x(d.shape(0, 3))
    parts = [x, *(d.operand(x.shape, like=x) for _ in range(d.int(0, 2)))]
    return Op(d.kind, parts, [like(x)], "Pack", valuesCount=len(parts), axis=d.axis(len(x.shape) + 1))


@case("UNPACK", f"{NUMBERS} q-int8")
def unpack(d):
    x = d.x(d.shape())
    axis = d.axis(len(x.shape))
    return Op(d.kind, [x], [like(x) for _ in range(x.shape[axis])], "Unpack", num=x.shape[axis], axis=axis)


@case("SPLIT SPLIT_V", MOVED)
def split(d):
    shape, count = d.shape(), d.int(1, 3)
    axis, sizes = d.axis(len(shape)), [d.int(1, 3)] * count if d.kind == "SPLIT" else d.ints(1, 3, count)
    shape[axis], sizes[d.int(0, count - 1)] = sum(sizes), -1
    x = d.x(shape)
    inputs, table = ([axis, x], "Split") if d.kind == "SPLIT" else ([x, sizes, axis], "SplitV")
    return Op(d.kind, inputs, [like(x) for _ in sizes], table, numSplits=count)


@case("SLICE", MOVED)
def slice_(d):
    x = d.x(d.shape())
    begin, to_the_end = [d.int(0, n - 1) for n in x.shape], [-1] * d.flag()
    return moving(
        d, x, begin, [d.pick(d.int(1, n - first), *to_the_end) for n, first in zip(x.shape, begin, strict=True)]
    )


@case("STRIDED_SLICE", f"{MOVED} q-uint8 int32")
def strided_slice(d):
    x = d.x(d.ints(3, 6, d.int(2, 4)))
    roles = [d.pick("range", "range", "whole", "shrinkAxis") for _ in x.shape[: d.int(1, 4)]]
    if d.flag():
        roles[d.int(0, len(roles) - 1)] = "ellipsis"
    if d.flag():
        roles.insert(d.int(0, len(roles)), "newAxis")
    masks = dict.fromkeys(("begin", "end", "ellipsis", "newAxis", "shrinkAxis"), 0)
    entries = []
    for i, role in enumerate(roles):
        stride, first = d.pick(1, 1, 2, -1, -2), d.int(-3, 2)
        entries.append((*(d.pick(0, 1, -9), d.pick(2, -1, 9))[:: np.sign(stride)], stride))
        if role in masks:
            entries[-1] = first, first + 1, 1
        for name in {"range": d.pick([], ["begin"], ["end"]), "whole": ["begin", "end"]}.get(role, [role]):
            masks[name] |= 1 << i
    fields = {f"{name}Mask": mask for name, mask in masks.items()}
    return moving(d, x, *zip(*entries, strict=True), options="StridedSlice", **fields)


@case("STRIDED_SLICE", "float32+offset")
def strided_slice_by_lengths(d):
    """The operands are constants: LiteRT crashes if only the first is an input."""
    x, begin, lengths = d.x([4, 5, 6]), [-2, d.pick(-4, -3, 0, 2), 3], [2, d.int(1, 3), 2]
    return Op(d.kind, [x, begin, lengths, [1, 1, 1]], [like(x)], "StridedSlice", beginMask=4, offset=True)


@case("PAD PADV2", f"{MOVED} q-uint8")
def pad(d):
    x = d.x(d.shape())
    op = moving(d, x, d.rng.integers(0, 3, (len(x.shape), 2)))
    op.inputs += [d.operand([1], like=x)] * (d.kind == "PADV2")
    return op


@case("MIRROR_PAD", MOVED)
def mirror_pad(d):
    x, mode = d.x(d.shape()), d.int(0, 1)
    return moving(d, x, [d.ints(0, n - 1 + mode, 2) for n in x.shape], options="MirrorPad", mode=mode)


@case("SPACE_TO_DEPTH DEPTH_TO_SPACE", MOVED)
def depth_blocks(d):
    size, table = d.int(1, 3), d.kind.title().replace("_", "")
    factors = [1, size, size, 1] if d.kind == "SPACE_TO_DEPTH" else [1, 1, 1, size * size]
    return moving(d, d.x(np.multiply(d.ints(1, 3, 4), factors)), options=table, blockSize=size)


@case("SPACE_TO_BATCH_ND BATCH_TO_SPACE_ND", MOVED)
def batch_blocks(d):
    blocks = np.array(d.ints(1, 3, d.int(1, 2)))
    counts, edges = d.ints(3, 4, len(blocks)), d.rng.integers(0, 2, (len(blocks), 2))
    leading = [2, *(blocks * counts - edges.sum(1))] if d.kind == "SPACE_TO_BATCH_ND" else [2 * blocks.prod(), *counts]
    return moving(d, d.x([*leading, d.int(1, 3)]), blocks, edges)


def indices(d, limit, shape, dtypes=(np.int32, np.int64)):
    return fed(np.asarray(d.rng.integers(0, limit, shape), d.pick(*dtypes)))


@case("GATHER", f"{MOVED} bool")
def gather(d):
    x = d.operand(d.shape())
    axis = d.int(0, len(x.shape) - 1)
    batch = d.int(0, axis)
    picks = indices(d, x.shape[axis], [*x.shape[:batch], *d.shape(0, 2)])
    return Op(d.kind, [x, picks], [like(x)], "Gather", axis=axis - d.flag() * len(x.shape), batchDims=batch)


@case("EMBEDDING_LOOKUP", "float32 dynamic dynamic+tensor")
def embedding_lookup(d):
    shape = d.ints(2, 9, 2)
    stored, scales = d.rng.integers(-127, 128, shape).astype(np.int8), d.floats(shape[0], 0.01, 0.1)
    table = d.floats(shape) if d.style == FLOAT else const(stored, scales[0] if "tensor" in d.style else scales)
    return Op(d.kind, [indices(d, shape[0], [d.int(1, 6)], [np.int32]), table], [result()])


@case("GATHER_ND", MOVED)
def gather_nd(d):
    x = d.x(d.shape())
    depth = d.int(1, len(x.shape))
    return Op(d.kind, [x, indices(d, x.shape[:depth], [*d.shape(0, 2), depth])], [like(x)])


@case("SCATTER_ND", f"{NUMBERS} bool")
def scatter_nd(d):
    shape, leading = d.shape(), d.shape(1, 2)
    depth = d.int(1, len(shape))
    picks = indices(d, shape[:depth], [*leading, depth], [np.int32])
    return Op(d.kind, [picks, d.x([*leading, *shape[depth:]]), shape], [d.y()])


@case("SPARSE_TO_DENSE", NUMBERS)
def sparse_to_dense(d):
    shape = d.ints(2, 4, d.int(1, 3))
    places = np.argwhere(d.floats(shape) > -0.5).astype(np.int32)
    values = d.x(d.pick([], [len(places)]))
    return Op(d.kind, [fed(places), shape, values, d.x([])], [d.y()], "SparseToDense")


@case("DYNAMIC_UPDATE_SLICE", MOVED)
def dynamic_update_slice(d):
    x = d.x(d.shape())
    update = d.x([d.pick(n, d.int(1, n)) for n in x.shape], like=x)
    return Op(d.kind, [x, update, fed(d.ints(-1, 4, len(x.shape)))], [like(x)])


@case("SEGMENT_SUM UNSORTED_SEGMENT_SUM UNSORTED_SEGMENT_PROD UNSORTED_SEGMENT_MAX UNSORTED_SEGMENT_MIN", NUMBERS)
def segments(d):
    x = d.x(d.shape(), -1, 1)
    if d.kind == "SEGMENT_SUM":
        return moving(d, x, np.cumsum([0, *d.ints(0, 1, x.shape[0] - 1)]))
    return moving(d, x, d.rng.integers(-1, 3, x.shape[: d.int(1, 2)]), 4)


@case("ONE_HOT", NUMBERS)
def one_hot(d):
    picks = indices(d, 6, d.shape(0, 3))
    return Op(d.kind, [picks, 5, d.operand([]), d.operand([])], [d.y()], "OneHot", axis=d.int(-1, len(picks.shape)))


@case("REVERSE_SEQUENCE", NUMBERS)
def reverse_sequence(d):
    x = d.x(d.shape(2))
    time, batch = d.rng.permutation(len(x.shape))[:2]
    lengths = indices(d, x.shape[time] + 1, [x.shape[batch]])
    return Op(d.kind, [x, lengths], [d.y()], "ReverseSequence", seqDim=time, batchDim=batch)


@case("MATRIX_DIAG MATRIX_SET_DIAG", NUMBERS)
def diagonals(d):
    x = d.x(d.shape(2))
    return Op(d.kind, [x] if d.kind == "MATRIX_DIAG" else [x, d.x([*x.shape[:-2], min(x.shape[-2:])])], [d.y()])


@case("BUCKETIZE", NUMBERS)
def bucketize(d):
    return Op(d.kind, [d.x(d.shape(), -1, 1)], [result(np.int32)], "Bucketize", boundaries=[-2, 0, 0.5, 3])


@case("WHERE", f"{NUMBERS} bool")
def where(d):
    return Op(d.kind, [d.x([*d.shape(0, 2), 24], -0.3, 0.3)], [result(np.int64)])


@case("UNIQUE", NUMBERS)
def unique(d):
    return Op(d.kind, [d.x([d.int(1, 20)], -1, 1)], [d.y(), result(np.int32)], "Unique")
