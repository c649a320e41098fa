"""One model's time on Ulna and on each peer that answers rightly."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import TypeVar

from benchmarks import lower_precision
from benchmarks.agreement import Oracle
from benchmarks.engines import ENGINES, Call, Engine, OpenVino, Shapes, Ulna
from benchmarks.timing import fastest, time_in_turns

RATIO_CAP = 5.0

T = TypeVar("T")


@dataclass
class Result:
    model: str
    quantized: bool
    shapes: Shapes
    seconds: dict[str, float] = field(default_factory=dict)
    wrong: dict[str, str] = field(default_factory=dict)
    """Engines whose answers are outside the allowance. They are timed, but not counted."""
    failed: dict[str, str] = field(default_factory=dict)
    macs: int = 0
    peak_share: float | None = None
    errors: dict[str, float] = field(default_factory=dict)
    """In a lower precision: how far each engine is from the float answer."""

    @property
    def best_peer(self) -> str | None:
        peers = [name for name in self.seconds if name != Ulna.name and name not in self.wrong]
        return min(peers, key=self.seconds.__getitem__, default=None)

    @property
    def ratio(self) -> float | None:
        """How many times as fast as its fastest peer Ulna is."""
        if self.best_peer is None or Ulna.name not in self.seconds or Ulna.name in self.wrong:
            return None
        return self.seconds[self.best_peer] / self.seconds[Ulna.name]


def geometric_mean(results: Iterable[Result]) -> float | None:
    ratios = [min(result.ratio, RATIO_CAP) for result in results if result.ratio]
    return statistics.geometric_mean(ratios) if ratios else None


def contenders(oracle: Oracle) -> list[type[Engine]]:
    return [ENGINES[name] for name in (Ulna.name, oracle.home.name, OpenVino.name)]


def attempt(action: Callable[[], T], failures: dict[str, str], name: str) -> T | None:
    """The result of `action`, or `None` with the reason noted. Peers raise every kind of exception."""
    try:
        return action()
    except Exception as error:
        failures[name] = " ".join(f"{type(error).__name__}: {error}".split())[:300]
        return None


def machine_peak() -> dict[str, float]:
    """One core's multiply-accumulates a second, in "float32" and in "int8"."""
    from ulna.backends.cpu.peak import peak_macs_per_second

    return peak_macs_per_second()


def _ulna_in_int8(path: Path, threads: int, oracle: Oracle, result: Result) -> Engine:
    engine = Ulna(path, threads, oracle.shapes, precision="int8")
    ours, theirs = lower_precision.relative_error(oracle, engine.run), lower_precision.yardstick_error(oracle, path)
    result.errors = {Ulna.name: ours, lower_precision.YARDSTICK: theirs}
    if not ours <= theirs:
        result.wrong[Ulna.name] = f"it is further from the float answer than {lower_precision.YARDSTICK}"
    return engine


def _in_bf16(kind: type[Engine], path: Path, threads: int, oracle: Oracle, result: Result) -> Engine:
    engine = (Ulna if kind is Ulna else OpenVino)(path, threads, oracle.shapes, precision="bf16")
    result.errors[kind.name] = lower_precision.relative_error(oracle, engine.run)
    return engine


def measure(
    path: Path, shapes: Shapes, threads: int, seconds: float, peak: Mapping[str, float], precision: str | None = None
) -> Result:
    """A `precision` of int8 is Ulna's alone. One of bf16 is OpenVINO's too, which is its default."""
    oracle = Oracle(path, shapes)
    result = Result(path.stem, oracle.quantized, oracle.shapes)

    def prepare(kind: type[Engine]) -> Call:
        if precision == "int8" and kind is Ulna:
            engine = _ulna_in_int8(path, threads, oracle, result)
        elif precision == "bf16" and kind is not oracle.home:
            engine = _in_bf16(kind, path, threads, oracle, result)
        else:
            engine = kind(path, threads, oracle.shapes)
            if kind is not oracle.home and (faults := oracle.faults(engine.run)):
                result.wrong[kind.name] = faults[0]
        if isinstance(engine, Ulna):
            result.macs = engine.macs
        return fastest(engine.calls(*oracle.inputs[0]), threads)

    calls = {kind.name: attempt(partial(prepare, kind), result.failed, kind.name) for kind in contenders(oracle)}
    result.seconds = time_in_turns({name: call for name, call in calls.items() if call}, seconds, threads)
    if own := result.seconds.get(Ulna.name):
        in_integers = result.quantized or precision == "int8"
        result.peak_share = result.macs / own / (threads * peak["int8" if in_integers else "float32"])
    return result
