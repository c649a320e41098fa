"""One run on files, and what its outputs mean: best guesses, objects, segments or a picture."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import get_args

import numpy as np
from PIL import Image

from ulna import checks
from ulna.errors import InputError, OptionError
from ulna.ir import Array, TensorSpec
from ulna.runtime import Model
from ulna.tools.inputs import Feed, InputOptions, Inputs, read_inputs
from ulna.tools.inputs.images import FULL_SIZE, Scene
from ulna.tools.outputs import maps
from ulna.tools.outputs.detections import BoxOrder, Candidates, Detection, candidates, detect, has_raw_boxes
from ulna.tools.outputs.labels import Labels, class_names
from ulna.tools.outputs.scores import Guess, ranked, real_values, score_rows

_RAW_BOXES = "This looks like a detector, but decoding its boxes needs anchors that the file doesn't hold."


@dataclass(frozen=True)
class Output:
    spec: TensorSpec
    array: Array
    top: list[list[Guess]] = field(default_factory=list)
    """If the output is shaped like class scores: the best guesses for each item of the batch, or window of sound."""
    segments: list[maps.Segment] = field(default_factory=list)
    """If the output is a segmenter's: the classes that are present, the largest first."""
    mask: Array | None = None
    """If the output is a segmenter's: each pixel's class, at the output's size."""
    picture: Image.Image | None = None
    note: str = ""
    """How a mask or a picture was read."""

    @property
    def real(self) -> Array:
        return self.spec.dequantize(self.array)


@dataclass(frozen=True)
class Run:
    inputs: dict[str, str]
    """How each input was prepared."""
    outputs: list[Output]
    detections: list[Detection] | None = None
    """If the model is a detector: the objects, best first."""
    note: str = ""
    """How a detector's boxes were read, or why they couldn't be."""
    window_seconds: float | None = None
    """If sound ran in several windows, the length of each. The outputs are joined along their first axis."""
    scene: Scene | None = field(default=None, repr=False)

    def draw(self) -> Image.Image:
        """The boxes or the first mask over the picture, or the first output that is a picture."""
        from ulna.tools.outputs import drawing

        if self.scene and self.detections is not None:
            return drawing.boxes(self.scene, self.detections)
        for output in self.outputs:
            if self.scene and output.mask is not None:
                return drawing.mask(self.scene, output.mask, output.segments)
            if output.picture:
                return output.picture
        reason = f"only boxes, masks and pictures can be drawn, but {_shapes(self.outputs)}; save an .npz file"
        raise OptionError(f"{reason}. {self.note}" if self.note else reason)


def _shapes(outputs: Sequence[Output]) -> str:
    return f"the outputs have shapes {', '.join(str(list(output.array.shape)) for output in outputs)}"


def _joined(spec: TensorSpec, parts: Sequence[Array]) -> Array:
    """Windows of sound become the items of a batch."""
    if len({part.shape for part in parts}) > 1:
        raise InputError(f"output {spec.name!r} changes shape from one window of sound to the next; give one at a time")
    return np.concatenate(parts) if parts[0].ndim > 1 and len(parts[0]) == 1 else np.stack(parts)


def _outputs(model: Model, feed: Feed) -> list[Output]:
    try:
        results = [model.run(*arrays) for arrays in feed.runs()]
    except InputError as error:
        if any(FULL_SIZE in note for note in feed.notes.values()):
            raise InputError(f"{error}; --shape resizes the picture") from None
        raise
    arrays = results[0] if len(results) == 1 else map(_joined, model.outputs, zip(*results, strict=True))
    return list(map(Output, model.outputs, arrays))


def _with_guesses(
    model: Model, outputs: Sequence[Output], feed: Feed, labels: Labels | None, top: int
) -> list[Output] | None:
    """The outputs with their best guesses, if all are shaped like class scores, or if one is and there are labels."""
    batch_sizes = {feed.window_count, *(len(array) for array in feed.arrays if array.ndim)}
    tables = {place: score_rows(output.spec, output.array) for place, output in enumerate(outputs)}
    scores = {place: rows for place, rows in tables.items() if rows is not None and len(rows) in batch_sizes}
    is_classifier = len(scores) == len(outputs) or (labels is not None and len(scores) == 1)
    if not is_classifier:
        return None
    guessed = list(outputs)
    for place, rows in scores.items():
        names = class_names(model, rows.shape[1], labels if place == min(scores) else None)
        best = [[Guess(i, names[i] if names else None, float(row[i])) for i in ranked(row, top)] for row in rows]
        guessed[place] = replace(outputs[place], top=best)
    return guessed


def _object_names(model: Model, found: Candidates, labels: Labels | None) -> list[str]:
    stated = model.metadata.get("detection_classes")
    count = found.class_count or (stated if isinstance(stated, int) else None)
    return class_names(model, count, labels, highest=int(found.classes.max(initial=0))) or []


def _read_map(
    model: Model,
    place: int,
    output: Output,
    scene: Scene | None,
    kind: maps.MapKind | None,
    labels: Labels | None,
    threshold: float,
) -> Output | None:
    """The output with its segments or its picture, if it is shaped like either."""
    if (values := maps.as_map(real_values(output.spec, output.array), scene)) is None:
        return None
    operator, (height, width, channels) = maps.last_operator(model.imported.main, place), values.shape
    if kind is None:
        kind = maps.kind_of(values, operator, scene) if labels is None else "mask"
    if kind == "picture":
        if channels not in (1, 3):
            raise OptionError(f"output {output.spec.name!r} has {channels} channels, and a picture has 1 or 3")
        picture, scale = maps.picture(values, operator, scene)
        return replace(output, picture=picture, note=f"a picture of {width}×{height}, {scale}")
    mask = maps.pixel_classes(values, threshold)
    names = class_names(model, maps.class_count(values), labels, highest=int(mask.max()))
    is_foreground_score = channels == 1 and values.dtype.kind == "f"
    names = names or (["background", "foreground"] if is_foreground_score else [])
    note = f"a mask of {width}×{height}" + (f", foreground from {threshold:g}" if is_foreground_score else "")
    return replace(output, segments=maps.segments(mask, names), mask=mask, note=note)


def run(
    model: Model,
    inputs: Inputs,
    *,
    labels: Labels | None = None,
    top: int = 5,
    threshold: float = 0.5,
    boxes: BoxOrder | None = None,
    kind: maps.MapKind | None = None,
    options: InputOptions | None = None,
) -> Run:
    """Run once, or once for each window of a long recording, and read the outputs by their shapes.

    Args:
        inputs: Arrays or files: in the model's order, by name, or as one .npz file.
        labels: The classes' names, or a file of them. By default, those in the model's metadata.
        top: How many of the best classes to give.
        threshold: The lowest score for a detected object, or for a mask's foreground.
        boxes: The order of a box's four numbers. By default, the usual one for such outputs.
        kind: Whether the outputs are masks or pictures. By default, it is guessed.
        options: How to read the files.
    """
    top, threshold = checks.whole(top, "top"), checks.amount(threshold, "threshold")
    checks.one_of(boxes, (None, *get_args(BoxOrder)), "boxes")
    checks.one_of(kind, (None, *get_args(maps.MapKind)), "kind")
    feed = read_inputs(model, inputs, options)
    outputs, scene = _outputs(model, feed), feed.scene
    result = Run(feed.notes, outputs, window_seconds=feed.window_seconds, scene=scene)

    if scene and not kind:
        reals = [real_values(output.spec, output.array) for output in outputs]
        if found := candidates(reals, scene.input_size, boxes):
            detections, note = detect(found, scene, _object_names(model, found, labels), threshold, boxes)
            return replace(result, detections=detections, note=note)
        if has_raw_boxes(reals):
            result = replace(result, note=_RAW_BOXES)
    if boxes:
        raise OptionError(f"an order of boxes is for a detector that is given one picture, but {_shapes(outputs)}")
    if not kind and (guessed := _with_guesses(model, outputs, feed, labels, top)) is not None:
        return replace(result, outputs=guessed)
    as_maps = [_read_map(model, place, output, scene, kind, labels, threshold) for place, output in enumerate(outputs)]
    expects_a_map = kind is not None or labels is not None
    if all(as_maps) or (expects_a_map and any(as_maps)):
        return replace(result, outputs=[new or old for new, old in zip(as_maps, outputs, strict=True)])
    if kind:
        raise OptionError(f"a {kind} has the proportions of the input picture, but {_shapes(outputs)}")
    if labels is not None:
        raise OptionError(f"labels need an output of class scores, boxes or a mask, but {_shapes(outputs)}")
    return result
