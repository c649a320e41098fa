"""A trial at its first shape, compiled ahead of time. Each way of running gives a tally of what it did."""

import tempfile
from collections import Counter
from pathlib import Path

import pytest
from ai_edge_litert.interpreter import load_delegate

import ulna
from tests.cpu.objects import CROSS_TARGETS, run_in_c, toolchain
from tests.cpu.sweep.families import freed, is_close
from tests.cpu.sweep.tflite_networks import narrow_network
from tests.library.building import interpreter, library_of, outputs_of
from ulna.native.host import runnable_targets
from ulna.passes import FUSING_PASSES, simplify


def _tally(way):
    return Counter(["cases", f"cases {way}"])


def _as_object(trial, dice, target, folder):
    """From C, under qemu. It runs twice: alone, and with its tasks in reverse."""
    (case,) = trial.cases(dice.rng)
    for outputs in run_in_c(folder, target, [(simplify(case.graph, FUSING_PASSES), (), [case.inputs] * 2)])[0]:
        trial.check(case, outputs)
    return _tally(f"in an object for {target}")


def _as_library(trial, dice, target, folder):
    (case,) = trial.cases(dice.rng)
    path = library_of(trial.model(names_extents=False), folder, target=target, threads=dice.between(1, 4))
    with ulna.open_library(path, threads=dice.between(1, 3)) as library:
        for runner in (library, library.context(), library):
            trial.check(case, runner.run(*case.inputs))
    return _tally(f"in a library for {target}")


def _as_delegate(dice, target, folder):
    """A TFLite network, through LiteRT's interpreter."""
    file = narrow_network(dice.between(0, 2**31))
    trial = freed(dice, ulna.load(file, backends=["CpuRef"]).graph.imported)
    (case,) = trial.fixed().cases(dice.rng)
    path = library_of(file, folder, target=target, delegate=True)
    made = interpreter(file, load_delegate(str(path)), num_threads=dice.between(1, 3))
    assert made._get_ops_details()[-1]["op_name"] == "DELEGATE", "the delegate left the model to LiteRT"
    for _ in range(2):
        is_close(case, outputs_of(made, case.inputs))
    return _tally(f"in a delegate for {target}")


def has_tools(target):
    if target not in (*CROSS_TARGETS, "sme2"):
        return target in runnable_targets()
    try:
        return bool(toolchain(target))
    except pytest.skip.Exception:
        return False


def ship(trial, dice, target):
    with tempfile.TemporaryDirectory() as name:
        if target not in runnable_targets():
            return _as_object(trial.fixed(), dice, target, Path(name))
        if dice.between(0, 1):
            return _as_library(trial.fixed(), dice, target, Path(name))
        return _as_delegate(dice, target, Path(name))
