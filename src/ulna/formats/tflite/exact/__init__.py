"""`rounding="tflite"`: quantized operators in the arithmetic of LiteRT's reference kernels, to the bit.

Each is written as ops on plain integers, so that quantization keeps its one meaning for all that follows the reader.
Where a kernel works out a factor in float32 rather than float64, so does the code here: the last bit counts.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from ulna.errors import UnsupportedError
from ulna.formats.tflite.exact import (  # noqa: F401 (importing a family registers it)
    activations,
    arithmetic,
    detection,
    linear,
    recurrent,
    softmax,
    spatial,
)
from ulna.formats.tflite.exact.registry import EXACT
from ulna.formats.tflite.operators import Operator, Use, indexing, movement
from ulna.formats.tflite.tensors import Tensor

_EXACT_FAMILIES = {movement.__name__, indexing.__name__}
_EXACT_AS_THEY_ARE = {
    *("ARG_MAX", "ARG_MIN", "BITCAST", "CAST", "DENSIFY", "MAXIMUM", "MINIMUM", "REDUCE_MAX", "REDUCE_MIN"),
    *("RESIZE_NEAREST_NEIGHBOR", "SELECT", "SELECT_V2", "TOPK_V2"),
}
"""These, and the families above, round no quantized number."""


def exact_form(operator: Operator, use: Use[Any], inputs: Sequence[Tensor]) -> Operator:
    """What stands for `operator` in this use. Float layers stay as they are, whatever their weights."""
    computed = [*use.outputs, *(tensor for tensor in inputs if not tensor.is_constant)]
    storages = [storage for tensor in computed if (storage := use.effective(tensor.storage)).quantization]
    if not storages or use.kind.startswith("Signal"):
        return operator
    if use.kind in EXACT:
        if any(storage.is_per_axis for storage in storages):
            raise UnsupportedError("rounding='tflite' has no exact form for activations with several scales")
        return replace(operator, function=EXACT[use.kind])
    if use.kind in _EXACT_AS_THEY_ARE or operator.function.__module__ in _EXACT_FAMILIES:
        return operator
    raise UnsupportedError(f"rounding='tflite' has no exact form of a quantized {use.kind}")
