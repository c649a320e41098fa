"""What the runtime costs and holds: `python -m benchmarks.runtime [MEASUREMENT ...] [--models PATH]`, on Linux."""

from __future__ import annotations

import gc
import itertools
import os
import subprocess
import sys
import time
import timeit
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import click
import numpy as np

import ulna
from ulna.frontend import ImportedGraph, ImportedModel, Layer, Port
from ulna.ir import FLOAT32, Array, TensorSpec, Value
from ulna.memory import peak_live
from ulna.ops import Builder, Softmax, constant

DIGITS = Path(__file__).parents[1] / "examples" / "digits" / "digits_int8.tflite"
MIB = 2**20
FREE_EXTENT = 128

Measurement = Callable[[Sequence[Path]], Iterator[str]]
MEASUREMENTS: dict[str, Measurement] = {}


def measurement(function: Measurement) -> Measurement:
    MEASUREMENTS[function.__name__] = function
    return function


def load(path: Path, **options: object) -> tuple[ulna.Model, list[Array]]:
    """The model, planned for a batch of 1, and inputs for it."""
    model, rng = ulna.load(path, **{"threads": 1} | options), np.random.default_rng(0)
    shapes = [[n or (FREE_EXTENT if axis else 1) for axis, n in enumerate(spec.shape)] for spec in model.inputs]
    inputs = [spec.quantize(rng.random(shape)) for spec, shape in zip(model.inputs, shapes, strict=True)]
    model.run(*inputs)
    return model, inputs


def resident() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def footprint() -> np.ndarray:
    """Resident bytes, threads, and executable mappings."""
    gc.collect()
    code = sum(line.split()[1][2] == "x" for line in Path("/proc/self/maps").read_text().splitlines())
    return np.array([resident(), len(os.listdir("/proc/self/task")), code])


def mean_seconds(work: Callable[[], object], duration: float = 1.0) -> float:
    start, count = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - start) < duration:
        work()
        count += 1
    return elapsed / count


@contextmanager
def confined(cpus: set[int]) -> Iterator[None]:
    """Threads that start meanwhile inherit the affinity."""
    before = os.sched_getaffinity(0)
    os.sched_setaffinity(0, cpus)
    try:
        yield
    finally:
        os.sched_setaffinity(0, before)


def chain(length: int, extent: int | None = 8, stateful: bool = False) -> ImportedModel:
    """Dense layers and activations in turn, with a residual sum now and then."""
    weights = constant(np.eye(8, dtype=np.float32))
    steps = [
        lambda b, operands: [b.matmul(operands[0], weights)],
        lambda b, operands: [b.map("tanh", operands[0])],
        lambda b, operands: [b.add(*operands)],
    ]
    layers = [Layer(f"layer{i}", "Step", (i, max(i - 2, 0)), (i + 1,), steps[i % 3]) for i in range(length)]
    state = {"count": constant(np.zeros(8, np.float32))} if stateful else {}
    layers += [Layer("count", "Step", (key, key), (key,), steps[1]) for key in state]
    x, y = (Port(key, TensorSpec(name, (extent, 8), FLOAT32)) for key, name in [(0, "x"), (length, "y")])
    return ImportedModel("benchmark", ImportedGraph((x,), (y,), tuple(layers), {}, state))


@measurement
def overhead(_: Sequence[Path]) -> Iterator[str]:
    """Whole calls on a model that does next to nothing."""
    x, other, out = (np.ones((rows, 8), np.float32) for rows in (1, 2, 1))
    model, stateful = (ulna.load(chain(1, None, state), threads=1) for state in (False, True))
    named, binding = {"x": x}, model.bind(x, out=[out])
    for name, call, runs in [
        ("known shape", lambda: model.run(x), 1),
        ("dict", lambda: model.run(named), 1),
        ("out=", lambda: model.run(x, out=[out]), 1),
        ("bound", binding.run, 1),
        ("alternating shapes", lambda: (model.run(x), model.run(other)), 2),
        ("stateful", lambda: stateful.run(x), 1),
        ("submit and wait", lambda: model.submit(x).result(), 1),
    ]:
        yield f"{name}: {min(timeit.repeat(call, number=200, repeat=50)) / 200 / runs * 1e6:.2f} µs"


@measurement
def soak(_: Sequence[Path]) -> Iterator[str]:
    model, (x,) = load(DIGITS, threads=None)
    inputs = [np.roll(x, shift) for shift in range(16)]
    expected = [model.run(each)[0].tobytes() for each in inputs]

    def wrong(runs: int) -> int:
        return sum(model.run(inputs[i % 16])[0].tobytes() != expected[i % 16] for i in range(runs))

    with ThreadPoolExecutor(8) as pool:
        errors, before = sum(pool.map(wrong, [2000] * 8)), footprint()
        errors += sum(pool.map(wrong, [12_500] * 8))
        yield f"8 threads, 100,000 runs: {errors} wrong, memory {(footprint() - before)[0] / MIB:+.2f} MiB"


@measurement
def shapes(_: Sequence[Path]) -> Iterator[str]:
    """A service that meets no shape twice. Its model is attention, with one input as queries, keys and values."""

    def attend(b: Builder, operands: Sequence[Value]) -> list[Value]:
        (x,) = operands
        return [b.matmul(b.apply(Softmax(2), b.matmul(x, b.transpose(x, (0, 2, 1)))), x)]

    x, y = (Port(name, TensorSpec(name, (None, None, None), FLOAT32)) for name in "xy")
    layer = Layer("attend", "Attention", ("x",), ("y",), attend)
    model = ulna.load(ImportedModel("benchmark", ImportedGraph((x,), (y,), (layer,), {}, {})))

    def is_wrong(shape: Sequence[int]) -> bool:
        x = np.random.default_rng(shape).random(shape, np.float32)
        scores = np.exp(x.astype(np.float64) @ x.transpose(0, 2, 1))
        return not np.allclose(model.run(x)[0], scores / scores.sum(2, keepdims=True) @ x, atol=1e-5)

    def wrong(shapes: Array) -> int:
        return sum(map(is_wrong, shapes.tolist()))

    every = np.random.default_rng(0).permutation(list(itertools.product(range(1, 21), range(1, 101), range(1, 51))))
    with ThreadPoolExecutor(8) as pool:
        errors = met = 0
        for part in np.split(every, 5):
            errors, met = errors + sum(pool.map(wrong, np.split(part, 8))), met + len(part)
            memory, _, code = footprint()
            yield f"8 threads, {met:,} shapes: {errors} wrong, {memory / MIB:.1f} MiB resident, {code} code mappings"


@measurement
def leaks(_: Sequence[Path]) -> Iterator[str]:
    def cycle(count: int) -> np.ndarray:
        for _ in range(count):
            model, inputs = load(DIGITS, threads=2)
            with model:
                model.submit(*inputs).result()
        return footprint()

    before = cycle(100)
    memory, threads, code = cycle(1000) - before
    yield f"1,000 loads and closes: memory {memory / MIB:+.2f} MiB, threads {threads:+}, code mappings {code:+}"


@measurement
def sharing(paths: Sequence[Path]) -> Iterator[str]:
    """Needs two otherwise idle CPUs."""
    for path in paths:
        model, inputs = load(path)

        def seconds(runner: ulna.Signature, inputs: list[Array] = inputs) -> float:
            return mean_seconds(lambda: runner.run(*inputs))

        alone = seconds(model)
        with ThreadPoolExecutor(2) as pool:
            together = sum(alone / each for each in pool.map(seconds, [model.context(), model.context()]))
        with confined({max(os.sched_getaffinity(0))}):
            one_cpu = seconds(load(path, threads=2)[0]) / seconds(model)
        threaded = load(path, threads=2)[0]
        with confined(set(sorted(os.sched_getaffinity(0))[:2])):
            busy = subprocess.Popen([sys.executable, "-c", "while True: pass"])
            try:
                crowded = seconds(threaded) / seconds(model)
            finally:
                busy.kill()
                busy.wait()
        threaded.run(*inputs)
        time.sleep(0.01)
        start = time.process_time()
        time.sleep(0.5)
        yield (
            f"{path.stem}: two contexts {together:.2f}× the throughput; threads=2 takes {one_cpu:.2f}× the time on one "
            f"CPU and {crowded:.2f}× beside a busy process; idle, {1e3 * (time.process_time() - start):.2f} ms in 500"
        )


@measurement
def arenas(paths: Sequence[Path]) -> Iterator[str]:
    for path in paths:
        use = load(path)[0].memory
        least = peak_live([block for block, _ in use.blocks])
        yield (
            f"{path.stem}: arena {use.arena_bytes / 1024:,.0f} KiB, {use.arena_bytes / max(least, 1):.3f}× the live "
            f"peak; weights {use.weight_bytes / path.stat().st_size:.2f}× the file; code {use.code_bytes // 1024} KiB"
        )


def print_growth(path: str) -> None:
    """What loading adds to a process that has imported Ulna and run another model."""
    load(DIGITS)
    if path.endswith(".onnx"):
        import ulna.formats.onnx  # noqa: F401
    before = footprint()
    model, _ = load(Path(path))
    print((footprint() - before)[0] - model.memory.arena_bytes)


@measurement
def weights(paths: Sequence[Path]) -> Iterator[str]:
    """With the code cache warm, in a process for each model."""
    for path in paths:
        load(path)
        code = "import sys; from benchmarks.runtime import print_growth; print_growth(sys.argv[1])"
        added = int(subprocess.check_output([sys.executable, "-c", code, path.resolve()], cwd=DIGITS.parents[2]))
        size = path.stat().st_size
        yield f"{path.stem}: a file of {size / MIB:.1f} MiB adds twice that {(added - 2 * size) / MIB:+.1f} MiB"


@measurement
def scaling(_: Sequence[Path]) -> Iterator[str]:
    ulna.load(chain(10))
    for length in (1000, 10_000):
        source, before, start = chain(length), footprint(), time.process_time()
        with ulna.load(source):
            seconds = time.process_time() - start
            yield f"{length:,} layers: load takes {seconds:.2f} s and {(footprint() - before)[0] / MIB:.1f} MiB"


@click.command(help=__doc__)
@click.argument("names", nargs=-1, type=click.Choice(list(MEASUREMENTS)))
@click.option("--models", multiple=True, type=click.Path(exists=True, path_type=Path), help="A file or a folder.")
def main(names: Sequence[str], models: Sequence[Path]) -> None:
    files = [file for path in models for file in (sorted(path.iterdir()) if path.is_dir() else [path])]
    paths = [file for file in files if file.suffix in (".tflite", ".onnx")] or [DIGITS]
    for name in names or MEASUREMENTS:
        click.echo(name)
        for line in MEASUREMENTS[name](paths):
            click.echo(f"  {line}")


if __name__ == "__main__":
    main()
