"""The campaign: each seed picks a trial, a target and a way to run it."""

import subprocess
import sys
from collections import Counter
from functools import partial
from unittest import mock

import click

from benchmarks import emulated
from tests.cpu.cases import Dice
from tests.cpu.emulation import HERE
from tests.cpu.sweep.families import FAMILIES
from tests.cpu.sweep.running import run_here
from tests.cpu.sweep.thresholds import as_if_large
from tests.support.fuzzing import fuzz, raise_cause
from ulna.backends.contract import CompileFault
from ulna.jit.targets import TARGETS
from ulna.native.host import runnable_targets


def attempt(families, targets, guard_pages, seed):
    dice = Dice(seed, "float32")
    make, target = dice.pick(*families), dice.pick(*targets)
    trial, tally = make(dice), Counter(["graphs", f"graphs for {target}", f"family {make.__name__}"])
    with mock.patch.object(CompileFault, "__init__", raise_cause), as_if_large(dice):
        if not dice.between(0, 9) and not guard_pages:
            from tests.cpu.sweep import shipping  # which needs LiteRT and pytest, and the emulated Python has neither

            if not trial.state and shipping.has_tools(target):
                return tally + shipping.ship(trial, dice, target)
        trial, is_guarded = dice.pick(trial, trial, trial.fixed()), not dice.between(0, 2) or guard_pages
        if target in HERE:
            return tally + run_here(trial, dice, target, is_guarded)
        foreign = TARGETS[target].in_precision(trial.precision)
        return tally + run_here(trial, dice, dice.pick(*runnable_targets()), is_guarded, foreign)


@click.command()
@click.argument("first", type=int)
@click.argument("count", type=int)
@click.option("--target", "targets", multiple=True, type=click.Choice(list(TARGETS)), help="By default, all in turn.")
@click.option("--family", type=click.Choice(sorted({make.__name__ for make in FAMILIES})), help="Only this kind.")
@click.option("--guard-pages", is_flag=True, help="Run every graph between guard pages, and not only a third.")
@click.option(
    "--emulate",
    type=click.Choice([*emulated.CPUS, emulated.SME2_CPU]),
    help="Run in an AArch64 Python under qemu, on this CPU's own target and between guard pages.",
)
def main(first, count, targets, family, guard_pages, emulate):
    """Try COUNT random graphs from seed FIRST on. Print each fault with its seed, and then a tally.

    A graph for a target that this CPU can't run is compiled for it, and runs on one that it can.
    """
    if emulate:
        target = emulated.CPUS.get(emulate, "sme2")
        arguments = ["-m", __package__, str(first), str(count), "--target", target, "--guard-pages"]
        arguments += ["--family", family] if family else []
        # Under qemu, OpenBLAS's kernels for the matrix unit put NaNs into the reference's products.
        sys.exit(subprocess.call(**emulated.invocation(emulate, arguments, OPENBLAS_CORETYPE="ARMV8")))
    families = [make for make in FAMILIES if family in (None, make.__name__)]
    one_seed = partial(attempt, families, targets or list(TARGETS), guard_pages)
    sys.exit(fuzz(one_seed, first, count, memory_bytes=2**34, cpu_seconds=100))


if __name__ == "__main__":
    main()
