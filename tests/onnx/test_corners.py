"""Corners of the format, against ONNX Runtime, and work that must wait for a run."""

import itertools

import numpy as np
import onnxruntime
import pytest

import ulna
from tests.support.onnx_models import Fixed, floats, single, written
from ulna.ops import folding

NO_ROWS = np.zeros((0, 2), np.float32)
NUMBERS = {"zero": np.int64(0), "far": np.int64(9), "table": np.int64([[1, 2]]), "pair": np.int64([2])}
FAULTS = {
    "a row of nothing": "r = Gather(x, zero)",
    "an index past a constant": "n = Gather(table, far) r = Cast<to = 1>(n)",
    "a division by zero": "q = Div(table, zero) n = Gather(q, zero) r = Cast<to = 1>(n)",
    "a large gather": "s = Constant<value_ints = [3000]>() f = Expand(far, s) g = Gather(table, f) "
    "n = Gather(g, zero) r = Cast<to = 1>(n)",
}


def assert_agrees(sample, backends, **options):
    feed = {port.name: x for port, x in zip(sample.model.graph.input, sample.inputs, strict=True)}
    wanted = onnxruntime.InferenceSession(sample.data).run(None, feed)
    for got, want in zip(ulna.load(sample.data, backends=backends, **options).run(feed), wanted, strict=True):
        np.testing.assert_array_equal(got, want, strict=True)


@pytest.mark.parametrize("fault", FAULTS.values(), ids=FAULTS)
def test_a_fault_in_a_branch_is_raised_only_if_that_is_taken(fault, backend):
    text = f"""g (float[N,2] x, float[2] w, bool c) => (float[2] y) {{ y = If(c) <
        then_branch = t () => (float[2] r) {{ {fault} }}, else_branch = e () => (float[2] v) {{ v = Neg(w) }}> }}"""
    model = ulna.load(written(text, **NUMBERS).data, backends=[backend])
    assert model.run(NO_ROWS, np.float32([1, 2]), np.array(False))[0].tolist() == [-1, -2]
    with pytest.raises(ulna.RunError, match=r"layer '[rnqg]'"):
        model.run(NO_ROWS, np.float32([1, 2]), np.array(True))


@pytest.mark.parametrize("fault", [*FAULTS.values(), "r = Reshape(x, pair)"], ids=[*FAULTS, "a shape that won't fit"])
@pytest.mark.parametrize(("outputs", "items"), [("", ""), (", float[?,2] rows", ", float[2] r")])
def test_a_fault_in_a_loop_of_no_trips_is_not_raised(fault, outputs, items, backends):
    text = f"""g (float[N,2] x, float[2] w, int64 trips) => (float[2] y{outputs}) {{
        y{outputs and ", rows"} = Loop(trips, "", w) <body = b (int64 i, bool c, float[2] a)
          => (bool c2, float[2] a2{items}) {{ {fault} a2 = Add(a, r) c2 = Identity(c) }}> }}"""
    results = ulna.load(written(text, **NUMBERS).data, backends=backends).run(NO_ROWS, np.float32([1, 2]), np.int64(0))
    assert results[0].tolist() == [1, 2]
    assert [y.shape for y in results] == [(2,), (0, 2)][: len(results)]


@pytest.mark.parametrize("coordinates", ["asymmetric", "half_pixel", "pytorch_half_pixel", "align_corners"])
@pytest.mark.parametrize("rounding", ["floor", "ceil", "round_prefer_floor", "round_prefer_ceil"])
def test_nearest_resize_picks_the_pixels_of_onnx_runtime(coordinates, rounding, backends):
    modes = {"mode": "nearest", "coordinate_transformation_mode": coordinates, "nearest_mode": rounding}
    image = floats(1, 1, 47, 60)
    for scales in [(1 / 3, 0.2), (1.1, 1.2), (0.4, 2)]:
        assert_agrees(single("Resize", image, None, Fixed([1, 1, *scales], "f"), **modes), backends)
    for sizes in [(14, 82), (94, 22)]:
        assert_agrees(single("Resize", image, None, None, Fixed([1, 1, *sizes]), **modes), backends)


@pytest.mark.parametrize(("end", "step"), [*itertools.product([2**31 - 1, 2**63 - 1, -(2**63), 2**40], [-2, 1])])
def test_a_slice_may_have_an_open_end(end, step, backends):
    assert_agrees(single("Slice", floats(7), *(Fixed([n]) for n in (5, end, 0, step))), backends)


def test_an_attribute_for_tools_is_ignored(backends):
    assert_agrees(single("Relu", floats(4), __origin="line 3"), backends)


def test_an_input_with_no_rank_takes_that_of_shapes(backends):
    sample = single("Neg", floats(2, 3))
    sample.model.graph.input[0].type.tensor_type.ClearField("shape")
    assert_agrees(sample, backends, shapes={"x0": (None, 3)})
    assert_agrees(sample, backends, shapes=[(2, 3)])


def test_an_ort_file_is_named_as_such(tmp_path):
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = str(tmp_path / "model.ort"), 4
    onnxruntime.InferenceSession(single("Neg", floats(2)).data, options)
    with pytest.raises(ulna.UnsupportedError, match="ORT format"):
        ulna.load(tmp_path / "model.ort")


@pytest.fixture
def folded_elements(monkeypatch):
    """The size of each result that folding computes."""
    sizes, evaluate = [], folding.evaluate_node

    def counted(node, arrays):
        sizes.append(sum(y.type.size for y in node.outputs) + node.macs)
        return evaluate(node, arrays)

    monkeypatch.setattr(folding, "evaluate_node", counted)
    return sizes


def test_a_long_product_of_constants_waits_for_the_run(folded_elements, backends):
    text = """g (float[1] x) => (float[1] y) { a = ConstantOfShape<value = float[1] {0.5}>(shape)
        p = MatMul(a, a) m = ReduceMax<keepdims = 0>(p) y = Add(x, m) }"""
    model = ulna.load(written(text, shape=[1024, 1024]).data, backends=backends)
    assert model.run(np.float32([1]))[0].tolist() == [257]
    assert sum(folded_elements) < 2**24


def test_many_medium_folds_share_one_budget(folded_elements):
    sums = " ".join(f"a{n} = Add(a, k{n}) m{n} = ReduceMax(a{n}) y{n + 1} = Add(y{n}, m{n})" for n in range(200))
    text = f"g (float[1] y0) => (float[1] y200) {{ a = ConstantOfShape(shape) {sums} }}"
    ulna.load(written(text, shape=[2**22], **{f"k{n}": np.float32(n) for n in range(200)}).data)
    assert 0 < sum(folded_elements) < 2**29


def test_weights_are_folded_however_large_they_are(monkeypatch):
    monkeypatch.setattr(folding.FoldingBudget.__init__, "__defaults__", (0,))
    text = "g (float[1,200] x) => (float[1,300] y) { t = Transpose(w) s = Mul(t, half) y = MatMul(x, s) }"
    model = ulna.load(written(text, w=floats(300, 200), half=np.float32(0.5)).data)
    assert [node.op.name for node in model.graph.simplified.nodes] == ["MatMul"]


def test_a_long_range_counts_right(backends):
    assert_agrees(single("Range", *(Fixed(n) for n in (7, 300_000, 3)), results=[np.int64]), backends)


MEANINGLESS = {
    "Pad": ("repeat one another", [floats(2, 3), Fixed([1, 1, 1, 2]), None, Fixed([1, -1])], {}),
    "Slice": ("repeat one another", [floats(4, 3), Fixed([1, 2]), Fixed([4, 3]), Fixed([0, 0])], {}),
    "Unsqueeze": ("repeat one another", [floats(2), Fixed([0, 0])], {}),
    "Split": ("num_outputs is 3", [floats(6)], {"num_outputs": 3}),
    "RNN": ("hidden_size is 3", [floats(3, 2, 4), floats(1, 2, 4), floats(1, 2, 2)], {"hidden_size": 3}),
    "RoiAlign": ("batch index", [floats(2, 1, 4, 4), np.float32([[0, 0, 2, 2]]), np.int64([-1])], {}),
    "com.microsoft.RotaryEmbedding": ("position_ids", [floats(1, 3, 4), np.int64([[1]]), *[floats(8, 2)] * 2], {}),
}


@pytest.mark.parametrize("op", MEANINGLESS)
def test_operands_that_contradict_each_other_are_refused(op):
    message, operands, attributes = MEANINGLESS[op]
    sample = single(op, *operands, **attributes)
    with pytest.raises(ulna.Error, match=message):
        ulna.load(sample.data, backends=["CpuRef"]).run(*sample.inputs)
