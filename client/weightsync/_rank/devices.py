"""Where torch's devices meet the rank library."""

import ctypes
import functools
import os

import torch

from weightsync import errors
from weightsync._proto import window_pb2 as pb
from weightsync._rank import native


def device_of(tensor: torch.Tensor) -> int:
    """The tensor's device, as the rank library numbers it. ROCm's GPUs also call themselves CUDA."""
    if tensor.is_cuda and torch.version.hip is None:
        return tensor.get_device()
    return native.CPU if tensor.is_cpu else native.OTHER


def moved(tensor: torch.Tensor, device: int) -> torch.Tensor:
    """The tensor on the CPU or a GPU. It is copied only if it is elsewhere."""
    return tensor.to("cpu" if device == native.CPU else torch.device("cuda", device))


def current_stream(gpu: int) -> int:
    return torch.cuda.current_stream(gpu).cuda_stream


def await_stream(device: torch.device) -> None:
    """Waits for what this thread has queued there, and for no other stream."""
    torch.get_device_module(device).current_stream(device).synchronize()


@functools.cache
def cuda_driver() -> tuple[ctypes.c_void_p, int]:
    """`dlsym`, and the handle of NVIDIA's driver for it."""
    try:
        library = ctypes.CDLL(os.environ.get("WEIGHTSYNC_CUDA_LIBRARY") or "libcuda.so.1")
    except OSError as error:
        raise errors.Unavailable(f"the rank cannot load NVIDIA's driver: {error}.") from None
    return ctypes.cast(ctypes.CDLL(None).dlsym, ctypes.c_void_p), library._handle


@functools.cache
def identify(gpu: int) -> pb.DeviceClaim:
    uuid, node = ctypes.create_string_buffer(64), ctypes.c_int32()
    native.check(native.library().ws_identify_gpu(gpu, *cuda_driver(), uuid, node))
    return pb.DeviceClaim(uuid=uuid.value.decode(), numa_node=node.value if node.value >= 0 else None)
