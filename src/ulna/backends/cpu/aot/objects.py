"""An object for a C program to link with: its constants, its kernels, and the functions that its header declares."""

import re
from collections.abc import Sequence

from ulna.backends.contract import Options
from ulna.backends.cpu.aot.entry_points import EntryPoint
from ulna.backends.cpu.aot.header import header
from ulna.backends.cpu.aot.module import ObjectModule
from ulna.backends.cpu.aot.storage import Blob, Sizes
from ulna.backends.cpu.aot.workspace import Workspace
from ulna.backends.cpu.plan import CompiledPlan
from ulna.descriptor import NO_SUCH_SIGNATURE
from ulna.errors import OptionError
from ulna.jit.language import Function
from ulna.jit.targets import Target
from ulna.jit.values import I32, Operand, Vec
from ulna.native.executor import Executor
from ulna.native.features import SupportCheck
from ulna.native.steps import Base

_MIN_TASK = 10_000
"""In nanoseconds. A caller's parallel-for may well put its threads to sleep between steps."""


def _emit_run(
    module: ObjectModule,
    function: Function,
    entry_point: EntryPoint,
    plan: CompiledPlan,
    table: bytes,
    layout: Workspace,
) -> None:
    """`int run(inputs, outputs, workspace, parallel_for, pool)`."""
    *arguments, parallel_for, pool = function.pointers(5)
    executor = module.routine(Executor(plan.threads, spins=False))
    symbols = module.literal(table), module.words([module.routine(kernel) for kernel in plan.kernels])

    def execute(bases: Operand, cursor: Operand, budget: Operand) -> Vec:
        return function.call(executor, [*map(function.symbol, symbols), bases, cursor, parallel_for, pool, budget], I32)

    constants = {int(Base.CONSTANTS): function.symbol("weights.all")}
    function.leave(layout.emit_run(function, entry_point, arguments, constants, execute))


def _emit_run_signature(module: ObjectModule, name: str, runs: Sequence[str]) -> None:
    function = module.function(name)
    number, arguments = function.parameter(I32), function.pointers(5)
    for candidate, run in enumerate(runs):
        with function.when(number.equals(candidate)):
            function.leave(function.call(run, arguments, I32))
    function.leave(function.constant(NO_SUCH_SIGNATURE, I32))


def compile_object(
    entry_points: Sequence[EntryPoint], name: str, target: Target, options: Options
) -> tuple[bytes, str, Sizes]:
    """The object file and its C header. The first entry point is the main one."""
    if not re.fullmatch(r"[A-Za-z]\w*", name, re.ASCII):
        raise OptionError(
            f"{name!r} becomes the prefix of C names, so use an ASCII letter and then letters, digits and underscores"
        )
    target = target.in_precision(options.precision)
    plans = [entry_point.plan(target, options, _MIN_TASK) for entry_point in entry_points]
    module, layout, weights = ObjectModule(target), Workspace(entry_points, plans), Blob()
    tables = [plan.table([weights.locate(array) for array in plan.constants]).tobytes() for plan in plans]
    module.data("weights.all", bytes(weights.contents))
    SupportCheck().emit(module, f"{name}_supported")

    function = module.function(f"{name}_init")
    layout.emit_reset(module, function, *function.pointers(1))
    function.leave()

    runs = [f"{name}_run_parallel", *(f"run.{number}" for number in range(1, len(plans)))]
    functions = [module.function(runs[0]), *map(module.private_function, runs[1:])]
    for each in zip(functions, entry_points, plans, tables, strict=True):
        _emit_run(module, *each, layout)
    if len(runs) > 1:
        _emit_run_signature(module, f"{name}_run_signature", runs)

    function = module.function(f"{name}_run")
    function.leave(function.call(runs[0], [*function.pointers(3), function.null, function.null], I32))

    code = module.compiled()
    weight_bytes = len(weights.contents) + len(layout.first_state) + sum(map(len, set(tables)))
    sizes = Sizes(len(code) - weight_bytes, weight_bytes, layout.size)
    return code, header(name, target, layout.size, entry_points), sizes
