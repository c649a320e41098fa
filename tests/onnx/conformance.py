"""The node cases that come with the `onnx` package."""

import warnings
from functools import cache
from typing import NamedTuple

import numpy as np
import onnx
from onnx import numpy_helper
from onnx.backend.test.case.node import collect_testcases


class Case(NamedTuple):
    name: str
    model: onnx.ModelProto
    inputs: list
    outputs: list
    rtol: float
    atol: float

    @property
    def is_plain(self):
        """Whether it takes and gives only tensors of NumPy's own numeric types."""
        return all(isinstance(x, np.ndarray) and x.dtype.isbuiltin == 1 and x.dtype.kind in "biuf" for x in self.arrays)

    @property
    def arrays(self):
        return [*self.inputs, *self.outputs]

    def check(self, outputs):
        for got, expected in zip(outputs, self.outputs, strict=True):
            assert (got.dtype, got.shape) == (expected.dtype, expected.shape)
            if got.dtype.name == "bfloat16":  # as onnx's own runner compares them
                np.testing.assert_allclose(got.astype("f"), expected.astype("f"), max(self.rtol, 2**-6), self.atol)
            else:
                np.testing.assert_allclose(got, expected, self.rtol, self.atol)


def _array(value):
    if isinstance(value, onnx.TensorProto):
        return numpy_helper.to_array(value)
    return np.asarray(value) if isinstance(value, np.generic | float | int) else value


@cache
def node_cases():
    """All but the `_expanded` ones, which repeat another with its function's body written out."""
    with warnings.catch_warnings(action="ignore"):
        loaded = collect_testcases(None)
    return [
        Case(case.name, case.model, list(map(_array, inputs)), list(map(_array, outputs)), case.rtol, case.atol)
        for case in loaded
        if "_expanded" not in case.name
        for inputs, outputs in case.data_sets
    ]
