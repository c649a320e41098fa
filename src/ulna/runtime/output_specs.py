"""What users are told of an entry point's outputs: first what the file declares, and then what a plan has found."""

from collections.abc import Sequence
from dataclasses import replace

from ulna.errors import OptionError
from ulna.extents import example
from ulna.ir import TensorSpec, Value, fits


def _with_free_extents(spec: TensorSpec) -> TensorSpec:
    return replace(spec, shape=(None,) * len(spec.shape))


class OutputSpecs:
    def __init__(self, declared: Sequence[TensorSpec], kept: Sequence[str], inputs_are_as_declared: bool) -> None:
        """The `kept` tensors come after the outputs. Other input shapes than the file's void its outputs' extents."""
        self._declared = tuple(declared if inputs_are_as_declared else map(_with_free_extents, declared))
        self._specs = None if kept else self._declared
        self.names = (*(spec.name for spec in declared), *kept)

    @property
    def known(self) -> tuple[TensorSpec, ...]:
        if self._specs is None:
            raise OptionError("the types of kept tensors are not known yet; run the model, or load it with shapes=")
        return self._specs

    def learn(self, results: Sequence[Value], serves_every_run: bool) -> None:
        """A plan knows better than the file, which may store no shape, or a stale one."""
        found = [TensorSpec.of(name, Value(example(y.type))) for name, y in zip(self.names, results, strict=False)]
        self._specs = tuple(found if serves_every_run else map(self._for_any_run, range(len(found)), found))

    def _for_any_run(self, place: int, found: TensorSpec) -> TensorSpec:
        """The file says which extents are fixed, unless one run's shape has shown it to be wrong."""
        declared = self._declared[place] if place < len(self._declared) else None
        if declared and declared.has_rank and fits(found.shape, declared.shape):
            return replace(declared, dtype=found.dtype, has_type=True)
        return _with_free_extents(found)
