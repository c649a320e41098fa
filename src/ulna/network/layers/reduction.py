"""Layers that reduce or normalize along axes."""

from dataclasses import dataclass

from ulna import ops
from ulna.errors import UnsupportedError
from ulna.ir import Shape, Value, along_axis, with_rank
from ulna.network.descriptor import Descriptor, require_rank
from ulna.network.enums import (
    ArgMinMaxFunction,
    DataLayout,
    NormalizationAlgorithmChannel,
    NormalizationAlgorithmMethod,
    ReduceOperation,
)
from ulna.ops import Builder, positive_axis
from ulna.ops.checks import require
from ulna.ops.compose.normalization import l2_normalize, local_response
from ulna.ops.reduction import Reduction

REDUCTIONS: dict[ReduceOperation, Reduction] = {
    ReduceOperation.Sum: "sum",
    ReduceOperation.Max: "max",
    ReduceOperation.Mean: "mean",
    ReduceOperation.Min: "min",
    ReduceOperation.Prod: "prod",
}


def _at_least_a_vector(b: Builder, x: Value) -> Value:
    return b.reshape(x, x.shape or (1,))


def _spatial_axes(x: Value, layout: DataLayout) -> Shape:
    require_rank(x, 4)
    return layout.spatial((0, 1, 2, 3))


@dataclass(frozen=True)
class Mean(Descriptor):
    """With no axes, over all of them."""

    axis: Shape = ()
    keep_dims: bool = False

    @property
    def reduction(self) -> Reduction:
        return "mean"

    @property
    def keeps_range(self) -> bool:
        return self.reduction not in ("sum", "prod")

    def translate(self, b: Builder, x: Value) -> Value:
        return _at_least_a_vector(b, b.reduce(self.reduction, x, self.axis or range(x.rank), self.keep_dims))


@dataclass(frozen=True)
class Reduce(Mean):
    reduce_operation: ReduceOperation = ReduceOperation.Sum

    @property
    def reduction(self) -> Reduction:
        return REDUCTIONS[self.reduce_operation]


@dataclass(frozen=True)
class ArgMinMax(Descriptor):
    function: ArgMinMaxFunction = ArgMinMaxFunction.Min
    axis: int = -1

    def translate(self, b: Builder, x: Value) -> Value:
        axis = positive_axis(self.axis, x.rank)
        indices = b.apply(ops.ArgReduce("max" if self.function == ArgMinMaxFunction.Max else "min", axis), x)
        return _at_least_a_vector(b, b.squeeze(indices, [axis]))


@dataclass(frozen=True)
class Softmax(Descriptor):
    beta: float = 1.0
    axis: int = -1

    def translate(self, b: Builder, x: Value) -> Value:
        return b.apply(ops.Softmax(positive_axis(self.axis, x.rank), self.beta, log=isinstance(self, LogSoftmax)), x)


@dataclass(frozen=True)
class LogSoftmax(Softmax):
    pass


@dataclass(frozen=True)
class BatchNormalization(Descriptor):
    eps: float = 1e-4
    data_layout: DataLayout = DataLayout.NCHW

    def translate(self, b: Builder, x: Value, mean: Value, variance: Value, beta: Value, gamma: Value) -> Value:
        axis = positive_axis(self.data_layout.channel_axis, x.rank)
        channels = x.shape[axis]
        fits = all(tensor.shape == (channels,) for tensor in (mean, variance, beta, gamma))
        require(fits, f"its mean, variance, beta and gamma must each have the shape [{channels}]")
        factor = b.mul(gamma, b.map("rsqrt", b.add(variance, self.eps)))
        shift, shape = b.sub(beta, b.mul(factor, mean)), along_axis(channels, axis, x.rank)
        return b.add(b.mul(x, b.reshape(factor, shape)), b.reshape(shift, shape))


@dataclass(frozen=True)
class InstanceNormalization(Descriptor):
    gamma: float = 1.0
    beta: float = 0.0
    eps: float = 1e-12
    data_layout: DataLayout = DataLayout.NCHW

    def translate(self, b: Builder, x: Value) -> Value:
        standard = b.apply(ops.Standardize(_spatial_axes(x, self.data_layout), self.eps), x)
        return b.add(b.mul(standard, self.gamma), self.beta)


@dataclass(frozen=True)
class L2Normalization(Descriptor):
    """Across channels. An input of fewer than 4 axes is taken to lack the leading ones."""

    eps: float = 1e-12
    data_layout: DataLayout = DataLayout.NCHW

    def translate(self, b: Builder, x: Value) -> Value:
        require(self.eps >= 0, f"its epsilon is {self.eps}")
        image = b.reshape(x, with_rank(x.shape, 4))
        return b.reshape(l2_normalize(b, image, self.data_layout.channel_axis, self.eps**0.5), x.shape)


@dataclass(frozen=True)
class Normalization(Descriptor):
    norm_channel_type: NormalizationAlgorithmChannel = NormalizationAlgorithmChannel.Across
    norm_method_type: NormalizationAlgorithmMethod = NormalizationAlgorithmMethod.LocalBrightness
    norm_size: int = 0
    alpha: float = 0.0
    beta: float = 0.0
    k: float = 0.0
    data_layout: DataLayout = DataLayout.NCHW

    def translate(self, b: Builder, x: Value) -> Value:
        if self.norm_method_type is NormalizationAlgorithmMethod.LocalContrast:
            raise UnsupportedError("LocalContrast has a name in Arm NN, but no definition; use LocalBrightness")
        within, radius = _spatial_axes(x, self.data_layout), self.norm_size // 2
        is_within = self.norm_channel_type == NormalizationAlgorithmChannel.Within
        axes = within if is_within else [self.data_layout.channel_axis]
        return local_response(b, x, axes, (radius, radius), bias=self.k, alpha=self.alpha, beta=self.beta)
