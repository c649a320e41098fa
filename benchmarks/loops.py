"""The inner loops of the int8 kernels on `neon-dot`: their spills, and their speed in llvm-mca's model of Cortex-A76.

    python -m benchmarks.loops [MODEL...]

Without models it takes typical layers. A shallow product has no K loop, and its tile is shown whole, with the epilogue.
"""

import re
import shutil
import subprocess
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import click
import numpy as np

import ulna
from ulna.backends.contract import Options
from ulna.backends.cpu.depthwise.kernel import Depthwise
from ulna.backends.cpu.driver import lower
from ulna.backends.cpu.lower.lowering import Lowering
from ulna.backends.cpu.matmul.gemm import Gemm
from ulna.backends.cpu.matmul.small_n import SmallN
from ulna.ir import Graph, Quantization, Storage, TensorType
from ulna.jit import compiler
from ulna.jit.targets import TARGETS
from ulna.native import loader
from ulna.ops import Builder, Conv, Window, constant

TARGET = TARGETS["neon-dot"]
ITERATIONS = 200

_VECTOR_SPILL = re.compile(r"\s(ld|st)\w+\s+[qdsv]\d.*\[sp\b")
_SCALAR_SPILL = re.compile(r"\s(ld|st)\w+\s+[xw]\d.*\[sp\b")


def typical_layers() -> Iterator[Graph]:
    """Pointwise, 3×3 and depthwise convolutions, of the sizes that mobile networks have."""
    steps = Storage(np.dtype(np.int8), Quantization(0.05, -3))
    for side, channels, outputs, size, stride, groups in [
        (56, 24, 144, 1, 1, 1),
        (14, 384, 64, 1, 1, 1),
        (7, 320, 1280, 1, 1, 1),
        (28, 64, 64, 3, 2, 1),
        (56, 144, 144, 3, 1, 144),
        (28, 192, 192, 3, 2, 192),
        (14, 240, 240, 5, 1, 240),
    ]:
        window = Window((size, size), (stride, stride), (1, 1), ((size // 2,) * 2,) * 2)
        scales = Quantization(np.linspace(0.001, 0.002, outputs), 0, 0)
        weights = np.random.default_rng(0).integers(-127, 128, (outputs, size, size, channels // groups), np.int8)
        builder = Builder()
        x = builder.input(TensorType((1, side, side, channels), steps))
        y = builder.apply(Conv(window, groups), x, constant(weights, quantization=scales), storage=steps)
        yield builder.graph([y])


def inner_loops(assembly: str) -> Iterator[list[str]]:
    """The instructions of each loop that has dot products and no loop inside it."""
    label, body = None, []
    for line in assembly.splitlines():
        if line.startswith(".LBB"):
            label, body = line.partition(":")[0], []
        elif re.match(r"\t[a-z]", line):
            body.append(line)
            if line.split()[-1] == label and _dots(body):
                yield list(body)


def _dots(loop: Sequence[str]) -> int:
    return sum("sdot" in line for line in loop)


def cycles(loop: Sequence[str]) -> float:
    """For one round, in a steady state with every load a hit."""
    if not (tool := shutil.which("llvm-mca-19")):  # older ones see a false dependency in each 8-byte load
        raise click.ClickException("needs llvm-mca-19, which Debian has in llvm-19")
    command = [tool, "-mtriple=aarch64", "-mcpu=cortex-a76", f"-iterations={ITERATIONS}", "-all-views=0"]
    report = subprocess.run([*command, "-summary-view"], input="\n".join(loop), capture_output=True, text=True)
    if report.returncode:
        raise click.ClickException(report.stderr)
    return int(re.findall(r"Total Cycles:\s+(\d+)", report.stdout)[0]) / ITERATIONS


@click.command(help=__doc__)
@click.argument("models", nargs=-1, type=click.Path(exists=True, dir_okay=False))
def main(models: Sequence[str]) -> None:
    graphs = [ulna.load(path, backends=["CpuRef"]).graph.simplified for path in models] or typical_layers()
    costs: Counter[Any] = Counter()
    for graph in graphs:
        lowering = Lowering(TARGET, Options(), allow_fma=False)
        lower(lowering, graph)
        for step in lowering.program.steps:
            is_wide = isinstance(step.kernel, Gemm) and not isinstance(step.kernel.microkernel, SmallN)
            if isinstance(step.kernel, Depthwise) or is_wide:
                costs[step.kernel] += round(step.cost)

    fastest = cycles([f"sdot v{n}.4s, v30.16b, v31.4b[0]" for n in range(24)]) / 24
    click.echo(f"Dot products alone take {fastest:.2f} cycles each.\n")
    click.echo("| Kernel | Of the work | Instructions | Dots | Vector spills | Scalar spills | Cycles | Of that rate |")
    click.echo("|---|--:|--:|--:|--:|--:|--:|--:|")
    for kernel, cost in costs.most_common():
        tile = (kernel.microkernel.rows, kernel.microkernel.valid) if isinstance(kernel, Gemm) else kernel.tile.window
        for loop in inner_loops(compiler.to_assembly(loader.source(kernel, TARGET), TARGET)):
            spills = [sum(map(bool, map(kind.search, loop))) for kind in (_VECTOR_SPILL, _SCALAR_SPILL)]
            time = cycles(loop)
            share = _dots(loop) * fastest / time
            name = f"{type(kernel).__name__} {tile[0]}×{tile[1]}"
            cells = name, f"{cost / costs.total():.0%}", len(loop), _dots(loop), *spills, f"{time:.1f}", f"{share:.0%}"
            click.echo(f"| {' | '.join(map(str, cells))} |")


if __name__ == "__main__":
    main()
