"""Writing a model in another file format."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from ulna import checks
from ulna.errors import OptionError
from ulna.files import PathLike
from ulna.frontend import ImportedModel
from ulna.runtime import Model, Signature
from ulna.runtime.model import loaded
from ulna.runtime.model_graph import ModelGraph
from ulna.tools.files import write_file
from ulna.tools.signatures import entry_point


def _names(graph: ModelGraph) -> tuple[list[str], list[str]]:
    return [spec.name for spec in graph.inputs], [spec.name for spec in graph.outputs]


def _names_with_state(graph: ModelGraph) -> dict[str, list[str]]:
    (inputs, outputs), state = _names(graph), range(len(graph.state))
    return {
        "input_names": [*inputs, *(f"state_{i}" for i in state)],
        "output_names": [*outputs, *(f"next_state_{i}" for i in state)],
    }


def _armnn(entry: Signature, source: ImportedModel) -> bytes:
    from ulna.formats.armnn import writer

    graph = entry.graph
    return writer.write(graph.imported, *_names(graph), source=source)


def _dot(entry: Signature, source: ImportedModel) -> str:
    from ulna.formats import dot

    graph, placed = entry.graph, {each.layer: each.backend for each in entry.placement}
    backends = {node: placed[layer] for node in graph.simplified.nodes for layer in node.layers if layer in placed}
    return dot.write(graph.simplified, **_names_with_state(graph), backends=backends)


def _imported_dot(entry: Signature, source: ImportedModel) -> str:
    from ulna.formats import dot

    graph = entry.graph
    return dot.write(graph.imported, **_names_with_state(graph), backends=None)


def _tosa(entry: Signature, source: ImportedModel) -> bytes:
    from ulna.backends.tosa import to_tosa

    graph = entry.graph
    return to_tosa(graph.simplified, **_names_with_state(graph))


WRITERS: dict[str, Callable[[Signature, ImportedModel], bytes | str]] = {"armnn": _armnn, "dot": _dot, "tosa": _tosa}


def convert(
    model: Model,
    destination: PathLike,
    *,
    format: str | None = None,
    as_imported: bool = False,
    signature: str | None = None,
) -> Path:
    """Write the model, at the shapes it was loaded for, in the format that the name's suffix asks for.

    A drawing shows the simplified graph with each node's backend, or with `as_imported` the graph as it was read.
    The file holds one entry point: that of `signature`, or else the main one.
    """
    path = checks.path(destination, "destination")
    checks.one_of(format, (None, *WRITERS), "format")
    if (writer := WRITERS.get(format or path.suffix.lower()[1:])) is None:
        raise OptionError(f"{path} must end in one of {', '.join(f'.{name}' for name in WRITERS)}")
    if as_imported and writer is not _dot:
        raise OptionError("only a .dot file can show the graph as imported")
    entry, source = entry_point(loaded(model), signature), model.imported
    if signature is not None:
        source = replace(source, main=source.signatures[signature])
    write_file(path, (_imported_dot if as_imported else writer)(entry, source))
    return path
