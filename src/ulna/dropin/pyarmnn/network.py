"""`INetwork`: layers that are added first and connected afterwards. Its `Add…Layer` methods come from the table."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from ulna.dropin.pyarmnn.descriptors import as_layer, member_name
from ulna.dropin.pyarmnn.errors import ArmnnError, SubscriptError, as_armnn_error, item_at
from ulna.dropin.pyarmnn.tensors import ConstTensor, TensorInfo
from ulna.formats.armnn.table import LAYERS, Row
from ulna.frontend import ImportedModel
from ulna.ir import FLOAT32, Storage, Value
from ulna.network import layers
from ulna.network.descriptor import Descriptor, Slot
from ulna.network.layers.linear import Weighted, from_old_depthwise
from ulna.network.layers.recurrent import LSTM_TENSORS
from ulna.network.netlist import Binding, Netlist, Source, Vertex

_GUIDS = itertools.count(1)
_OUTPUTS = {
    "Lstm": 4,
    "QLstm": 3,
    "UnidirectionalSequenceLstm": 3,
    "QuantizedLstm": 2,
    "DetectionPostProcess": 4,
    "Switch": 2,
}


class IInputSlot:
    def __init__(self) -> None:
        self._source: IOutputSlot | None = None

    def GetConnection(self) -> IOutputSlot | None:
        return self._source


class IOutputSlot:
    def __init__(self, owner: IConnectableLayer, index: int) -> None:
        self._owner, self._index = owner, index
        self._readers: list[IInputSlot] = []
        self._info: TensorInfo | None = None

    def Connect(self, destination: IInputSlot) -> int:
        if destination._source is not None:
            raise ArmnnError("The input slot already has a connection")
        destination._source = self
        self._readers.append(destination)
        return len(self._readers) - 1

    def Disconnect(self, slot: IInputSlot) -> None:
        if slot in self._readers:
            self._readers.remove(slot)
            slot._source = None

    def SetTensorInfo(self, tensorInfo: TensorInfo) -> None:
        self._info = TensorInfo(tensorInfo)

    def GetTensorInfo(self) -> TensorInfo:
        return self._info or TensorInfo()

    def IsTensorInfoSet(self) -> bool:
        return self._info is not None

    def GetNumConnections(self) -> int:
        return len(self._readers)

    def GetConnection(self, index: int) -> IInputSlot:
        return self._readers[item_at(index, len(self._readers), "connection")]

    def CalculateIndexOnOwner(self) -> int:
        return self._index

    def GetOwningLayerGuid(self) -> int:
        return self._owner.GetGuid()

    def __iter__(self) -> Iterator[IInputSlot]:
        return iter(self._readers)

    def __getitem__(self, index: int) -> IInputSlot:
        return self._readers[item_at(index, len(self._readers), "connection", SubscriptError)]

    __len__ = GetNumConnections

    def _declared(self) -> Slot:
        if self._info is None and self._readers:
            raise ArmnnError(f"output {self._index} of layer {self._owner.GetName()!r} needs SetTensorInfo")
        return self._info._slot() if self._info else Slot(None, Storage(FLOAT32))


class IConnectableLayer:
    def __init__(self, name: str | None, inputs: int, outputs: int) -> None:
        self._name, self._guid = name or "", next(_GUIDS)
        self._inputs = [IInputSlot() for _ in range(inputs)]
        self._outputs = [IOutputSlot(self, index) for index in range(outputs)]

    def GetName(self) -> str:
        return self._name

    def GetGuid(self) -> int:
        return self._guid

    def GetNumInputSlots(self) -> int:
        return len(self._inputs)

    def GetNumOutputSlots(self) -> int:
        return len(self._outputs)

    def GetInputSlot(self, index: int) -> IInputSlot:
        return self._inputs[item_at(index, len(self._inputs), "input slot")]

    def GetOutputSlot(self, index: int) -> IOutputSlot:
        return self._outputs[item_at(index, len(self._outputs), "output slot")]


class Parsed:
    """A whole model, with the binding ids of its inputs and outputs in their order."""

    def __init__(self, model: ImportedModel, input_ids: Sequence[int], output_ids: Sequence[int]) -> None:
        self.model, self.input_ids, self.output_ids = model, input_ids, output_ids


class INetwork:
    def __init__(self) -> None:
        self._parsed: Parsed | None = None
        self._all: list[IConnectableLayer] = []
        self._inputs: dict[IConnectableLayer, int] = {}
        self._outputs: dict[IConnectableLayer, int] = {}
        self._constants: dict[IOutputSlot, Value] = {}
        self._vertices: dict[IConnectableLayer, tuple[Descriptor, Sequence[Value | None]]] = {}

    def AddInputLayer(self, id: int, name: str | None = None) -> IConnectableLayer:
        self._inputs[layer := self._add(name, 0, 1)] = id
        return layer

    def AddOutputLayer(self, id: int, name: str | None = None) -> IConnectableLayer:
        self._outputs[layer := self._add(name, 1, 0)] = id
        return layer

    @as_armnn_error()
    def AddConstantLayer(self, input: ConstTensor, name: str | None = None) -> IConnectableLayer:
        value, layer = input._value(), self._add(name, 0, 1)
        self._constants[layer._outputs[0]] = value
        return layer

    def _add(self, name: str | None, inputs: int, outputs: int) -> IConnectableLayer:
        if self._parsed:
            raise ArmnnError("layers can't be added to a network that was read from a file")
        self._all.append(layer := IConnectableLayer(name, inputs, outputs))
        return layer

    def _whole(self) -> Parsed:
        if self._parsed:
            return self._parsed
        sources: dict[IOutputSlot | None, Source] = {
            slot: self._constants.get(slot) or slot._declared() for layer in self._all for slot in layer._outputs
        }

        def inputs(layer: IConnectableLayer) -> list[Source]:
            for index, slot in enumerate(layer._inputs):
                if slot._source not in sources:
                    raise ArmnnError(f"input {index} of layer {layer.GetName()!r} is not connected within the network")
            return [sources[slot._source] for slot in layer._inputs]

        netlist = Netlist(
            [Binding(layer.GetName(), id, sources[layer._outputs[0]]) for layer, id in self._inputs.items()],
            [],
            [Binding(layer.GetName(), id, *inputs(layer)) for layer, id in self._outputs.items()],
        )
        for layer, (descriptor, held) in self._vertices.items():
            operands = [*inputs(layer), *held]
            slots = tuple(slot for output in layer._outputs if isinstance(slot := sources[output], Slot))
            if isinstance(descriptor, layers.DepthwiseConvolution2d) and held and held[0]:
                operands[1] = _depthwise_weights(descriptor, inputs(layer)[0], held[0], slots[0])
            netlist.vertices.append(Vertex(layer.GetName(), descriptor, tuple(operands), slots))
        return Parsed(netlist.imported("pyarmnn"), [*self._inputs.values()], [*self._outputs.values()])


def _depthwise_weights(layer: layers.DepthwiseConvolution2d, x: Source, weights: Value, y: Slot) -> Value:
    """Held weights have the old layout, but for a few versions in which they had the new. Their shape tells."""
    channels, outputs = (tensor.shape[layer.data_layout.channel_axis] if tensor.shape else 0 for tensor in (x, y))
    old = weights.rank == 4 and weights.shape[1] == channels and weights.shape[0] * weights.shape[1] == outputs
    return from_old_depthwise(weights.data, weights.quantization) if old else weights


def _slot_counts(row: Row, layer: Descriptor, holds: bool) -> tuple[int, int]:
    match layer:
        case layers.Concat():
            return len(layer.view_origins), 1
        case layers.Splitter():
            return 1, len(layer.view_origins)
        case layers.Stack():
            return layer.num_inputs, 1
        case layers.StandIn():
            return layer.num_inputs, layer.num_outputs
        case Weighted() if not holds:
            return 3 if layer.bias_enabled else 2, 1
    return row.inputs_before_held if holds else layer.arity[0], _OUTPUTS.get(row.name, 1)


def _adder(row: Row) -> Callable[..., IConnectableLayer]:
    """`Add…Layer([descriptor,] [held tensors,] name=None)`"""
    parameters = ["descriptor"] if row.fields else []
    parameters += ["params"] if row.is_lstm else row.held

    @as_armnn_error()
    def add(self: INetwork, *arguments: Any, name: str | None = None, **keywords: Any) -> IConnectableLayer:
        if arguments and (isinstance(arguments[-1], str) or len(arguments) > len(parameters)):
            arguments, name = arguments[:-1], arguments[-1]
        given = dict(zip(parameters, arguments, strict=False))
        given |= {"descriptor" if "desc" in key.lower() else key: value for key, value in keywords.items()}
        if len(arguments) > len(parameters) or given.keys() - set(parameters):
            raise TypeError(f"Add{row.name}Layer takes ({', '.join([*parameters, 'name'])})")
        layer = as_layer(row, given.get("descriptor"))
        if row.is_lstm:
            tensors = [getattr(given.get("params"), member_name(tensor), None) for tensor in LSTM_TENSORS]
        else:
            tensors = [given.get(tensor) for tensor in row.held]
        if not all(isinstance(tensor, ConstTensor | None) for tensor in tensors):
            raise TypeError(f"the tensors of Add{row.name}Layer must be ConstTensors")
        held = [tensor._value() if tensor else None for tensor in tensors] if any(tensors) else []
        added = self._add(name, *_slot_counts(row, layer, bool(held)))
        self._vertices[added] = layer, held
        return added

    add.__name__ = f"Add{row.name}Layer"
    return add


for _row in LAYERS:
    setattr(INetwork, f"Add{_row.name}Layer", _adder(_row))
