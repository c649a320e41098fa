"""Each program runs on LiteRT's interpreter and on Ulna's, and must see the same."""

import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter as RealInterpreter
from ai_edge_litert.interpreter import OpResolverType

import ulna
from tests.support.commands import FLOAT, INT8
from tests.support.tflite_models import Graph, Op, build, const, fed, result, variable
from ulna.dropin.litert import Delegate, Interpreter, load_delegate

RNG = np.random.default_rng(0)
PICTURES = RNG.uniform(-1, 1, (3, 28, 28, 1)).astype(np.float32)


def assert_same(got, want):
    if isinstance(want, dict):
        assert got.keys() == want.keys()
        for key in got:
            assert_same(got[key], want[key])
    elif isinstance(want, list | tuple):
        for ours, theirs in zip(got, want, strict=True):
            assert_same(ours, theirs)
    elif isinstance(want, np.ndarray):
        assert (got.shape, got.dtype) == (want.shape, want.dtype)
        np.testing.assert_allclose(got, want, atol=1e-5)
    else:
        assert got == want


def check(program, content, **options):
    assert_same(*(list(program(kind(model_content=content, **options))) for kind in (Interpreter, RealInterpreter)))


def two_signatures():
    x, y, z = (fed(np.zeros(2, np.float32)) for _ in range(3))
    first = Graph(Op("SUB", [x, y], [result(shape=[2])], "Sub"))
    second = Graph(Op("MUL", [z, const([3.0])], [result(shape=[2])], "Mul"))
    signatures = {"less": (first, {"b": y, "a": x}, {"d": first.outputs[0]})}
    return build(first, second, signatures=signatures | {"triple": (second, {"z": z}, {"t": second.outputs[0]})})


def test_details():
    def program(interpreter):
        yield interpreter.get_input_details(), interpreter.get_output_details(), interpreter.get_signature_list()
        yield interpreter.get_tensor_details()

    check(program, INT8.read_bytes())


def test_copies_views_and_resizing():
    def program(interpreter):
        x, y = interpreter.get_input_details()[0]["index"], interpreter.get_output_details()[0]["index"]
        source, scores = interpreter.tensor(x), interpreter.tensor(y)
        for batch in (1, 3, 1):
            interpreter.resize_tensor_input(x, [batch, 28, 28, 1], strict=True)
            interpreter.allocate_tensors()
            yield interpreter.get_output_details(), scores().shape
            interpreter.set_tensor(x, PICTURES[:batch])
            interpreter.invoke()
            yield interpreter.get_tensor(y)
            source()[0] = PICTURES[2]
            interpreter.invoke()
            yield scores().copy(), interpreter.get_tensor(x), interpreter.get_tensor(1)

    check(program, FLOAT.read_bytes())


@pytest.mark.filterwarnings("ignore:Warning. Enabling")
def test_tensors_between_layers():
    def program(interpreter):
        interpreter.allocate_tensors()
        interpreter.set_tensor(0, PICTURES[:1])
        interpreter.invoke()
        yield interpreter.get_tensor(3)

    check(program, FLOAT.read_bytes(), experimental_preserve_all_tensors=True)


def test_tensors_hold_what_a_signature_was_last_called_with():
    def program(interpreter):
        interpreter.allocate_tensors()
        less, triple = map(interpreter.get_signature_runner, ("less", "triple"))
        shape = less.get_input_details()["a"]["shape"]
        for extents in (shape, [*shape[:-1], 7]):
            yield less(a=np.full(extents, 5, "f"), b=np.ones(extents, "f"))
            ports = [*interpreter.get_input_details(), *interpreter.get_output_details()]
            yield ports, less.get_output_details(), [interpreter.get_tensor(port["index"]) for port in ports]
        triple(z=np.ones(triple.get_input_details()["z"]["shape"], "f"))
        yield interpreter.get_tensor(triple.get_output_details()["t"]["index"], 1)

    check(program, two_signatures())


def test_an_input_starts_with_its_stored_value():
    x, offset = fed([1.0, 2, 3]), const([10.0, 20, 30])

    def program(interpreter):
        interpreter.allocate_tensors()
        interpreter.set_tensor(0, x.data)
        interpreter.invoke()
        yield interpreter.get_tensor(1), interpreter.get_tensor(2)

    check(program, build(Graph(Op("ADD", [x, offset], [result()], "Add"), inputs=[x, offset])))


def test_signatures_and_sizes_that_the_file_fixes():
    def program(interpreter):
        yield interpreter.get_signature_list()
        less, triple = map(interpreter.get_signature_runner, ("less", "triple"))
        yield less.get_input_details(), triple.get_output_details()
        for size in (2, 5, 2):
            a = np.arange(size, dtype=np.float32)
            yield less(a=a, b=a * a), triple(z=a)

    def resizing(interpreter):
        for index in (0, 1):
            interpreter.resize_tensor_input(index, [4])
        interpreter.allocate_tensors()
        interpreter.set_tensor(0, np.float32([1, 2, 3, 4]))
        interpreter.set_tensor(1, np.float32([1, 1, 1, 1]))
        interpreter.invoke()
        yield interpreter.get_tensor(2), interpreter.get_output_details()[0]["shape"]

    check(program, two_signatures())
    check(resizing, two_signatures())


def test_variables_last_until_they_are_reset():
    weights = [const(RNG.normal(size=shape).astype(np.float32)) for shape in ((3, 2), (3, 3), (3,))]
    operands = [fed(np.zeros((1, 2), np.float32)), *weights, variable((1, 3))]

    def program(interpreter):
        interpreter.allocate_tensors()
        for step in range(5):
            if step == 3:
                interpreter.reset_all_variables()
            interpreter.set_tensor(0, np.float32([[1, -1]]))
            interpreter.invoke()
            yield interpreter.get_tensor(interpreter.get_output_details()[0]["index"])

    check(program, build(Op("RNN", operands, [result(shape=(1, 3))], "RNN", fusedActivationFunction=4)))


@pytest.mark.parametrize(
    ("kind", "mistake"),
    [
        (RuntimeError, lambda i: i.invoke()),
        (RuntimeError, lambda i: i.resize_tensor_input(0, [1, 14, 14, 1], strict=True)),
        (ValueError, lambda i: i.set_tensor(0, PICTURES[:1])),
        (ValueError, lambda i: (i.allocate_tensors(), i.set_tensor(0, PICTURES))),
        (ValueError, lambda i: (i.allocate_tensors(), i.set_tensor(0, PICTURES[:1].astype(np.float64)))),
        (ValueError, lambda i: i.get_tensor(99)),
        (ValueError, lambda i: i.get_signature_runner("absent")),
        (ValueError, lambda i: type(i)(model_path="absent.tflite")),
    ],
)
def test_mistakes_raise_what_litert_raises(kind, mistake):
    with pytest.raises(kind):
        mistake(RealInterpreter(str(FLOAT)))
    with pytest.raises(kind) as caught:
        mistake(Interpreter(FLOAT))
    assert isinstance(caught.value, ulna.Error)


def test_the_delegates_options():
    options = {"backends": "CpuRef", "number-of-threads": "1", "logging-severity": "info", "debug-data": "0"}
    model = Interpreter(INT8, experimental_delegates=[load_delegate("libarmnnDelegate.so", options)])._model
    assert (list(model.devices), model.threads) == (["CpuRef"], 1)
    for library, options, message in [
        ("libedgetpu.so.1", {}, "not Arm NN's delegate"),
        ("libarmnnDelegate.so", {"timeline-profiling": "1"}, "not supported"),
        ("libarmnnDelegate.so", {"logging-severity": "loud"}, "must be one of"),
        ("libarmnnDelegate.so", {"reduce-fp32-to-fp16": "no"}, "must be true, false, 1 or 0"),
        ("libarmnnDelegate.so", {"backend": "CpuAcc"}, "no option named 'backend'"),
    ]:
        with pytest.raises(ValueError, match=message):
            load_delegate(library, options)


def test_the_delegate_prints_draws_and_passes_over_backends_that_are_absent(tmp_path, capsys):
    options = {"backends": "EthosNAcc,CpuAcc", "debug-data": "1", "serialize-to-dot": tmp_path / "graph.dot"}
    interpreter = Interpreter(INT8, experimental_delegates=[Delegate("libarmnnDelegate.so", options)])
    interpreter.allocate_tensors()
    interpreter.invoke()
    assert "layerName" in capsys.readouterr().out
    assert (tmp_path / "graph.dot").read_text().startswith("digraph")


def test_what_tools_ask_about_a_model():
    def program(interpreter):
        yield interpreter.num_subgraphs(), interpreter._get_ops_details(), interpreter._get_full_signature_list()
        yield interpreter._get_tensor_details(0, subgraph_index=1)

    check(program, two_signatures(), experimental_disable_delegate_clustering=True)


def test_output_details_are_planned_once_and_the_run_uses_that_plan(caplog):
    interpreter = Interpreter(FLOAT)
    interpreter.resize_tensor_input(interpreter.get_input_details()[0]["index"], [3, 28, 28, 1])
    interpreter.allocate_tensors()
    interpreter.get_output_details()[0]["shape"][0] = 9
    with caplog.at_level("INFO", "ulna"):
        assert interpreter.get_output_details()[0]["shape"].tolist() == [3, 10]
        interpreter.invoke()
    assert "planned" not in caplog.text


def test_a_recurrent_layers_state_can_be_read_and_written():
    weights = [const(RNG.uniform(-1, 1, shape).astype(np.float32)) for shape in ((2, 3), (2, 2), (2,))]
    inputs = [fed(np.zeros((1, 3), np.float32)), *weights, variable([1, 2])]
    content = build(Graph(Op("RNN", inputs, [result(shape=[1, 2])], "RNN")))
    x = RNG.uniform(-1, 1, (1, 3)).astype(np.float32)

    def program(interpreter):
        interpreter.allocate_tensors()
        source, *_, state = interpreter._get_ops_details()[0]["inputs"].tolist()
        interpreter.set_tensor(source, x)
        for change in (
            lambda: interpreter.tensor(state)().fill(0.5),
            lambda: interpreter.set_tensor(state, -x[:, :2]),
            interpreter.reset_all_variables,
        ):
            change()
            yield interpreter.get_tensor(state)
            interpreter.invoke()
            yield interpreter.get_tensor(state)

    check(program, content, experimental_op_resolver_type=OpResolverType.BUILTIN_REF)
