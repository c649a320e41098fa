"""TFLite models with few channels and fused activations."""

from tests.support.tflite_cases import Draw
from tests.support.tflite_models import Graph, Op, build, like
from tests.tflite.cases_linear import bias, summed, weights

CHANNELS = (1, 2, 3, 4, 5, 6, 8, 8, 9, 12, 16, 20, 24, 32, 40)
SAME_PADDING = 0


def _layer(d, x):
    """A random operator that reads the image `x`, with the shape of its result filled in."""
    batch, height, width, channels = x.shape
    kind = d.pick("CONV_2D", "CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED", "ADD", "MUL", "POOL")
    size, stride, outputs = d.pick(1, 1, 2, 3, 3, 5), d.pick(1, 1, 2), d.pick(*CHANNELS)
    activation = {"fusedActivationFunction": d.int(0, 3)}
    window = {"padding": SAME_PADDING, "strideH": stride, "strideW": stride, **activation}
    strided = batch, -(-height // stride), -(-width // stride)

    def weighted(shape, axis):
        w = weights(d, shape, axis)
        return [x, w, bias(d, x, w, shape[axis])], [summed(d, channels)]

    if kind == "CONV_2D":
        op, shape = Op(kind, *weighted([outputs, size, size, channels], 0), "Conv2D", **window), (*strided, outputs)
    elif kind == "DEPTHWISE_CONV_2D":
        multiplier = d.pick(1, 1, 1, 2)
        shape = *strided, channels * multiplier
        op = Op(kind, *weighted([1, size, size, shape[-1]], 3), "DepthwiseConv2D", depthMultiplier=multiplier, **window)
    elif kind == "FULLY_CONNECTED":
        shape = batch, height, width, outputs
        op = Op(kind, *weighted([outputs, channels], 0), "FullyConnected", keepNumDims=True, **activation)
    elif kind == "POOL":
        kind, shape = d.pick("MAX_POOL_2D", "AVERAGE_POOL_2D"), (*strided, channels)
        op = Op(kind, [x], [like(x)], "Pool2D", filterHeight=size, filterWidth=size, **window)
    else:
        other, shape = d.operand(d.pick(x.shape, [channels])), x.shape
        op = Op(kind, [x, other], [d.y(-8, 8)], kind.title(), **activation)
    op.outputs[0].shape = shape
    return op


def narrow_network(seed):
    """The file's bytes."""
    d = Draw("network", ("q-int8", "q-uint8", "q-int8", "float32", "q-int16")[seed % 5], seed)
    x, ops = d.x([d.pick(1, 1, 2), *(d.pick(1, 3, 4, 6, 8, 16, 19) for _ in "hw"), d.pick(*CHANNELS)]), []
    for _ in range(d.int(1, 3)):
        ops.append(_layer(d, x))
        (x,) = ops[-1].outputs
        if d.quantized and ops[-1].kind == "AVERAGE_POOL_2D":  # later layers would magnify how its ties are broken
            break
    return build(Graph(*ops))
