"""The table of operators in docs/reference/tflite.md. To rewrite it: `python -m tests.tflite.test_manual`."""

from tests.support.manual import GeneratedTable
from ulna.formats.tflite import schema
from ulna.formats.tflite.operators import BUILTIN, CUSTOM, FAMILIES
from ulna.formats.tflite.subgraph import STRUCTURAL


def rows():
    cells = {}
    for family in FAMILIES:
        by_note = {"": []}
        for name, operator in sorted((BUILTIN | CUSTOM).items()):
            if operator.function.__module__ == family.__name__:
                by_note.setdefault(operator.note, []).append(name)
        groups = [_listed(names) + (f" ({note})" if note else "") for note, names in by_note.items() if names]
        cells[(family.__doc__ or "").partition(".")[0]] = "<br>".join(groups)
    cells["Subgraphs and variables"] = _listed(sorted(STRUCTURAL))
    markers = {"CUSTOM", "DELEGATE", "PLACEHOLDER_FOR_GREATER_OP_CODES"}
    lacking = set(schema.BUILTIN_OPERATORS.values()) - {*BUILTIN, *STRUCTURAL, *markers}
    cells["**Refused**"] = (
        _listed(sorted(n for n in lacking if not n.startswith("STABLEHLO"))) + ", other `STABLEHLO_*`"
    )
    return cells.items()


def _listed(names):
    return ", ".join(f"`{name}`" for name in names)


TABLE = GeneratedTable("reference/tflite.md", ["Family", "Operators"], rows)


def test_the_table_is_current():
    TABLE.check()


if __name__ == "__main__":
    TABLE.rewrite()
