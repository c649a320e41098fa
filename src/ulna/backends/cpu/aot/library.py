"""A shared library: the descriptor that `ulna.h` declares, and the functions in it.

These are one object, which runs on any CPU of the architecture. It picks among the fleet's objects at run time.
"""

from collections.abc import Sequence
from importlib.resources import files

import numpy as np

from ulna import descriptor
from ulna.backends.contract import Options
from ulna.backends.cpu.aot import threads
from ulna.backends.cpu.aot.delegate import Delegate
from ulna.backends.cpu.aot.entry_points import EntryPoint
from ulna.backends.cpu.aot.fleet import Fleet, PlanWord, Threading, Variant
from ulna.backends.cpu.aot.linking import linker_for
from ulna.backends.cpu.aot.module import EXPLAIN, INIT, RUN, ObjectModule, Word, element, in_field_order
from ulna.backends.cpu.aot.storage import Sizes
from ulna.backends.cpu.aot.workspace import Workspace
from ulna.codegen.formulas import Fault
from ulna.ir import Value
from ulna.jit.language import Function
from ulna.jit.targets import Target
from ulna.jit.values import I32, Pointer, Vec
from ulna.native.executor import Executor
from ulna.native.governor import GovernedExecutor, prepare_governor
from ulna.native.host import basic_target
from ulna.native.pool import ParallelFor
from ulna.native.steps import Base

_STORED, _UNPACKED = "weights.stored", "weights.unpacked"
_CHOOSE, _READY = "variant.choose", "variant.ready"

_EXPLANATIONS = {
    0: "no error",
    **{fault.value: fault.problem for fault in Fault},
    descriptor.UNSUPPORTED_CPU: "this CPU runs none of the library's targets",
    descriptor.NO_SUCH_SIGNATURE: "there is no signature of that number",
}


def _emit_choice(module: ObjectModule, variants: Sequence[str]) -> None:
    """`variant *choose(void)` gives the best that this CPU runs, or null. `variant *ready(void)` also unpacks it."""
    function = module.private_function(_CHOOSE)
    for variant in map(function.symbol, reversed(variants)):
        supported = element(function, variant, Variant.SUPPORTED).load_pointer()
        with function.when(function.call(supported, [], I32) > 0):
            function.leave(variant)
    function.leave(function.null)

    function = module.private_function(_READY)
    is_ready, chosen = function.symbol(module.zeros("variant.is_ready", 4)), function.symbol("variant.chosen")
    module.zeros("variant.chosen", module.pointer_bytes)
    with function.when(is_ready.atomic_load(I32).equals(0)):  # threads that race here all write the same bytes
        variant = function.call_for_pointer(_CHOOSE, [])
        with function.when(~variant.is_null()):
            unpack = element(function, variant, Variant.UNPACK).load_pointer()
            function.run(unpack, [function.symbol(_STORED), function.symbol(_UNPACKED)])
        chosen.store(variant)
        is_ready.atomic_store(function.constant(1, I32))
    function.leave(chosen.load_pointer())


def _ready_variant(function: Function) -> Pointer:
    variant = function.call_for_pointer(_READY, [])
    (~variant.is_null()).require(descriptor.UNSUPPORTED_CPU)
    return variant


def _emit_target(module: ObjectModule) -> str:
    function = module.private_function("model.target")
    variant = function.call_for_pointer(_CHOOSE, [])
    with function.when(variant.is_null()):
        function.leave(function.null)
    function.leave(element(function, variant, Variant.NAME).load_pointer())
    return function.name


def _emit_init(module: ObjectModule, layout: Workspace) -> None:
    function = module.private_function(INIT)
    (workspace,) = function.pointers(1)
    _ready_variant(function)
    layout.emit_reset(module, function, workspace)
    function.leave(function.constant(0, I32))


def _emit_signature(
    module: ObjectModule, number: int, entry_point: EntryPoint, layout: Workspace, usual_threads: int
) -> str:
    """`int run(inputs, outputs, workspace, threads)`."""
    function = module.private_function(f"model.run.{number}")
    *arguments, pool = function.pointers(4)
    plan = element(function, _ready_variant(function), Variant.FIRST_PLAN + number * len(PlanWord))
    table, kernels = (element(function, plan, word).load_pointer() for word in (PlanWord.TABLE, PlanWord.KERNELS))
    threading = element(function, plan, PlanWord.THREADING).load(module.target.index)

    executor = function.variable(function.symbol(module.routine(Executor(threads=None))))
    work, parallel_for = function.variable(table), function.variable(function.null)
    may_divide = ~pool.is_null() & ~threading.equals(Threading.NEVER)
    with function.when(may_divide), function.when(threads.are_in_this_process(function, pool)):
        parallel_for.set(function.symbol(module.routine(ParallelFor())))
        with function.when(threads.count_of(function, pool).equals(usual_threads)):  # a known count saves divisions
            executor.set(function.symbol(module.routine(Executor(usual_threads))))
        with function.when(threading.equals(Threading.IF_FASTER)):
            governor = threads.governor_of(pool, number)
            prepare_governor(governor, executor.get(), table)
            executor.set(function.symbol(module.routine(GovernedExecutor())))
            work.set(governor)

    def execute(bases: Pointer, cursor: Pointer, budget: Vec) -> Vec:
        return function.call(
            executor.get(), [work.get(), kernels, bases, cursor, parallel_for.get(), pool, budget], I32
        )

    constants = {Base.CONSTANTS: function.symbol(_STORED), entry_point.unpacked_base: function.symbol(_UNPACKED)}
    function.leave(layout.emit_run(function, entry_point, arguments, constants, execute))
    return function.name


def _emit_run(module: ObjectModule, signatures: Sequence[str]) -> None:
    function = module.private_function(RUN)
    number, arguments = function.parameter(module.target.index), function.pointers(4)
    ((number >= 0) & (number < len(signatures))).require(descriptor.NO_SUCH_SIGNATURE)
    run = element(function, function.symbol(module.words(signatures)), number).load_pointer()
    function.leave(function.call(run, arguments, I32))


def _emit_explain(module: ObjectModule) -> None:
    function = module.private_function(EXPLAIN)
    status = function.parameter(I32)
    for known, text in _EXPLANATIONS.items():
        with function.when(status.equals(known)):
            function.leave(function.symbol(module.string(text)))
    function.leave(function.symbol(module.string("an unknown status")))


def _tensor(module: ObjectModule, name: str, value: Value) -> list[Word]:
    quantization = value.quantization
    return in_field_order(
        descriptor.Tensor,
        name=module.string(name),
        dtype=module.string(value.dtype.name),
        rank=value.rank,
        shape=module.literal(np.array(value.shape, module.target.index).tobytes()),
        bytes=value.type.nbytes,
        scale_count=quantization.scales.size if quantization else 0,
        scales=module.literal(quantization.scales.tobytes()) if quantization else 0,
        zero_points=module.literal(quantization.zero_points.tobytes()) if quantization else 0,
        quantized_axis=quantization.axis if quantization and quantization.axis is not None else -1,
    )


def _signature(module: ObjectModule, entry_point: EntryPoint) -> list[Word]:
    def tensors(named: Sequence[tuple[str, Value]]) -> str:
        return module.words([word for name, value in named for word in _tensor(module, name, value)])

    return in_field_order(
        descriptor.Signature,
        name=module.string(entry_point.name),
        input_count=len(entry_point.inputs),
        inputs=tensors(entry_point.inputs),
        output_count=len(entry_point.outputs),
        outputs=tensors(entry_point.outputs),
    )


def compile_library(
    entry_points: Sequence[EntryPoint],
    name: str,
    targets: Sequence[Target],
    options: Options,
    tflite_file: bytes | None = None,
) -> tuple[bytes, str, Sizes]:
    """The library, and `ulna.h`. The first entry point is the main one, and the last target the fastest.

    Given the `tflite_file` that the entry points came from, the library is also a delegate for it.
    """
    basic = basic_target(targets[0].triple)
    module, linker = ObjectModule(basic), linker_for(basic.triple)(basic)
    fleet = Fleet(entry_points, [target.in_precision(options.precision) for target in targets], options)
    layout = Workspace(entry_points, fleet.plans)

    module.data(_STORED, bytes(fleet.stored.contents))
    module.zeros(_UNPACKED, fleet.unpacked_bytes)
    _emit_choice(module, [module.imported(symbol) for symbol in fleet.symbols])
    _emit_init(module, layout)
    _emit_run(module, [_emit_signature(module, *each, layout, options.threads) for each in enumerate(entry_points)])
    _emit_explain(module)
    threads.emit_start(module, len(entry_points), any(plan.threads > 1 for plan in fleet.plans))
    threads.emit_stop(module)
    words = in_field_order(
        descriptor.Descriptor,
        abi_version=descriptor.ABI_VERSION,
        size=len(descriptor.Descriptor._fields_) * module.pointer_bytes,
        name=module.string(name),
        targets=module.string(",".join(target.name for target in targets)),
        workspace_bytes=layout.size,
        signature_count=len(entry_points),
        signatures=module.words([word for entry_point in entry_points for word in _signature(module, entry_point)]),
        target=_emit_target(module),
        init=INIT,
        run=RUN,
        start_threads=threads.START,
        stop_threads=threads.STOP,
        explain=EXPLAIN,
    )
    exports = [module.words(words, exported_as=descriptor.SYMBOL)]
    if tflite_file:
        exports += Delegate(module, name, tflite_file, entry_points, layout).emit()

    library = linker.link([module.compiled(), *fleet.objects], name, exports)
    weight_bytes = len(fleet.stored.contents) + fleet.table_bytes + len(layout.first_state)
    sizes = Sizes(len(library) - weight_bytes, weight_bytes, layout.size, fleet.unpacked_bytes)
    return library, files(__package__).joinpath("ulna.h").read_text(encoding="utf-8"), sizes
