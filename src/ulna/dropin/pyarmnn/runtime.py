"""`Optimize` and `IRuntime`."""

from __future__ import annotations

import itertools
import math
import os
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import ulna
from ulna.dropin.armnn_options import load_keywords
from ulna.dropin.debugging import print_tensor
from ulna.dropin.pyarmnn.errors import ArmnnError, as_armnn_error
from ulna.dropin.pyarmnn.network import INetwork, Parsed
from ulna.dropin.pyarmnn.options import (
    CreationOptions,
    IDeviceSpec,
    INetworkProperties,
    MemorySource,
    OptimizerOptions,
    is_available,
)
from ulna.dropin.pyarmnn.profiler import IProfiler
from ulna.dropin.pyarmnn.tensors import ConstTensor, Tensor, TensorInfo
from ulna.ir import Array, TensorSpec

_DELEGATE_NAMES = {
    "NumberOfThreads": "number-of-threads",
    "TuningLevel": "gpu-tuning-level",
    "TuningFile": "gpu-tuning-file",
}
_COPIED_BYTES = 1 << 16
"""Outputs up to this size are copied to the caller, which is quicker than checking that they can be written there."""


class IOptimizedNetwork:
    def __init__(self, model: ulna.Model, parsed: Parsed, profiling: bool) -> None:
        self._model, self._parsed, self._profiling = model, parsed, profiling

    @as_armnn_error()
    def SerializeToDot(self, fileName: str | os.PathLike[str]) -> None:
        from ulna.tools import convert  # the tools import Pillow, which would slow every program's start

        convert(self._model, fileName, format="dot")


@as_armnn_error()
def Optimize(
    network: INetwork,
    backendPreferences: Sequence[str],
    deviceSpec: IDeviceSpec,
    options: OptimizerOptions | None = None,
) -> tuple[IOptimizedNetwork, tuple[str, ...]]:
    """Compile the network for those of the backends that are present. The messages say what was not done as asked."""
    options, wanted = options or OptimizerOptions(), [str(name) for name in backendPreferences]
    if not (backends := list(filter(is_available, wanted))):
        raise ArmnnError(f"ERROR: None of the preferred backends {wanted} are supported. This is {deviceSpec}")
    settings = {x.name: x.value for group in options.m_ModelOptions if group.GetBackendId() in backends for x in group}
    settings.pop("FastMathEnabled", None)  # only a permission
    translated = {_DELEGATE_NAMES[name]: settings.pop(name) for name in list(settings) if name in _DELEGATE_NAMES}
    precisions = {"reduce-fp32-to-fp16": options.m_ReduceFp32ToFp16, "reduce-fp32-to-bf16": options.m_ReduceFp32ToBf16}
    keywords, parsed = load_keywords({"backends": ",".join(backends), **precisions, **translated}), network._whole()
    model = ulna.load(parsed.model, debug=print_tensor if options.m_Debug else None, **keywords)
    messages = [f"WARNING: Ulna has no backend option {name}, so it has no effect." for name in settings]
    messages += [
        f"WARNING: Layer of type {entry.kind} is not supported on requested backend {backend} (reason: {reason}), "
        "falling back to the next backend."
        for entry in model.placement
        for backend, reason in entry.refusals.items()
    ]
    return IOptimizedNetwork(model, parsed, options.m_ProfilingEnabled), tuple(messages)


class _Ports:
    """A loaded network's inputs or outputs, by binding id. An id may stand for several."""

    def __init__(self, role: str, ids: Sequence[int], specs: Sequence[TensorSpec]) -> None:
        self.role, self.specs = role, dict(zip(ids, specs, strict=True))
        self.expected = [(id, spec.shape, spec.dtype) for id, spec in zip(ids, specs, strict=True)]

    def spec(self, id: int) -> TensorSpec:
        if id not in self.specs:
            raise ArmnnError(f"No {self.role} layer is associated with id {id}; the ids are {list(self.specs)}")
        return self.specs[id]

    def arrays(self, tensors: Sequence[tuple[int, Any]]) -> list[Array]:
        """The tensors' memory, in the model's order and shapes."""
        given, arrays = dict(tensors), []
        for id, shape, dtype in self.expected:
            if (tensor := given.get(id)) is None or len(given) != len(self.specs):
                raise ArmnnError(f"the {self.role} tensors have the ids {list(given)}, not {list(self.specs)}")
            array = tensor._array
            if array.shape != shape or array.dtype != dtype:
                array = self._fitted(id, array)
            arrays.append(array)
        return arrays

    def _fitted(self, id: int, array: Array) -> Array:
        spec = self.specs[id]
        shape = [n for n in spec.shape if n is not None]
        if array.dtype != spec.dtype or None in spec.shape or array.size != math.prod(shape):
            wanted, given = f"{spec.dtype} {list(spec.shape)}", f"{array.dtype} {list(array.shape)}"
            raise ArmnnError(f"{self.role} {id} is {wanted}, not {given}")
        return array.reshape(shape)


class _Loaded:
    def __init__(self, network: IOptimizedNetwork, profiling: bool) -> None:
        self.model = model = network._model
        self.inputs = _Ports("input", network._parsed.input_ids, model.inputs)
        self.outputs = _Ports("output", network._parsed.output_ids, model.outputs)
        self.profiler = IProfiler(profiling or network._profiling)
        size = sum(TensorInfo._of(spec).GetNumBytes() for spec in model.outputs)
        self.in_place = size > _COPIED_BYTES and len(self.outputs.specs) == len(model.outputs)


class IRuntime:
    def __init__(self, options: CreationOptions | None = None) -> None:
        options = options or CreationOptions()
        if options.m_ProfilingOptions.m_TimelineEnabled and not options.m_ProfilingOptions.m_EnableProfiling:
            raise ArmnnError("m_TimelineEnabled needs m_EnableProfiling")
        for unused, what in {
            "m_DynamicBackendsPath": options.m_DynamicBackendsPath,
            "m_GpuAccTunedParameters": options.m_GpuAccTunedParameters,
            "m_ProfilingOptions": options.m_ProfilingOptions.m_EnableProfiling,
        }.items():
            if what:
                warnings.warn(f"CreationOptions.{unused} has no effect in Ulna", stacklevel=2)
        self._networks: dict[int, _Loaded] = {}
        self._ids: Iterator[int] = itertools.count()

    def GetDeviceSpec(self) -> IDeviceSpec:
        return IDeviceSpec()

    def LoadNetwork(
        self, network: IOptimizedNetwork, networkProperties: INetworkProperties | None = None
    ) -> tuple[int, str]:
        properties = networkProperties or INetworkProperties()
        if max(properties.m_InputSource, properties.m_OutputSource) > MemorySource.Malloc:
            raise ArmnnError("Ulna imports and exports only ordinary memory: use MemorySource_Malloc")
        self._networks[id := next(self._ids)] = _Loaded(network, properties.m_ProfilingEnabled)
        return id, ""

    def UnloadNetwork(self, networkId: int) -> None:
        self._loaded(networkId).model.close()
        del self._networks[networkId]

    def GetInputTensorInfo(self, networkId: int, layerId: int) -> TensorInfo:
        return TensorInfo._of(self._loaded(networkId).inputs.spec(layerId))

    def GetOutputTensorInfo(self, networkId: int, layerId: int) -> TensorInfo:
        return TensorInfo._of(self._loaded(networkId).outputs.spec(layerId))

    def GetProfiler(self, networkId: int) -> IProfiler:
        return self._loaded(networkId).profiler

    def EnqueueWorkload(
        self,
        networkId: int,
        inputTensors: Sequence[tuple[int, ConstTensor]],
        outputTensors: Sequence[tuple[int, Tensor]],
    ) -> None:
        network = self._loaded(networkId)
        inputs, outputs = network.inputs.arrays(inputTensors), network.outputs.arrays(outputTensors)
        try:  # not `as_armnn_error`, which would cost a microsecond
            if network.profiler._enabled:
                profile = network.model.profile(*inputs)
                network.profiler._runs += profile.runs
                results = profile.result
            elif network.in_place:
                network.model.run(*inputs, out=outputs)
                return
            else:
                results = network.model.run(*inputs)
        except ulna.Error as error:
            raise ArmnnError(str(error)) from error
        for output, result in zip(outputs, results, strict=True):
            output[...] = result

    def _loaded(self, id: int) -> _Loaded:
        if id not in self._networks:
            raise ArmnnError(f"no network with id {id} is loaded")
        return self._networks[id]
