"""A loaded model, and contexts that share its code and weights."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
from typing import Any, Self
from weakref import WeakSet

from ulna import checks
from ulna.backends.contract import Options
from ulna.errors import Error
from ulna.frontend import ImportedModel, Key
from ulna.ir import UNKNOWN, Array, Shape
from ulna.runtime.planner import Planner
from ulna.runtime.result import Signatures
from ulna.runtime.signature import DebugCallback, Signature
from ulna.runtime.workspace import Workspace


class Context(Signature):
    """A model's main entry point and its signatures, over one state."""

    def __init__(
        self, main: Planner, others: Mapping[str, Planner], debug: DebugCallback | None, own_memory: bool = True
    ) -> None:
        first = {key: array for planner in (main, *others.values()) for key, array in planner.first_state.items()}
        workspace = Workspace(first, own_memory, main.engine.options.threads)
        super().__init__(main, workspace, debug)
        self.signatures: Mapping[str, Signature] = MappingProxyType(
            Signatures({name: Signature(planner, workspace, debug) for name, planner in others.items()})
        )

    def output_shapes(self, input_shapes: Sequence[Shape]) -> list[tuple[int | None, ...]]:
        """What inputs of these shapes give, from the plan that their runs will use. `None` depends on data."""
        self._check_open()
        plan, values = self._state.next_stage(input_shapes)
        if plan.graph_break:
            return [(None,) * len(spec.shape) for spec in self.outputs]
        shapes = plan.result_shapes(values)[: len(self.outputs)]
        return [tuple(None if n == UNKNOWN else n for n in shape) for shape in shapes]

    def variable(self, key: Key) -> Array:
        """The array that the next run reads for a key of `imported.main.state`. Writing into it changes the state."""
        array = self._workspace.read(key).copy()  # the old one may be the first value, which `reset` needs
        self._workspace.write(key, array)
        return array

    def reset(self) -> None:
        """Return the state to its first values."""
        self._workspace.reset()

    def close(self) -> None:
        """Finish the submitted runs, and release the working memory."""
        self._workspace.close()
        for signature in (self, *self.signatures.values()):
            signature._release()

    def __reduce__(self) -> tuple[Any, ...]:
        raise Error("a context can't be pickled; pickle its model, which takes its own state along")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class Model(Context):
    """What `ulna.load` returns."""

    def __init__(
        self,
        imported: ImportedModel,
        main: Planner,
        others: Mapping[str, Planner],
        debug: DebugCallback | None,
        reload: Callable[[], Model],
    ) -> None:
        super().__init__(main, others, debug, own_memory=False)
        self.format, self.metadata = imported.format, imported.metadata
        self._imported: ImportedModel | None = imported
        self._others = others
        self._reload: Callable[[], Model] | None = reload
        self._contexts: WeakSet[Context] = WeakSet()

    @property
    def imported(self) -> ImportedModel:
        """The layers as the file describes them."""
        self._planner.engine.check_open()
        assert self._imported
        return self._imported

    @property
    def devices(self) -> dict[str, str]:
        """What each backend runs on, or why it is unavailable."""
        backends = self._planner.engine.backends
        return {name: backend if isinstance(backend, str) else backend.device for name, backend in backends.items()}

    @property
    def options(self) -> Options:
        """The choices of `load` that reach the backends."""
        return self._planner.engine.options

    @property
    def threads(self) -> int:
        """How many threads one run may use."""
        return self.options.threads

    def context(self) -> Context:
        """The same code and weights, with fresh state and working memory of its own."""
        self._planner.engine.check_open()
        context = Context(self._planner, self._others, self._debug)
        self._contexts.add(context)
        return context

    def close(self) -> None:
        """Release threads, code and memory, those of the contexts included."""
        for context in list(self._contexts):
            context.close()
        super().close()
        self._imported = self._reload = None
        engine = self._planner.engine
        with engine.planning.held:
            for planner in (self._planner, *self._others.values()):
                planner.close()
            engine.close()

    def __reduce__(self) -> tuple[Any, ...]:
        self._planner.engine.check_open()
        return self._reload, (), {"state": self._workspace.saved()}

    def __setstate__(self, saved: Mapping[str, Any]) -> None:
        self._workspace.state = saved["state"]


def loaded(model: Model) -> Model:
    """`model`, once it is known to be one, and not its path or the like."""
    return checks.instance(model, Model, "model", "what ulna.load returns")
