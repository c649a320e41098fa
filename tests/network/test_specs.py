"""What users hand to a `TensorSpec` or a `Quantization`."""

import numpy as np
import pytest

import ulna

PLAIN = ulna.TensorSpec("t", (2, 3), np.dtype(np.float32))
PER_AXIS = ulna.TensorSpec("t", (2, 3), np.dtype(np.int8), ulna.Quantization([1, 2], 0, 0))


@pytest.mark.parametrize("method", [PLAIN.quantize, PLAIN.dequantize, PER_AXIS.quantize, PER_AXIS.dequantize])
@pytest.mark.parametrize("given", [None, "3", {}, [[1], [1, 2]], 1j])
def test_only_real_numbers_are_converted(method, given):
    with pytest.raises(ulna.InputError, match="'t'"):
        method(given)


@pytest.mark.parametrize("shape", [(), (1, 3), (3, 2)])
def test_an_array_must_fit_the_axis_of_the_scales(shape):
    with pytest.raises(ulna.InputError, match="2 scales on axis 0"):
        PER_AXIS.quantize(np.ones(shape))


@pytest.mark.parametrize("arguments", [("a",), (1, None), (1, 2**70)])
def test_a_quantization_takes_numbers(arguments):
    with pytest.raises(ulna.ModelError, match="must be a number"):
        ulna.Quantization(*arguments)
