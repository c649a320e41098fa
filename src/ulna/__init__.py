"""Ulna: a neural-network inference engine that writes vector machine code for each model."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from ulna.errors import Error, InputError, ModelError, OptionError, RunError, UnsupportedError

if TYPE_CHECKING:
    from ulna.ir import Quantization, TensorSpec
    from ulna.library import open_library
    from ulna.network import Network
    from ulna.runtime import Context, Model, Result, Signature, load

__all__ = [
    "Context",
    "Error",
    "InputError",
    "Model",
    "ModelError",
    "Network",
    "OptionError",
    "Quantization",
    "Result",
    "RunError",
    "Signature",
    "TensorSpec",
    "UnsupportedError",
    "load",
    "open_library",
]

_HOMES = {"Network": "ulna.network", "Quantization": "ulna.ir", "TensorSpec": "ulna.ir", "open_library": "ulna.library"}
_PUBLIC_PACKAGES = ("dropin", "tools")


def __getattr__(name: str) -> Any:
    """Names are imported on first use, so that `import ulna` doesn't wait for NumPy."""
    if name in _PUBLIC_PACKAGES:
        return import_module(f"ulna.{name}")
    if name not in __all__:
        raise AttributeError(f"module 'ulna' has no attribute {name!r}")
    globals()[name] = found = getattr(import_module(_HOMES.get(name, "ulna.runtime")), name)
    return found


def __dir__() -> list[str]:
    return __all__
