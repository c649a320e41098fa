"""What the delegate tells a program, each time under the library's name."""

from ulna.backends.cpu.aot.delegate import abi
from ulna.backends.cpu.aot.module import ObjectModule
from ulna.jit.language import Function
from ulna.jit.values import I32, Pointer

_STANDARD_ERROR = 2


class Messages:
    """A message is a string, or the address of one. Each method leaves `function` with a TFLite status."""

    def __init__(self, module: ObjectModule, name: str) -> None:
        self._module, self._library = module, f"lib{name.replace('%', '%%')}.so"

    def _text(self, function: Function, message: str | Pointer) -> Pointer:
        return function.symbol(self._module.string(message)) if isinstance(message, str) else message

    def fail(self, function: Function, context: Pointer, problem: str | Pointer) -> None:
        abi.report_error(function, context, self._text(function, f"{self._library}: %s"), self._text(function, problem))
        function.leave(function.constant(abi.ERROR, I32))

    def decline(self, function: Function, context: Pointer, reason: str | Pointer) -> None:
        """Take no nodes, so that the interpreter runs them itself."""
        pattern = self._text(function, f"{self._library} leaves the model to TFLite: %s\n")
        text = self._text(function, reason)
        if "android" in function.target.triple:
            abi.report_error(function, context, pattern, text)
        else:  # Python's interpreter shows a report only after a failure
            self._module.declarations["dprintf"] = "declare i32 @dprintf(i32, ptr, ...)"
            function.emit(f"call i32 (i32, ptr, ...) @dprintf(i32 {_STANDARD_ERROR}, {pattern}, {text})")
        function.leave(function.constant(abi.OK, I32))
