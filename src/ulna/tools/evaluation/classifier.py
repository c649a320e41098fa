"""A model as a function from a picture's file to its best classes."""

from collections.abc import Sequence

import numpy as np

from ulna.errors import InputError, OptionError
from ulna.files import PathLike
from ulna.ir import Array
from ulna.runtime import Model
from ulna.tools.inputs.images import ImageOptions, ImageReader, Scene
from ulna.tools.outputs.detections import candidates, has_raw_boxes
from ulna.tools.outputs.maps import as_map
from ulna.tools.outputs.scores import ranked, real_values, score_rows

_USUAL_SIDE = 224


class Classifier:
    """Gives the best guesses for a picture, or the reason why it can't be read."""

    def __init__(self, model: Model, options: ImageOptions | None, count: int) -> None:
        if len(model.inputs) != 1:
            raise OptionError(f"evaluation needs a model with one input, not {len(model.inputs)}")
        self.model, self.count = model, count
        self.reader = ImageReader.for_input(model, model.inputs[0], options)

    def decode(self, path: PathLike) -> Array | str:
        try:
            return self.reader(path)
        except InputError as error:
            return str(error).removeprefix(f"{path} ")

    def _run(self, picture: Array) -> Sequence[Array]:
        self.model.reset()
        return self.model.run(picture)

    def _scores(self, arrays: Sequence[Array]) -> Array:
        for spec, array in zip(self.model.outputs, arrays, strict=True):
            if (rows := score_rows(spec, array)) is not None and len(rows) == 1:
                return rows[0]
        raise OptionError(f"evaluation needs class scores, but the outputs have shapes {[a.shape for a in arrays]}")

    def guesses(self, decoded: Array | str) -> list[int] | str:
        return decoded if isinstance(decoded, str) else ranked(self._scores(self._run(decoded)), self.count)

    def class_count(self) -> int:
        """Found by a run on a blank picture, which also shows whether the model is a classifier at all."""
        usual = (1 if axis == "N" else _USUAL_SIDE for axis in self.reader.layout)
        shape = [extent or default for extent, default in zip(self.reader.spec.shape, usual, strict=True)]
        blank = np.zeros(shape, self.reader.spec.dtype)
        arrays, scene = self._run(blank), Scene.of_array(blank)
        reals, refusal = list(map(real_values, self.model.outputs, arrays)), "evaluation is for classifiers"
        if scene and (candidates(reals, scene.input_size) or has_raw_boxes(reals)):
            raise OptionError(f"{refusal}, and this model is a detector; try `ulna run`")
        if scene and all(as_map(array, scene) is not None for array in reals):
            raise OptionError(f"{refusal}, and this model is a segmenter or makes pictures; try `ulna run`")
        return self._scores(arrays).size
