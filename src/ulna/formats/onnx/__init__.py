"""The ONNX reader."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from ulna.errors import ModelError
from ulna.formats.onnx import ports, schema, text, wire
from ulna.formats.onnx.external import ExternalData
from ulna.formats.onnx.graph import GraphReader
from ulna.formats.onnx.operators.operands import plain
from ulna.formats.onnx.tensors import TensorReader
from ulna.frontend import CustomOp, ImportedGraph, ImportedModel, Layer
from ulna.records import record

__all__ = ["Header", "ImportedOnnx", "read"]


@record
class Header:
    """What a file says about itself, by ONNX's names."""

    producer_name: str
    domain: str
    model_version: int
    doc_string: str
    graph_name: str
    graph_doc_string: str
    metadata_props: Mapping[str, str]
    map_keys: Mapping[str, Sequence[int | str]]
    """For each output that is a sequence of maps, the keys of the columns that stand for it."""


@dataclass(frozen=True, slots=True)
class ImportedOnnx(ImportedModel):
    header: Header = field(kw_only=True)


def read(data: bytes, *, path: Path | None = None, custom_ops: Mapping[str, CustomOp] = {}) -> ImportedModel:
    """The model in `data`, binary or text. Its weights are views of those bytes, or lie in files beside `path`."""
    model = wire.decode(schema.Model, text.to_binary(data) if text.is_text(data) else data)
    graph = model.graph
    if graph is None or not model.opsets:
        raise ModelError(f"the ONNX file has no {'opset_import' if graph else 'graph'}; export or fetch it again")
    with ExternalData(path) as external:
        block = GraphReader(model, TensorReader(external), custom_ops).main(graph)
    map_keys = ports.map_keys(graph)
    outputs = ports.outputs(graph, map_keys)
    main = ImportedGraph(
        ports.inputs(graph, block.constants),
        outputs,
        (*block.ordered(), *(_in_own_type(port.spec.name) for port in outputs if not port.spec.has_type)),
        block.constants,
        optional_inputs=ports.optional_inputs(graph, block.constants) if model.ir_version >= 4 else (),
    )
    entries = {entry.key: entry.value for entry in model.metadata}
    header = Header(
        model.producer_name,
        model.domain,
        model.model_version,
        model.doc_string,
        graph.name,
        graph.doc_string,
        entries,
        map_keys,
    )
    metadata: dict[str, object] = dict(entries)
    if map_keys:
        metadata["map_keys"] = map_keys
    if model.producer_name:
        metadata.setdefault("producer", f"{model.producer_name} {model.producer_version}".strip())
    return ImportedOnnx("onnx", main, metadata=metadata, external_data=external.spans, header=header)


def _in_own_type(name: str) -> Layer:
    """With no declared type to be converted to, a dequantized output would come back as its integers."""
    return Layer(name, "Identity", (name,), (name,), lambda b, values: [plain(b, x) for x in values if x])
