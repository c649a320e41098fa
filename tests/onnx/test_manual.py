"""The table of operators in docs/reference/onnx.md. To rewrite it: `python -m tests.onnx.test_manual`."""

from onnx import defs
from onnxruntime.capi._pybind_state import get_all_opkernel_def

from tests.support.manual import GeneratedTable
from ulna.formats.onnx import standard
from ulna.formats.onnx.operators.registry import NEWEST_OPSET, OPERATORS

TITLES = {"legacy": "Experimental before opset 10", "qlinear": "On integers", "windows": "Convolution and pooling"}


def rows():
    families = {"Movement": ["Constant"]}
    for name, meanings in sorted(OPERATORS.items()):
        meaning = max(meanings, key=lambda meaning: meaning.until)
        module = getattr(meaning.definition, "func", meaning.definition).__module__.rpartition(".")[2]
        domain, _, short = name.rpartition(".")
        families.setdefault(f"`{domain}`" if domain else TITLES.get(module, module.capitalize()), []).append(short)
    families = dict(sorted(families.items()))
    current = {
        schema.name for schema in defs.get_all_schemas() if not schema.domain and schema.since_version <= NEWEST_OPSET
    }
    others = sorted(current - {"Constant", *OPERATORS})
    families["Expanded from ONNX's function"] = [name for name in others if standard.definition(name, "", NEWEST_OPSET)]
    families["**Refused**"] = [name for name in others if not standard.definition(name, "", NEWEST_OPSET)]
    on_onnx_runtime = {(kernel.domain, kernel.op_name) for kernel in get_all_opkernel_def()}
    for domain in ("ai.onnx.ml", "com.microsoft", "com.microsoft.nchwc"):
        theirs = [name for own, name in on_onnx_runtime if own == domain]
        families[f"**Refused** in `{domain}`"] = [name for name in theirs if f"{domain}.{name}" not in OPERATORS]
    return [(title, ", ".join(sorted(names))) for title, names in families.items()]


TABLE = GeneratedTable("reference/onnx.md", ["Family", "Operators"], rows)


def test_the_table_is_current(newest_onnx):
    TABLE.check()


if __name__ == "__main__":
    TABLE.rewrite()
