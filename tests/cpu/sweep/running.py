"""A trial in this process. Each way of running gives a tally of what it did."""

from collections import Counter
from contextlib import suppress

import ulna
from tests.cpu.emulation import HERE
from tests.cpu.guards import GuardedCpuAcc
from tests.support.free_shapes import plans_of
from ulna.backends.contract import Executable
from ulna.backends.cpu import CpuAcc
from ulna.backends.cpu.plan import CompiledPlan
from ulna.extents import evaluator
from ulna.jit import compiler
from ulna.native import loader
from ulna.native.host import host_target, runnable_targets

_MOST_PLANS = 6
"""A trial ends when it has made this many, since planning is most of its time."""
_compiled = set()


def _compile_only(kernels, target):
    for kernel in kernels:
        if (kernel, target) not in _compiled:
            _compiled.add((kernel, target))
            compiler.to_object(loader.source(kernel, target), target)


class _AlsoFitted(Executable):
    """Fits another target's plan to each shape too, and compiles its kernels."""

    def __init__(self, executable, plan, symbols, target):
        super().__init__(executable.graph)
        self._executable, self._target = executable, target
        self._fit = evaluator(symbols, [plan.kernels, plan.constants, list(plan.free_words.values()), plan.arena_bytes])

    def run(self, inputs, out=None):
        raise TypeError("a graph with free extents needs their values")

    def for_extents(self, values):
        _compile_only(self._fit(values)[0], self._target)
        return self._executable.for_extents(values)


def _backend(target, is_guarded, foreign, tally):
    """CpuAcc on `target`, which also compiles each plan for a `foreign` target, and counts the kernels."""

    class Swept(GuardedCpuAcc if is_guarded else CpuAcc):
        def __init__(self, options):
            super().__init__(options)
            self.target = host_target(target, options.precision) if target in runnable_targets() else HERE[target]

        def _lowered(self, *arguments, **options):
            lowering = super()._lowered(*arguments, **options)
            tally.update({f"kernel {name_of(step.kernel)}" for step in lowering.program.steps})
            return lowering

        def compile(self, graph):
            return self._with_foreign(super().compile(graph), graph)

        def compile_free(self, graph, symbols):
            return self._with_foreign(super().compile_free(graph, symbols), graph, symbols)

        def compile_growing(self, graph, symbols, growth):
            return self._with_foreign(super().compile_growing(graph, symbols, growth), graph, symbols, growth)

        def _with_foreign(self, executable, graph, symbols=None, growth=None):
            if foreign is None:
                return executable
            other = CpuAcc(self.options)
            other.target = foreign
            program = other._lowered(graph, growth=growth).program
            plan = CompiledPlan(growth.edges(graph) if growth else graph, program, self.options)
            if symbols and symbols.has_free:
                return _AlsoFitted(executable, plan, symbols, foreign)
            _compile_only(plan.kernels, foreign)
            return executable

    return Swept


def _assert_refused(model, inputs):
    """An index that picks an empty slice is never used, and so need not be checked."""
    with suppress(ulna.InputError, ulna.RunError):
        model.run(*inputs)
        assert not all(x.size for x in inputs), f"inputs of shapes {[x.shape for x in inputs]} should be refused"


def _multiplies_floats(graph):
    """An activation with several scales is dequantized for a product, which then fuses only where there is FMA."""
    return any(node.op.is_product and node.inputs[0].storage.is_per_axis for node in graph.walk())


def run_here(trial, dice, target, is_guarded, foreign=None):
    tally, source = Counter(), trial.model(names_extents=dice.pick(False, True))
    options = {"state": {"old*": "new*"}} if trial.state else {}
    backend = _backend(target, is_guarded, foreign, tally)
    model = ulna.load(source, backends=[backend], threads=dice.between(1, 3), precision=trial.precision, **options)
    portable = None
    if trial.has_portable_bits and not dice.between(0, 3):
        portable = ulna.load(source, backends=["CpuAcc"], threads=1, backend_options={"CpuAcc": {"target": "generic"}})
    with model:
        for case in trial.cases(dice.rng):
            if case is None:
                model.reset()
            elif case.graph is None:
                _assert_refused(model, case.inputs)
            else:
                try:
                    outputs = model.run(*case.inputs)
                    trial.check(case, outputs)
                    if portable and not _multiplies_floats(case.graph):
                        assert bits(outputs) == bits(portable.run(*case.inputs)), "the bits depend on the target"
                except Exception as error:
                    error.add_note(f"on inputs of shapes {[x.shape for x in case.inputs]}")
                    raise
                tally["cases"] += 1
            if len(plans_of(model)) >= _MOST_PLANS:
                break
        tally["plans"] = len(plans_of(model))
    tally[f"cases on {target}{' between guard pages' * is_guarded}"] = tally["cases"]
    if foreign:
        tally[f"cases compiled for {foreign.name}"] = tally["cases"]
    return tally


def bits(arrays):
    return [array.tobytes() for array in arrays]


def name_of(kernel):
    return getattr(kernel, "name", type(kernel).__name__.lower())
