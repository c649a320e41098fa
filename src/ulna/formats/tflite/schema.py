"""The tables of a TFLite file, under the names that its schema gives them."""

from ulna.formats.flatbuffer import Table, array, flag, integer, numbers, table, tables, text

_OPERATOR_NAMES = """
    ADD AVERAGE_POOL_2D CONCATENATION CONV_2D DEPTHWISE_CONV_2D DEPTH_TO_SPACE DEQUANTIZE EMBEDDING_LOOKUP FLOOR
    FULLY_CONNECTED HASHTABLE_LOOKUP L2_NORMALIZATION L2_POOL_2D LOCAL_RESPONSE_NORMALIZATION LOGISTIC
    LSH_PROJECTION LSTM MAX_POOL_2D MUL RELU RELU_N1_TO_1 RELU6 RESHAPE RESIZE_BILINEAR RNN SOFTMAX SPACE_TO_DEPTH
    SVDF TANH CONCAT_EMBEDDINGS SKIP_GRAM CALL CUSTOM EMBEDDING_LOOKUP_SPARSE PAD UNIDIRECTIONAL_SEQUENCE_RNN GATHER
    BATCH_TO_SPACE_ND SPACE_TO_BATCH_ND TRANSPOSE MEAN SUB DIV SQUEEZE UNIDIRECTIONAL_SEQUENCE_LSTM STRIDED_SLICE
    BIDIRECTIONAL_SEQUENCE_RNN EXP TOPK_V2 SPLIT LOG_SOFTMAX DELEGATE BIDIRECTIONAL_SEQUENCE_LSTM CAST PRELU MAXIMUM
    ARG_MAX MINIMUM LESS NEG PADV2 GREATER GREATER_EQUAL LESS_EQUAL SELECT SLICE SIN TRANSPOSE_CONV SPARSE_TO_DENSE
    TILE EXPAND_DIMS EQUAL NOT_EQUAL LOG SUM SQRT RSQRT SHAPE POW ARG_MIN FAKE_QUANT REDUCE_PROD REDUCE_MAX PACK
    LOGICAL_OR ONE_HOT LOGICAL_AND LOGICAL_NOT UNPACK REDUCE_MIN FLOOR_DIV REDUCE_ANY SQUARE ZEROS_LIKE FILL
    FLOOR_MOD RANGE RESIZE_NEAREST_NEIGHBOR LEAKY_RELU SQUARED_DIFFERENCE MIRROR_PAD ABS SPLIT_V UNIQUE CEIL
    REVERSE_V2 ADD_N GATHER_ND COS WHERE RANK ELU REVERSE_SEQUENCE MATRIX_DIAG QUANTIZE MATRIX_SET_DIAG ROUND
    HARD_SWISH IF WHILE NON_MAX_SUPPRESSION_V4 NON_MAX_SUPPRESSION_V5 SCATTER_ND SELECT_V2 DENSIFY SEGMENT_SUM
    BATCH_MATMUL PLACEHOLDER_FOR_GREATER_OP_CODES CUMSUM CALL_ONCE BROADCAST_TO RFFT2D CONV_3D IMAG REAL COMPLEX_ABS
    HASHTABLE HASHTABLE_FIND HASHTABLE_IMPORT HASHTABLE_SIZE REDUCE_ALL CONV_3D_TRANSPOSE VAR_HANDLE READ_VARIABLE
    ASSIGN_VARIABLE BROADCAST_ARGS RANDOM_STANDARD_NORMAL BUCKETIZE RANDOM_UNIFORM MULTINOMIAL GELU
    DYNAMIC_UPDATE_SLICE RELU_0_TO_1 UNSORTED_SEGMENT_PROD UNSORTED_SEGMENT_MAX UNSORTED_SEGMENT_SUM ATAN2
    UNSORTED_SEGMENT_MIN SIGN BITCAST BITWISE_XOR RIGHT_SHIFT STABLEHLO_LOGISTIC STABLEHLO_ADD STABLEHLO_DIVIDE
    STABLEHLO_MULTIPLY STABLEHLO_MAXIMUM STABLEHLO_RESHAPE STABLEHLO_CLAMP STABLEHLO_CONCATENATE
    STABLEHLO_BROADCAST_IN_DIM STABLEHLO_CONVOLUTION STABLEHLO_SLICE STABLEHLO_CUSTOM_CALL STABLEHLO_REDUCE
    STABLEHLO_ABS STABLEHLO_AND STABLEHLO_COSINE STABLEHLO_EXPONENTIAL STABLEHLO_FLOOR STABLEHLO_LOG
    STABLEHLO_MINIMUM STABLEHLO_NEGATE STABLEHLO_OR STABLEHLO_POWER STABLEHLO_REMAINDER STABLEHLO_RSQRT
    STABLEHLO_SELECT STABLEHLO_SUBTRACT STABLEHLO_TANH STABLEHLO_SCATTER STABLEHLO_COMPARE STABLEHLO_CONVERT
    STABLEHLO_DYNAMIC_SLICE STABLEHLO_DYNAMIC_UPDATE_SLICE STABLEHLO_PAD STABLEHLO_IOTA STABLEHLO_DOT_GENERAL
    STABLEHLO_REDUCE_WINDOW STABLEHLO_SORT STABLEHLO_WHILE STABLEHLO_GATHER STABLEHLO_TRANSPOSE DILATE
    STABLEHLO_RNG_BIT_GENERATOR REDUCE_WINDOW STABLEHLO_COMPOSITE STABLEHLO_SHIFT_LEFT STABLEHLO_CBRT STABLEHLO_CASE
"""
BUILTIN_OPERATORS = dict(enumerate(_OPERATOR_NAMES.split()))

_TYPE_NAMES = """
    float32 float16 int32 uint8 int64 string bool int16 complex64 int8 float64 complex128 uint64 resource variant
    uint32 uint16 int4 bfloat16 int2 uint4 float8_e4m3fn float8_e5m2
"""
TENSOR_TYPES = dict(enumerate(_TYPE_NAMES.split()))

COMPOSITE_OPTIONS = 21
"""The number of `StableHLOCompositeOptions` in the `BuiltinOptions2` union."""


BLOCKWISE_QUANTIZATION = 2
"""Its number in the `QuantizationDetails` union."""


class BlockwiseQuantization(Table):
    scales = integer(0)
    zero_points = integer(1)
    block_size = integer(2)


class QuantizationParameters(Table):
    scale = array(2, "f")
    zero_point = array(3, "q")
    details_type = integer(4, "B")
    details = table(5, Table)
    quantized_dimension = integer(6)


class Int32Vector(Table):
    values = array(0, "i")


class Uint16Vector(Table):
    values = array(0, "H")


class Uint8Vector(Table):
    values = array(0, "B")


class DimensionMetadata(Table):
    format = integer(0, "b")
    dense_size = integer(1)
    array_segments_type = integer(2, "B")
    array_segments = table(3, Table)
    array_indices_type = integer(4, "B")
    array_indices = table(5, Table)


class SparsityParameters(Table):
    traversal_order = numbers(0)
    block_map = numbers(1)
    dim_metadata = tables(2, DimensionMetadata)


class Tensor(Table):
    shape = numbers(0)
    type = integer(1, "b")
    buffer = integer(2, "I")
    name = text(3)
    quantization = table(4, QuantizationParameters)
    is_variable = flag(5)
    sparsity = table(6, SparsityParameters)
    shape_signature = numbers(7)
    has_rank = flag(8)
    external_buffer = integer(10, "I")


class Operator(Table):
    opcode_index = integer(0, "I")
    inputs = numbers(1)
    outputs = numbers(2)
    builtin_options_type = integer(3, "B")
    builtin_options = table(4, Table)
    custom_options = array(5, "B")
    intermediates = numbers(8)
    large_custom_options_offset = integer(9, "Q")
    large_custom_options_size = integer(10, "Q")
    builtin_options_2_type = integer(11, "B")
    builtin_options_2 = table(12, Table)


class StableHLOCompositeOptions(Table):
    decomposition_subgraph_index = integer(1)


class SubGraph(Table):
    tensors = tables(0, Tensor)
    inputs = numbers(1)
    outputs = numbers(2)
    operators = tables(3, Operator)


class OperatorCode(Table):
    deprecated_builtin_code = integer(0, "b")
    custom_code = text(1)
    builtin_code = integer(3)

    @property
    def builtin_name(self) -> str:
        """The code began as a byte. Codes past 127 are only in the wider field, which old files lack."""
        number = max(self.builtin_code, self.deprecated_builtin_code)
        return BUILTIN_OPERATORS.get(number, f"BUILTIN_{number}")

    @property
    def operator_name(self) -> str:
        return self.custom_code if self.builtin_name == "CUSTOM" else self.builtin_name


class Buffer(Table):
    data = array(0, "B")
    offset = integer(1, "Q")
    size = integer(2, "Q")


class Metadata(Table):
    name = text(0)
    buffer = integer(1, "I")


class TensorMap(Table):
    name = text(0)
    tensor_index = integer(1, "I")


class SignatureDef(Table):
    inputs = tables(0, TensorMap)
    outputs = tables(1, TensorMap)
    signature_key = text(2)
    subgraph_index = integer(4, "I")


class Model(Table):
    operator_codes = tables(1, OperatorCode)
    subgraphs = tables(2, SubGraph)
    buffers = tables(4, Buffer)
    metadata = tables(6, Metadata)
    signature_defs = tables(7, SignatureDef)
