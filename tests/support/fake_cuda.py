"""A CUDA device for machines without one, to run the code paths that only a GPU takes.

Every tensor is computed on the CPU. A tensor counts as being on the GPU if its storage has been
registered as such, and an operation that mixes the two devices raises, as it does on CUDA. Only
forward passes are checked. Kernels, dtypes, memory and NCCL are not simulated.
"""

import os
from contextlib import contextmanager
from types import SimpleNamespace
from unittest.mock import patch
from weakref import WeakSet

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_flatten

DEVICE = torch.device("cuda", 0)
DEVICE_PROPERTIES = SimpleNamespace(total_memory=80 * 10**9)
TENSOR_PROPERTIES = {"device": DEVICE, "is_cuda": True, "is_cpu": False}
# `CROSS_DEVICE_FUNCTIONS` accept CPU and GPU tensors; their results do not enter `GPU_STORAGES`.
CROSS_DEVICE_FUNCTIONS = {"__set__", "_has_compatible_shallow_copy_type", "backward", "copy_"}
INDEXING_FUNCTIONS = {"__getitem__", "__setitem__"}
# `GPU_STORAGES` is global, since models cache some tensors by device for the process lifetime.
GPU_STORAGES = WeakSet()


def list_tensors(value):
    leaves, _ = tree_flatten(list(value) if isinstance(value, tuple) else value)
    return [leaf for leaf in leaves if isinstance(leaf, Tensor) and not leaf.is_meta]


class FakeCudaMode(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        function_name, kwargs = function.__name__, dict(kwargs or {})
        if function_name == "__get__":
            property_name = getattr(function.__self__, "__name__", None)
            is_overridden = property_name in TENSOR_PROPERTIES and self.is_on_gpu(args[0])
            return TENSOR_PROPERTIES[property_name] if is_overridden else function(*args)
        if function_name == "_parse_to" and args and isinstance(args[0], Tensor):
            return function(self.get_device(args[0]), args[0].dtype)
        if function_name in ("to", "type_as", "cpu", "pin_memory") and not args[0].is_meta:
            return self.transfer_tensor(function_name, *args, **kwargs)
        if function_name in CROSS_DEVICE_FUNCTIONS:
            return function(*args, **kwargs)

        tensors = list_tensors([args, kwargs])
        has_gpu_result = any(map(self.is_on_gpu, tensors))
        if has_gpu_result:
            self.check_arguments(function_name, tensors)
        kwargs.pop("pin_memory", None)
        if kwargs.get("device") is not None:
            has_gpu_result = torch.device(kwargs["device"]).type == "cuda"
            kwargs["device"] = "cpu" if has_gpu_result else kwargs["device"]
        result = function(*args, **kwargs)
        if has_gpu_result:
            GPU_STORAGES.update(tensor.untyped_storage() for tensor in list_tensors(result))
        return result

    def is_on_gpu(self, tensor):
        return not tensor.is_meta and tensor.untyped_storage() in GPU_STORAGES

    def get_device(self, tensor):
        return DEVICE if self.is_on_gpu(tensor) else tensor.device

    def check_arguments(self, function_name, tensors):
        if function_name in ("numpy", "__array__"):
            raise TypeError("can't convert a CUDA tensor to NumPy")
        if function_name in INDEXING_FUNCTIONS and self.is_on_gpu(tensors[0]):
            return
        # A scalar tensor may stay on the CPU.
        if any(tensor.ndim and not self.is_on_gpu(tensor) for tensor in tensors):
            raise RuntimeError(f"{function_name} got tensors on two devices, cuda:0 and cpu")

    def transfer_tensor(self, function_name, tensor, *args, copy=False, **kwargs):
        if function_name == "pin_memory":
            assert not self.is_on_gpu(tensor), "only a CPU tensor can be pinned"
            return tensor
        if function_name == "cpu":
            args = ("cpu",)
        elif args and isinstance(args[0], Tensor):
            args = self.get_device(args[0]), args[0].dtype
        device, dtype, _, _ = torch._C._nn._parse_to(*args, **kwargs)
        device = device or self.get_device(tensor)
        if device.type == "meta":
            return tensor.to(device, dtype)
        is_transfer = device.type != self.get_device(tensor).type
        result = tensor.to(dtype or tensor.dtype, copy=copy or is_transfer)
        if device.type == "cuda":
            GPU_STORAGES.add(result.untyped_storage())
        return result


@contextmanager
def use_fake_cuda():
    """Simulate one GPU with 80 GB within the block, and set the precision to fp32."""
    with (
        patch("vidray.runtime.devices.find_gpu", return_value=DEVICE),
        patch("torch.cuda.get_device_properties", return_value=DEVICE_PROPERTIES),
        patch("torch.cuda.is_current_stream_capturing", return_value=False),
        patch("torch.cuda.get_device_capability", return_value=(9, 0)),
        patch("torch.cuda.current_device", return_value=0),
        patch.dict(os.environ, VIDRAY_PRECISION="fp32"),
        FakeCudaMode(),
    ):
        yield
