"""Ahead-of-time code: the same step tables and kernels as in this process, in an object file or a shared library."""

from ulna.backends.cpu.aot.entry_points import EntryPoint
from ulna.backends.cpu.aot.library import compile_library
from ulna.backends.cpu.aot.linking import library_file_name
from ulna.backends.cpu.aot.objects import compile_object
from ulna.backends.cpu.aot.storage import Sizes

__all__ = ["EntryPoint", "Sizes", "compile_library", "compile_object", "library_file_name"]
