"""Outputs with a value for each place in a picture: a segmenter's classes, or a picture."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, TypeAlias

import numpy as np
from PIL import Image

from ulna.frontend import ImportedGraph, Key
from ulna.ir import Array
from ulna.tools.inputs.images import Scene
from ulna.tools.outputs.labels import is_background

MapKind: TypeAlias = Literal["mask", "picture"]

_SHORTEST_SIDE = 16
_COARSEST_STRIDE = 8
"""A map that is coarser than this is a backbone's features, or a detector's raw head."""
_MOST_CLASSES = 256
_KEEP_THE_RANGE = ("reshape", "squeeze", "unsqueeze", "transpose", "quantize", "dequantize", "resize", "identity")


@dataclass(frozen=True)
class Segment:
    index: int
    label: str | None
    share: float
    """Of the part of the picture that the model saw."""

    @property
    def is_background(self) -> bool:
        return is_background(self.label) if self.label else self.index == 0


def last_operator(graph: ImportedGraph, output: int) -> str:
    """The kind, in lower case, of the layer that gives an output its range."""
    key: Key = graph.outputs[output].key if output < len(graph.outputs) else None
    for layer in reversed(graph.layers):
        if key in layer.outputs and layer.inputs:
            if not (kind := layer.kind.lower()).startswith(_KEEP_THE_RANGE):
                return "sigmoid" if kind == "logistic" else kind
            key = layer.inputs[0]
    return ""


def as_map(array: Array, scene: Scene | None) -> Array | None:
    """The output as `[height, width, channels]`, if it has the input's proportions. Without a scene, any will do."""
    if array.dtype.kind not in "biuf" or array.ndim not in (2, 3, 4) or (array.ndim == 4 and len(array) != 1):
        return None
    cube = array.reshape((1, *array.shape)[-3:])
    layouts = [cube, np.moveaxis(cube, 0, -1)]  # if it is channels-last, and if it is channels-first
    if scene is None:
        fitting = [
            x for x in layouts if array.ndim == 4 and x.shape[2] in (1, 3) and min(x.shape[:2]) >= _SHORTEST_SIDE
        ]
        return fitting[0] if fitting else None
    width, height = scene.input_size
    if scene.channels_first or len(cube) == 1:
        layouts.reverse()  # the likelier one is tried first
    for layout in layouts:
        rows, columns, channels = layout.shape
        is_proportional = abs(rows * width - columns * height) <= max(width, height)
        is_fine = columns * _COARSEST_STRIDE >= width and min(rows, columns) >= min(_SHORTEST_SIDE, width, height)
        if is_proportional and is_fine and 0 < channels <= _MOST_CLASSES:
            return layout
    return None


def kind_of(values: Array, operator: str, scene: Scene | None) -> MapKind:
    """One channel or three may be either, so the last `operator` and the values decide."""
    channels = values.shape[2]
    if scene is None:
        return "picture"
    if channels == 3:
        is_softmax = values.min() >= 0 and np.allclose(values.sum(2), 1, atol=0.02)
        return "mask" if is_softmax else "picture"
    if channels > 1 or (values.dtype.kind != "f" and values.dtype != np.uint8):
        return "mask"
    if values.dtype == np.uint8:
        return "mask" if operator in ("cast", "arg_max") and values.max() < 128 else "picture"
    return "mask" if operator == "sigmoid" and scene.channels == 3 else "picture"


def class_count(values: Array) -> int | None:
    """Unknown if the model has already chosen each pixel's class."""
    if values.shape[2] > 1:
        return values.shape[2]
    return 2 if values.dtype.kind in "fb" else None


def pixel_classes(values: Array, threshold: float) -> Array:
    """One channel of floats scores the foreground, which is class 1."""
    if values.shape[2] > 1:
        return values.argmax(2)
    plane = values[..., 0]
    return (plane >= threshold if plane.dtype.kind == "f" else plane).astype(np.int64)


def segments(classes: Array, names: Sequence[str]) -> list[Segment]:
    """The classes that are present, the largest first."""
    present, counts = np.unique(classes, return_counts=True)
    labels = dict(enumerate(names))
    found = zip(present.tolist(), (counts / classes.size).tolist(), strict=True)
    return sorted((Segment(index, labels.get(index), share) for index, share in found), key=lambda x: -x.share)


def _black_and_white(values: Array, operator: str, scene: Scene | None) -> tuple[Array | float, Array | float, str]:
    """The values that stand for black and for white, and why."""
    low, high = float(values.min()), float(values.max())
    if values.dtype.kind in "iu" and values.dtype.itemsize == 1:
        limits = np.iinfo(values.dtype)
        return limits.min, limits.max, "plain pixels"
    if operator in ("sigmoid", "tanh"):
        return (0, 1, "from 0 to 1") if operator == "sigmoid" else (-1, 1, "from -1 to 1")
    if scene and values.shape[2] != scene.channels:  # such as a depth map, which has no range of its own
        return low, high if high > low else low + 1, f"stretched from {low:.4g} to {high:.4g}"
    if scene and scene.pixel_range:
        black, white = scene.pixel_range
        margin = (white - black).max() / 2
        is_within = black.min() - margin <= low and high <= white.max() + margin
        is_tiny = max(-low, high) <= margin / 64  # as when the input is from 0 to 255, and the output from 0 to 1
        if is_within and not is_tiny:
            return black, white, "on the input's scale"
    if high > 4:
        return 0, 255, "taken to be from 0 to 255"
    return (-1, 1, "taken to be from -1 to 1") if low < -0.5 else (0, 1, "taken to be from 0 to 1")


def picture(values: Array, operator: str, scene: Scene | None) -> tuple[Image.Image, str]:
    """An output of one channel or three, at its own size, and a note on how its values were read."""
    values = np.nan_to_num(values, posinf=0, neginf=0)
    black, white, note = _black_and_white(values, operator, scene)
    pixels = np.clip(np.rint((values.astype(np.float32) - black) / (white - black) * 255), 0, 255).astype(np.uint8)
    pixels = pixels[..., ::-1] if scene and scene.bgr else pixels
    return Image.fromarray(pixels if pixels.shape[2] == 3 else pixels[..., 0]), note
