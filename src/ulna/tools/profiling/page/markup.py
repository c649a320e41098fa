"""HTML in which every string is text unless it was made here."""

from collections.abc import Iterable
from html import escape


class Markup(str):
    """A string that is already HTML."""

    __slots__ = ()


def tag(name: str, /, *children: str | Iterable[str], **attributes: str | float) -> Markup:
    """`class_="a"` writes `class="a"`, and `text_anchor` writes `text-anchor`."""
    flat = (item for child in children for item in ([child] if isinstance(child, str) else child))
    inside = "".join(item if isinstance(item, Markup) else escape(item) for item in flat)
    values = {
        key: f"{value:.2f}" if isinstance(value, float) else escape(str(value)) for key, value in attributes.items()
    }
    settings = "".join(f' {key.rstrip("_").replace("_", "-")}="{value}"' for key, value in values.items())
    return Markup(f"<{name}{settings}>{inside}</{name}>")
