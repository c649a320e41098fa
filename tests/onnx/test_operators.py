"""Operators against ONNX Runtime."""

import numpy as np
import onnx
import pytest

import ulna
from tests.onnx.samples import GENERATORS, samples
from tests.support.onnx_models import Fixed, single, written
from tests.support.oracles import reference_outputs

ROUNDED_TO_8_BITS = {"qlinear_conv", "microsoft"}


@pytest.mark.parametrize("family", GENERATORS)
def test_a_family_agrees_with_onnx_runtime(family, backends):
    for sample in samples(family):
        results = ulna.load(sample.data, backends=backends).run(*sample.inputs)
        for got, expected in zip(results, reference_outputs(sample.data, *sample.inputs), strict=True):
            note = onnx.printer.to_text(sample.model.graph)[:1500]
            assert (got.dtype, got.shape) == (expected.dtype, expected.shape), note
            if got.dtype.kind == "f":
                np.testing.assert_allclose(got, expected, 1e-4, 2e-5, err_msg=note)
            else:
                assert np.abs(got.astype(int) - expected).max(initial=0) <= (family in ROUNDED_TO_8_BITS), note


@pytest.mark.parametrize("name", ["Asin", "Asinh", "Acosh", "Atanh", "Cosh", "Sinh", "Tan", "Expm1", "Log1p"])
def test_composed_functions_keep_their_digits_at_every_size(name, backends):
    sizes = np.array([0, 1e-30, 1e-9, 1e-4, 0.3, 0.9999, 1, 1.0001, 30, 89, *[1e20, np.inf] * (name != "Tan")], "f")
    x = np.concatenate([sizes, -sizes])
    function = getattr(np, name.lower().replace("a", "arc", name.startswith("A")))
    with np.errstate(all="ignore"):
        expected = function(x.astype(np.float64)).astype(np.float32)
    (got,) = ulna.load(single(name, x, opset=29).data, backends=backends).run(x)
    np.testing.assert_allclose(got, expected, 2e-6)


def test_random_numbers_have_their_distribution_and_change_between_runs(backends):
    model = ulna.load(single("RandomNormal", shape=[10_000], mean=3.0, scale=2.0, seed=1.0).data, backends=backends)
    (first,), (second,) = model.run(), model.run()
    assert abs(first.mean() - 3) < 0.1 and abs(first.std() - 2) < 0.1 and abs(np.corrcoef(first, second)[0, 1]) < 0.05
    chances = np.full(10_000, 0.2, np.float32)
    (drawn,) = ulna.load(single("Bernoulli", chances, seed=2.0).data, backends=backends).run(chances)
    assert set(drawn) == {0, 1} and abs(drawn.mean() - 0.2) < 0.02


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_a_scanned_sequence_keeps_the_axis_of_its_scales(axis, backends):
    text = f"""g (int8[3, 3, 3] q) => (float[3, 3, 3] y) {{
        x = DequantizeLinear <axis = {axis}> (q, scales)
        y = Scan <num_scan_inputs = 1, body = each (float[3, 3] item) => (float[3, 3] z) {{ z = Neg(item) }}> (x)
    }}"""
    sample = written(text, np.arange(27, dtype=np.int8).reshape(3, 3, 3), scales=np.float32([1, 10, 100]))
    results = ulna.load(sample.data, backends=backends).run(*sample.inputs)
    np.testing.assert_array_equal(results, reference_outputs(sample.data, *sample.inputs))


@pytest.mark.parametrize("mode", ["edge", "reflect", "wrap"])
def test_an_empty_batch_is_padded_in_any_mode(mode, backends):
    sample = single("Pad", np.zeros((0, 3), np.float32), Fixed([0, 1, 0, 2]), mode=mode)
    assert ulna.load(sample.data, backends=backends).run(*sample.inputs)[0].shape == (0, 6)


@pytest.mark.parametrize("dtype", ["uint8", "int8", "int32"])
def test_interpolated_integers_are_the_exact_values_truncated(dtype, backends):
    x = np.random.default_rng(0).integers(np.iinfo(dtype).min, np.iinfo(dtype).max, (200, 2), dtype)
    attributes = {"mode": "linear", "coordinate_transformation_mode": "align_corners"}
    sample = single("Resize", x, None, None, Fixed([200, 8]), results=[dtype], **attributes)
    sevenths = x.astype(np.int64) @ [range(7, -1, -1), range(8)]
    (got,) = ulna.load(sample.data, backends=backends).run(x)
    np.testing.assert_array_equal(got, np.sign(sevenths) * (abs(sevenths) // 7))


def test_an_empty_index_scatters_to_the_whole_tensor(backends):
    x, updates = np.float32([1, 2]), np.float32([[10, 20], [100, 200]])
    sample = single("ScatterND", x, np.zeros((2, 0), np.int64), updates, reduction="add", opset=29)
    assert ulna.load(sample.data, backends=backends).run(*sample.inputs)[0].tolist() == [111, 222]


@pytest.mark.parametrize(("direction", "expected"), [("LEFT", [0, 0, 0, 0]), ("RIGHT", [0, -1, 0, -1])])
def test_a_shift_past_the_width_leaves_the_sign(direction, expected, backends):
    x, counts = np.int32([5, -5, 5, -5]), np.int32([32, 33, -1, -1])
    sample = single("BitShift", x, counts, results=[np.int32], direction=direction, opset=28)
    assert ulna.load(sample.data, backends=backends).run(x, counts)[0].tolist() == expected
