"""The backend itself. This module imports without pyopencl, so that it can say what is missing."""

import os
import sys

from ulna.backends.contract import Backend, Executable, Options
from ulna.backends.opencl import kernels
from ulna.backends.opencl.schedule import Schedule
from ulna.backends.opencl.tuning import Tuner
from ulna.errors import UnsupportedError
from ulna.ir import Graph, Node

_OPTIONS = ("device", "tuning_level", "tuning_file")


class GpuAcc(Backend):
    name = "GpuAcc"

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        options.refuse_unknown(self.name, _OPTIONS)
        own = options.own
        try:
            import pyopencl as cl
        except ImportError as error:
            raise UnsupportedError(f"it needs pyopencl; install Ulna's 'opencl' extra ({error})") from None
        from ulna.backends.opencl import device

        try:
            self._device = device.Device(device.choose(str(own.get("device", ""))))
        except cl.Error as error:
            raise UnsupportedError(f"the OpenCL driver doesn't start: {error}") from None
        self.target = self._device.target(wants_half=options.precision == "fp16")
        self._tuner = Tuner(
            self._device.identity, self._device.cache, own.get("tuning_level", 0), own.get("tuning_file")
        )

    @property
    def device(self) -> str:
        return self._device.description

    def refusal(self, node: Node) -> str | None:
        return kernels.refusal(node, self.target)

    def compile(self, graph: Graph) -> Executable:
        import pyopencl as cl

        from ulna.backends.opencl.device import fork_refusal
        from ulna.backends.opencl.executable import OpenCLExecutable

        if reason := fork_refusal():
            raise UnsupportedError(reason)
        schedule = Schedule(graph, self.target, self.options.memory_strategy)
        if os.environ.get("ULNA_DEBUG"):
            print(schedule.source, file=sys.stderr)
        try:
            return OpenCLExecutable(graph, schedule, self._device, self._tuner)
        except cl.Error as error:
            raise UnsupportedError(f"the OpenCL driver refused: {error}") from None
