"""`ulna profile`."""

from __future__ import annotations

import json
import os
from collections import Counter
from typing import TYPE_CHECKING, Any

import click

from ulna.cli import options
from ulna.terminal import print_json, say, table

if TYPE_CHECKING:
    from ulna.tools.profiling.measurements import Measurements, StepGroup, StepReport

_NEW_FILE = click.Path(dir_okay=False)
_FIGURES = [">Time", ">Share", ">MACs", ">GMAC/s", ">Of peak"]


def _figures(part: StepGroup | StepReport) -> list[str]:
    from ulna.tools.units import amount, duration

    has_rate = part.macs and part.seconds
    return [
        duration(part.seconds),
        f"{part.share:.1%}",
        amount(part.macs) if has_rate else "",
        f"{part.macs / part.seconds / 1e9:.1f}" if has_rate else "",
        f"{part.peak_share:.0%}" if part.peak_share else "",
    ]


def _show(report: Measurements, each_step: bool) -> None:
    from ulna.tools.profiling.kernel_names import explained
    from ulna.tools.profiling.layer_names import short_names
    from ulna.tools.units import duration

    layers = report.by_layer()
    counts = Counter(layer.kind for layer in layers)
    table(["Operator", ">Layers", *_FIGURES], ([x.kind, counts[x.kind], *_figures(x)] for x in report.by_kind()))
    say()
    names, rows = short_names(layer.name for layer in layers), []
    for layer in layers:
        fused = f" +{len(layer.layers) - 1}" if len(layer.layers) > 1 else ""
        how = ", ".join(layer.backends), ", ".join(layer.kernels)
        rows.append([names[layer.name], layer.kind + fused, *_figures(layer), *how])
        if each_step and len(layer.steps) > 1:
            steps = ((number, report.steps[number]) for number in layer.steps)
            rows += [[f"  step {number + 1}", "", *_figures(step), step.backend, step.kernel] for number, step in steps]
    table(["Layer", "Operator", *_FIGURES, "Backend", "Kernels"], rows)
    say()
    if meanings := explained(step.kernel for step in report.steps if step.backend == "CpuAcc"):
        table(["Kernel", "What it does"], meanings.items())
        say()
    say(f"{duration(report.seconds)} in {len(report.steps)} steps, each the median of {report.runs} runs", bold=True)


@click.command()
@options.model
@options.inputs
@click.option(
    "--runs",
    type=click.IntRange(1, 100_000),
    metavar="N",
    help="How many runs to time. Default: those that fit in half a second, up to 200.",
)
@click.option("--steps", is_flag=True, help="List each layer's kernel calls under it.")
@click.option("--html", type=_NEW_FILE, help="Write a web page with the graph, a timeline and the memory plan.")
@click.option("--trace", type=_NEW_FILE, help="Write a Chrome trace, which Perfetto can open.")
@options.reading
@options.loading
@options.as_json
def profile(path: str, files: list[str], runs: int | None, html: str | None, trace: str | None, **given: Any) -> None:
    """Time each layer of a model."""
    from ulna.tools import profiling
    from ulna.tools.files import refuse_overwrite, write_file

    inputs = options.input_files(files)
    for destination in filter(None, (html, trace)):
        refuse_overwrite(destination, path, *options.paths_of(inputs))
    model = options.load_main(path, given)
    recorded = profiling.timed_runs(model, inputs, runs, options.input_options(given))
    report = profiling.summarise(model, recorded)
    if html:
        write_file(html, report.html(os.path.basename(path)))
    if trace:
        write_file(trace, json.dumps(recorded.chrome_trace()))
    if given["as_json"]:
        print_json({**vars(report), "by_kind": report.by_kind(), "by_layer": report.by_layer()})
    else:
        _show(report, given["steps"])
