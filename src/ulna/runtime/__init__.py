"""Loading and running models: plans, partitioning, contexts, queues and profiles."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ulna.runtime.loading import load
    from ulna.runtime.model import Context, Model
    from ulna.runtime.model_graph import ModelGraph
    from ulna.runtime.partition import LayerPlacement
    from ulna.runtime.result import Result
    from ulna.runtime.signature import Binding, Signature

__all__ = ["Binding", "Context", "LayerPlacement", "Model", "ModelGraph", "Result", "Signature", "load"]

_MODULES = {
    "Binding": "signature",
    "Context": "model",
    "LayerPlacement": "partition",
    "Model": "model",
    "ModelGraph": "model_graph",
    "Result": "result",
    "Signature": "signature",
    "load": "loading",
}


def __getattr__(name: str) -> Any:
    """Names are imported on first use, so that `open_library` can have a few modules without the planner."""
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
