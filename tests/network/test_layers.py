import pickle

import numpy as np
import pytest

import ulna
from tests.network.cases import CASES, Maker, assert_close


@pytest.mark.parametrize("name", CASES)
def test_each_layer_gives_what_numpy_does(name, backend):
    m = Maker(name)
    with ulna.load(m.net, backends=[backend, "CpuRef"] if name == "stand_in" else [backend]) as model:
        assert_close(name, model.outputs, model.run(*m.arrays), m.expected)


def test_shapes_and_types_are_known_at_the_call():
    net = ulna.Network()
    x = net.input("x", (1, 8, 8, 3), "uint8", (0.5, 3))
    y = net.pool2d(x, "max", 2)
    assert (y.shape, y.dtype, y.quantization) == ((1, 4, 4, 3), np.uint8, ulna.Quantization(0.5, 3))
    assert net.argmax(y, dtype="int64").dtype == np.int64


def test_an_array_serves_as_any_layers_first_operand():
    net = ulna.Network()
    assert net.pool2d(np.ones((1, 4, 4, 3)), "max", 2).shape == (1, 2, 2, 3)


@pytest.mark.parametrize(("padding", "layout"), [("same", "NCHW"), ("SAME", "NCHW"), ("same", "nchw")])
def test_words_mean_the_same_in_either_case(padding, layout):
    net = ulna.Network()
    x, weights = net.input("x", (1, 2, 4, 5)), np.ones((6, 2, 3, 3))
    assert net.transpose_conv2d(x, weights, stride=2, padding=padding, layout=layout).shape == (1, 6, 8, 10)


def test_a_numpy_integer_counts_parts_too():
    net = ulna.Network()
    assert [part.shape for part in net.split(net.input("x", [2]), np.int64(2), 0)] == [(1,), (1,)]


def test_layers_keep_their_names():
    net = ulna.Network()
    net.output(net.relu(net.relu(net.relu(net.input("x", [2]), name="first"))), "y")
    model = ulna.load(net, backends=["CpuRef"], keep="all")
    assert {"y", "first", "Activation"} <= {spec.name for spec in model.outputs}


def test_a_network_keeps_its_own_copy_of_weights():
    net, weights = ulna.Network(), np.ones((2000, 1), np.float32)
    net.output(net.fully_connected(net.input("x", (1, 1)), weights))
    weights[:] = 7
    assert ulna.load(net, backends=["CpuRef"]).run(np.ones((1, 1), np.float32))[0].max() == 1


def test_a_model_of_a_network_can_be_pickled():
    m = Maker("conv2d int8")
    model = ulna.load(m.net, backends=["CpuRef"])
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(model)).run(*m.arrays)[0], model.run(*m.arrays)[0])


MISTAKES = {
    r"Convolution2d\): weights \[4, 3, 3, 2\].*\[1, 8, 8, 3\]": lambda net, x, q: net.conv2d(x, np.ones((4, 3, 3, 2))),
    "weights must have 4 axes": lambda net, x, q: net.conv2d(x, np.ones((4, 3)), padding="same"),
    "stride must be an integer or 2": lambda net, x, q: net.conv2d(x, np.ones((4, 3, 3, 3)), stride=(1, 1, 1)),
    "must be positive": lambda net, x, q: net.pool2d(x, "max", 2, stride=0),
    'padding is "valid"': lambda net, x, q: net.pool2d(x, "max", 2, padding="full"),
    "can't be in NDHWC": lambda net, x, q: net.pool2d(x, "max", 2, layout="NDHWC"),
    "'swish' is no ActivationFunction; choose from sigmoid": lambda net, x, q: net.activation(x, "swish"),
    "no option 'strides'": lambda net, x, q: net.pool2d(x, "max", 2, strides=1),
    "don't broadcast": lambda net, x, q: x + np.ones(5),
    "give its output's quantization": lambda net, x, q: q + q,
    "follow it with quantize": lambda net, x, q: net.reshape(q, [4], quantization=(1, 0)),
    "needs quantization": lambda net, x, q: net.fully_connected(q, np.ones((2, 4), np.int8), quantization=(1, 0)),
    "must be positive and finite": lambda net, x, q: net.quantize(x, "int8", (0, 0)),
    "no complex64 tensors": lambda net, x, q: net.input("z", [1], "complex64"),
    "shape of whole numbers": lambda net, x, q: net.input("z", [None, 3]),
    "'x' is taken": lambda net, x, q: net.relu(x, name="x"),
    "another network": lambda net, x, q: ulna.Network().relu(x),
    "expected a tensor or numbers": lambda net, x, q: net.relu("x"),
    "softmax: axis must be an integer, not 1.0": lambda net, x, q: net.softmax(x, 1.0),
    "beta must be a number": lambda net, x, q: net.softmax(x, beta="2"),
    "stack: an argument has the wrong form": lambda net, x, q: net.stack([x.shape]),
    "a name must be a string": lambda net, x, q: net.output(x, 1),
    "can't be split into 3": lambda net, x, q: net.split(x, 3, 1),
    "must be constants": lambda net, x, q: net.fill(net.input("shape", [2], "int32"), 1),
    "no tensor 'bias'": lambda net, x, q: net.lstm(x, x, x, {"bias": [1]}),
    "lacks its input to forget weights": lambda net, x, q: net.lstm(x, x, x, {}),
    r"add one with net.output": lambda net, x, q: ulna.load(net),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_is_reported_at_the_call_and_leaves_no_trace(message):
    net = ulna.Network()
    x, q = net.input("x", (1, 8, 8, 3)), net.input("q", (1, 4), "int8", (0.5, 0))
    with pytest.raises(ulna.ModelError, match=message):
        MISTAKES[message](net, x, q)
    net.output(x)
    assert not net.imported().main.layers
