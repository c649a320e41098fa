"""From the bytes of a file to a netlist."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from ulna.errors import ModelError, UnsupportedError
from ulna.formats import flatbuffer as fb
from ulna.formats.armnn import schema
from ulna.formats.armnn.table import CONSTANT, INPUT, LAYERS, OUTPUT, Row
from ulna.frontend import CustomOp
from ulna.ir import Value
from ulna.limits import MAX_NODES
from ulna.network import layers
from ulna.network.descriptor import Slot
from ulna.network.layers.linear import from_old_depthwise
from ulna.network.layers.recurrent import LSTM_TENSORS
from ulna.network.netlist import Binding, ImportedNetlist, Netlist, Source, Vertex
from ulna.ops import constant
from ulna.ops.checks import require, require_size

_ROWS = {row.tag: row for row in LAYERS}
_Indexed = TypeVar("_Indexed", schema.InputSlot, schema.OutputSlot)


def recognises(data: bytes) -> bool:
    """Arm NN writes no identifier, so look for a root with layers, and lists of inputs and outputs."""
    try:
        root = schema.SerializedGraph.root(data)
        return data[4:8] == b"ARMN" or (all(map(root.has, range(3))) and not root.unknown_slots())
    except ModelError:
        return False


def read(data: bytes, *, path: Path | None = None, custom_ops: Mapping[str, CustomOp] | None = None) -> ImportedNetlist:
    """`custom_ops` holds a function for each StandIn layer, by the layer's name."""
    return _Reader(schema.SerializedGraph.root(data), custom_ops or {}).netlist().imported("armnn")


def _in_order(slots: Sequence[_Indexed]) -> list[_Indexed]:
    ordered = sorted(slots, key=lambda slot: slot.index)
    require([slot.index for slot in ordered] == list(range(len(slots))), "its slots are not numbered from 0 up")
    return ordered


@contextmanager
def _about(base: schema.LayerBase) -> Iterator[None]:
    try:
        yield
    except ModelError as error:
        raise type(error)(f"layer {base.name or base.index!r}: {error}") from None


class _Entry:
    """One item of the file's list of layers."""

    def __init__(self, item: schema.AnyLayer) -> None:
        self.tag, self.table = item.tag, item.layer or fb.Table()
        bindable = (
            fb.table(0, schema.BindableLayerBase).read(self.table) if self.tag in (INPUT.tag, OUTPUT.tag) else None
        )
        base = bindable.base if bindable else fb.table(0, schema.LayerBase).read(self.table)
        if base is None:
            raise ModelError("the file is damaged: a layer has no name, index or slots")
        self.base, self.binding_id = base, bindable.binding_id if bindable else 0


class _Reader:
    def __init__(self, root: schema.SerializedGraph, custom_ops: Mapping[str, CustomOp]) -> None:
        self.root, self.custom_ops = root, custom_ops
        self.versions = root.versions or schema.FeatureVersions()
        self.sources: dict[int, Sequence[Source]] = {}
        """The outputs of each layer, by its index."""
        self.vertices: list[Vertex] = []

    def netlist(self) -> Netlist:
        require(len(self.root.layers) <= MAX_NODES, f"the file is past the limit of {MAX_NODES:,} layers")
        entries = [_Entry(item) for item in self.root.layers]
        for entry in entries:
            with _about(entry.base):
                require(entry.base.index not in self.sources, "another layer has the same index")
                self.sources[entry.base.index] = self._outputs(entry)
        for entry in entries:
            if entry.tag not in (CONSTANT.tag, INPUT.tag, OUTPUT.tag):
                with _about(entry.base):
                    vertex = self._vertex(entry)
                self.vertices.append(vertex)
        inputs = self._bindings([entry for entry in entries if entry.tag == INPUT.tag], self.root.input_ids)
        outputs = self._bindings([entry for entry in entries if entry.tag == OUTPUT.tag], self.root.output_ids)
        return Netlist(inputs, self.vertices, outputs)

    def _bindings(self, entries: list[_Entry], listed: Sequence[int]) -> list[Binding]:
        """In the order of the file's list, which holds binding ids or, in the first version, layer indices."""
        places = {key: place for place, key in enumerate(listed)}
        by_id = self.versions.binding_ids_scheme
        bindings = []
        for entry in sorted(entries, key=lambda x: places.get(x.binding_id if by_id else x.base.index, len(listed))):
            with _about(entry.base):
                sources = self.sources[entry.base.index] if entry.tag == INPUT.tag else self._inputs(entry.base)
                require(len(sources) == 1, f"an input or output has one slot, not {len(sources)}")
            bindings.append(Binding(entry.base.name, entry.binding_id, sources[0]))
        return bindings

    def _outputs(self, entry: _Entry) -> Sequence[Source]:
        infos = [slot.info for slot in _in_order(entry.base.outputs)]
        require(all(infos), "one of its outputs has no type")
        slots = [info.slot() for info in infos if info]
        if entry.tag != CONSTANT.tag:
            return slots
        # Readers see a constant as its output declares it, which need not be as its data does.
        elements, quantization = (fb.table(1, schema.ConstTensor).read(entry.table) or schema.ConstTensor()).contents()
        shape = slots[0].static_shape if slots else None
        if shape is not None and (math.prod(shape), slots[0].storage.dtype) == (elements.size, elements.dtype):
            require_size(shape, elements.dtype)
            elements, quantization = elements.reshape(shape), slots[0].storage.quantization
        return [constant(elements, quantization=quantization)]

    def _inputs(self, base: schema.LayerBase) -> list[Source]:
        inputs = []
        for slot in _in_order(base.inputs):
            output, layer = divmod(slot.connection, 2**32)
            if not 0 <= output < len(self.sources.get(layer, ())):
                raise ModelError(f"its input {slot.index} is connected to nothing in the file")
            source = self.sources[layer][output]
            if slot.is_overridden and slot.overridden:
                source = self._viewed(source, slot.overridden.slot(), f"{base.name}/input{slot.index}")
            inputs.append(source)
        return inputs

    def _viewed(self, source: Source, view: Slot, name: str) -> Slot:
        """The stored elements of `source`, with the shape and quantization that one of its readers gives them."""
        require(view.static_shape is not None, "one of its inputs is overridden with no shape")
        reshaped = Slot(view.shape, source.storage)
        self.vertices.append(Vertex(name, layers.Reshape(view.static_shape or ()), (source,), (reshaped,)))
        if view.storage == source.storage:
            return reshaped
        self.vertices.append(Vertex(name, layers.Cast(), (reshaped,), (view,)))
        return view

    def _vertex(self, entry: _Entry) -> Vertex:
        if (row := _ROWS.get(entry.tag)) is None:
            raise UnsupportedError(f"it is of kind {entry.tag}, which the format is not known to have")
        settings = fb.table(1, fb.Table).read(entry.table) if row.fields else None
        descriptor = row.decode(settings or fb.Table())
        if isinstance(descriptor, layers.StandIn):
            descriptor = replace(descriptor, function=self.custom_ops.get(entry.base.name))
        inputs = (*self._inputs(entry.base), *self._held(row, entry.table))
        outputs = tuple(slot for slot in self.sources[entry.base.index] if isinstance(slot, Slot))
        return Vertex(entry.base.name, descriptor, inputs, outputs)

    def _held(self, row: Row, table: fb.Table) -> Sequence[Value | None]:
        """Whether a layer holds its weights is told by the layer: files exist whose feature version is wrong."""
        first = row.first_held_slot
        if row.is_lstm:
            table, first = fb.table(first, fb.Table).read(table) or fb.Table(), 0
        tensors = {name: fb.table(first + i, schema.ConstTensor).read(table) for i, name in enumerate(row.held)}
        if row.is_lstm:
            return [tensor.value() if (tensor := tensors.get(name)) else None for name in LSTM_TENSORS]
        old = row.kind is layers.DepthwiseConvolution2d and not self.versions.weights_layout_scheme

        def value(name: str, tensor: schema.ConstTensor) -> Value:
            return from_old_depthwise(*tensor.contents()) if old and name == "weights" else tensor.value()

        held = [value(name, tensor) if tensor else None for name, tensor in tensors.items()]
        while held and held[-1] is None:
            held.pop()
        return held
