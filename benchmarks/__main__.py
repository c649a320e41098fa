"""The benchmark's command line."""

import json
import os
import statistics
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import asdict
from pathlib import Path
from typing import Any
from unittest import mock

import click
import numpy as np

from benchmarks import emulated, fresh, instructions, report, rounding, scaling, speed
from benchmarks.chart import chart
from benchmarks.engines import LiteRT, Shapes, Ulna, home_engine
from benchmarks.jobs import measure as jobs
from benchmarks.jobs.catalogue import JOBS

FILE = click.Path(dir_okay=False, path_type=Path)
MODES = ["speed", "scaling", "rounding", "startup", "memory", "jobs", "instructions", "chart"]
JOB_ENGINES = {name.replace(" ", "").lower(): name for name in jobs.ENGINE_NAMES}


def _shapes(path: Path, given: Sequence[str]) -> Shapes:
    """`NAME=1,3,320,320` is for that input. Without a name it is for every input of that rank."""
    shapes = {}
    for text in given:
        name, _, extents = text.rpartition("=")
        try:
            shape = tuple(map(int, extents.replace("x", ",").split(",")))
        except ValueError:
            raise click.BadParameter(f"{text!r} is not like NAME=1,3,320,320", param_hint="--shape") from None
        ports = home_engine(path)(path).inputs
        shapes |= {p.name: shape for p in ports if p.name == name or (not name and len(p.shape) == len(shape))}
    return shapes


def _speed(
    cases: Sequence[tuple[str, Path, Shapes]], threads: int, seconds: float, precision: str | None
) -> dict[str, Any]:
    peak, results = speed.machine_peak(), []
    click.echo(", ".join(f"{kind} peak {macs / 1e9:.0f} GMAC/s" for kind, macs in peak.items()) + " for one core")
    click.echo(report.SPEED_HEADER)
    for label, path, shapes in cases:
        result = speed.measure(path, shapes, threads, seconds, peak, precision)
        result.model = label
        click.echo(report.speed_line(result))
        results.append(result)
    groups = {"quantized": [r for r in results if r.quantized], "float": [r for r in results if not r.quantized]}
    means = {kind: mean for kind, group in groups.items() if (mean := speed.geometric_mean(group))}
    for kind, mean in means.items():
        ratios = [r.ratio for r in groups[kind] if r.ratio]
        click.echo(f"{kind.capitalize()}: geometric mean {mean:.2f}× over {len(ratios)}, lowest {min(ratios):.2f}×")
    for note in (note for result in results for note in report.speed_notes(result)):
        click.echo(note)
    rows = [asdict(r) | {"best_peer": r.best_peer, "ratio": r.ratio} for r in results]
    return {"peak_macs_per_second": peak, "geometric_means": means, "results": rows}


def _rounding(cases: Sequence[tuple[str, Path, Shapes]], threads: int, seconds: float) -> dict[str, Any]:
    click.echo(rounding.HEADER)
    results = []
    for _, path, shapes in cases:
        results.append(rounding.measure(path, shapes, threads, seconds))
        click.echo(results[-1])
    costs, lead = [r.cost for r in results], statistics.geometric_mean(min(r.lead, 5) for r in results)
    click.echo(f"Cost: geometric mean {statistics.geometric_mean(costs):.2f}×, highest {max(costs):.2f}×")
    click.echo(f"Lead over LiteRT: geometric mean {lead:.2f}×")
    return {"results": list(map(asdict, results))}


def _starts(cases: Sequence[tuple[str, Path, Shapes]], threads: int) -> dict[str, Any]:
    click.echo(report.START_HEADER)
    rows = []
    for _, path, shapes in cases:
        start = fresh.measure(path, shapes, threads)
        click.echo("\n".join(report.start_lines(start)))
        rows.append(asdict(start))
    return {"results": rows}


def _jobs(
    folders: Sequence[Path], names: Sequence[str], engines: Sequence[str], threads: int, share: float, repeats: int
) -> dict[str, Any]:
    found = {name: paths for name in names or JOBS if (paths := jobs.find_models(name, folders))}
    if not found or (names and found.keys() != set(names)):
        missing = [file for name in names or JOBS if name not in found for file in JOBS[name].files]
        raise click.UsageError(f"none of the folders has {', '.join(missing)}; see benchmarks/README.md")
    click.echo(report.JOB_HEADER)
    rows = []
    for name, paths in found.items():
        outcome = jobs.measure(name, paths, [JOB_ENGINES[key] for key in engines], threads, share, repeats)
        click.echo("\n".join(report.job_lines(outcome)))
        rows.append(asdict(outcome))
    return {"share": share, "results": rows}


def _cases(models: Sequence[Path], mode: str, shapes: Sequence[str]) -> list[tuple[str, Path, Shapes]]:
    if mode == "scaling":
        return [(f"{path.stem}, {label}", path, sized) for path in models for label, sized in scaling.sizes(path)]
    return [(path.stem, path, _shapes(path, shapes)) for path in models]


def _instructions(models: Sequence[Path], cpu: str) -> None:
    if not (emulated.HOME / "site/ai_edge_litert").exists():
        raise click.ClickException("run `scripts/setup-arm ai-edge-litert` first")
    ours, theirs = (np.array(instructions.count(cpu, engine.name, models)) for engine in (Ulna, LiteRT))
    click.echo(f"{'Instructions on ' + cpu:36}{'Ulna':>15}{'LiteRT':>15}   Ratio")
    for path, own, other in zip(models, ours, theirs, strict=True):
        click.echo(f"{path.stem:36}{own:15,}{other:15,}{other / own:7.2f}×")
    click.echo(f"Geometric mean {statistics.geometric_mean(np.minimum(theirs / ours, 5)):.2f}×")


@click.command()
@click.argument("models", nargs=-1, required=True, type=click.Path(exists=True, path_type=Path))
@click.option("--mode", type=click.Choice(MODES), default="speed")
@click.option("--threads", type=click.IntRange(1, os.cpu_count()), default=1, show_default=True)
@click.option("--seconds", type=click.FloatRange(0), default=3.0, show_default=True, help="Timing for each model.")
@click.option("--shape", "shapes", multiple=True, metavar="[NAME=]1,3,320,320", help="The shape of an input.")
@click.option("--precision", type=click.Choice(["int8", "bf16"]), help="For float models; int8 needs ONNX files.")
@click.option("--keep-dead-filters", is_flag=True, help="Turn off the pass that removes them.")
@click.option(
    "--cpu", type=click.Choice([*emulated.CPUS, emulated.SME2_CPU]), default="cortex-a76", help="For instructions."
)
@click.option(
    "--job", "job_names", multiple=True, type=click.Choice(list(JOBS)), help="By default, all that are found."
)
@click.option("--engine", "engines", multiple=True, type=click.Choice(list(JOB_ENGINES)), default=list(JOB_ENGINES))
@click.option("--share", type=click.FloatRange(0, 1, min_open=True), default=1.0, help="How much of each job to do.")
@click.option("--repeats", type=click.IntRange(1), default=1, help="Of each job, with the engines taking turns.")
@click.option("--json", "json_path", type=FILE, help="Also write the results here.")
def main(
    models: list[Path],
    mode: str,
    threads: int,
    seconds: float,
    shapes: list[str],
    precision: str | None,
    keep_dead_filters: bool,
    cpu: str,
    job_names: list[str],
    engines: list[str],
    share: float,
    repeats: int,
    json_path: Path | None,
) -> None:
    """Time Ulna beside LiteRT, ONNX Runtime and OpenVINO on MODELS.

    The jobs mode takes folders of models. The chart mode takes a file that --json wrote, and prints an SVG.
    """
    if any(path.is_dir() != (mode == "jobs") for path in models):
        raise click.UsageError("the jobs mode takes folders, and the other modes take files")
    if mode == "chart":
        click.echo(chart(json.loads(models[0].read_text())), nl=False)
        return
    if mode == "instructions":
        _instructions(models, cpu)
        return
    click.echo(machine := report.machine(threads))
    if mode == "jobs":
        figures = _jobs(models, job_names, engines, threads, share, repeats)
    elif mode in ("speed", "scaling"):
        with mock.patch("ulna.backends.cpu.driver.prune") if keep_dead_filters else nullcontext():
            figures = _speed(_cases(models, mode, shapes), threads, seconds, precision)
    elif mode == "rounding":
        figures = _rounding(_cases(models, mode, shapes), threads, seconds)
    else:
        figures = _starts(_cases(models, mode, shapes), threads)
    if json_path:
        json_path.write_text(json.dumps({"mode": mode, "machine": machine, "threads": threads, **figures}, indent=1))
    if any(
        name.startswith(Ulna.name) for row in figures["results"] for name in (*row["failed"], *row.get("wrong", ()))
    ):
        raise SystemExit(1)


if __name__ == "__main__":
    main()
