"""How near a lower precision stays to a float model's answers, and how near ONNX Runtime's `quantize_dynamic` does."""

import logging
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from benchmarks.agreement import Oracle, rms
from benchmarks.engines import Array, OnnxRuntime

YARDSTICK = "quantize_dynamic"


def relative_error(oracle: Oracle, run: Callable[..., Sequence[Array]]) -> float:
    """The root mean square of the worst output's error, as a share of that of the float answer."""
    got, errors = [run(*inputs) for inputs in oracle.inputs], []
    for i in range(len(got[0])):
        ours, true = (np.concatenate([outputs[i].ravel() for outputs in runs]) for runs in (got, oracle.expected))
        errors.append(rms(ours, true) / (rms(np.zeros_like(true), true) or 1))
    return max(errors)


def yardstick_error(oracle: Oracle, path: Path) -> float:
    """It too quantizes only the matrix products, which makes it closer than it is by default."""
    from onnxruntime.quantization import quantize_dynamic

    with tempfile.TemporaryDirectory() as folder:
        quantized = Path(folder) / path.name
        logging.disable(logging.WARNING)  # its advice on preprocessing
        try:
            quantize_dynamic(path, quantized, op_types_to_quantize=["MatMul"])
        finally:
            logging.disable(logging.NOTSET)
        return relative_error(oracle, OnnxRuntime(quantized).run)
