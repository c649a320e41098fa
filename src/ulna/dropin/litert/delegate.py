"""Arm NN's delegate, which here is only its options."""

import os
from collections.abc import Mapping
from pathlib import Path

from ulna.backends import registry
from ulna.dropin.armnn_options import is_on, load_keywords
from ulna.dropin.debugging import print_tensor
from ulna.dropin.litert.errors import InterpreterValueError
from ulna.errors import Error

_SEVERITIES = ("trace", "debug", "info", "warning", "error", "fatal")


class Delegate:
    """No library is opened."""

    def __init__(self, library: str | os.PathLike[str], options: Mapping[str, object] | None = None) -> None:
        if "armnn" not in Path(library).name.lower():
            raise InterpreterValueError(f"{library} is not Arm NN's delegate, the only one that Ulna stands in for")
        own = dict(options or {})
        if str(severity := own.get("logging-severity", "info")).lower() not in _SEVERITIES:
            raise InterpreterValueError(f"logging-severity must be one of {_SEVERITIES}, not {severity!r}")
        self.drawing = str(own.pop("serialize-to-dot", ""))
        """Where to write the graph, if anywhere."""

        def take_switch(name: str) -> bool:
            return is_on(name, own.pop(name, False))

        try:
            fallback = [] if take_switch("disable-tflite-runtime-fallback") else ["CpuRef"]
            debug = print_tensor if take_switch("debug-data") else None
            keywords = load_keywords({"backends": "CpuAcc", **own})
        except Error as error:
            raise InterpreterValueError(str(error)) from None
        backends = keywords.get("backends", [])
        if "backend_paths" not in keywords:  # Arm NN passes over those that it lacks, such as an NPU's
            backends = list(filter(registry.is_known, backends)) or backends
        self.keywords = keywords | {"backends": [*backends, *fallback], "debug": debug}

    def __del__(self) -> None:
        """Programs call this to have the tuning file written. Ulna writes it as soon as it has tuned."""


def load_delegate(library: str | os.PathLike[str], options: Mapping[str, object] | None = None) -> Delegate:
    return Delegate(library, options)
