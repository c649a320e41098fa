"""`ulna bench`."""

import time
from typing import Any

import click

from ulna.cli import options
from ulna.terminal import devices, print_json, say, table


@click.command()
@options.model
@options.inputs
@click.option(
    "--seconds", type=click.FloatRange(0, 86400), default=2.0, metavar="S", help="How long to run. Default: 2."
)
@click.option("--runs", type=click.IntRange(1), metavar="N", help="Time exactly this many runs instead.")
@options.reading
@options.loading
@options.as_json
def bench(path: str, files: list[str], seconds: float, runs: int | None, **given: Any) -> None:
    """Time whole runs of a model.

    Each time is from the Python call to the result, after a warm-up.
    """
    from ulna import tools
    from ulna.tools.units import duration

    start = time.perf_counter()
    model = options.load_main(path, given)
    load_seconds = time.perf_counter() - start
    timing = tools.bench(
        model, options.input_files(files), seconds=seconds, runs=runs, options=options.input_options(given)
    )
    backends = {entry.backend: model.devices[entry.backend] for entry in model.placement}
    if given["as_json"]:
        print_json({**vars(timing), "load": load_seconds, "backends": backends})
        return
    say(f"Loaded in {duration(load_seconds)} for {devices(backends)}")
    times = map(duration, (timing.min, timing.p50, timing.p90, timing.p99, timing.mean))
    rate = f"{1 / timing.mean:,.1f}"
    table([">Runs", ">min", ">p50", ">p90", ">p99", ">mean", ">Runs a second"], [[f"{timing.runs:,}", *times, rate]])
