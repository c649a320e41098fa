"""A file's tensors, as LiteRT describes them."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ulna.errors import ModelError
from ulna.formats.tflite import schema
from ulna.formats.tflite.tensors import Buffers, Tensor, item


class _Description:
    """What the file says of a tensor, decoded once: programs ask for it on every frame."""

    def __init__(self, tensor: Tensor) -> None:
        parameters = tensor.table.quantization
        self.name, self.shape, self.shape_signature = tensor.name, tensor.shape, tensor.table.shape_signature
        self.scales = scales = np.array(parameters.scale if parameters else [], np.float32)
        self.zero_points = np.array(parameters.zero_point if parameters and scales.size else [], np.int32)
        self.quantized_dimension = parameters.quantized_dimension if parameters else 0
        self.quantization = (scales.item(), int(self.zero_points.sum())) if scales.size == 1 else (0.0, 0)
        try:
            self.dtype = tensor.storage.dtype.type
        except ModelError:  # a handle to a variable, or the like
            self.dtype = np.object_


class FileTensors:
    def __init__(self, content: bytes) -> None:
        self.model = schema.Model.root(content)
        self._buffers = Buffers(content, self.model)
        self._described: dict[tuple[int, int], _Description] = {}

    def tensor(self, index: int, subgraph: int = 0) -> Tensor:
        return Tensor(item(item(self.model.subgraphs, subgraph, "subgraph").tensors, index, "tensor"), self._buffers)

    def details(self, index: int, subgraph: int = 0, shape: Sequence[int | None] | None = None) -> dict[str, Any]:
        """`shape` replaces the file's, if it is known in full. The caller may change what it gets."""
        if (stored := self._described.get((index, subgraph))) is None:
            stored = self._described[index, subgraph] = _Description(self.tensor(index, subgraph))
        known = stored.shape if shape is None or None in shape else shape
        return {
            "name": stored.name,
            "index": index,
            "shape": np.array(known, np.int32),
            "shape_signature": np.array(stored.shape_signature or known, np.int32),
            "dtype": stored.dtype,
            "quantization": stored.quantization,
            "quantization_parameters": {
                "scales": stored.scales.copy(),
                "zero_points": stored.zero_points.copy(),
                "quantized_dimension": stored.quantized_dimension,
                "block_size": 0,
            },
            "sparsity_parameters": {},
        }

    def operators(self) -> list[dict[str, Any]]:
        """Those of the main subgraph."""
        described = []
        for index, operator in enumerate(self.model.subgraphs[0].operators):
            described.append(
                {
                    "index": index,
                    "op_name": self.model.operator_codes[operator.opcode_index].operator_name,
                    "inputs": np.array(operator.inputs, np.int32),
                    "outputs": np.array(operator.outputs, np.int32),
                    "operand_types": [self.details(x)["dtype"] for x in operator.inputs if x >= 0],
                    "result_types": [self.details(y)["dtype"] for y in operator.outputs if y >= 0],
                }
            )
        return described
