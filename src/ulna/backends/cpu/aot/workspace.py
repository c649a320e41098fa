"""The one block of memory that a C program gives to a model's runs:

    the state | the next state | the arena

All entry points share it. A run writes the next state, which is copied over the state only if the run succeeds.
"""

from collections.abc import Callable, Mapping, Sequence

from ulna.backends.cpu.aot.entry_points import EntryPoint
from ulna.backends.cpu.aot.module import ObjectModule, copy_bytes, element
from ulna.backends.cpu.aot.storage import Blob
from ulna.backends.cpu.plan import CompiledPlan
from ulna.jit.language import Function
from ulna.jit.values import I64, Pointer, Vec
from ulna.memory import aligned
from ulna.native.steps import Base

_NEVER_PAUSE = 2**63 - 1


class Workspace:
    def __init__(self, entry_points: Sequence[EntryPoint], plans: Sequence[CompiledPlan]) -> None:
        first_values = {key: array for entry_point in entry_points for key, array in entry_point.state.items()}
        blob = Blob()
        self.state_offsets = {key: blob.append(array) for key, array in first_values.items()}
        self.first_state = bytes(blob.contents)
        self.size = 2 * len(self.first_state) + aligned(max(1, *(plan.arena_bytes for plan in plans)))

    def emit_reset(self, module: ObjectModule, function: Function, workspace: Pointer) -> None:
        copy_bytes(function, workspace, function.symbol(module.literal(self.first_state)), len(self.first_state))

    def emit_run(
        self,
        function: Function,
        entry_point: EntryPoint,
        arguments: Sequence[Pointer],
        constants: Mapping[int, Pointer],
        execute: Callable[[Pointer, Pointer, Vec], Vec],
    ) -> Vec:
        """One run, whose result is its status.

        `arguments` are the arrays of inputs and of outputs, and the workspace. `constants` are addresses by their
        bases. `execute` calls an executor with the bases, the cursor and the budget.
        """
        inputs, outputs, workspace = arguments
        state_bytes, offsets = len(self.first_state), [self.state_offsets[key] for key in entry_point.state]
        state = [workspace + offset for offset in offsets]
        next_state = [workspace + (state_bytes + offset) for offset in offsets]
        tensors = [
            *(element(function, inputs, i).load_pointer() for i in range(len(entry_point.input_names))),
            *state,
            *(element(function, outputs, i).load_pointer() for i in range(len(entry_point.output_names))),
            *next_state,
        ]
        addresses = {**constants, Base.ARENA: workspace + 2 * state_bytes}
        addresses |= dict(enumerate(tensors, start=Base.FIRST_TENSOR))
        pointer_bytes = function.target.index.itemsize
        bases, cursor = function.stack((max(addresses) + 1) * pointer_bytes), function.stack(pointer_bytes)
        for base, address in addresses.items():
            element(function, bases, base).store(address)
        cursor.store(function.index(0))
        status = execute(bases, cursor, function.constant(_NEVER_PAUSE, I64))
        with function.when(status.equals(0)):
            for old, new, array in zip(state, next_state, entry_point.state.values(), strict=True):
                copy_bytes(function, old, new, array.nbytes)
        return status
