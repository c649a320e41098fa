"""Choosing an OpenCL device, and building programs and buffers on it."""

from __future__ import annotations

import hashlib
import os
import warnings
from collections.abc import Hashable
from dataclasses import dataclass
from functools import cache
from weakref import WeakValueDictionary

import numpy as np
import pyopencl as cl

from ulna.backends.opencl.kernel import Target
from ulna.errors import OptionError, UnsupportedError
from ulna.ir import Constant
from ulna.jit.cache import DiskCache

_KINDS = {cl.device_type.GPU: "GPU", cl.device_type.ACCELERATOR: "accelerator", cl.device_type.CPU: "CPU"}
"""In order of preference."""


@cache
def _first_process() -> int:
    return os.getpid()


def fork_refusal() -> str | None:
    """Why OpenCL can't be used, if it was started before a fork: its driver's threads are gone."""
    if _first_process() == os.getpid():
        return None
    return "OpenCL doesn't survive fork; start processes with 'spawn', or first load the model after the fork"


def kind_of(device: cl.Device) -> str:
    return next((name for flag, name in _KINDS.items() if device.type & flag), "device")


def describe(device: cl.Device) -> str:
    return f"OpenCL {kind_of(device)} {device.name.strip()} ({device.platform.name.strip()})"


def _is_ieee(config: int) -> bool:
    """Formulas round by adding a large number. Halves, and an embedded device's floats, may round toward zero."""
    needed = cl.device_fp_config.ROUND_TO_NEAREST | cl.device_fp_config.INF_NAN
    return (config & needed) == needed


def _is_usable(device: cl.Device) -> bool:
    recent = device.version.split()[1] not in ("1.0", "1.1")
    has_long = device.profile == "FULL_PROFILE" or "cles_khr_int64" in device.extensions
    works = device.available and device.compiler_available and device.endian_little
    return bool(recent and has_long and works and _is_ieee(device.single_fp_config))


def _installed() -> list[cl.Device]:
    try:
        platforms = cl.get_platforms()
    except cl.Error:  # how the loader says that there is no driver
        return []
    return [device for platform in platforms for device in platform.get_devices()]


def choose(wanted: str = "") -> cl.Device:
    """The best device whose description contains `wanted`."""
    if reason := fork_refusal():
        raise UnsupportedError(reason)
    devices = [device for device in _installed() if _is_usable(device)]
    if not devices:
        raise UnsupportedError(
            "there is no OpenCL 1.2 device; install your GPU's OpenCL driver, or PoCL (Debian: pocl-opencl-icd)"
        )
    matching = [device for device in devices if wanted.lower() in describe(device).lower()]
    if not matching:
        raise OptionError(f"no OpenCL device matches {wanted!r}; there are: {'; '.join(map(describe, devices))}")
    return min(matching, key=lambda device: [*_KINDS.values(), "device"].index(kind_of(device)))


@dataclass(frozen=True, eq=False)
class Uploaded:
    buffer: cl.Buffer


class Device:
    """A context, with the constants that one model's plans share."""

    def __init__(self, handle: cl.Device) -> None:
        self.handle, self.context = handle, cl.Context([handle])
        self.description = describe(handle)
        self.identity = f"{self.description}, driver {handle.driver_version}"
        self.cache = DiskCache()
        self._divides_exactly = bool(handle.single_fp_config & cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT)
        self._constants: WeakValueDictionary[Hashable, Uploaded] = WeakValueDictionary()

    def target(self, wants_half: bool) -> Target:
        """A GPU's threads have few registers. A CPU's work-item must fill its vector units by itself."""
        handle = self.handle
        has_half = "cl_khr_fp16" in handle.extensions.split() and _is_ieee(handle.half_fp_config)
        return Target(
            lanes=16 if kind_of(handle) == "CPU" else 4,
            has_half=has_half,
            in_half=has_half and wants_half,
            divides_exactly=self._divides_exactly,
            parameter_bytes=handle.max_parameter_size,
        )

    def upload(self, constant: Constant) -> Uploaded:
        if (uploaded := self._constants.get(constant.key)) is None:
            flags = cl.mem_flags.READ_ONLY | cl.mem_flags.COPY_HOST_PTR
            data = np.ascontiguousarray(constant.array())
            uploaded = self._constants[constant.key] = Uploaded(cl.Buffer(self.context, flags, hostbuf=data))
        return uploaded

    def build(self, source: str) -> tuple[cl.Program, int]:
        """The program, from its cached binary if there is one, and the size of that binary."""
        with warnings.catch_warnings(action="ignore", category=cl.CompilerWarning):  # some drivers log every build
            return self._build(source)

    def _build(self, source: str) -> tuple[cl.Program, int]:
        options = ["-cl-std=CL1.2", "-w"]
        if self._divides_exactly:
            options.append("-cl-fp32-correctly-rounded-divide-sqrt")
        versions = self.identity, self.handle.platform.version
        key = "opencl-" + hashlib.sha256(repr((versions, options, source)).encode()).hexdigest()
        if binary := self.cache.read(key):
            try:
                return cl.Program(self.context, [self.handle], [binary]).build(options), len(binary)
            except cl.Error:
                pass  # the driver no longer takes it
        # False turns off pyopencl's own cache, which has no bound and ignores ULNA_CACHE_DIR.
        program = cl.Program(self.context, source).build(options, cache_dir=False)  # type: ignore[arg-type]
        (binary,) = program.binaries
        self.cache.write(key, binary)
        return program, len(binary)
