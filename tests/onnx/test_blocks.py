"""Weights that are quantized in blocks, against ONNX Runtime."""

import pickle

import numpy as np
import onnxruntime
import pytest
from onnx import TensorProto, helper

import ulna
from tests.support.free_shapes import check_shapes
from tests.support.onnx_models import Fixed, floats, single, written
from ulna import tools
from ulna.passes import FUSING_PASSES, simplify

INT4, UINT4, INT8, UINT8 = TensorProto.INT4, TensorProto.UINT4, TensorProto.INT8, TensorProto.UINT8
RANGES = {INT4: (-8, 8), UINT4: (0, 16), INT8: (-128, 128), UINT8: (0, 256)}


def random_bytes(*shape):
    return np.random.default_rng(shape).integers(0, 256, shape, np.uint8)


def add_integers(sample, name, kind, shape):
    values = np.random.default_rng(shape).integers(*RANGES[kind], shape)
    sample.model.graph.initializer.append(helper.make_tensor(name, kind, shape, values.ravel().tolist()))


def check(sample, tolerance=1e-5, kernel=None):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(sample.data, options)
    (wanted,) = session.run(None, {port.name: x for port, x in zip(session.get_inputs(), sample.inputs, strict=True)})
    for backend in ("CpuRef", "CpuAcc"):
        model = ulna.load(sample.data, backends=[backend])
        (got,) = model.run(*sample.inputs)
        assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype)
        np.testing.assert_allclose(got, wanted, rtol=0, atol=tolerance * np.abs(wanted).max(), err_msg=backend)
    if kernel:
        assert kernel in str(model.profile(*sample.inputs))
    return model


def n_bits(x, columns, bits=4, size=32, zeros=None, groups=None, bias=False, given=Fixed, **attributes):
    depth = x.shape[-1]
    blocks = -(-depth // size)
    zero_points = {
        None: None,
        "packed": Fixed(random_bytes(columns, -(-blocks * bits // 8))),
        "float": Fixed(floats(columns, blocks, seed=1) + 7),
    }
    return single(
        "com.microsoft.MatMulNBits",
        x,
        given(random_bytes(columns, blocks, size * bits // 8)),
        Fixed(floats(columns * blocks) / 2**bits, x.dtype),
        zero_points[zeros],
        groups and Fixed(groups, np.int32),
        Fixed(floats(columns), x.dtype) if bias else None,
        results=(x.dtype,),
        **{"K": depth, "N": columns, "bits": bits, "block_size": size} | attributes,
    )


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((1, 64), {}),
        ((64,), {"bias": True}),
        ((2, 3, 90), {"zeros": "packed", "bias": True}),
        ((3, 48), {"zeros": "float", "size": 16}),
        ((3, 160), {"bits": 8, "size": 64, "zeros": "packed"}),
        ((3, 96), {"bits": 2}),
        ((3, 96), {"bits": 2, "zeros": "packed"}),
        ((3, 64), {"groups": [0] * 32 + [1] * 32}),
        ((3, 64), {"groups": [1, 0] * 32}),
        ((3, 64), {"given": np.asarray}),
        pytest.param((3, 64), {"given": lambda weights: Fixed(weights[:0]), "bias": True}, id="no weights"),
    ],
    ids=str,
)
def test_matmul_n_bits(shape, options):
    check(n_bits(floats(*shape), 37, **options))


@pytest.mark.parametrize("options", [{}, {"zeros": "packed"}, {"bits": 8}], ids=str)
def test_accuracy_level_4_quantizes_the_input_as_onnx_runtime_does(options):
    x = np.random.default_rng(0).integers(-126, 127, (5, 96)).astype(np.float32) + 0.25
    x[:, ::32] = 127  # so every implementation's step is 1
    exact = n_bits(np.rint(x), 37, **options)
    (y,) = check(n_bits(x, 37, accuracy_level=4, **options), 1e-2, "integer_blocks").run(x)
    np.testing.assert_allclose(y, check(exact, kernel="widened_blocks").run(np.rint(x))[0], rtol=1e-5, atol=1e-3)


def test_float16():
    check(n_bits(floats(3, 64).astype(np.float16), 37, bias=True), 2e-3, "widened_blocks")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"K": 50}, "don't fit"),
        ({"N": 36}, "weights have the shape"),
        ({"block_size": 0}, "block_size"),
        ({"accuracy_level": 5}, "accuracy_level"),
    ],
)
def test_attributes_that_do_not_fit(changes, message):
    sample = n_bits(floats(3, 64), 37, **changes)
    with pytest.raises(ulna.Error, match=message):
        ulna.load(sample.data).run(*sample.inputs)


@pytest.mark.parametrize(
    ("kind", "has_zeros"), [(INT4, False), (INT4, True), (UINT4, False), (INT8, True), (UINT8, True)]
)
@pytest.mark.parametrize("axis", [0, 1])
def test_blocked_qdq_stays_packed(kind, has_zeros, axis):
    shape, blocks = ((75, 37), (3, 37)) if axis == 0 else ((37, 75), (37, 3))
    sample = written(
        f"""g (float[3, 75] x) => (float[3, 37] y) {{
            real = DequantizeLinear<axis={axis}, block_size=32>(w, scales{", zeros" * has_zeros})
            y = Gemm<transB={axis}>(x, real, bias)
        }}""",
        floats(3, 75),
        scales=floats(*blocks),
        bias=floats(37),
    )
    add_integers(sample, "w", kind, shape)
    add_integers(sample, "zeros", kind, blocks)
    model = check(sample, kernel="widened_blocks")
    assert np.array_equal(pickle.loads(pickle.dumps(model)).run(*sample.inputs)[0], model.run(*sample.inputs)[0])


INDICES = np.array([[3, 0, -1], [20, 3, 7]])


def test_a_gather_dequantizes_only_its_own_rows():
    sample = written(
        """g (int64[2, 3] rows) => (float[2, 3, 64] y) {
            real = DequantizeLinear<axis=1, block_size=32>(w, scales)
            y = Gather(real, rows)
        }""",
        INDICES,
        scales=floats(50, 2),
    )
    add_integers(sample, "w", INT4, (50, 64))
    graph = simplify(check(sample).graph.imported, FUSING_PASSES)
    assert all(x.shape != (50, 64) for node in graph.nodes for x in node.inputs)


@pytest.mark.parametrize(
    ("kind", "shape", "bits", "axes", "has_zeros"),
    [
        (UINT8, (50, 48), 4, (0, 1), False),
        (UINT8, (50, 40), 4, (0, 1), True),
        (UINT8, (50, 2, 64), 8, (0, 2), True),
        (INT4, (50, 75), 4, (0, 1), False),
        (UINT4, (50, 64), 4, (0, 1), True),
        (UINT4, (64, 30, 2), 4, (1, 0), False),
    ],
)
def test_gather_block_quantized(kind, shape, bits, axes, has_zeros):
    per_byte, blocks = 8 // bits if kind == UINT8 else 1, list(shape)
    blocks[axes[1]] = -(-shape[axes[1]] * per_byte // 32)
    attributes = f"bits={bits}, block_size=32, gather_axis={axes[0]}, quantize_axis={axes[1]}"
    sample = written(
        f"""g (int64[2, 3] rows) => (float[{",".join("?" * (len(shape) + 1))}] y) {{
            y = com.microsoft.GatherBlockQuantized<{attributes}>(w, rows, scales{", zeros" * has_zeros})
        }}""",
        np.where(INDICES == 7, 77, INDICES),  # which is out of range, and gives zeros
        scales=floats(*blocks),
    )
    add_integers(sample, "w", kind, shape)
    add_integers(sample, "zeros", kind, (*blocks[:-1], -(-blocks[-1] // per_byte)))
    check(sample)


def test_the_number_of_tokens_stays_free():
    sample = written(
        """g (int64[1, tokens] ids) => (float[1, tokens, 50] y) {
            x = com.microsoft.GatherBlockQuantized<block_size=32>(table, ids, scales, zeros)
            y = com.microsoft.MatMulNBits<K=96, N=50, block_size=32>(x, table, scales, zeros)
        }""",
        table=random_bytes(50, 48),
        scales=floats(50, 3) / 16,
        zeros=random_bytes(50, 2),
    )
    shapes = [[(1, tokens)] for tokens in (2, 3, 7, 24, 45)]
    check_shapes(sample.data, shapes, most_plans=1, inputs=lambda rng, _, own: [rng.integers(0, 50, own[0])])


@pytest.mark.parametrize("accuracy_level", [0, 4])
def test_other_backends_see_only_core_ops(accuracy_level):
    graph = ulna.load(n_bits(floats(3, 64), 37, accuracy_level=accuracy_level).data).graph.simplified
    assert {type(node.op).__name__ for node in graph.nodes} <= set(ulna.ops.__all__)


def test_an_armnn_file_has_the_dequantized_weights(tmp_path):
    sample = n_bits(floats(3, 64), 37, zeros="packed")
    model = check(sample)
    written_model = ulna.load(tools.convert(model, tmp_path / "model.armnn"))
    np.testing.assert_allclose(written_model.run(*sample.inputs)[0], model.run(*sample.inputs)[0], atol=1e-5)
