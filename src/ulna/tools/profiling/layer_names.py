"""Layers' names, short enough for a table."""

from collections import Counter
from collections.abc import Iterable

_WIDEST_IN_A_TABLE = 48


def cut_at_start(text: str, width: int) -> str:
    return text if len(text) <= width else "…" + text[1 - width :]


def _forms(name: str, width: int) -> list[str]:
    """Ways to shorten a name, best first: its end, then its end without the last scope, and so on."""
    scopes = (name.partition(";")[0] or name).split("/")  # TFLite joins the names of fused operators with ";"
    earlier = ("/".join(scopes[:count]) + "/…" for count in range(len(scopes) - 1, 0, -1))
    return [cut_at_start(text, width) for text in ("/".join(scopes), *earlier)]


def short_names(names: Iterable[str], width: int = _WIDEST_IN_A_TABLE) -> dict[str, str]:
    """Exporters' names are paths that start alike, so a long one loses its start.

    Names that also end alike, as in `…/batch_norm/FusedBatchNormV3`, lose scopes from the end until they differ.
    """
    forms = {name: _forms(name, width) for name in names}
    uses = Counter(form for own in forms.values() for form in set(own))
    return {name: next((form for form in own if uses[form] == 1), own[0]) for name, own in forms.items()}
