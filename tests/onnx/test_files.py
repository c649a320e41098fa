"""Reading: the forms that files come in, and what is said of those that are wrong."""

import subprocess
import sys

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

import ulna
from tests.support.onnx_models import Fixed, floats, single, written
from tests.support.systems import needs_links
from ulna.formats import onnx as reader

X, WEIGHTS = floats(2, 40), floats(40, 30).round(3)  # older releases of onnx print only six digits


def product():
    return single("MatMul", X, Fixed(WEIGHTS))


def run(source, *inputs, **options):
    return ulna.load(source, backends=["CpuRef"], **options).run(*inputs)


def assert_is_the_product(source):
    np.testing.assert_allclose(run(source, X)[0], X @ WEIGHTS, 1e-5, 1e-5)


def constant_model(tensor, dtype=None):
    output = helper.make_tensor_value_info("c", dtype or tensor.data_type, None)
    return helper.make_model(
        helper.make_graph([], "g", [], [output], [tensor]), opset_imports=[helper.make_opsetid("", 21)]
    )


@pytest.mark.parametrize("syntax", ["textproto", "json", "onnxtxt"])
@pytest.mark.parametrize("edit", [bytes, lambda text: b"\xef\xbb\xbf" + text.replace(b"\n", b"\r\n")])
@pytest.mark.filterwarnings("ignore:The onnxtxt format")
def test_text_is_read_as_editors_save_it(syntax, edit):
    assert_is_the_product(edit(onnx.serialization.registry.get(syntax).serialize_proto(product().model)))


@pytest.mark.parametrize("dtype", ["?", "i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8", "f2", "f4", "f8"])
@pytest.mark.parametrize("raw", [False, True])
def test_each_type_is_read_from_bytes_and_from_lists(dtype, raw):
    dtype = np.dtype(dtype)
    extremes = [np.iinfo(dtype).min, np.iinfo(dtype).max] if dtype.kind in "iu" else [-1.5, 0]
    values = np.array([*extremes, 1, 100], dtype).reshape(2, 2)
    code = helper.np_dtype_to_tensor_dtype(dtype)
    tensor = helper.make_tensor("c", code, values.shape, values.tobytes() if raw else values.ravel(), raw)
    np.testing.assert_array_equal(run(constant_model(tensor).SerializeToString())[0], values, strict=True)


def test_weights_are_views_of_the_file():
    data = product().data
    assert np.shares_memory(reader.read(data).main.constants["x1"].data, np.frombuffer(data, np.uint8))


def test_a_sparse_initializer_is_filled_in():
    model = written("g () => (float[2,3] y) { y = Identity(s) }").model
    parts = numpy_helper.from_array(np.array([5, 7], "f"), "s"), numpy_helper.from_array(np.array([[0, 1], [1, 2]]))
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(*parts, [2, 3]))
    assert run(model.SerializeToString())[0].tolist() == [[0, 5, 0], [0, 0, 7]]


def test_four_bit_weights_dequantize_and_nothing_else_reads_them():
    def model(body):
        sample = written(f"g (float[5] x) => (float[5] y) {{ {body} }}", s=np.float32(0.5))
        sample.model.graph.initializer.append(helper.make_tensor("w", TensorProto.INT4, [5], [-8, 7, -1, 0, 3]))
        return sample.data

    assert run(model("y = DequantizeLinear(w, s)"), floats(5))[0].tolist() == [-4, 3.5, -0.5, 0, 1.5]
    with pytest.raises(ulna.UnsupportedError, match="int4 tensors can only"):
        ulna.load(model("q = QuantizeLinear(x, s, w) y = Cast<to = 1>(q)"))


def test_nodes_may_be_out_of_order_and_an_initializer_may_be_listed_as_an_input():
    sample = written("g (float[2] x, float[2] k) => (float[2] y) { y = Neg(t) t = Add(x, k) }", k=np.ones(2, "f"))
    assert run(sample.data, np.array([1, 2], "f"))[0].tolist() == [-2, -3]


def test_a_models_function_does_not_reach_into_the_standard_ones():
    function = '<domain: "", opset_import: ["": 21]> Tanh (x) => (y) { y = Mish(x) }'
    data = written(f"g (float[2] x) => (float[2] y) {{ y = Tanh(x) }} {function}").data
    x = floats(2)
    np.testing.assert_allclose(run(data, x)[0], x * np.tanh(np.logaddexp(x, 0)), 1e-5)


def test_an_operator_is_not_expanded_from_an_older_opsets_body(monkeypatch):
    monkeypatch.setattr(onnx.defs, "onnx_opset_version", lambda: 21)
    ulna.load(single("Softsign", X, opset=21).data)
    with pytest.raises(ulna.UnsupportedError, match="Softsign at opset 22 needs a newer `onnx` package"):
        ulna.load(single("Softsign", X, opset=22).data)


def test_a_plain_model_loads_without_the_onnx_package(tmp_path):
    (tmp_path / "m.onnx").write_bytes(product().data)
    script = "import sys, ulna; ulna.load('m.onnx'); assert not {'onnx', 'ml_dtypes', 'google'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)


@pytest.fixture
def external(tmp_path):
    """Saves a model whose weights are at `location`, and a copy of the weights both inside and outside its folder."""

    def save(location, offset=0):
        model, folder = product().model, tmp_path / "model"
        folder.mkdir(exist_ok=True)
        for place in (folder, tmp_path):
            (place / "weights").write_bytes(bytes(3) + WEIGHTS.tobytes())
        onnx.external_data_helper.set_external_data(model.graph.initializer[0], str(location), offset + 3)
        model.graph.initializer[0].ClearField("raw_data")
        (folder / "m.onnx").write_bytes(model.SerializeToString())
        return folder / "m.onnx"

    return save


def test_external_data_is_read_from_beside_the_model(external):
    assert_is_the_product(external("weights"))
    with pytest.raises(ulna.ModelError, match="load the model by its path"):
        ulna.load(external("weights").read_bytes())


@needs_links
def test_external_data_is_read_from_a_cache_of_links(external, tmp_path):
    blob, snapshot = external("linked"), tmp_path / "snapshot"
    snapshot.mkdir()
    (snapshot / "m.onnx").symlink_to(blob)
    (snapshot / "linked").symlink_to(blob.parent / "weights")
    assert_is_the_product(snapshot / "m.onnx")


def test_external_data_is_confined_to_the_folder(external, tmp_path):
    for location in ("../weights", tmp_path / "weights"):
        with pytest.raises(ulna.ModelError, match="outside the model's folder"):
            ulna.load(external(location))


@needs_links
def test_external_data_follows_no_link_out_of_the_folder(external, tmp_path):
    (external("weights").parent / "link").symlink_to(tmp_path / "weights")
    with pytest.raises(ulna.ModelError, match="outside the model's folder"):
        ulna.load(external("link"))


@pytest.mark.skipif(sys.platform != "win32", reason="needs Windows' network paths")
def test_external_data_on_another_machine_is_not_looked_for(external, monkeypatch):
    path, asked = external(r"\\host.invalid\share\weights"), []
    with monkeypatch.context() as patch, pytest.raises(ulna.ModelError, match="outside the model's folder"):
        patch.setattr(type(path), "resolve", lambda self: asked.append(self.drive) or self)
        ulna.load(path)
    assert set(asked) == {path.drive}


@pytest.mark.parametrize(
    ("location", "offset", "message"),
    [("gone", 0, "missing"), (".", 0, "missing"), ("weights", 1, "too short"), ("a\0", 0, "can't be read")],
)
def test_faulty_external_data_is_named(external, location, offset, message):
    with pytest.raises(ulna.ModelError, match=message):
        ulna.load(external(location, offset))


def of_vector(body, **options):
    return written(f"g (float[2] x) => (float[2] y) {{ {body} }}", **options).data


RECURSIVE = """g (float[2] x) => (float[2] y) { y = local.F(x) }
<domain: "local", opset_import: ["": 21, "local": 1]> F (x) => (y) { y = local.F(x) }"""
DOUBLING = "g (float[2] x) => (float[2] y) { y = local.F0(x) }" + "".join(
    f'<domain: "local", opset_import: ["": 21, "local": 1]> F{i} (x) => (y) {{ {body} }}'
    for i, body in enumerate([*(f"t = local.F{i}(x) y = local.F{i}(t)" for i in range(1, 40)), "y = Neg(x)"])
)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (product().data[:-30], "damaged or incomplete"),
        (b"ir_version: 10 graph { node { op_type: ", "not an ONNX model"),
        (b"<ir_version: 10> g (" + b"seq(" * 100_000, "brackets nest past"),
        (of_vector("y = Add(x, lost)"), "nothing writes the tensor 'lost'"),
        (of_vector("y = Add(x, t) t = Neg(y)"), "depends on its own output"),
        (of_vector("y = Neg(x) y = Abs(x)"), "written twice"),
        (of_vector("y = Add(x)"), r"\(Add\): the input 'y' is missing"),
        (of_vector("y = Concat(x)"), "the attribute 'axis' is missing"),
        (of_vector("y = Relu<slope = 2>(x)"), "the attribute 'slope' is not supported"),
        (of_vector('y = LeakyRelu<alpha = "1">(x)'), "'alpha' has the wrong type"),
        (of_vector('y = Gelu<approximate = "fast">(x)'), "approximate='fast' is not supported"),
        (of_vector("t = Wobble(x) y = local.Wiggle(t)"), r"Wobble \(layer 't'\), local.Wiggle"),
        (of_vector("y = Add(x, x)", opset=0), "opset 0"),
        (of_vector("y = Add(x, x)", opset=99), "opset 99"),
        (of_vector("y = Expand(x, n)", n=[2**40, 1]), "past the limit of 2 GiB"),
        (of_vector("y = Range(a, b, c)", a=0, b=2**50, c=1), "past the limit of 2 GiB"),
        (written(RECURSIVE).data, "functions call each other past"),
        (written(DOUBLING).data, "past the limit of 200,000 nodes"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_faulty_model_is_refused_with_the_cause(data, message):
    with pytest.raises(ulna.ModelError, match=message):
        ulna.load(data, backends=["CpuRef"])


@pytest.mark.parametrize(("outputs", "items"), [("y", ""), ("y, s", ", float[2] v")])
def test_a_loop_that_never_ends_is_stopped(outputs, items, backends, monkeypatch):
    monkeypatch.setattr("ulna.frontend.subgraph.MAX_NODES", 1000)
    body = f"b (int64 i, bool c, float[2] v) => (bool c, float[2] w{items}) {{ w = Neg(v) }}"
    with pytest.raises(ulna.Error, match=r"max_iterations|never end"):
        ulna.load(of_vector(f'{outputs} = Loop("", "", x) <body = {body}>'), backends=backends, max_iterations=50).run(
            floats(2)
        )


@pytest.mark.parametrize("declared", ["", "<float[2] t>"])
def test_a_custom_operator_gets_arrays_and_attributes(declared, backends):
    sample = written(f"g (float[2] x) => (float[2] y) {declared} {{ t = local.Scale<by = 3.0>(x) y = Neg(t) }}")
    model = ulna.load(sample.data, backends=backends, custom_ops={"local.Scale": lambda x, by: x * np.float32(by)})
    assert model.run(np.array([1, 2], "f"))[0].tolist() == [-3, -6]
