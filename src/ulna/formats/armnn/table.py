"""Every layer of the format, with its descriptor's fields. The reader, the writer and PyArmNN follow this table."""

from __future__ import annotations

from dataclasses import field
from functools import cached_property
from typing import Any, NamedTuple

from ulna.formats.armnn.codecs import BOOL, F32, I32, I32S, ORIGINS, PAIRS, ROWS, U32, U32S, Codec, enum
from ulna.formats.armnn.packing import Record
from ulna.formats.flatbuffer import Field, Table
from ulna.network import enums as e
from ulna.network import layers
from ulna.network.descriptor import Descriptor
from ulna.network.layers.recurrent import GATES
from ulna.records import record


@record
class Row:
    tag: int
    """Which member of the union of layers it is."""
    number: int
    """Its `layerType`."""
    kind: type[Descriptor]
    fields: dict[str, Codec]
    """In the order of their slots. A name with an underscore in front is only written: see `_DERIVED`."""
    held: tuple[str, ...] = ()
    """The constants in the layer's slots after the descriptor or, for an LSTM, in a table there."""
    alias: str = ""
    """The name of an older layer that is now a case of `kind`, ..."""
    implied: dict[str, Any] = field(default_factory=dict)
    """... with these settings."""

    @property
    def name(self) -> str:
        return self.alias or self.kind.__name__

    @property
    def is_lstm(self) -> bool:
        return "Lstm" in self.name

    @property
    def first_held_slot(self) -> int:
        return 2 if self.fields else 1

    @property
    def inputs_before_held(self) -> int:
        if self.is_lstm:
            return 3
        return 2 if self.kind is layers.DetectionPostProcess else 1

    @property
    def weights_may_be_inputs(self) -> bool:
        """These layers held their weights at first. Later versions connect them."""
        return self.kind in (layers.Convolution2d, layers.DepthwiseConvolution2d, layers.FullyConnected)

    @cached_property
    def _readers(self) -> list[tuple[str, Codec, Field[Any]]]:
        slots = enumerate(self.fields.items())
        return [(name, codec, codec.field(slot, codec.default)) for slot, (name, codec) in slots if name[0] != "_"]

    def decode(self, table: Table) -> Descriptor:
        return self.kind(**{name: codec.decode(f.read(table)) for name, codec, f in self._readers}, **self.implied)

    def encode(self, descriptor: Descriptor) -> Record:
        return tuple(
            codec.encode(_DERIVED[name](descriptor) if name in _DERIVED else getattr(descriptor, name))
            for name, codec in self.fields.items()
        )


_DERIVED: dict[str, Any] = {
    "_num_views": lambda concat: len(concat.view_origins),
    "_num_dimensions": lambda concat: len(concat.view_origins[0]),
}


def _row(tag: int, number: int, kind: type[Descriptor], held: str = "", /, **fields: Codec) -> Row:
    return Row(tag, number, kind, fields, tuple(held.split()))


def _older(tag: int, number: int, alias: str, kind: type[Descriptor], fields: Any = (), **implied: Any) -> Row:
    return Row(tag, number, kind, dict(fields), (), alias, implied)


def _all(codec: Codec, names: str) -> dict[str, Codec]:
    return dict.fromkeys(names.split(), codec)


_LAYOUT = enum(e.DataLayout, "NHWC NCHW NDHWC NCDHW")
_NCHW, _TRUE, _LAST_AXIS = _LAYOUT(default=e.DataLayout.NCHW), BOOL(default=True), I32(default=-1)
_PADS, _DEPTH_PADS = _all(U32, "pad_left pad_right pad_top pad_bottom"), _all(U32, "pad_front pad_back")
_STRIDES, _DILATIONS = _all(U32, "stride_x stride_y"), _all(U32(default=1), "dilation_x dilation_y")
_CONVOLUTION = {**_PADS, **_STRIDES, **_DILATIONS, "bias_enabled": BOOL, "data_layout": _NCHW}
_POOL_TYPE, _POOL_SIZE = enum(e.PoolingAlgorithm), _all(U32, "pool_width pool_height")
_POOL_EDGES = {"output_shape_rounding": enum(e.OutputShapeRounding), "padding_method": enum(e.PaddingMethod)}
_SAMPLING = {"data_layout": _LAYOUT, **_all(BOOL, "align_corners half_pixel_centers")}
_VIEWS = {"concat_axis": U32, "_num_views": U32, "_num_dimensions": U32, "view_origins": ROWS}
_WEIGHTS = "weights biases"

_PARTS = {"cifg_enabled": _TRUE, **_all(BOOL, "peephole_enabled projection_enabled layer_norm_enabled")}
_LSTM = {"activation_func": U32, **_all(F32, "clipping_thres_cell clipping_thres_proj"), **_PARTS}
_USUAL_GATES = """
    input_to_forget_weights input_to_cell_weights input_to_output_weights
    recurrent_to_forget_weights recurrent_to_cell_weights recurrent_to_output_weights
    forget_gate_bias cell_bias output_gate_bias
    input_to_input_weights recurrent_to_input_weights
"""
_PEEPHOLES_AND_NORMS = """
    cell_to_forget_weights cell_to_output_weights
    input_layer_norm_weights forget_layer_norm_weights cell_layer_norm_weights output_layer_norm_weights
"""
_PROJECTION = "projection_weights projection_bias"
_LSTM_HELD = f"{_USUAL_GATES} cell_to_input_weights input_gate_bias {_PROJECTION} {_PEEPHOLES_AND_NORMS}"
_QLSTM_HELD = f"{_USUAL_GATES} input_gate_bias {_PROJECTION} cell_to_input_weights {_PEEPHOLES_AND_NORMS}"
_QUANTIZED_LSTM_HELD = """
    input_to_input_weights input_to_forget_weights input_to_cell_weights input_to_output_weights
    recurrent_to_input_weights recurrent_to_forget_weights recurrent_to_cell_weights recurrent_to_output_weights
    input_gate_bias forget_gate_bias cell_bias output_gate_bias
"""
_GATE_SCALES = {f"{gate}_intermediate_scale": F32 for gate in GATES}


class Codes(NamedTuple):
    """As in `Row`."""

    tag: int
    number: int


CONSTANT, INPUT, OUTPUT = Codes(5, 12), Codes(9, 1), Codes(11, 3)
"""The layers that are not vertices of a netlist."""

# Older layers come first: the writer takes the first row that fits, so that more versions can read its files.
# fmt: off
LAYERS = (
    _older(2, 0, "Addition", layers.ElementwiseBinary, operation=e.BinaryOperation.Add),
    _older(10, 2, "Multiplication", layers.ElementwiseBinary, operation=e.BinaryOperation.Mul),
    _older(17, 15, "Division", layers.ElementwiseBinary, operation=e.BinaryOperation.Div),
    _older(18, 16, "Minimum", layers.ElementwiseBinary, operation=e.BinaryOperation.Minimum),
    _older(20, 18, "Maximum", layers.ElementwiseBinary, operation=e.BinaryOperation.Maximum),
    _older(27, 26, "Subtraction", layers.ElementwiseBinary, operation=e.BinaryOperation.Sub),
    _older(23, 21, "Rsqrt", layers.ElementwiseUnary, operation=e.UnaryOperation.Rsqrt),
    _older(47, 46, "Abs", layers.ElementwiseUnary, operation=e.UnaryOperation.Abs),

    _row(1, 9, layers.Activation, function=enum(e.ActivationFunction), a=F32, b=F32),
    _row(3, 14, layers.BatchToSpaceNd, block_shape=U32S, crops=PAIRS, data_layout=_LAYOUT),
    _row(4, 23, layers.BatchNormalization, "mean variance beta gamma", eps=F32, data_layout=_LAYOUT),
    _row(6, 7, layers.Convolution2d, _WEIGHTS, **_CONVOLUTION),
    _row(7, 8, layers.DepthwiseConvolution2d, _WEIGHTS, **_CONVOLUTION),
    _row(8, 11, layers.FullyConnected, _WEIGHTS, bias_enabled=BOOL, transpose_weight_matrix=BOOL,
         constant_weights=_TRUE),
    _row(12, 10, layers.Permute, dim_mappings=U32S),
    _row(13, 4, layers.Pooling2d, pool_type=_POOL_TYPE, **_PADS, **_POOL_SIZE, **_STRIDES, **_POOL_EDGES,
         data_layout=_LAYOUT),
    _row(14, 5, layers.Reshape, target_shape=U32S),
    _row(15, 6, layers.Softmax, beta=F32, axis=_LAST_AXIS),
    _row(16, 13, layers.SpaceToBatchNd, block_shape=U32S, pad_list=PAIRS, data_layout=_LAYOUT),
    _row(21, 19, layers.Normalization, norm_channel_type=enum(e.NormalizationAlgorithmChannel),
         norm_method_type=enum(e.NormalizationAlgorithmMethod), norm_size=U32, **_all(F32, "alpha beta k"),
         data_layout=_NCHW),
    _row(22, 20, layers.Pad, pad_list=PAIRS, pad_value=F32, padding_mode=enum(e.PaddingMode)),
    _row(24, 22, layers.Floor),
    _row(28, 27, layers.StridedSlice, **_all(I32S, "begin end stride"),
         **_all(I32, "begin_mask end_mask shrink_axis_mask ellipsis_mask new_axis_mask"), data_layout=_LAYOUT),
    _row(29, 28, layers.Gather, axis=I32),
    _row(30, 29, layers.Mean, axis=U32S, keep_dims=BOOL),
    _row(32, 31, layers.L2Normalization, data_layout=_NCHW, eps=F32(default=1e-12)),
    _row(33, 32, layers.Splitter, view_origins=ORIGINS, view_sizes=ROWS),
    _row(34, 33, layers.DetectionPostProcess, "anchors",
         **_all(U32, "max_detections max_classes_per_detection detections_per_class"),
         **_all(F32, "nms_score_threshold nms_iou_threshold"), num_classes=U32, use_regular_nms=BOOL,
         **_all(F32, "scale_x scale_y scale_w scale_h")),
    _row(35, 34, layers.Lstm, _LSTM_HELD, **_LSTM),
    _row(36, 45, layers.QuantizedLstm, _QUANTIZED_LSTM_HELD),
    _row(37, 35, layers.Quantize),
    _row(38, 36, layers.Dequantize),
    _row(39, 37, layers.Merge),
    _row(40, 38, layers.Switch),
    _row(41, 39, layers.Concat, **_VIEWS),
    _row(42, 40, layers.SpaceToDepth, block_size=U32, data_layout=_LAYOUT),
    _row(43, 41, layers.Prelu),
    _row(44, 42, layers.TransposeConvolution2d, _WEIGHTS, **_PADS, **_STRIDES, bias_enabled=BOOL, data_layout=_NCHW),
    _row(45, 43, layers.Resize, target_height=U32, target_width=U32,
         method=enum(e.ResizeMethod, "NearestNeighbor Bilinear"), **_SAMPLING),
    _row(46, 44, layers.Stack, axis=U32, num_inputs=U32, input_shape=U32S),
    _row(48, 47, layers.ArgMinMax, function=enum(e.ArgMinMaxFunction), axis=I32),
    _row(49, 48, layers.Slice, begin=U32S, size=U32S),
    _row(50, 49, layers.DepthToSpace, block_size=U32, data_layout=_LAYOUT),
    _row(51, 50, layers.InstanceNormalization, **_all(F32, "gamma beta eps"), data_layout=_LAYOUT),
    _row(52, 51, layers.LogSoftmax, beta=F32(default=1), axis=_LAST_AXIS),
    _row(53, 52, layers.Comparison, operation=enum(e.ComparisonOperation)),
    _row(54, 53, layers.StandIn, num_inputs=U32, num_outputs=U32),
    _row(55, 54, layers.ElementwiseUnary,
         operation=enum(e.UnaryOperation, "Abs Rsqrt Sqrt Exp Neg LogicalNot Log Sin Ceil")),
    _row(56, 55, layers.Transpose, dim_mappings=U32S),
    _row(57, 56, layers.QLstm, _QLSTM_HELD, **_PARTS, cell_clip=F32, projection_clip=F32,
         **_GATE_SCALES, hidden_state_zero_point=I32, hidden_state_scale=F32),
    _row(58, 57, layers.Fill, value=F32),
    _row(59, 58, layers.Rank),
    _row(60, 59, layers.LogicalBinary, operation=enum(e.LogicalBinaryOperation)),
    _row(61, 60, layers.Reduce, keep_dims=BOOL, axis=U32S, reduce_operation=enum(e.ReduceOperation)),
    _row(62, 61, layers.Cast),
    _row(63, 62, layers.Shape),
    _row(64, 63, layers.UnidirectionalSequenceLstm, _LSTM_HELD, **_LSTM, time_major=BOOL),
    _row(65, 64, layers.ChannelShuffle, axis=U32, num_groups=U32),
    _row(66, 65, layers.Convolution3d, **_PADS, **_DEPTH_PADS, **_STRIDES, stride_z=U32, **_DILATIONS,
         dilation_z=U32(default=1), bias_enabled=BOOL, data_layout=_LAYOUT(default=e.DataLayout.NDHWC)),
    _row(67, 66, layers.Pooling3d, pool_type=_POOL_TYPE, **_PADS, **_DEPTH_PADS, **_POOL_SIZE, pool_depth=U32,
         **_STRIDES, stride_z=U32, **_POOL_EDGES, data_layout=_LAYOUT),
    _row(68, 67, layers.GatherNd),
    _row(69, 68, layers.BatchMatMul, **_all(BOOL, "transpose_x transpose_y adjoint_x adjoint_y"),
         **_all(_NCHW, "data_layout_x data_layout_y")),
    _row(70, 69, layers.ElementwiseBinary,
         operation=enum(e.BinaryOperation, "Add Div Maximum Minimum Mul Sub SqDiff Power")),
    _row(71, 70, layers.ReverseV2),
    _row(72, 71, layers.Tile, multiples=U32S),
    _row(73, 72, layers.ScatterNd, function=enum(e.ScatterNdFunction, "Update Add Sub Max Min"), input_enabled=_TRUE,
         axis=I32, axis_enabled=BOOL),

    # Retired: read, but never written.
    _older(19, 17, "Equal", layers.Comparison, operation=e.ComparisonOperation.Equal),
    _older(25, 24, "Greater", layers.Comparison, operation=e.ComparisonOperation.Greater),
    _older(31, 30, "Merger", layers.Concat, _VIEWS),
    _older(26, 25, "ResizeBilinear", layers.Resize, {"target_width": U32, "target_height": U32, **_SAMPLING},
           method=e.ResizeMethod.Bilinear),
)
# fmt: on
