"""The few calls into NVIDIA's driver that torch does not offer."""

import contextlib
import ctypes
import functools
import os
import uuid
import weakref
from collections.abc import Callable, Iterator
from ctypes import POINTER, byref, c_char_p, c_int, c_size_t, c_uint, c_ulonglong, c_void_p

_POSIX_FILE_DESCRIPTOR = 1
_LOCATION_DEVICE = 1
_READ_AND_WRITE = 3
_PORTABLE = 1


class DriverError(Exception):
    pass


class _Access(ctypes.Structure):
    """CUmemAccessDesc."""

    _fields_ = (("location_type", c_int), ("location_id", c_int), ("flags", c_int))


# By the names that cuda.h's macros stand for.
_ARGUMENTS = {
    "cuInit": (c_uint,),
    "cuGetErrorName": (c_int, POINTER(c_char_p)),
    "cuDeviceGet": (POINTER(c_int), c_int),
    "cuDeviceGetUuid_v2": (c_void_p, c_int),
    "cuDevicePrimaryCtxRetain": (POINTER(c_void_p), c_int),
    "cuDevicePrimaryCtxRelease_v2": (c_int,),
    "cuCtxPushCurrent_v2": (c_void_p,),
    "cuCtxPopCurrent_v2": (POINTER(c_void_p),),
    "cuCtxSynchronize": (),
    "cuMemImportFromShareableHandle": (POINTER(c_ulonglong), c_void_p, c_int),
    "cuMemRelease": (c_ulonglong,),
    "cuMemAddressReserve": (POINTER(c_ulonglong), c_size_t, c_size_t, c_ulonglong, c_ulonglong),
    "cuMemAddressFree": (c_ulonglong, c_size_t),
    "cuMemMap": (c_ulonglong, c_size_t, c_size_t, c_ulonglong, c_ulonglong),
    "cuMemUnmap": (c_ulonglong, c_size_t),
    "cuMemSetAccess": (c_ulonglong, c_size_t, POINTER(_Access), c_size_t),
    "cuMemHostRegister_v2": (c_void_p, c_size_t, c_uint),
    "cuMemHostUnregister": (c_void_p,),
}


@functools.cache
def _library() -> ctypes.CDLL:
    try:
        library = ctypes.CDLL(os.environ.get("WEIGHTSYNC_CUDA_LIBRARY") or "libcuda.so.1")
        for name, arguments in _ARGUMENTS.items():
            getattr(library, name).argtypes = arguments
    except (OSError, AttributeError) as error:
        raise DriverError(f"the rank cannot load NVIDIA's driver: {error}.") from None
    return library


def _call(name: str, *arguments: object) -> None:
    if result := getattr(_library(), name)(*arguments):
        text = c_char_p()
        _library().cuGetErrorName(result, byref(text))
        raise DriverError(f"{name} gave {(text.value or b'error').decode()} ({result}).")


def _device(ordinal: int) -> int:
    _call("cuInit", 0)
    device = c_int()
    _call("cuDeviceGet", byref(device), ordinal)
    return device.value


@functools.cache
def uuid_of(ordinal: int) -> str:
    """As nvidia-smi prints it. Ordinals differ between containers."""
    raw = ctypes.create_string_buffer(16)
    _call("cuDeviceGetUuid_v2", raw, _device(ordinal))
    return f"GPU-{uuid.UUID(bytes=raw.raw)}"


@contextlib.contextmanager
def _current(context: c_void_p) -> Iterator[None]:
    """Leaves the thread's own context, which is torch's current device, as it was."""
    _call("cuCtxPushCurrent_v2", context)
    try:
        yield
    finally:
        _call("cuCtxPopCurrent_v2", byref(c_void_p()))


def _undo(
    device: int, context: c_void_p, calls: list[tuple[str, tuple[object, ...]]], owner: int, _: object
) -> None:
    if os.getpid() != owner:  # A forked child must not touch the driver.
        return
    with contextlib.suppress(DriverError), _current(context):
        for name, arguments in [("cuCtxSynchronize", ()), *reversed(calls)]:
            getattr(_library(), name)(*arguments)
    _library().cuDevicePrimaryCtxRelease_v2(device)


class _Held:
    """Something of the driver's, which is given back when this object goes. `keeps` lives until then."""

    def __init__(self, ordinal: int, keeps: object = None) -> None:
        self._device = _device(ordinal)
        self._context = c_void_p()
        self._undoing: list[tuple[str, tuple[object, ...]]] = []
        _call("cuDevicePrimaryCtxRetain", byref(self._context), self._device)
        finalizer = weakref.finalize(
            self, _undo, self._device, self._context, self._undoing, os.getpid(), keeps
        )
        finalizer.atexit = False
        self._release: Callable[[], object] = finalizer

    @contextlib.contextmanager
    def _taking(self) -> Iterator[None]:
        try:
            with _current(self._context):
                yield
        except BaseException:
            self._release()
            raise


class Imported(_Held):
    """Device memory that another process has exported. The descriptor may be closed afterwards."""

    def __init__(self, ordinal: int, descriptor: int, size: int) -> None:
        super().__init__(ordinal)
        handle, address = c_ulonglong(), c_ulonglong()
        with self._taking():
            _call("cuMemImportFromShareableHandle", byref(handle), descriptor, _POSIX_FILE_DESCRIPTOR)
            self._undoing.append(("cuMemRelease", (handle,)))
            _call("cuMemAddressReserve", byref(address), size, 0, 0, 0)
            self._undoing.append(("cuMemAddressFree", (address, size)))
            _call("cuMemMap", address, size, 0, handle, 0)
            self._undoing.append(("cuMemUnmap", (address, size)))
            _call(
                "cuMemSetAccess", address, size, _Access(_LOCATION_DEVICE, self._device, _READ_AND_WRITE), 1
            )
        self.address, self.size = address.value, size

    @property
    def __cuda_array_interface__(self) -> dict[str, object]:
        return {"shape": (self.size,), "typestr": "|u1", "data": (self.address, False), "version": 2}


class Pinned(_Held):
    """Host memory that every GPU can copy to and from directly. `mapping` keeps it mapped."""

    def __init__(self, ordinal: int, address: int, size: int, mapping: object) -> None:
        super().__init__(ordinal, mapping)
        with self._taking():
            _call("cuMemHostRegister_v2", address, size, _PORTABLE)
            self._undoing.append(("cuMemHostUnregister", (address,)))
