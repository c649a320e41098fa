"""The options of a session and of a run. docs/reference/drop-ins.md says what becomes of each."""

from __future__ import annotations

import enum
import os
from dataclasses import dataclass, field
from typing import Any, NoReturn

from ulna.dropin.onnxruntime import errors
from ulna.dropin.onnxruntime.values import OrtValue


class GraphOptimizationLevel(enum.IntEnum):
    ORT_DISABLE_ALL, ORT_ENABLE_BASIC, ORT_ENABLE_EXTENDED, ORT_ENABLE_LAYOUT, ORT_ENABLE_ALL = 0, 1, 2, 3, 99


class ExecutionMode(enum.IntEnum):
    ORT_SEQUENTIAL, ORT_PARALLEL = range(2)


class ExecutionOrder(enum.IntEnum):
    DEFAULT, PRIORITY_BASED, MEMORY_EFFICIENT = range(3)


_REFUSED_ENTRIES = {
    "session.disable_cpu_ep_fallback": "the CPU is the only provider",
    "ep.context_enable": "compiled code is cached in a folder, which ULNA_CACHE_DIR names",
}
"""Configuration entries that can't be switched on. Most others tune parts of ONNX Runtime that Ulna doesn't have."""


def _refuse(option: str, reason: str) -> NoReturn:
    raise errors.NotImplemented(f"{option} is not supported: {reason}")


def _entry(entries: dict[str, str], key: str) -> str:
    if key not in entries:
        raise errors.NoSuchEntry(f"there is no configuration entry {key!r}")
    return entries[key]


@dataclass(slots=True, eq=False)
class SessionOptions:
    intra_op_num_threads: int = 0
    enable_profiling: bool = False
    profile_file_prefix: str = "onnxruntime_profile_"
    optimized_model_filepath: str | os.PathLike[str] = ""

    # None of these changes an answer, and Ulna makes each choice itself.
    graph_optimization_level: GraphOptimizationLevel = GraphOptimizationLevel.ORT_ENABLE_ALL
    execution_mode: ExecutionMode = ExecutionMode.ORT_SEQUENTIAL
    execution_order: ExecutionOrder = ExecutionOrder.DEFAULT
    inter_op_num_threads: int = 0
    use_per_session_threads: bool = True
    use_deterministic_compute: bool = False
    enable_cpu_mem_arena: bool = True
    enable_mem_pattern: bool = True
    enable_mem_reuse: bool = True
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""

    _entries: dict[str, str] = field(default_factory=dict, init=False)
    _extents: dict[str | None, int] = field(default_factory=dict, init=False)
    _initializers: dict[str, OrtValue] = field(default_factory=dict, init=False)

    def add_session_config_entry(self, key: str, value: str) -> None:
        if key in _REFUSED_ENTRIES and value != "0":
            _refuse(key, _REFUSED_ENTRIES[key])
        self._entries[key] = value

    def get_session_config_entry(self, key: str) -> str:
        return _entry(self._entries, key)

    def add_free_dimension_override_by_name(self, name: str, value: int) -> None:
        self._extents[name] = value

    def add_free_dimension_override_by_denotation(self, denotation: str, value: int) -> None:
        """The extent stays free, so it takes this value as it does any other."""

    def add_initializer(self, name: str, value: OrtValue) -> None:
        self._initializers[name] = value

    def add_external_initializers(self, *arguments: object) -> None:
        _refuse("external data in memory", "put it in files beside the model, or use add_initializer")

    add_external_initializers_from_files_in_memory = add_external_initializers

    def register_custom_ops_library(self, path: str) -> None:
        _refuse("a library of custom operators", "write them in Python, for ulna.load(custom_ops=)")

    def has_providers(self) -> bool:
        return False

    def _load_keywords(self) -> dict[str, Any]:
        if self.optimized_model_filepath:
            _refuse("optimized_model_filepath", "Ulna writes no ONNX files; its compiled code is cached anyway")
        return {"threads": self.intra_op_num_threads if self.intra_op_num_threads > 0 else None}


@dataclass(slots=True, eq=False)
class RunOptions:
    terminate: bool = False
    only_execute_path_to_fetches: bool = False
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    _entries: dict[str, str] = field(default_factory=dict, init=False)

    def add_run_config_entry(self, key: str, value: str) -> None:
        self._entries[key] = value

    def get_run_config_entry(self, key: str) -> str:
        return _entry(self._entries, key)

    def add_active_adapter(self, adapter: object) -> None:
        _refuse("a LoRA adapter", "feed its weights as inputs")
