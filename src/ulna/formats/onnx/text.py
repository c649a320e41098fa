"""Models written as text: Protocol Buffers' text format, its JSON form, and ONNX's own syntax."""

import re
import warnings

import numpy as np

from ulna.errors import ModelError

_MAX_BRACKET_DEPTH = 200
_JSON = re.compile(r'\s*\{\s*"')
_OWN_SYNTAX = re.compile(r"(?:\s|#[^\n]*+)*+<")
_STRING_OR_COMMENT = re.compile(r'"(?:[^"\\]|\\.)*+"?|#[^\n]*', re.DOTALL)


def is_text(data: bytes) -> bool:
    """A binary model starts with its `ir_version`, whose tag is a control character."""
    return data[:1] != b"\x08"


def to_binary(data: bytes) -> bytes:
    from onnx import ModelProto, serialization

    try:
        text = str(data, "utf-8-sig")
        _check_depth(text)
        with warnings.catch_warnings(action="ignore"):  # the reader of ONNX's own syntax calls itself experimental
            return serialization.registry.get(_syntax(text)).deserialize_proto(text, ModelProto()).SerializeToString()
    except Exception as error:  # each syntax has exceptions of its own
        raise ModelError(f"the text is not an ONNX model: {str(error)[:500]}") from None


def _syntax(text: str) -> str:
    if _JSON.match(text):
        return "json"
    return "onnxtxt" if _OWN_SYNTAX.match(text) else "textproto"


def _check_depth(text: str) -> None:
    """The parsers recurse, one of them in native code."""
    code = np.frombuffer(_STRING_OR_COMMENT.sub("", text).encode(), np.uint8)
    steps = np.isin(code, list(b"({[")).view(np.int8) - np.isin(code, list(b")}]")).view(np.int8)
    if steps[steps != 0].cumsum().max(initial=0) > _MAX_BRACKET_DEPTH:
        raise ValueError(f"its brackets nest past the limit of {_MAX_BRACKET_DEPTH}")
