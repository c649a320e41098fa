"""From a netlist to the bytes of a file, in the oldest style that can hold it."""

import struct
from collections.abc import Sequence
from dataclasses import replace

from ulna.errors import ModelError, UnsupportedError
from ulna.formats.armnn.export import as_netlist
from ulna.formats.armnn.export.detection import with_whole_detection
from ulna.formats.armnn.export.exporter import writing
from ulna.formats.armnn.packing import Number, Record, number, pack, vector
from ulna.formats.armnn.schema import const_tensor, tensor_info
from ulna.formats.armnn.table import CONSTANT, INPUT, LAYERS, OUTPUT, Row
from ulna.frontend import ImportedModel
from ulna.ir import Graph, Storage, Value
from ulna.network import layers
from ulna.network.descriptor import Descriptor
from ulna.network.layers.recurrent import LSTM_TENSORS
from ulna.network.netlist import ImportedNetlist, Netlist, Source, Vertex
from ulna.passes import simplify

_ROW_OF_KIND = {row.kind: row for row in LAYERS if not row.alias}
_WEIGHTED_KINDS = {row.kind for row in LAYERS if row.weights_may_be_inputs}


def write(
    graph: Graph, input_names: Sequence[str], output_names: Sequence[str], *, source: ImportedModel | None = None
) -> bytes:
    """The file for a model's static `graph`. A `source` that is made of Arm NN's layers is written as it came."""
    if isinstance(source, ImportedNetlist) and _same_ports(source, graph):
        return pack(as_record(source.netlist))
    graph = with_whole_detection(graph, source.main) if source else graph
    return pack(as_record(as_netlist(simplify(graph), input_names, output_names)))


def _same_ports(source: ImportedModel, graph: Graph) -> bool:
    declared = [port.spec.shape for port in (*source.main.inputs, *source.main.outputs)]
    return declared == [value.shape for value in (*graph.inputs, *graph.outputs)]


def as_record(netlist: Netlist) -> Record:
    return _Writer(netlist.tidied()).root()


def _row_for(descriptor: Descriptor) -> Row:
    for row in LAYERS:
        if row.kind is type(descriptor) and all(getattr(descriptor, name) == x for name, x in row.implied.items()):
            return row
    raise UnsupportedError("the format has no such layer")


class _Writer:
    def __init__(self, netlist: Netlist) -> None:
        self.netlist = netlist
        self.layers: list[Record] = []
        self.places: dict[Source, bytes] = {}
        """The connection to each tensor that has been written."""
        weighted = [vertex for vertex in netlist.vertices if type(vertex.descriptor) in _WEIGHTED_KINDS]
        self.weights_are_inputs = any(not isinstance(x, Value) for vertex in weighted for x in vertex.inputs[1:])
        # The old layout is the one that all versions read, but later ones also apply it to every Constant layer.
        connected = [x for vertex in netlist.vertices for x in self._split(vertex)[0]]
        self.old_depthwise = (
            not self.weights_are_inputs
            and not any(isinstance(x, Value) for x in (*connected, *(output.source for output in netlist.outputs)))
            and any(isinstance(vertex.descriptor, layers.DepthwiseConvolution2d) for vertex in weighted)
        )

    def root(self) -> Record:
        netlist = self.netlist
        for port in netlist.inputs:
            with writing(f"input {port.name!r}"):
                self._add(INPUT.tag, ((self._base(port.name, INPUT.number, [], [port.source]), number("i", port.id)),))
        for vertex in netlist.vertices:
            with writing(f"layer {vertex.name!r} ({vertex.descriptor.kind})"):
                self._vertex(vertex)
        for port in netlist.outputs:
            with writing(f"output {port.name!r}"):
                self._add(
                    OUTPUT.tag, ((self._base(port.name, OUTPUT.number, [port.source], []), number("i", port.id)),)
                )
        ids = [vector([port.id for port in ports], "i") for ports in (netlist.inputs, netlist.outputs)]
        versions = tuple(Number("I", n) for n in (1, not self.old_depthwise, self.weights_are_inputs))
        return self.layers, *ids, versions

    def _add(self, tag: int, table: Record) -> None:
        self.layers.append((Number("B", tag), table))

    def _base(self, name: str, kind: int, inputs: Sequence[Source | None], outputs: Sequence[Source]) -> Record:
        """The LayerBase of the next layer. Constants among its inputs become layers ahead of it."""
        connections = [self._connection(source, f"{name}/input{i}") for i, source in enumerate(inputs)]
        index = len(self.layers)
        self.places.update((source, struct.pack("<II", index, i)) for i, source in enumerate(outputs))
        return (
            Number("I", index),
            name,
            Number("I", kind),
            [(Number("I", i), connection) for i, connection in enumerate(connections)],
            [(Number("I", i), tensor_info(source.shape, source.storage)) for i, source in enumerate(outputs)],
        )

    def _connection(self, source: Source | None, name: str) -> bytes:
        if isinstance(source, Value) and source not in self.places:
            base = self._base(source.name or name, CONSTANT.number, [], [source])
            self._add(CONSTANT.tag, (base, const_tensor(source.data, source.storage)))
        if source is None or source not in self.places:
            raise ModelError("one of its inputs comes from nowhere")
        return self.places[source]

    def _split(self, vertex: Vertex) -> tuple[Sequence[Source | None], Sequence[Source | None]]:
        """A vertex's connected inputs, and the tensors that it holds."""
        row = _ROW_OF_KIND.get(type(vertex.descriptor))
        if row is None or not row.held or (row.weights_may_be_inputs and self.weights_are_inputs):
            return vertex.inputs, ()
        return vertex.inputs[: row.inputs_before_held], vertex.inputs[row.inputs_before_held :]

    def _vertex(self, vertex: Vertex) -> None:
        descriptor = vertex.descriptor.fitted(vertex.outputs)
        row, (connected, held) = _row_for(descriptor), self._split(vertex)
        if isinstance(descriptor, layers.UnidirectionalSequenceLstm) and descriptor.rounds_by_own_scales:
            raise UnsupportedError("the format has no place for its gates' and hidden state's scales")
        if any(x and not isinstance(x, Value) for x in held):
            raise UnsupportedError("the format needs its weights to be constants")
        symmetric = row.is_lstm
        tensors = [const_tensor(x.data, x.storage, symmetric=symmetric) if isinstance(x, Value) else None for x in held]
        if row.is_lstm:
            named = dict(zip(LSTM_TENSORS, tensors, strict=True))
            if type(descriptor) is layers.Lstm and not descriptor.cifg_enabled and not descriptor.peephole_enabled:
                named["cell_to_input_weights"] = named["input_gate_bias"]  # never used, but 20.08 insists on it
            tensors = [tuple(named[name] for name in row.held)]
        elif self.old_depthwise and row.kind is layers.DepthwiseConvolution2d:
            tensors[0] = _old_depthwise(vertex)
        if isinstance(descriptor, layers.FullyConnected) and held:
            descriptor = replace(descriptor, constant_weights=True)
        settings = [row.encode(descriptor)] if row.fields else []
        base = self._base(vertex.name, row.number, connected, vertex.outputs)
        self._add(row.tag, (base, *settings, *tensors))


def _old_depthwise(vertex: Vertex) -> Record:
    """The weights as `[multiplier, channels, height, width]`. Scales stay one for each output, but name axis 0."""
    x, weights, *_ = vertex.inputs
    assert x and isinstance(weights, Value) and isinstance(vertex.descriptor, layers.DepthwiseConvolution2d)
    if not x.shape or not (channels := x.shape[vertex.descriptor.data_layout.channel_axis]):
        raise UnsupportedError("its input needs a declared shape")
    quantization = weights.quantization and weights.quantization.along(0)
    old = weights.data.reshape(*weights.shape[1:3], channels, -1).transpose(3, 2, 0, 1)
    return const_tensor(old, Storage(weights.dtype, quantization))
