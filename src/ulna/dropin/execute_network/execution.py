"""One call of ExecuteNetwork: load, run, report, compare."""

from __future__ import annotations

import itertools
import json
import re
import tempfile
import time
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future
from functools import reduce
from operator import add
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
import numpy as np

from ulna import Error, InputError, OptionError, tools
from ulna.dropin.armnn_options import ALWAYS_SO, is_set, load_keywords
from ulna.dropin.debugging import describe_tensor
from ulna.dropin.execute_network import text
from ulna.dropin.execute_network.flags import shared_options
from ulna.ir import Array, TensorSpec
from ulna.runtime import Model, Result, load
from ulna.runtime.signature import DebugCallback
from ulna.terminal import parse_shapes, say
from ulna.tools.files import refuse_overwrite, write_file
from ulna.tools.inputs import as_stored, default_shapes
from ulna.tools.inputs.text_tensors import read_numbers

if TYPE_CHECKING:
    from ulna.runtime.profiling import Profile

Flags = Mapping[str, Any]
Feed = Sequence[Array]


def _debug_callback(flags: Flags) -> DebugCallback | None:
    """What prints or saves every layer's outputs."""
    prints, folder, numbers = flags["print_intermediate_layers"], None, dict[str, int]()
    if flags["print_intermediate_layers_to_file"]:
        folder = Path(tempfile.mkdtemp(prefix="ArmNNIntermediateLayerOutputs-"))
        say(f"Info: Intermediate tensors will be written to {folder}")

    def callback(layer: str, spec: TensorSpec, array: Array) -> None:
        if prints:
            click.echo(describe_tensor(layer, spec, array))
        if folder:
            number = numbers.setdefault(spec.name, len(numbers))
            np.save(folder / f"{number}_{re.sub('[^A-Za-z0-9]', '_', spec.name)[:100]}.npy", array)

    return callback if prints or folder else None


def _keywords(flags: Flags) -> dict[str, Any]:
    if flags["subgraph_number"]:
        raise OptionError("only subgraph 0 can be run from here; ulna.load(...).signatures runs the others")
    if flags["tflite_executor"] == "tflite":
        raise OptionError("-T tflite is not supported: Ulna never calls another engine; -c CpuRef is its reference")
    options = shared_options(flags)
    fallback = [] if flags["tflite_executor"] == "parser" else ["CpuRef"]
    keywords = load_keywords({**options, "backends": ",".join([*flags["compute"], *fallback])})
    for name, reason in ALWAYS_SO.items():
        if is_set(options.get(name)):
            say(f"Info: --{name} is not needed: {reason}")
    shapes = flags["input_tensor_shape"].split(":") if flags["input_tensor_shape"] else []
    return keywords | {"shapes": parse_shapes(shapes, flags["input_name"])}


def _order(given: Sequence[str], specs: Sequence[TensorSpec], what: str) -> list[int]:
    names = [spec.name for spec in specs]
    if set(given) - set(names) or (given and what == "input" and sorted(given) != sorted(names)):
        raise OptionError(f"the {what} names {list(given)} don't match the model's, {names}")
    return [names.index(name) for name in given] or list(range(len(names)))


def _sets(files: Sequence[str], count: int, flag: str, what: str) -> list[Sequence[str]]:
    if files and (not count or len(files) % count):
        raise OptionError(f"{flag} names {len(files)} files, which is not a multiple of the {count} {what}")
    return [files[start : start + count] for start in range(0, len(files), count or 1)]


def _feeds(model: Model, order: Sequence[int], flags: Flags) -> list[Feed]:
    specs, shapes, feeds = model.inputs, default_shapes(model), list[Feed]()
    for files in _sets(flags["input_tensor_data"], len(specs), "-d", "inputs"):
        arrays = {}
        for index, file in zip(order, files, strict=True):
            numbers, spec = read_numbers(file).shaped(shapes[index], specs[index].name), specs[index]
            try:
                arrays[index] = as_stored(numbers, spec, "real" if flags["quantize_input"] else "stored", file)
            except InputError as error:
                raise InputError(f"{error}{' with -q' if spec.quantization else ''}") from None
        feeds.append([arrays[index] for index in range(len(specs))])
    if not feeds:
        say("Warning: No input files provided, input tensors will be filled with 0s.")
    return feeds or [[np.zeros(shape, spec.dtype) for spec, shape in zip(specs, shapes, strict=True)]]


def _runs(model: Model, feeds: Iterator[Feed], flags: Flags, profiles: list[Profile]) -> Iterator[tuple[Result, float]]:
    """Each run's result and milliseconds."""
    runs_at_once = flags["thread_pool_size"] or int(flags["concurrent"])
    pending: deque[tuple[Future[Result], float]] = deque()
    out = None
    for feed in feeds:
        start = time.perf_counter()
        if runs_at_once and not flags["event_based_profiling"]:
            pending.append((model.submit(*feed), start))
            if len(pending) < runs_at_once:
                continue
            future, start = pending.popleft()
            result = future.result()
        elif flags["event_based_profiling"]:
            profiles.append(model.profile(*feed))
            result = profiles[-1].result
        else:
            result = model.run(*feed, out=out)
            out = list(result) if flags["reuse_buffers"] else None
        yield result, 1e3 * (time.perf_counter() - start)
    for future, start in pending:
        yield future.result(), 1e3 * (time.perf_counter() - start)


def _describe(model: Model, feed: Feed, result: Result, inputs: Sequence[int], outputs: Sequence[int]) -> None:
    say("===== Network Info =====")
    for title, order, specs, arrays in (
        ("Inputs", inputs, model.inputs, feed),
        ("Outputs", outputs, model.outputs, result),
    ):
        say(f"{title} in order:")
        for index in order:
            say(text.description(specs[index], arrays[index].shape))
    say()


def execute(flags: Flags) -> None:
    path, keywords = flags["model_path"], _keywords(flags)
    for file in flags["write_outputs_to_file"]:
        refuse_overwrite(file, path, *flags["input_tensor_data"], *flags["compare_output"])
    model = load(path, **keywords, debug=_debug_callback(flags))
    inputs = _order(flags["input_name"], model.inputs, "input")
    outputs = _order(flags["output_name"], model.outputs, "output")
    feeds = _feeds(model, inputs, flags)
    destinations = _sets(flags["write_outputs_to_file"], len(outputs), "-w", "outputs")
    expected = _sets(flags["compare_output"], len(outputs), "-C", "outputs")
    for flag, sets in (("-d", feeds), ("-w", destinations), ("-C", expected)):
        if len(sets) > flags["iterations"]:
            say(f"Warning: {flag} names {len(sets)} sets of files, but -I asks for fewer runs, so some are unused.")
    other_backends = flags["compare_output_with_backend"]
    other_model = load(path, backends=other_backends, shapes=keywords["shapes"]) if other_backends else None
    if flags["visualize_optimized_model"]:
        refuse_overwrite(drawing := Path(path).with_suffix(".dot"), path)
        tools.convert(model, drawing)

    def shown(result: Result) -> list[tuple[str, Array]]:
        pairs = ((model.outputs[index], result[index]) for index in outputs)
        return [(spec.name, spec.dequantize(y) if flags["dequantize_output"] else y) for spec, y in pairs]

    profiles: list[Profile] = []
    slowest, iterations = 0.0, flags["iterations"]
    in_turn = itertools.islice(itertools.cycle(feeds), iterations)
    for number, (result, milliseconds) in enumerate(_runs(model, in_turn, flags, profiles)):
        if not number:
            _describe(model, feeds[0], result, inputs, outputs)
        named = shown(result)
        for place, (name, array) in enumerate(named):
            if not flags["do_not_print_output"]:
                say(text.printed(name, array))
            if number >= iterations - len(destinations):  # earlier runs' files would only be replaced
                file = destinations[number % len(destinations)][place]
                write_file(file, text.written(name, array, bare=flags["tflite_executor"] != "parser"))
        say(f"Info: Inference time: {milliseconds:.2f} ms")
        slowest = max(slowest, milliseconds)
        if number >= iterations - len(expected):
            for file, (name, array) in zip(expected[number % len(expected)], named, strict=True):
                say(text.byte_level_error(array, text.read_back(file, name, array)))
        if other_model:
            for (_, ours), (_, theirs) in zip(named, shown(other_model.run(*feeds[number % len(feeds)])), strict=True):
                say(text.byte_level_error(ours, theirs))
    if profiles:
        click.echo(json.dumps(reduce(add, profiles).armnn_json(), indent="\t"))
    if 0 < flags["threshold_time"] < slowest:
        raise Error(f"the slowest run took {slowest:.3g} ms, over the threshold of {flags['threshold_time']:g} ms")
