"""What each option of ExecuteNetwork and of Arm NN's TFLite delegate becomes. None is passed over in silence."""

import re
from collections.abc import Mapping
from typing import Any

from ulna.errors import OptionError

_NO_STREAMING = "there is no stream to an external profiler; `ulna profile --trace` writes a timeline"
_NO_DETAILS = "`ulna inspect --json` describes the layers"

REFUSED = {
    "compare-with-tflite": "Ulna never calls another engine; compare with CpuRef, or with files",
    "parse-unsupported": "a stand-in layer can't run; supply the operator with ulna.load(custom_ops=)",
    "MLGOTuningFilePath": "MLGO files tune the Compute Library's kernels, which Ulna doesn't use",
    "gpu-mlgo-tuning-file": "MLGO files tune the Compute Library's kernels, which Ulna doesn't use",
    **dict.fromkeys(
        ["output-network-details", "output-network-details-only", "internal-profiling-detail"], _NO_DETAILS
    ),
    **dict.fromkeys(
        ["enable-internal-profiling", "gpu-enable-profiling", "gpu-kernel-profiling-enabled"],
        "use `ulna profile`, or Model.profile",
    ),
    **dict.fromkeys(
        [
            "enable-external-profiling",
            "timeline-profiling",
            "file-only-external-profiling",
            "outgoing-capture-file",
            "incoming-capture-file",
            "counter-capture-period",
            "file-format",
            "profiling-file-format",
        ],
        _NO_STREAMING,
    ),
}

ALWAYS_SO = {
    "enable-fast-math": "the fastest kernels that keep float32's accuracy are always used",
    "infer-output-shape": "shapes are always inferred",
    "allow-expanded-dims": "shapes are always inferred",
    "import-inputs-if-aligned": "inputs are always used where they lie",
    "memory-import": "inputs are always used where they lie",
    "save-cached-network": "compiled code is always cached",
    "cached-network-filepath": "compiled code is always cached, in the folder that ULNA_CACHE_DIR names",
    "model-format": "the format is always told from the file",
    "input-type": "types always come from the model",
    "output-type": "types always come from the model",
    "logging-severity": "messages go to the Python logger named ulna",
}
"""Options that ask for what Ulna does anyway."""

_PRECISIONS = {"reduce-fp32-to-fp16": "fp16", "reduce-fp32-to-bf16": "bf16"}
_TRANSLATED = {
    "backends",
    "number-of-threads",
    "dynamic-backends-path",
    "gpu-tuning-level",
    "gpu-tuning-file",
    *_PRECISIONS,
}


def is_set(value: object) -> bool:
    """Whether an option of any kind has been given something other than its default."""
    return str(value).lower() not in ("", "0", "false", "none")


def is_on(name: str, value: object) -> bool:
    """The state of a switch. A word such as "no" or "off" must not turn it on."""
    if is_set(value) and str(value).lower() not in ("1", "true"):
        raise OptionError(f"{name} must be true, false, 1 or 0, not {value!r}")
    return is_set(value)


def _whole(name: str, value: object) -> int:
    if not str(value).isdecimal():
        raise OptionError(f"{name} must be a whole number, not {value!r}")
    return int(str(value))


def load_keywords(options: Mapping[str, object]) -> dict[str, Any]:
    """Keywords for `ulna.load`, from options named as the delegate names them."""
    given = {name: value for name, value in options.items() if is_set(value)}
    for name in options:
        if name in REFUSED and name in given:
            raise OptionError(f"the option {name} is not supported: {REFUSED[name]}")
        if name not in REFUSED and name not in ALWAYS_SO and name not in _TRANSLATED:
            raise OptionError(f"Arm NN has no option named {name!r}")
    precisions = [precision for name, precision in _PRECISIONS.items() if is_on(name, options.get(name))]
    if len(precisions) > 1:
        raise OptionError("float32 can't be reduced to both fp16 and bf16; choose one")
    keywords: dict[str, Any] = {"precision": precisions[0] if precisions else "fp32"}
    if "backends" in given:
        keywords["backends"] = re.findall(r"[^,\s]+", str(given["backends"]))
    if "number-of-threads" in given:
        keywords["threads"] = _whole("number-of-threads", given["number-of-threads"])
    if "dynamic-backends-path" in given:
        keywords["backend_paths"] = [given["dynamic-backends-path"]]
    tuning: dict[str, object] = {}
    if "gpu-tuning-level" in given:
        tuning["tuning_level"] = _whole("gpu-tuning-level", given["gpu-tuning-level"])
    if "gpu-tuning-file" in given:
        tuning["tuning_file"] = given["gpu-tuning-file"]
    if tuning:
        if "GpuAcc" not in keywords.get("backends", ()):
            raise OptionError("tuning is for GpuAcc, which is not among the backends")
        keywords["backend_options"] = {"GpuAcc": tuning}
    return keywords
