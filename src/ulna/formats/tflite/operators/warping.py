"""MediaPipe's resampling and landmarks. A matrix is 4×4, and acts on the column (x, y, 0, 1)."""

from functools import partial, reduce
from itertools import product

import numpy as np

from ulna.formats.tflite.attributes import Attributes
from ulna.formats.tflite.operators.operands import require_rank
from ulna.formats.tflite.operators.registry import Use, custom_operator
from ulna.ir import FLOAT32, INT32, Value
from ulna.ops import Builder, constant
from ulna.ops.checks import require

_SIZE = "output_height output_width"
_CROP = f"{_SIZE} left_rotation_idx right_rotation_idx target_rotation_radians subset_idxs scale_x scale_y"
_SECOND = "version 2"


@custom_operator("Resampler", partial(Attributes, known="T"))
def resampler(b: Builder, use: Use[Attributes], image: Value, points: Value) -> Value:
    """Bilinear samples at `points[batch, ..., (x, y)]`. The image is zero past its edges."""
    require_rank(image, 4)
    require(points.rank > 2 and points.shape[-1] == 2, f"{list(points.shape)} is not a batch of points")
    padded = b.pad(image, ((0, 0), (1, 1), (1, 1), (0, 0)))
    batch, height, width, channels = padded.shape
    pixels = b.reshape(padded, (batch, height * width, channels))

    def neighbours(coordinate: Value, extent: int) -> list[tuple[Value, Value]]:
        below = b.map("floor", coordinate)
        share = b.sub(coordinate, below)
        indices = [b.cast(b.clamp(b.add(below, step), 0, extent - 1), INT32) for step in (1, 2)]
        return list(zip((b.squeeze(index, [-1]) for index in indices), (b.sub(1, share), share), strict=True))

    xs, ys = b.split(points, -1, (1, 1))
    terms = [
        b.mul(b.gather(pixels, b.add(b.mul(row, width), column), 1, batch_axes=1), b.mul(row_share, column_share))
        for (row, row_share), (column, column_share) in product(neighbours(ys, height), neighbours(xs, width))
    ]
    return reduce(b.add, terms)


def _output_size(p: Attributes) -> tuple[int, int]:
    width, height = p.get("output_width", int), p.get("output_height", int)
    require(0 < width < 2**13 and 0 < height < 2**13, f"an output of {height}×{width} is out of range")
    return width, height


def _transformed(b: Builder, points: Value, matrix: Value) -> Value:
    rows = b.reshape(matrix, (4, 4))
    linear, shift = (b.transpose(b.crop(rows, (range(2), columns)), (1, 0)) for columns in (range(2), range(3, 4)))
    return b.add(b.matmul(points, linear), shift)


@custom_operator("TransformTensorBilinear", partial(Attributes, known=_SIZE), note=_SECOND)
def transform_tensor(b: Builder, use: Use[Attributes], image: Value, matrix: Value) -> Value:
    """Each pixel's centre is transformed into the image. One that lands past its outer centres gives zero."""
    require_rank(image, 4)
    centres = constant(np.indices(_output_size(use.options), FLOAT32).T[None] + np.float32(0.5))
    points = b.sub(_transformed(b, centres, matrix), 0.5)
    _, height, width, _ = image.shape
    last = b.shape_tensor([width - 1, height - 1], (2,), points.dtype)
    within = b.map("and", b.map("greater_equal", points, 0), b.map("less_equal", points, last))
    return b.select(b.reduce("min", within, [-1]), resampler(b, use, image, points), 0)


@custom_operator("TransformLandmarks", partial(Attributes, known=""), note=_SECOND)
def transform_landmarks(b: Builder, use: Use[Attributes], landmarks: Value, matrix: Value) -> Value:
    require_rank(landmarks, 3)
    plane, depth = b.split(landmarks, 2, (2, landmarks.shape[2] - 2))
    return b.concat([_transformed(b, plane, matrix), depth], 2)


@custom_operator("Landmarks2TransformMatrix", partial(Attributes, known=_CROP), note=_SECOND)
def crop_matrix(b: Builder, use: Use[Attributes], landmarks: Value) -> Value:
    """The matrix from a crop to the image. The crop bounds some landmarks, and is turned by the line through two."""
    p = use.options
    size, chosen = np.array(_output_size(p)), [p.get(f"{side}_rotation_idx", int) for side in ("left", "right")]
    chosen += p.get("subset_idxs", list)
    points = b.slice(b.reshape(landmarks, (-1, 3)), 1, range(2))
    fits = len(chosen) > 2 and all(isinstance(i, int) and 0 <= i < points.shape[0] for i in chosen)
    require(fits, f"its options name landmarks that are not among the {points.shape[0]}")
    left, right, subset = b.split(b.gather(points, np.array(chosen), 0), 0, (1, 1, len(chosen) - 2))

    run, rise = b.split(b.sub(right, left), 1, (1, 1))
    angle = b.sub(b.map("atan2", rise, run), p.get("target_rotation_radians", float, 0.0))
    turn = b.add(b.mul(b.map("cos", angle), np.eye(2)), b.mul(b.map("sin", angle), np.array([[0, -1], [1, 0]])))
    upright = b.matmul(subset, turn)
    low, high = b.reduce("min", upright, [0]), b.reduce("max", upright, [0])
    extent = b.mul(b.sub(high, low), np.array([p.get("scale_x", float), p.get("scale_y", float)]))
    corner = b.mul(b.sub(b.add(low, high), extent), 0.5)
    columns = (
        b.mul(turn, b.div(extent, size)),
        constant(np.zeros((2, 1), FLOAT32)),
        b.reduce("sum", b.mul(turn, corner), [1]),
    )
    return b.unsqueeze(b.concat([b.concat(columns, 1), constant(np.eye(4, dtype=FLOAT32)[2:])], 0), [0])
