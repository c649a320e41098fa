"""The lowering to TOSA, run in Arm's reference model. These need the `tosa` extra: see docs/reference/tosa.md."""

import itertools
import subprocess
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

import ulna
from tests.support.commands import INT8
from tests.support.graphs import graph_of, model_of, tensor
from tests.support.oracles import assert_whole_model_agrees
from tests.support.single_ops import (
    CASES,
    COORDINATES,
    KINDS,
    METHODS,
    assert_agrees,
    build,
    on,
    side_by_side,
    transposed_conv,
    window,
)
from ulna import ops
from ulna.backends.contract import Options
from ulna.backends.tosa import TosaRef, to_tosa
from ulna.cli import main
from ulna.ir import Quantization

reference_model = pytest.importorskip("tosa_tools.tosa_reference_model")
serializer = pytest.importorskip("tosa_tools.tosa_serializer")


def run(graph, inputs):
    """Runs the exported bytes, with the limits of level 8K."""
    signed = [x.view(np.int8) if x.dtype == np.uint8 else x for x in inputs]
    results, status = reference_model.run(to_tosa(graph), signed, tosa_level="EIGHTK")
    assert status == reference_model.GraphStatus.TOSA_VALID
    return [y.ravel().view(kind.dtype).reshape(kind.shape) for y, kind in zip(results, graph.outputs, strict=True)]


def check(graph, inputs):
    assert_agrees(graph, inputs, run(graph, inputs))


def validate(flatbuffer, profiles, folder):
    """MLIR's validator, which knows the types that each operator has in each profile of TOSA 1.0."""
    tools, file = Path(serializer.__file__).parents[1] / "bin", folder / "model.tosa"
    file.write_bytes(flatbuffer)
    subprocess.run([tools / "tosa-translate", "--deserialize", file, "-o", folder / "model.mlir"], check=True)
    target = f"--tosa-attach-target=specification_version=1.0 level=8k profiles={profiles}"
    command = [tools / "tosa-opt", target, "--tosa-validate=strict-op-spec-alignment", folder / "model.mlir"]
    checked = subprocess.run(command, capture_output=True, text=True)
    assert not checked.returncode, checked.stderr[:2000]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", CASES)
def test_each_mapping_agrees_with_the_reference(name, kind):
    for seed in range(3):
        check(*build(CASES[name], kind, seed))


NEEDS_FLOATS = {
    *("conv of computed weights", "div", "elu", "pow", "dequantize", "reduce prod", "log softmax", "standardize"),
    *("resize channels first", "resize from one pixel"),
}


@pytest.mark.parametrize("kind", KINDS)
def test_mappings_are_valid_in_their_profile(kind, tmp_path):
    for profiles, names in [("pro_int,pro_fp", NEEDS_FLOATS), ("pro_int", set(CASES) - NEEDS_FLOATS)]:
        whole = side_by_side([build(CASES[name], kind)[0] for name in sorted(names)])
        validate(to_tosa(whole), "pro_int,pro_fp" if kind == "float32" else profiles, tmp_path)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("bias", [False, True])
def test_transposed_convolution_of_every_padding_and_stride(kind, bias):
    for size, stride, before, after in itertools.product([1, 2, 3], [1, 2, 4], range(-2, 5), range(-4, 4)):
        if 3 * stride + size > before + after:
            geometry = {"strides": (stride, 2), "pads": ((before, after), (1, -1))}
            check(*build(transposed_conv((1, 4, 2, 2), 3, (size, 2), bias=bias, **geometry), kind))


@pytest.mark.parametrize("kind", KINDS[:2])
@pytest.mark.parametrize("coordinates", COORDINATES)
@pytest.mark.parametrize("method", METHODS)
def test_resize_between_all_small_sizes(method, coordinates, kind):
    for old, new in itertools.product([1, 2, 3, 6, 35], [1, 2, 4, 5, 9]):
        check(*build(on(ops.Resize((1, new, old, 2), method, coordinates), (1, old, new, 2)), kind))


@pytest.mark.parametrize("scale", [1e-35, 1e-6, 1e30])
@pytest.mark.parametrize("name", ["conv", "add", "mul", "reduce sum", "relu", "softmax", "mean pool"])
def test_extreme_output_scales_saturate_or_vanish(name, scale):
    graph, inputs = build(CASES[name], "int8")
    graph.outputs[0].type = tensor(graph.outputs[0].shape, np.int8, scale, 5)
    check(graph, inputs)


def test_sums_past_32_bits_are_not_left_to_overflow():
    weights = ops.constant(np.full((40_000, 1), 255, np.uint8), quantization=Quantization(1.0))
    storage = tensor((), np.uint8, 2e7).storage
    graph = graph_of(lambda b, x: b.apply(ops.MatMul(), x, weights, storage=storage), tensor((1, 40_000), np.uint8, 1))
    check(graph, [np.full((1, 40_000), 255, np.uint8)])


def test_rounding_has_no_bias():
    graph, inputs = build(CASES["conv"], "int8")
    assert abs(np.mean(run(graph, inputs)[0] - ops.evaluate(graph, inputs)[0].astype(float))) < 0.01


@pytest.mark.parametrize("target", ["bool", "int8", "uint8", "int16", "int32", "float16", "float32"])
@pytest.mark.parametrize("source", ["bool", "int8", "uint8", "int16", "int32", "float16", "float32"])
def test_casts(source, target):
    x = np.array([0, 1, -1.7, 2.5, 127.9, -129, 300, 40_000]).astype(np.float32 if "float" in source else np.int64)
    check(graph_of(lambda b, x: b.cast(x, target), tensor(x.shape, source)), [x.astype(source)])


@pytest.mark.parametrize("function", ["add", "mul", "div", "floor_div", "floor_mod", "max", "xor", "less"])
@pytest.mark.parametrize("dtype", ["int32", "uint8"])
def test_plain_integers(function, dtype):
    x, y = np.array([[7, -7, 7, -7, 6, 0], [2, 2, -2, -2, -3, 5]]).astype(dtype)
    check(graph_of(lambda b, x, y: b.map(function, x, y), *[tensor(x.shape, dtype)] * 2), [x, y])


def test_powers_that_tosa_leaves_undefined():
    numbers = [-np.inf, -2, -1, 0, 0.5, 1, 2, 3, np.inf, np.nan]
    x, y = np.array(list(itertools.product(numbers, repeat=2)), np.float32).T.copy()
    check(graph_of(lambda b, x, y: b.map("pow", x, y), *[tensor(x.shape)] * 2), [x, y])


def test_ports_keep_their_names_and_order():
    def body(b, x, unused):
        y = b.add(x, 1)
        return y, x, y, ops.constant([1.5], np.float32)

    graph = graph_of(body, tensor([2]), tensor([3]))
    reader = serializer.TosaSerializer()
    assert reader.deserializeFlatbuffer(to_tosa(graph, ["const_0", "größe"], ["y", "const_0", "again", ""]))
    block = reader.regions[0].basicBlocks[0]
    assert list(block.inputs) == ["const_0", "größe"]
    assert list(block.outputs)[::2] == ["y", "again"]
    assert len({*block.inputs, *block.outputs}) == 6
    check(graph, [np.ones(2, np.float32), np.ones(3, np.float32)])


@pytest.mark.parametrize("index", [5, -6, 2**31 - 1, -(2**31)])
def test_an_index_out_of_range_stops_the_run(index):
    model = model_of(lambda b, x, i: b.gather(x, i, 0), tensor([5, 2]), tensor([1], np.int32), backends=["TosaRef"])
    with pytest.raises(ulna.Error, match="out of range"):
        model.run(np.ones((5, 2), np.float32), np.array([index], np.int32))


@pytest.mark.parametrize("operands", [(1, 0), (-(2**31), -1)])
def test_an_undefined_quotient_stops_the_run(operands):
    model = model_of(lambda b, x, y: b.div(x, y), *[tensor([1], np.int32)] * 2, backends=["TosaRef"])
    with pytest.raises(ulna.Error, match="divided by zero"):
        model.run(*(np.array([n], np.int32) for n in operands))


@pytest.mark.parametrize(
    ("body", "kind", "reason"),
    [
        (lambda b, x: b.apply(ops.CumSum(0), x), tensor([3]), "no mapping for CumSum"),
        (lambda b, x: b.add(x, x), tensor([3], np.int64), "no int64"),
        (lambda b, x: b.add(x, x), tensor([0]), "no empty tensors"),
        (lambda b, x: b.add(x, x), tensor([1] * 7), "6 axes"),
        (lambda b, x: b.apply(ops.Pool("max", window((2, 2), dilations=2)), x), tensor([1, 4, 4, 1]), "no dilation"),
    ],
)
def test_what_tosa_lacks_is_refused_with_a_reason(body, kind, reason):
    graph = graph_of(body, kind)
    assert reason in TosaRef(Options()).refusal(graph.nodes[0])
    with pytest.raises(ulna.Error, match=f"(layer 'layer'|input 0).*{reason}"):
        to_tosa(graph)


def test_convert_writes_an_integer_program_that_runs(tmp_path):
    source, target = INT8, tmp_path / "digits.tosa"
    assert CliRunner().invoke(main, ["convert", str(source), str(target)]).exit_code == 0
    validate(target.read_bytes(), "pro_int", tmp_path)
    assert_whole_model_agrees(
        source, lambda x: [reference_model.run(target.read_bytes(), [x])[0][0].view(np.int8)], count=8
    )


def test_a_run_prints_nothing(capfd):
    model = model_of(lambda b, x: b.clamp(x, 0), tensor([2]), backends=["TosaRef"])
    assert model.run(np.array([-1, 2], np.float32))[0].tolist() == [0, 2]
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize(
    "name",
    [
        "kws_int8",
        "vww_int8",
        "resnet8_int8",
        "ad_int8",
        "vww_float",
        "resnet8_float",
        "ad_float",
        "mobilenet_v2_224_int8",
    ],
)
def test_classifiers_agree_with_litert(shared, name, tmp_path):
    path = shared / "models" / f"{name}.tflite"
    assert_whole_model_agrees(path, ulna.load(path, backends=["TosaRef"]).run)
    assert CliRunner().invoke(main, ["convert", str(path), str(tmp_path / "out.tosa")]).exit_code == 0
    validate((tmp_path / "out.tosa").read_bytes(), "pro_int" if "int8" in name else "pro_fp", tmp_path)
