"""Compiling a model ahead of time: to an object file, or to a shared library."""

from __future__ import annotations

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ulna import checks
from ulna.errors import ModelError, OptionError
from ulna.files import PathLike
from ulna.passes import FUSING_PASSES, simplify
from ulna.runtime import Model, Signature
from ulna.runtime.model import loaded
from ulna.tools.files import write_file
from ulna.tools.signatures import entry_point

if TYPE_CHECKING:
    from ulna.backends.cpu.aot import EntryPoint, Sizes

log = logging.getLogger("ulna.tools")


class Compiled(tuple[Path, Path]):
    """The object or library that was written, and its header."""

    sizes: Sizes


def _input_names(signature: Signature) -> list[str]:
    return [spec.name for spec in (*signature.inputs, *signature.optional_inputs)]


def _traced(name: str, signature: Signature, fixed: Mapping[str, Any]) -> EntryPoint:
    from ulna.backends.cpu.aot import EntryPoint
    from ulna.backends.cpu.aot.streams import with_streams

    graph = signature.graph_with({key: value for key, value in fixed.items() if key in _input_names(signature)})
    inputs, outputs = ([spec.name for spec in side] for side in (graph.inputs, graph.outputs))
    state = {key: value.data for key, value in zip(graph.state_keys, graph.state, strict=True)}
    simplified, state = with_streams(simplify(graph.imported, FUSING_PASSES), state)
    traced = EntryPoint(name, simplified, inputs, outputs, state)
    traced.check_compiles()
    return traced


def _with_aliases(model: Model, fixed: Mapping[str, Any]) -> dict[str, Any]:
    """A signature may call the main entry point's inputs by other names. Fixing an input fixes it under each."""
    main = model.imported.main
    twins = [main, *(graph for graph in model.imported.signatures.values() if graph.layers is main.layers)]
    ports = [port for graph in twins for port in graph.inputs]
    by_key = {port.key: fixed[port.spec.name] for port in ports if port.spec.name in fixed}
    return {port.spec.name: by_key[port.key] for port in ports if port.key in by_key} | dict(fixed)


def _entry_points(model: Model, only: str | None, fixed: Mapping[str, Any], shared: bool) -> list[EntryPoint]:
    """The main one comes first, and has no name unless it is the `only` signature."""
    imported, signatures = model.imported, dict(model.signatures)
    known = list(dict.fromkeys(name for each in (model, *signatures.values()) for name in _input_names(each)))
    if unknown := [name for name in fixed if name not in known]:
        raise OptionError(f"{unknown} can't be fixed: the model's inputs are {known}")
    fixed = _with_aliases(model, fixed)
    if only is not None:
        return [_traced(only, entry_point(model, only), fixed)]

    entry_points = [_traced("", model, fixed)]
    if not shared and all(graph.layers is imported.main.layers for graph in imported.signatures.values()):
        return entry_points  # the signatures only rename its inputs and outputs, which an object passes by position
    for name, signature in signatures.items():
        try:
            entry_points.append(_traced(name, signature, fixed))
        except (ModelError, OptionError) as error:
            if shared:
                remedy = "To compile one signature alone, use --signature or signature="
                raise type(error)(f"signature {name!r}: {error}. {remedy}") from None
            log.warning("The signature %r is left out: %s", name, error)
    return entry_points


def _tflite_file(model: Model, signature: str | None, fixed: Mapping[str, Any]) -> bytes:
    from ulna.formats.tflite.metadata import Metadata

    if not isinstance(model.metadata, Metadata):
        raise OptionError(f"a delegate is for a TFLite file, and this model's format is {model.format}")
    if signature is not None or fixed:
        raise OptionError("a delegate stands in for the whole model, so it can't pick a signature or fix an input")
    return model.metadata.file[:]


def compile_model(
    model: Model,
    stem: PathLike,
    *,
    target: str | Sequence[str] | None = None,
    triple: str | None = None,
    signature: str | None = None,
    fixed: Mapping[str, Any] | None = None,
    threads: int = 4,
    shared: bool = False,
    delegate: bool = False,
) -> Compiled:
    """Write `stem.o` and `stem.h`, whose C names start with the last part of `stem`, or a library and `ulna.h`.

    The shapes, `state`, `precision`, `rounding` and `max_iterations` are those that the model was loaded with.

    Args:
        target: An instruction set. A library may have several, as a list or with commas, and picks one when it runs.
        triple: The system to compile for. By default this one, or Linux if the target has another architecture.
        signature: The one entry point to compile. By default all are, and they share their state.
        fixed: Values for inputs, by name, which become constants.
        threads: How many threads to plan for. A run may use any number, unless this is 1.
        shared: Write `libNAME.so`, or `libNAME.dylib` for macOS, or `NAME.dll` for Windows.
        delegate: Write `libNAME.so`, which is also a TFLite delegate for this model.
    """
    from ulna.backends.cpu.aot import compile_library, compile_object, library_file_name
    from ulna.native.executor import MAX_POOL_THREADS
    from ulna.native.host import cross_targets

    path, fixed = checks.path(stem, "stem"), checks.by_name(fixed, "fixed")
    checks.instance(triple, str | None, "triple", "a name")
    checks.instance(shared, bool, "shared", "True or False")
    checks.instance(delegate, bool, "delegate", "True or False")
    names = [] if target is None else checks.listed(target, str, "target", "a name, or a list of names")
    targets = cross_targets(" ".join(names).replace(",", " ").split(), triple)
    if path.name in ("", "..") or str(stem).endswith("/"):
        raise OptionError(f"{str(stem)!r} is a folder; add a name for the files")
    shared, model = shared or delegate, loaded(model)
    options = replace(model.options, threads=checks.whole(threads, "threads", 1, MAX_POOL_THREADS))
    if len(targets) > 1 and not shared:
        raise OptionError("an object has one target; for several, make a library with --shared or shared=True")
    tflite_file = _tflite_file(model, signature, fixed) if delegate else None
    entry_points = _entry_points(model, signature, fixed, shared)

    if shared:
        name = path.stem.removeprefix("lib") if path.suffix in (".so", ".dylib") else path.name.removesuffix(".dll")
        code, header, sizes = compile_library(entry_points, name, targets, options, tflite_file)
        written = Compiled((path.with_name(library_file_name(name, targets[0].triple)), path.with_name("ulna.h")))
    else:
        name = path.stem if path.suffix in (".o", ".h") else path.name
        code, header, sizes = compile_object(entry_points, name, targets[0], options)
        written = Compiled((path.with_name(f"{name}.o"), path.with_name(f"{name}.h")))
    write_file(written[0], code)
    write_file(written[1], header)
    written.sizes = sizes
    return written
