"""A user's function is treated alike, whichever format calls for it."""

import numpy as np
import pytest

import ulna
from tests.armnn.files import tree
from tests.support.onnx_models import written
from tests.support.tflite_models import Op, build, fed, result
from ulna.formats.armnn.packing import pack

X = np.int32([1, 2])


def armnn_file():
    net = ulna.Network()
    net.output(net.stand_in(np.sort, [net.input("x", (2,), "int32")], [((2,), "int32")], name="Mine")[0], "y")
    return pack(tree(net))


FILES = {
    "tflite": lambda: build(Op("Mine", [fed(X)], [result(np.int32, shape=[2])])),
    "onnx": lambda: written("g (int32[2] x) => (int32[2] y) { y = local.Mine(x) }").data,
    "armnn": armnn_file,
}


@pytest.fixture(params=FILES)
def load(request):
    return lambda function: ulna.load(FILES[request.param](), custom_ops={"Mine": function})


def test_a_result_is_copied_into_the_declared_type(load):
    reused = np.zeros(2, np.int64)
    model = load(lambda x: np.negative(x, out=reused))
    (first,), (second,) = model.run(X), model.run(2 * X)
    assert (first.dtype, first.tolist(), second.tolist()) == (np.int32, [-1, -2], [-2, -4])


def test_an_exception_becomes_the_cause_of_a_run_error(load):
    with pytest.raises(ulna.RunError, match=r"layer .*ZeroDivisionError") as caught:
        load(lambda x: 1 / 0).run(X)
    assert isinstance(caught.value.__cause__, ZeroDivisionError)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x[:1], r"shape \[1\], not \[2\]"),
        (lambda x: (x, x), "2 results, not 1"),
        (lambda x: None, "arrays of numbers, not None"),
        (lambda x: x / 2, "gave float64, where the model holds int32"),
        (lambda x: np.negative(x, out=x), "read-only"),
    ],
)
def test_a_function_that_misbehaves(load, function, message):
    with pytest.raises(ulna.RunError, match=message):
        load(function).run(X)
