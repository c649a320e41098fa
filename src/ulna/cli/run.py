"""`ulna run`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import click

from ulna.cli import options
from ulna.terminal import print_json, say, table

if TYPE_CHECKING:
    from ulna.tools.outputs.detections import Detection
    from ulna.tools.running import Output, Run

_MOST_VALUES_SHOWN = 40
_VALUES_IN_A_SUMMARY = 8


def _show_guesses(output: Output, window_seconds: float | None) -> None:
    for item, guesses in enumerate(output.top):
        if len(output.top) > 1:
            say(f"  from {item * window_seconds:.2f} s" if window_seconds else f"  item {item}")
        width = max(len(str(guess.index)) for guess in guesses)
        for guess in guesses:
            say(f"  {guess.score:7.4f}  {guess.index:{width}}  {guess.label or ''}".rstrip())


def _show_values(output: Output) -> None:
    values = output.real.ravel()
    is_summary = values.size > _MOST_VALUES_SHOWN
    shown = values[:_VALUES_IN_A_SUMMARY] if is_summary else values
    text = " ".join(f"{x:.6g}" if isinstance(x, float) else str(x) for x in shown.tolist())
    if is_summary:
        text += f" … {values.size:,} values"
        if values.dtype.kind in "iuf":
            text += f", from {float(values.min()):.6g} to {float(values.max()):.6g}"
    say(f"  {text}")


def _show_detections(detections: Sequence[Detection], note: str, threshold: float) -> None:
    count = "1 object" if len(detections) == 1 else f"{len(detections) or 'No'} objects"
    say(f"{count} with a score of {threshold:g} or more: {note}")
    if detections:
        rows = ([f"{found.score:.3f}", *found.box, found.index, found.label or ""] for found in detections)
        table([">Score", ">Left", ">Top", ">Right", ">Bottom", ">Class", "Label"], rows)


def _show_heading(output: Output, note: str = "") -> None:
    heading = f"{output.spec.name}: {list(output.array.shape)} {output.spec.dtype}"
    say(f"{heading}, {note}" if note else heading, bold=True)


def _show_plain(result: Run) -> None:
    for output in result.outputs:
        _show_heading(output)
        _show_values(output)


def _show_interpreted(result: Run, threshold: float) -> None:
    if result.detections is not None:
        _show_detections(result.detections, result.note, threshold)
        return
    for output in result.outputs:
        _show_heading(output, output.note)
        if output.segments:
            rows = ([f"{segment.share:.2%}", segment.index, segment.label or ""] for segment in output.segments)
            table([">Share", ">Class", "Label"], rows)
        elif output.top:
            _show_guesses(output, result.window_seconds)
        else:
            _show_values(output)
    if result.note:
        say(result.note)


def _as_json(files: options.InputFiles, result: Run) -> dict[str, object]:
    outputs = [
        {"name": o.spec.name, "shape": o.array.shape, "dtype": o.spec.dtype, "top": o.top, "values": o.real.tolist()}
        | ({"segments": o.segments} if o.segments else {})
        for o in result.outputs
    ]
    optional = {"detections": result.detections, "window_seconds": result.window_seconds}
    report = {"files": files, "inputs": result.inputs, "outputs": outputs}
    return report | {key: value for key, value in optional.items() if value is not None}


def _save(result: Run, path: str, dequantize: bool) -> None:
    from ulna.tools.files import write_arrays, write_file
    from ulna.tools.inputs.images import encoded

    if path.lower().endswith(".npz"):
        write_arrays(path, {o.spec.name: o.real if dequantize else o.array for o in result.outputs})
    else:
        write_file(path, encoded(result.draw(), path))


@click.command()
@options.model
@click.argument("files", metavar="[NAME=]FILE...", nargs=-1, required=True)
@options.labels
@click.option(
    "--top",
    type=click.IntRange(0),
    default=5,
    metavar="N",
    help="How many of the best classes to show. 0 shows any output as plain values. Default: 5.",
)
@click.option(
    "--threshold",
    type=click.FloatRange(0),
    default=0.5,
    metavar="SCORE",
    help="The lowest score for a detected object, or for a mask's foreground. Default: 0.5.",
)
@click.option(
    "--boxes",
    type=click.Choice(["xyxy", "yxyx", "cxcywh"]),
    help="The order of a detected box's four numbers. Default: the usual one for such outputs.",
)
@click.option(
    "--as",
    "kind",
    type=click.Choice(["mask", "picture"]),
    help="Interpret the outputs as this. Default: guess from their shapes and values.",
)
@click.option(
    "-o",
    "--output",
    metavar="FILE",
    help="Save the outputs in an .npz file, or draw boxes, a mask or a picture in a .png or .jpg file.",
)
@click.option("--dequantize", is_flag=True, help="Save real values in the .npz file, rather than the stored integers.")
@options.reading
@options.loading
@options.as_json
def run(path: str, files: list[str], output: str | None, **given: Any) -> None:
    """Run a model on pictures, sound or tensor files.

    Tensors may be in .npy, .npz or text files. Give a file for each input, or one .npz file for all of them.
    A model with one input runs on each of several files in turn.
    """
    from ulna import tools
    from ulna.tools.files import refuse_overwrite
    from ulna.tools.inputs.images import FORMATS

    model, inputs = options.load_main(path, given), options.input_files(files) or []
    one_run_for_each_file = len(model.inputs) == 1 and isinstance(inputs, list)
    runs: list[options.InputFiles] = [[file] for file in inputs] if one_run_for_each_file else [inputs]
    if output:
        if not output.lower().endswith((".npz", *FORMATS)):
            raise click.UsageError("--output takes a name that ends in .npz, .png or .jpg")
        if len(runs) > 1:
            raise click.UsageError(f"--output saves one run, but these files make {len(runs)}")
        refuse_overwrite(output, path, given["labels"], *options.paths_of(inputs))
    choices = {name: given[name] for name in ("labels", "top", "threshold", "boxes", "kind")}
    reports = []
    for run_files in runs:
        result = tools.run(model, run_files, options=options.input_options(given), **choices)
        if output:
            _save(result, output, given["dequantize"])
        if given["as_json"]:
            reports.append(_as_json(run_files, result))
            continue
        for name, preparation in result.inputs.items():
            subject = options.paths_of(run_files)[0] if len(runs) > 1 else name
            say(f"{subject}: {preparation}")
        if given["top"]:
            _show_interpreted(result, given["threshold"])
        else:
            _show_plain(result)
    if given["as_json"]:
        print_json(reports if len(reports) > 1 else reports[0])
