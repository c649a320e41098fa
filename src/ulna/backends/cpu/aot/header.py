"""The C header that goes with an object."""

import string
from collections.abc import Iterator, Sequence

from ulna.backends.cpu.aot.entry_points import EntryPoint
from ulna.codegen.formulas import Fault
from ulna.descriptor import NO_SUCH_SIGNATURE
from ulna.ir import DType, Value
from ulna.jit.targets import Target

_PLAIN = f"{string.ascii_letters}{string.digits}_:./- ".encode()

_TEMPLATE = """\
/* Written by `ulna compile` for target {target} ({triple}). Link with the object of the same name, and libm. */
#ifndef {NAME}_ULNA_H
#define {NAME}_ULNA_H

#include <stdint.h>

#ifdef __cplusplus
extern "C" {{
#endif

/* Tensors are dense and row-major. A quantized element q stands for SCALE * (q - ZERO_POINT). */
{tensors}

/* Each run that is under way needs a workspace of its own. One aligned to 64 bytes is fastest. */
#define {NAME}_WORKSPACE_BYTES {workspace_bytes}

/* What a run returns, other than 0 for success. A run that fails leaves the state as it was. */
{faults}

/* Whether this CPU has the instructions that the object uses. */
int {name}_supported(void);

/* Prepares a workspace, and resets the model's state if it has any. */
void {name}_init(void *workspace);

/* Outputs must not overlap inputs or each other. */
int {name}_run(const void *const *inputs, void *const *outputs, void *workspace);

/* Calls task(job, i) once for each i from 0 to count - 1, on any threads, and returns when all have returned. */
typedef void (*{name}_parallel_for)(void *pool, void (*task)(void *job, int i), void *job, int count);

/* As {name}_run, with the larger layers divided into tasks. `pool` is passed on to `parallel_for`. */
int {name}_run_parallel(const void *const *inputs, void *const *outputs, void *workspace,
    {name}_parallel_for parallel_for, void *pool);
{signatures}
#ifdef __cplusplus
}}
#endif

#endif
"""

_SIGNATURES_TEMPLATE = """
/* The model's signatures, which share its state. Number 0 is the main entry point, which is described above. */
#define {NAME}_SIGNATURE_COUNT {count}
#define {NAME}_ERROR_SIGNATURE {no_such_signature}

{tensors}

/* As {name}_run_parallel, for the signature of that number. `parallel_for` may be null. */
int {name}_run_signature(int signature, const void *const *inputs, void *const *outputs, void *workspace,
    {name}_parallel_for parallel_for, void *pool);
"""


def _string(text: str) -> str:
    """A C string literal in which nothing can end a comment, start a trigraph or escape."""
    characters = (chr(byte) if byte in _PLAIN else f"\\{byte:03o}" for byte in text.encode(errors="replace"))
    return f'"{"".join(characters)}"'


def _c_type(dtype: DType) -> str:
    """Booleans are bytes, and 16-bit floats are their bits."""
    special = {
        "float32": "float",
        "float64": "double",
        "bool": "uint8_t",
        "float16": "uint16_t",
        "bfloat16": "uint16_t",
    }
    return special.get(dtype.name, f"{dtype.name}_t")


def _list(numbers: Sequence[object]) -> str:
    return "{" + ", ".join(map(str, numbers)) + "}"


def _facts(name: str, value: Value) -> Iterator[tuple[str, object]]:
    yield from [("NAME", _string(name)), ("TYPE", _c_type(value.dtype)), ("DTYPE", _string(value.dtype.name))]
    yield from [("RANK", value.rank), ("SHAPE", _list(value.shape or [1]))]
    yield from [("ELEMENTS", value.type.size), ("BYTES", value.type.nbytes)]
    if quantization := value.quantization:
        scales = [f"{scale:.8e}f" for scale in quantization.scales]
        if quantization.axis is None:
            yield from [("SCALE", scales[0]), ("ZERO_POINT", f"({quantization.zero_point})")]
        else:
            zero_points = _list(quantization.zero_points.tolist())
            yield from [("QUANTIZED_AXIS", quantization.axis), ("SCALES", _list(scales)), ("ZERO_POINTS", zero_points)]


def _tensor_macros(prefix: str, entry_point: EntryPoint) -> str:
    inputs, outputs = entry_point.inputs, entry_point.outputs
    blocks = [f"#define {prefix}_INPUT_COUNT {len(inputs)}\n#define {prefix}_OUTPUT_COUNT {len(outputs)}"]
    for side, tensors in (("INPUT", inputs), ("OUTPUT", outputs)):
        for position, tensor in enumerate(tensors):
            blocks.append("\n".join(f"#define {prefix}_{side}{position}_{key} {fact}" for key, fact in _facts(*tensor)))
    return "\n\n".join(blocks)


def _signatures(name: str, entry_points: Sequence[EntryPoint]) -> str:
    blocks = []
    for number, entry_point in enumerate(entry_points[1:], start=1):
        prefix = f"{name.upper()}_SIGNATURE{number}"
        blocks.append(f"#define {prefix}_NAME {_string(entry_point.name)}\n{_tensor_macros(prefix, entry_point)}")
    return _SIGNATURES_TEMPLATE.format(
        name=name,
        NAME=name.upper(),
        count=len(entry_points),
        no_such_signature=NO_SUCH_SIGNATURE,
        tensors="\n\n".join(blocks),
    )


def header(name: str, target: Target, workspace_bytes: int, entry_points: Sequence[EntryPoint]) -> str:
    prefix = name.upper()
    return _TEMPLATE.format(
        name=name,
        NAME=prefix,
        target=target.name,
        triple=target.triple,
        tensors=_tensor_macros(prefix, entry_points[0]),
        workspace_bytes=workspace_bytes,
        faults="\n".join(f"#define {prefix}_ERROR_{fault.name} {fault.value}" for fault in Fault),
        signatures=_signatures(name, entry_points) if len(entry_points) > 1 else "",
    )
