"""One run on files, and a classifier's best guesses."""

from dataclasses import dataclass, field

import numpy as np

from ulna import checks
from ulna.errors import InputError, OptionError
from ulna.ir import Array, TensorSpec, is_float
from ulna.runtime import Model
from ulna.tools.images import FULL_SIZE
from ulna.tools.inputs import InputOptions, Inputs, read_inputs
from ulna.tools.labels import Labels, class_names


@dataclass(frozen=True)
class Guess:
    index: int
    label: str | None
    score: float


@dataclass(frozen=True)
class Output:
    spec: TensorSpec
    array: Array
    top: list[list[Guess]] = field(default_factory=list)
    """If the output is shaped like class scores: the best guesses for each item of the batch."""

    @property
    def real(self) -> Array:
        return self.spec.dequantize(self.array)


@dataclass(frozen=True)
class Run:
    inputs: dict[str, str]
    """How each input was prepared."""
    outputs: list[Output]


def score_rows(spec: TensorSpec, array: Array) -> Array | None:
    """The output as `[batch, classes]` real numbers, if that is what it looks like."""
    shape = (1, *array.shape) if array.ndim == 1 else array.shape
    if sum(n != 1 for n in shape[1:]) != 1 or not array.size or not (spec.quantization or is_float(spec.dtype)):
        return None
    return spec.dequantize(array).astype(np.float64).reshape(shape[0], -1)


def ranked(scores: Array, count: int) -> list[int]:
    """The indices of the best scores. Of equal ones, the lower index comes first. A NaN leads, so that it is seen."""
    return np.argsort(np.where(np.isnan(scores), -np.inf, -scores), kind="stable")[:count].tolist()


def run(
    model: Model, inputs: Inputs, *, labels: Labels | None = None, top: int = 5, options: InputOptions | None = None
) -> Run:
    """Run once. Outputs are ranked as class scores if all of them are shaped so."""
    feed, top = read_inputs(model, inputs, options), checks.whole(top, "top")
    try:
        arrays = model.run(*feed.arrays)
    except InputError as error:
        unsized = any(FULL_SIZE in note for note in feed.notes.values())
        raise InputError(f"{error}; --shape resizes the picture" if unsized else str(error)) from None
    outputs = list(map(Output, model.outputs, arrays))
    batches = {1, *(len(array) for array in feed.arrays if array.ndim)}
    tables = ((output, score_rows(output.spec, output.array)) for output in outputs)
    scored = [(output, rows) for output, rows in tables if rows is not None and len(rows) in batches]
    if len(scored) < len(outputs) and (labels is None or len(scored) != 1):
        if labels is not None:
            shapes = ", ".join(str(list(array.shape)) for array in arrays)
            raise OptionError(f"labels need an output of class scores, but the outputs have shapes {shapes}")
        scored = []
    for place, (output, rows) in enumerate(scored):
        names = class_names(model, rows.shape[1], None if place else labels)
        output.top.extend(
            [Guess(i, names[i] if names else None, float(row[i])) for i in ranked(row, top)] for row in rows
        )
    return Run(feed.notes, outputs)
