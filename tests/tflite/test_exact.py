"""`rounding="tflite"` against LiteRT's reference kernels, to the bit. ULNA_SEEDS multiplies the number of models."""

import os
import pickle
import re
from functools import cache

import numpy as np
import pytest

import ulna
from benchmarks.samples import concrete_shape, samples
from tests.cpu.emulation import HERE
from tests.cpu.harness import EVERYTHING, run
from tests.cpu.objects import CROSS_TARGETS, run_in_c
from tests.support.commands import INT8, SEVEN, complaint_of, output_of
from tests.support.free_shapes import plans_of
from tests.support.oracles import LiteRT
from tests.support.tflite_cases import Draw
from tests.support.tflite_models import Graph, Op, build, fed, like, result
from tests.tflite import cases_linear
from tests.tflite.cases_exact import EXACT_CASES, UNDILATED
from tests.tflite.harness import CASES, load
from ulna import tools
from ulna.cli import main
from ulna.dropin.litert import Interpreter, OpResolverType
from ulna.formats.tflite.exact.registry import EXACT
from ulna.passes import FUSING_PASSES, simplify

SEEDS = range(int(os.environ.get("ULNA_SEEDS", 1)))
QUANTIZED = [case for case in CASES if case.style.startswith("q-")]
REFUSED = [case for case in QUANTIZED if case.kind in ("DIV", "LOG_SOFTMAX")]
ACCEPTED = [case for case in QUANTIZED if case not in REFUSED and "Detection" not in case.kind] + EXACT_CASES
ROUNDED = [case for case in ACCEPTED if case.kind in EXACT]
WORTH_COMPILING = re.compile(
    r"(.*CONV|FULLY|BATCH|RESIZE|SOFTMAX|AVERAGE|ADD|QUANTIZE).*-q-u?int\d+(\+(ties|past_32_bits|doubling|halves))?$"
    r"|(UNIDIRECTIONAL_SEQUENCE_LSTM|SVDF|MEAN|MUL|TANH|RELU6|PRELU|MAX_POOL_2D|L2_NORMALIZATION)-q-int8$"
)
"""The other cases are the same ops with other numbers."""
COMPILED = [case for case in ROUNDED if EVERYTHING or WORTH_COMPILING.match(str(case))]
ONE_OF_EACH_SCALING = {
    *("CONV_2D-q-int8+ties", "CONV_2D-q-int8+faint_filters", "DEPTHWISE_CONV_2D-q-uint8", "CONV_2D-q-int16"),
    *("FULLY_CONNECTED-q-int8+ties", "FULLY_CONNECTED-q-uint8", "ADD-q-int8", "MUL-q-int16"),
}
ON_EVERY_TARGET = [case for case in ROUNDED if EVERYTHING or str(case) in ONE_OF_EACH_SCALING]
AS_IN_MICRO = re.compile(
    r"(CONV_2D|TRANSPOSE_CONV|BATCH_MATMUL|ADD|SUB|MUL|MEAN|SUM|LOGISTIC|TANH|LEAKY_RELU|HARD_SWISH|QUANTIZE)"
    r"-q-int\d+\+(many|every)|(SOFTMAX|SVDF|RESIZE_BILINEAR|AVERAGE_POOL_2D)-q-int8"
)
PUBLIC_MODELS = [
    *("ad_int8", "deeplabv3_mnv2_uint8", "dscnn_int16x8", "dtln_lstm_int8", "kws_int8", "mobilenet_v1_075_192_uint8"),
    *("mobilenet_v2_224_int8", "mobilenet_v2_224_uint8", "resnet8_int8", "ssd_mobilenet_v1_uint8", "vww_int8"),
]


def exact(source, backend="CpuAcc", **options):
    return load(source, backend, rounding="tflite", **options)


def assert_same(got, want):
    for ours, theirs in zip(got, want, strict=True):
        np.testing.assert_array_equal(ours, theirs, strict=True)


def assert_exact(source, model, runs):
    litert = LiteRT(source, reference=True)
    for inputs in runs:
        assert_same(model.run(*inputs), litert.run(*inputs))


def full_range(rng, x):
    if x.dtype.itemsize > 2 or x.dtype == bool:
        return x
    return rng.integers(np.iinfo(x.dtype).min, np.iinfo(x.dtype).max, x.shape, x.dtype, endpoint=True)


def pictures(count=20):
    return [[x] for x in np.random.default_rng(0).integers(-128, 128, (count, 1, 28, 28, 1), np.int8)]


def test_every_exact_form_has_a_case():
    assert set(EXACT) - {case.kind for case in ROUNDED} == {"TFLite_Detection_PostProcess"}


@pytest.mark.parametrize(
    ("case", "backend"), [*((case, "CpuRef") for case in ACCEPTED), *((case, "CpuAcc") for case in COMPILED)], ids=str
)
def test_operator(case, backend):
    for seed in SEEDS:
        print("seed", seed)
        graph, rng = case.graph(seed), np.random.default_rng(seed)
        runs = [graph.arrays, [full_range(rng, x) for x in graph.arrays], graph.arrays]
        runs = runs[:1] if case.kind.endswith("SQRT") else runs  # LiteRT stops at a negative number
        assert_exact(data := build(graph), exact(data, backend), runs)


@pytest.mark.parametrize("case", [case for case in QUANTIZED if "Detection" in case.kind], ids=str)
def test_a_detectors_boxes(case, backend):
    graph = case.graph(0)
    boxes, *_, count = exact(build(graph), backend).run(*graph.arrays)
    wanted, *_ = LiteRT(build(graph), reference=True).run(*graph.arrays)
    assert count.item() > 0
    assert_same([boxes[:, : int(count.item())]], [wanted[:, : int(count.item())]])


@cache
def jobs():
    """Each case's graph as CpuAcc is given it, its inputs and first state, and the reference's outputs."""
    found = []
    for source in (case.graph(0) for case in ON_EVERY_TARGET):
        traced = exact(build(source), "CpuRef").graph
        inputs = [*source.arrays, *(value.data.copy() for value in traced.state)]
        wanted = LiteRT(build(source), reference=True).run(*source.arrays)
        found.append((simplify(traced.imported, FUSING_PASSES), inputs, wanted))
    return found


@pytest.mark.parametrize("target", HERE)
def test_on_each_target_here(target):
    for graph, inputs, wanted in jobs():
        assert_same(run(graph, inputs, target)[: len(wanted)], wanted)


@pytest.mark.parametrize("target", CROSS_TARGETS)
def test_on_arm(target, tmp_path):
    results = run_in_c(tmp_path, target, [(graph, (), [inputs]) for graph, inputs, _ in jobs()])
    for (*_, wanted), (outputs,) in zip(jobs(), results, strict=True):
        assert_same(outputs[: len(wanted)], wanted)


def test_the_decomposed_ops_fuse_no_floats():
    """CpuAcc is given those where it is not the first backend."""
    d = Draw("RESIZE_BILINEAR", "q-uint8", 0)
    x = d.x([1, 5, 5, 300])
    data = build(Op(d.kind, [x, [6, 30]], [like(x)], "ResizeBilinear"))
    assert_same(run(exact(data).graph.simplified, [x.data]), LiteRT(data, reference=True).run(x.data))


@pytest.mark.parametrize("case", [case for case in EXACT_CASES if AS_IN_MICRO.match(str(case))], ids=str)
def test_tflite_micro_agrees_where_the_manual_says_so(case):
    runtime = pytest.importorskip("tflite_micro", reason="the oracle is the tflite-micro package").runtime
    graph = case.graph(0)
    (got,) = exact(build(graph), "CpuRef").run(*graph.arrays)
    graph.outputs[0].shape = got.shape  # it takes shapes from the file
    micro = runtime.Interpreter.from_bytes(build(graph), arena_size=2**23)
    for place, x in enumerate(graph.arrays):
        micro.set_input(x, place)
    micro.invoke()
    assert_same([got], [micro.get_output(0)])


@pytest.mark.parametrize("name", PUBLIC_MODELS)
def test_public_model(name, shared):
    path = shared / "models" / f"{name}.tflite"
    ports, count = LiteRT(path).inputs, 1 if path.stat().st_size > 700_000 else 20
    assert_exact(path, exact(path), samples(ports, {port.name: concrete_shape(port) for port in ports}, count))


def convolution(d, x, w, y):
    return Op("CONV_2D", [x, w, cases_linear.bias(d, x, w, w.shape[0])], [y], "Conv2D", **UNDILATED)


def test_dead_filters_are_still_left_out():
    d = Draw("CONV_2D", "q-int8", 0)
    x, between = d.x([1, 6, 6, 8]), d.y(-8, 8)
    first, second = (cases_linear.weights(d, [32, 1, 1, depth], 0) for depth in (8, 32))
    first.data[::2] = 0
    data = build(Graph(convolution(d, x, first, between), convolution(d, between, second, d.y(-20, 20))))
    assert_exact(data, exact(data), [[x.data]])
    assert [step.macs for step in exact(data).profile(x.data).steps if step.macs] == [36 * 8 * 16, 36 * 16 * 32]


def test_one_plan_serves_every_size_of_picture():
    d, rng = Draw("CONV_2D", "q-int8", 0), np.random.default_rng(0)
    x, y = d.x([1, 8, 8, 4]), d.y(-8, 8)
    pooled, resized, mean = (result(np.int8, y.scale, y.zero) for _ in range(3))
    x.fields["shapeSignature"] = [1, -1, -1, 4]
    graph = Graph(
        convolution(d, x, cases_linear.weights(d, [8, 3, 3, 4], 0), y),
        Op("AVERAGE_POOL_2D", [y], [pooled], "Pool2D", filterHeight=2, filterWidth=2, strideH=1, strideW=1),
        Op("RESIZE_BILINEAR", [pooled, [5, 7]], [resized], "ResizeBilinear"),
        Op("MEAN", [pooled, [1, 2]], [mean], "Reducer"),
        outputs=[resized, mean],
    )
    model = exact(data := build(graph))
    assert_exact(data, model, [[rng.integers(-128, 128, (1, n, n + 3, 4), np.int8)] for n in (9, 12, 10, 17, 23)])
    assert not any(plan.symbols.pins for plan in plans_of(model))


@pytest.mark.parametrize("case", REFUSED, ids=str)
def test_an_operator_with_no_exact_form_is_refused(case):
    with pytest.raises(ulna.UnsupportedError, match=rf"layer 't\d' \({case.kind}\): rounding='tflite' has no exact"):
        exact(build(case.graph(0)))


def test_float_layers_are_left_alone():
    x = fed(np.float32([1, 4, 9]))
    assert exact(build(Op("SQRT", [x], [result()]))).run(x.data)[0].tolist() == [1, 2, 3]


def test_only_a_tflite_file_has_the_option(tmp_path):
    tools.convert(load(INT8), tmp_path / "digits.armnn")
    with pytest.raises(ulna.OptionError, match="is for TFLite files, and this is an Arm NN model"):
        exact(tmp_path / "digits.armnn")
    assert "is for TFLite files" in complaint_of(main, "inspect", tmp_path / "digits.armnn", "--rounding", "tflite")
    with pytest.raises(ulna.OptionError, match="needs a TFLite file or its bytes, not a Network"):
        exact(ulna.Network())
    with pytest.raises(ulna.OptionError, match="rounding"):
        load(INT8, rounding="up")


def test_a_pickle_keeps_the_option():
    assert_exact(INT8, pickle.loads(pickle.dumps(exact(INT8))), pictures())


def test_the_commands(tmp_path):
    output_of(main, "compile", INT8, "-o", tmp_path / "digits", "--shared", "--rounding", "tflite")
    (library,) = (path for path in tmp_path.iterdir() if path.suffix in (".so", ".dylib", ".dll"))
    assert_exact(INT8, ulna.open_library(library), pictures())
    assert "seven" in output_of(main, "run", INT8, SEVEN, "--rounding", "tflite")
    output_of(main, "compare", INT8, "-a", "CpuRef,tflite", "-b", "tflite", "--tolerance", 0)


def test_the_drop_ins_reference_kernels():
    ours, litert = (
        Interpreter(INT8, experimental_op_resolver_type=OpResolverType.BUILTIN_REF),
        LiteRT(INT8, reference=True),
    )
    ours.allocate_tensors()
    for (x,) in pictures():
        ours.set_tensor(ours.get_input_details()[0]["index"], x)
        ours.invoke()
        assert_same([ours.get_tensor(ours.get_output_details()[0]["index"])], litert.run(x))
    with pytest.warns(UserWarning, match="may be a level from"):
        Interpreter(model_content=build(REFUSED[0].graph(0)), experimental_op_resolver_type=OpResolverType.BUILTIN_REF)
