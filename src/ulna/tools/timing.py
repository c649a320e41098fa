"""How long a run takes, from the Python call to the result."""

import time
from array import array
from dataclasses import dataclass

import numpy as np

from ulna import checks
from ulna.runtime import Model
from ulna.tools.inputs import InputOptions, Inputs, read_inputs

_FEWEST_RUNS = 5


@dataclass(frozen=True)
class Timing:
    """Times are in seconds."""

    runs: int
    min: float
    p50: float
    p90: float
    p99: float
    mean: float


def bench(
    model: Model,
    inputs: Inputs | None = None,
    *,
    seconds: float = 2.0,
    runs: int | None = None,
    options: InputOptions | None = None,
) -> Timing:
    """Time single runs for `seconds`, or exactly `runs` of them, after a short warm-up."""
    seconds, runs = checks.amount(seconds, "seconds"), None if runs is None else checks.whole(runs, "runs", 1)
    arrays, run, clock = read_inputs(model, inputs, options).arrays, model.run, time.perf_counter
    run(*arrays)
    warm_until = clock() + min(seconds / 10, 0.1)
    while clock() < warm_until:
        run(*arrays)
    times, end = array("d"), clock()
    fewest_runs, deadline = (runs, end) if runs else (_FEWEST_RUNS, end + seconds)
    while len(times) < fewest_runs or end < deadline:
        start = clock()
        run(*arrays)
        times.append((end := clock()) - start)
    least, p50, p90, p99 = np.percentile(times, [0, 50, 90, 99]).tolist()
    return Timing(len(times), least, p50, p90, p99, float(np.mean(times)))
