"""python -m benchmarks.libraries [NAME...] [--models FOLDER] [--share 0.1] [--repeats 3]"""

import os
import pickle
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import click
import numpy as np

from benchmarks.libraries import inputs, programs


class Job(NamedTuple):
    count: int
    """About ten seconds' work for ONNX Runtime on two cores."""
    unit: str
    make_inputs: Callable[[Path, Path, int], None]
    allowance: float = 1e-3
    """For an answer of floats: the root mean square of the difference, as a share of the answer's."""


JOBS = {
    "rapidocr": Job(24, "pages", inputs.pages),
    "magika": Job(4000, "files", inputs.nothing),
    "fastembed": Job(6000, "sentences", inputs.sentences),
    "piper": Job(80, "sentences", inputs.sentences),
    "kokoro": Job(8, "sentences", inputs.sentences_and_voice, allowance=0.1),
    "silero_vad": Job(2400, "seconds of audio", inputs.recording),
    "openwakeword": Job(400, "seconds of audio", inputs.recording),
    "optimum_embeddings": Job(2000, "sentences", inputs.sentences),
    "optimum_generation": Job(5, "replies of 64 tokens", inputs.sentences),
}
LAUNCHERS = {"onnxruntime": [sys.executable], "ulna": [sys.executable, "-m", "ulna", "exec"]}


class Done(NamedTuple):
    seconds: float
    answers: list[object]


def run(engine: str, name: str, models: Path, scratch: Path, count: int) -> Done:
    """The time is that of the whole process."""
    arguments = [programs.__file__, name, models, scratch, count, scratch / "answers"]
    environment = os.environ | {"ORT_DISABLE_TELEMETRY": "1", "HF_HUB_OFFLINE": "1"}
    start = time.perf_counter()
    done = subprocess.run([*LAUNCHERS[engine], *map(str, arguments)], env=environment, capture_output=True, text=True)
    seconds = time.perf_counter() - start
    if done.returncode:
        raise click.ClickException(f"it failed on {engine}:\n{done.stderr[-2000:]}")
    used, answers = pickle.loads((scratch / "answers").read_bytes())
    if used != engine:
        raise click.ClickException(f"it ran on {used}, not on {engine}")
    return Done(seconds, answers)


def difference(got: Sequence[object], want: Sequence[object]) -> float:
    """The largest among the answers. It is infinite if any that are not floats differ."""

    def between(ours: object, theirs: object) -> float:
        if not isinstance(theirs, np.ndarray):
            return 0.0 if ours == theirs else np.inf
        if np.shape(ours) != theirs.shape or not np.isfinite(ours).all():
            return np.inf
        return float(np.linalg.norm(ours - theirs) / np.linalg.norm(theirs))

    return max(map(between, got, want)) if len(got) == len(want) else np.inf


def compare(name: str, models: Path, share: float, repeats: int) -> float:
    """Print the job's row. Returns how many times faster it is on Ulna."""
    job = JOBS[name]
    count = max(round(job.count * share), 1)
    with tempfile.TemporaryDirectory() as folder:
        job.make_inputs(models, Path(folder), count)
        first = run("ulna", name, models, Path(folder), count)  # this fills the code cache and the page cache
        turns = [[run(engine, name, models, Path(folder), count) for engine in LAUNCHERS] for _ in range(repeats)]
    theirs, ours = zip(*turns, strict=True)
    worst = max(difference(done.answers, theirs[0].answers) for done in (first, *ours))
    own_seconds, seconds = (min(done.seconds for done in runs) for runs in (theirs, ours))
    ratio = own_seconds / seconds
    click.echo(f"| {name} | {count} {job.unit} | {own_seconds:.2f} | {seconds:.2f} | {ratio:.2f}× | {worst:.1e} |")
    if not worst <= job.allowance:
        raise click.ClickException(f"its answers differ by {worst:.1e}, and {job.allowance:.0e} is allowed")
    return ratio


@click.command()
@click.argument("names", nargs=-1, type=click.Choice(list(JOBS)))
@click.option("--models", type=click.Path(exists=True, path_type=Path), default=".", help="What get_models filled.")
@click.option("--share", default=1.0, help="Of each job's work.")
@click.option(
    "--repeats", type=click.IntRange(1), default=1, help="The engines take turns, and each one's best counts."
)
def main(names: Sequence[str], models: Path, share: float, repeats: int) -> None:
    """Time each library on ONNX Runtime and under `ulna exec`. The status is 1 if any fails or answers differently."""
    click.echo("| Library | Work | ONNX Runtime (s) | Ulna (s) | Speed-up | Difference |\n|---|---|---|---|---|---|")
    ratios = []
    for name in names or JOBS:
        try:
            ratios.append(compare(name, models.absolute(), share, repeats))
        except click.ClickException as error:
            click.echo(f"{name}: {error.message}", err=True)
    if ratios:
        click.echo(f"\nGeometric mean of {len(ratios)}: {statistics.geometric_mean(ratios):.2f}×")
    sys.exit(len(ratios) < len(names or JOBS))


main()
