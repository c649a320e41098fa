"""A library's code and constants for each of its targets.

Every target packs weights in its own way, so a library for several, a *fleet*, would hold them several times. It
stores each matrix once instead, plainly, and packs it for the chosen target when a workspace is first prepared.
What all targets have in common is read straight from the file, as is everything in a library for one target.

Each target is one object, which exports one `Variant` and is entered only once its `supported` has said yes.
"""

import hashlib
from collections import defaultdict
from collections.abc import Callable, Sequence
from enum import IntEnum

import numpy as np

from ulna.backends.contract import Options
from ulna.backends.cpu.aot.entry_points import EntryPoint
from ulna.backends.cpu.aot.module import ObjectModule, Word
from ulna.backends.cpu.aot.recipes import PackedMatrix, PairedMatrix, Recipe, RegularTable
from ulna.backends.cpu.aot.storage import Blob
from ulna.backends.cpu.matmul.packing import PackedLayout
from ulna.backends.cpu.plan import CompiledPlan
from ulna.ir import INT32, Array
from ulna.jit.targets import Target
from ulna.memory import aligned
from ulna.native.features import SupportCheck
from ulna.native.governor import GOVERNED_NANOSECONDS


class Variant(IntEnum):
    """The words that describe one target. A `PlanWord` group for each entry point follows."""

    NAME = 0
    SUPPORTED = 1
    """`int supported(void)`"""
    UNPACK = 2
    """`void unpack(stored, unpacked)`"""
    FIRST_PLAN = 3


class PlanWord(IntEnum):
    TABLE = 0
    KERNELS = 1
    THREADING = 2


class Threading(IntEnum):
    NEVER = 0
    IF_FASTER = 1
    ALWAYS = 2

    @classmethod
    def of(cls, plan: CompiledPlan) -> "Threading":
        if plan.threads == 1:
            return cls.NEVER
        return cls.IF_FASTER if plan.cost < GOVERNED_NANOSECONDS else cls.ALWAYS


def _digest(array: Array) -> bytes:
    return hashlib.sha256(array.tobytes()).digest()


def _gives(recipe: Recipe, array: Array) -> bool:
    return recipe.result().tobytes() == array.tobytes()


class Fleet:
    def __init__(self, entry_points: Sequence[EntryPoint], targets: Sequence[Target], options: Options) -> None:
        self._entry_points = entry_points
        self._matrices: dict[bytes, PackedMatrix | PairedMatrix] = {}
        """By the digest of the packed weights."""
        self._is_fleet = len(targets) > 1
        on_packed = self._note_packing if self._is_fleet else None
        self._plans = [[each.plan(target, options, on_packed=on_packed) for each in entry_points] for target in targets]
        self._layouts = defaultdict(set)
        """For each plain matrix, the ways in which it is packed."""
        for packed, recipe in self._matrices.items():
            self._layouts[_digest(recipe.matrix)].add(packed)

        self.plans = [plan for plans in self._plans for plan in plans]
        self.stored = Blob()
        self.table_bytes = self.unpacked_bytes = 0
        self.symbols = [f"variant.{number}" for number in range(len(targets))]
        self.objects = [self._compile(*each) for each in zip(self.symbols, targets, self._plans, strict=True)]

    def _note_packing(self, packed: Array, matrix: Callable[[], Array], layout: PackedLayout) -> None:
        if (digest := _digest(packed)) not in self._matrices and packed.size:
            plain = PackedMatrix.of(matrix(), layout)
            is_paired = packed.ndim == 1  # its blocks differ in length
            recipe = PairedMatrix.of(plain, packed) if is_paired else plain
            if _gives(recipe, packed):
                self._matrices[digest] = recipe

    def _recipe(self, array: Array) -> Recipe | None:
        """`None` if the constant is best stored as it is."""
        if not self._is_fleet:
            return None
        if matrix := self._matrices.get(_digest(array)):
            return matrix if len(self._layouts[_digest(matrix.matrix)]) > 1 else None
        if array.dtype == INT32 and array.ndim > 1 and array.size:
            table = RegularTable.of(array)
            is_smaller = sum(aligned(part.nbytes) for part in table.arrays) < array.nbytes // 2
            return table if is_smaller and _gives(table, array) else None
        return None

    def _compile(self, symbol: str, target: Target, plans: Sequence[CompiledPlan]) -> bytes:
        module = ObjectModule(target)
        unpack = module.private_function("variant.unpack")
        stored, unpacked = unpack.pointers(2)

        places: dict[bytes, tuple[bool, int]] = {}  # whether each constant is unpacked, and its offset
        unpacked_bytes = 0
        for array in (array for plan in plans for array in plan.constants):
            if (digest := _digest(array)) in places:
                continue
            if recipe := self._recipe(array):
                arrays = [stored + self.stored.locate(part) for part in recipe.arrays]
                numbers = map(unpack.index, recipe.numbers)
                unpack.run(module.routine(recipe.routine), [unpacked + unpacked_bytes, *arrays, *numbers])
                places[digest] = True, unpacked_bytes
                unpacked_bytes += aligned(array.nbytes)
            else:
                places[digest] = False, self.stored.locate(array)
        unpack.leave()
        self.unpacked_bytes = max(self.unpacked_bytes, unpacked_bytes)

        words: list[Word] = [module.string(target.name), module.routine(SupportCheck()), unpack.name]
        tables = set()
        for entry_point, plan in zip(self._entry_points, plans, strict=True):
            table = _step_table(plan, [places[_digest(array)] for array in plan.constants], entry_point.unpacked_base)
            kernels = module.words([module.routine(kernel) for kernel in plan.kernels])
            words += module.literal(table), kernels, int(Threading.of(plan))
            tables.add(table)
        self.table_bytes += sum(map(len, tables))
        module.words(words, exported_as=symbol)
        return module.compiled()


def _step_table(plan: CompiledPlan, places: Sequence[tuple[bool, int]], unpacked_base: int) -> bytes:
    table = plan.table([offset for _, offset in places])
    is_unpacked = np.array([is_unpacked for is_unpacked, _ in places], bool)
    offset_words, constants = plan.relocations
    table[offset_words[is_unpacked[constants]] - 1] = unpacked_base  # an address is a base and then an offset
    return table.tobytes()
