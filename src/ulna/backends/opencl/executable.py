"""Running a schedule. Only a graph's inputs and outputs travel between the host and the device."""

from __future__ import annotations

import copy
import threading
import time
from collections.abc import Sequence

import numpy as np
import pyopencl as cl

from ulna.backends.contract import Executable, MemoryUse, StepTiming
from ulna.backends.opencl.device import Device, fork_refusal
from ulna.backends.opencl.schedule import Schedule
from ulna.backends.opencl.tuning import Tuner
from ulna.codegen.formulas import Fault
from ulna.errors import RunError
from ulna.ir import Array, Graph

_CODES_PER_STEP = 16
_NO_FAULT = np.array([2**31 - 1], np.int32)
"""A kernel that fails lowers the status word to its step's code plus the fault, so the earliest is kept."""


class OpenCLExecutable(Executable):
    def __init__(self, graph: Graph, schedule: Schedule, device: Device, tuner: Tuner) -> None:
        super().__init__(graph)
        self._schedule, self._device = schedule, device
        kernels = [step.kernel for step in schedule.steps]
        self._can_fail = any(kernel.can_fail for kernel in kernels)
        self._program: cl.Program | None
        self._program, self._code_bytes = device.build(schedule.source) if kernels else (None, 0)
        constants = (value.constant for kernel in kernels for value in kernel.arguments)
        self._constants = {constant.key: device.upload(constant) for constant in constants if constant}
        self._allocate()
        self._group_sizes = [self._tuned(number, tuner) for number in range(len(kernels))]
        tuner.save()

    def _allocate(self) -> None:
        """Makes the working memory, and binds the kernels to it."""
        context, schedule = self._device.context, self._schedule
        self._lock = threading.Lock()
        self._queue = cl.CommandQueue(context)
        self._timed_queue = cl.CommandQueue(context, properties=cl.command_queue_properties.PROFILING_ENABLE)
        self._arena = cl.Buffer(context, cl.mem_flags.READ_WRITE, max(schedule.arena_bytes, 1))
        self._status = cl.Buffer(context, cl.mem_flags.READ_WRITE, _NO_FAULT.nbytes)
        # A driver may put off allocating until first use, and tuning should not time stray subnormal numbers.
        cl.enqueue_fill_buffer(self._queue, self._arena, np.zeros(1, np.uint8), 0, self._arena.size).wait()
        self._kernels: list[cl.Kernel] = []
        for number, step in enumerate(schedule.steps):
            arguments: list[cl.Buffer | np.generic] = []
            for value in step.kernel.arguments:
                if value.constant:
                    arguments += [self._constants[value.constant.key].buffer, np.uint64(0)]
                else:
                    arguments += [self._arena, np.uint64(schedule.offset(value) // schedule.held_as(value).itemsize)]
            if step.kernel.can_fail:
                arguments += [self._status, np.int32(number * _CODES_PER_STEP)]
            assert self._program
            self._kernels.append(kernel := cl.Kernel(self._program, step.kernel.name))
            for position, argument in enumerate(arguments):
                kernel.set_arg(position, argument)

    def _launch(self, queue: cl.CommandQueue, number: int, group_size: int) -> cl.Event:
        groups = -(-self._schedule.steps[number].kernel.work_items // group_size)
        return cl.enqueue_nd_range_kernel(queue, self._kernels[number], (groups * group_size,), (group_size,))

    def _tuned(self, number: int, tuner: Tuner) -> int:
        def best_time(group_size: int) -> float:
            events = [self._launch(self._timed_queue, number, group_size) for _ in range(5)]
            self._timed_queue.finish()
            return min(event.profile.end - event.profile.start for event in events)

        kernel, device = self._schedule.steps[number].kernel, self._device.handle
        limit = self._kernels[number].get_work_group_info(cl.kernel_work_group_info.WORK_GROUP_SIZE, device)
        return tuner.size(kernel.name, min(limit, device.max_work_item_sizes[0], kernel.work_items), best_time)

    def run(self, inputs: Sequence[Array], out: Sequence[Array] | None = None) -> Sequence[Array]:
        return self._execute(self._queue, inputs, out)[0]

    def profile(self, inputs: Sequence[Array]) -> tuple[Sequence[Array], list[StepTiming]]:
        outputs, events, launched = self._execute(self._timed_queue, inputs, None)
        timings, counted = [], set()
        for step, event in zip(self._schedule.steps, events, strict=True):
            start = launched + (event.profile.start - events[0].profile.queued) / 1e9
            end = start + (event.profile.end - event.profile.start) / 1e9
            macs = 0 if step.group in counted else step.group.nodes[0].macs
            counted.add(step.group)
            timings.append(StepTiming(step.kernel.label, step.group.layers, start, end, macs))
        return outputs, timings

    def _execute(
        self, queue: cl.CommandQueue, inputs: Sequence[Array], out: Sequence[Array] | None
    ) -> tuple[Sequence[Array], list[cl.Event], float]:
        """The outputs, the kernels' events, and when the first kernel was queued."""
        if reason := fork_refusal():
            raise RunError(reason)
        graph, offset, status = self.graph, self._schedule.offset, _NO_FAULT.copy()
        outputs = [np.empty(y.shape, y.dtype) for y in graph.outputs] if out is None else out
        copies = []  # dropping a copy's event waits for it
        with self._lock:
            try:
                for value, x in zip(graph.inputs, inputs, strict=True):
                    if x.size:
                        copies.append(
                            cl.enqueue_copy(queue, self._arena, x, dst_offset=offset(value), is_blocking=False)
                        )
                if self._can_fail:
                    copies.append(cl.enqueue_copy(queue, self._status, _NO_FAULT, is_blocking=False))
                launched = time.perf_counter()
                events = [self._launch(queue, number, size) for number, size in enumerate(self._group_sizes)]
                for value, y in zip(graph.outputs, outputs, strict=True):
                    if value.constant:
                        y[...] = value.data
                    elif y.size:
                        copies.append(
                            cl.enqueue_copy(queue, y, self._arena, src_offset=offset(value), is_blocking=False)
                        )
                if self._can_fail:
                    copies.append(cl.enqueue_copy(queue, status, self._status, is_blocking=False))
                cl.wait_for_events([*events, *copies] or [cl.enqueue_marker(queue)])
            except cl.Error as error:
                raise RunError(f"the OpenCL device failed: {error}") from None
        if status[0] != _NO_FAULT[0]:
            number, fault = divmod(int(status[0]), _CODES_PER_STEP)
            raise RunError(f"{self._schedule.steps[number].culprit(Fault(fault))}: {Fault(fault).problem}")
        return outputs, events, launched

    def with_own_memory(self) -> Executable:
        if reason := fork_refusal():
            raise RunError(reason)
        twin = copy.copy(self)
        try:
            twin._allocate()
        except cl.Error as error:
            raise RunError(f"the OpenCL device has no room for another context: {error}") from None
        return twin

    def memory_use(self) -> MemoryUse:
        weight_bytes = sum(uploaded.buffer.size for uploaded in self._constants.values())
        return MemoryUse(weight_bytes, self._schedule.arena_bytes, self._code_bytes, self._schedule.blocks)
