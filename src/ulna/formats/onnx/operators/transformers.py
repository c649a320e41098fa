"""The activations and normalizations that ONNX Runtime's optimizer and its model builder put into transformers."""

from functools import reduce

from ulna.errors import ModelError
from ulna.formats.onnx.operators.normalization import layer_normalization, rms_normalization
from ulna.formats.onnx.operators.operands import like, widened
from ulna.formats.onnx.operators.quantization import dequantize
from ulna.formats.onnx.operators.registry import operator
from ulna.ir import FLOAT32, INT32, INT64, Value
from ulna.ops import Builder

# Activations


@operator("com.microsoft.BiasGelu", wide=True)
def bias_gelu(b: Builder, x: Value, bias: Value) -> Value:
    return b.map("gelu", b.add(x, bias))


@operator("com.microsoft.FastGelu", wide=True)
def fast_gelu(b: Builder, x: Value, bias: Value | None = None) -> Value:
    return b.map("gelu_tanh", b.add(x, bias) if bias else x)


@operator("com.microsoft.QuickGelu", wide=True)
def quick_gelu(b: Builder, x: Value, *, alpha: float = 1.702) -> Value:
    return b.mul(x, b.map("sigmoid", x if alpha == 1 else b.mul(x, alpha)))


# Normalization


def _residual_sum(b: Builder, x: Value, skip: Value, bias: Value | None) -> Value:
    """The bias comes first, so that it can join the product that makes `x`."""
    return b.add(b.add(widened(b, x), widened(b, bias)) if bias else widened(b, x), widened(b, skip))


@operator("com.microsoft.SkipLayerNormalization")
def skip_layer_normalization(
    b: Builder,
    x: Value,
    skip: Value,
    gamma: Value,
    beta: Value | None = None,
    bias: Value | None = None,
    *,
    epsilon: float = 1e-12,
    outputs: int,
) -> list[Value]:
    total = _residual_sum(b, x, skip, bias)
    y, *statistics = layer_normalization(b, total, gamma, beta, epsilon=epsilon, outputs=outputs)
    return [like(b, y, x), *statistics, like(b, total, x)][:outputs]


@operator("com.microsoft.SkipSimplifiedLayerNormalization")
def skip_rms_normalization(
    b: Builder, x: Value, skip: Value, gamma: Value, bias: Value | None = None, *, epsilon: float = 1e-12
) -> list[Value]:
    total = _residual_sum(b, x, skip, bias)
    y, reciprocal = rms_normalization(b, total, gamma, epsilon=epsilon)
    return [like(b, y, x), b.full(reciprocal.shape, 0, FLOAT32), reciprocal, like(b, total, x)]


@operator("com.microsoft.EmbedLayerNormalization")
def embed_layer_normalization(
    b: Builder,
    input_ids: Value,
    segment_ids: Value | None,
    word_embedding: Value,
    position_embedding: Value,
    segment_embedding: Value | None,
    gamma: Value,
    beta: Value,
    mask: Value | None = None,
    position_ids: Value | None = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,
) -> list[Value]:
    batch, tokens = input_ids.shape
    lookups = [(word_embedding, input_ids), (position_embedding, position_ids or b.arange(tokens, INT64))]
    if segment_ids and segment_embedding:
        lookups.append((segment_embedding, segment_ids))
    total = reduce(b.add, [widened(b, b.gather(table, ids, 0)) for table, ids in lookups])
    (y,) = layer_normalization(b, total, gamma, beta, epsilon=epsilon, outputs=1)
    if mask:
        lengths = b.reduce("sum", b.cast(b.map("equal", mask, 1), INT32), [1], keep_axes=False)
    else:
        lengths = b.full([batch], 0, INT32)
    return [like(b, y, word_embedding), lengths, like(b, total, word_embedding)]


@operator("com.microsoft.QEmbedLayerNormalization")
def quantized_embed_layer_normalization(
    b: Builder, input_ids: Value, segment_ids: Value | None, *operands: Value | None, epsilon: float = 1e-12
) -> list[Value]:
    """The `operands` are the three tables, gamma and beta, then the mask, their five scales and their zero points."""
    stored, mask, scales, zero_points = operands[:5], operands[5], operands[6:11], operands[11:]
    words, positions, segments, gamma, beta = (
        dequantize(b, x, scale, zero_point) if x and scale else None
        for x, scale, zero_point in zip(stored, scales, zero_points, strict=True)
    )
    if not (words and positions and gamma and beta):
        raise ModelError("a table, gamma or beta is missing, or its scale")
    y, lengths, _ = embed_layer_normalization(
        b, input_ids, segment_ids, words, positions, segments, gamma, beta, mask, epsilon=epsilon
    )
    return [y, lengths]
