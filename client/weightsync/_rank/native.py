"""Loads the rank library. agent/executor/weightsync_rank.h describes its functions."""

import ctypes
import functools
from ctypes import POINTER, c_char_p, c_int, c_int32, c_int64, c_uint8, c_uint32, c_void_p
from pathlib import Path

from weightsync import errors
from weightsync.version import PROTOCOL

PATH = Path(__file__).parents[1] / "lib" / "libweightsync_rank.so"
FAILED, OK, COPY = -1, 0, 1
CPU, OTHER = -1, -2
"""Devices that are not CUDA ordinals."""
INBOUND_BYTES, OUTBOUND_BYTES = 5 << 20, 1 << 20


class Copy(ctypes.Structure):
    _fields_ = (
        ("shard", c_uint32),
        ("op", c_uint8),
        ("axes", c_uint8),
        ("type", c_uint8),
        ("read", c_uint8),
        ("count", c_int64),
        ("offset", c_int64 * 8),
        ("extent", c_int64 * 8),
    )


# The result, and then the arguments.
_SIGNATURES: dict[str, tuple[type | None, ...]] = {
    "ws_error": (c_char_p,),
    "ws_open": (c_void_p, c_int, c_char_p, c_void_p, c_void_p),
    "ws_close": (None, c_void_p),
    "ws_map": (c_int, c_void_p, c_uint32, c_int, c_int64, c_int64, c_int),
    "ws_unmap": (c_int, c_void_p, c_uint32),
    "ws_add_executor": (c_int, c_void_p, c_int32, c_void_p, c_void_p),
    "ws_drop_executor": (c_int, c_void_p, c_int32),
    "ws_identify_gpu": (c_int, c_int32, c_void_p, c_void_p, c_char_p, POINTER(c_int32)),
    "ws_follow": (c_int, c_void_p, c_int32, c_void_p),
    "ws_import": (c_int, c_void_p, c_int32, c_int, c_int64),
    "ws_unpinned": (c_char_p, c_void_p, c_int32),
    "ws_bind": (None, c_void_p, c_char_p, c_char_p, c_uint32),
    "ws_run": (c_int, c_void_p, c_uint32, c_int64, c_int64, POINTER(Copy)),
    "ws_resume": (c_int, c_void_p, POINTER(Copy)),
    "ws_measure": (c_int, c_void_p, c_char_p, c_int64, c_char_p),
}


@functools.cache
def library() -> ctypes.CDLL:
    """Its calls run without the GIL."""
    try:
        loaded = ctypes.CDLL(str(PATH))
    except OSError as error:
        raise errors.Unavailable(
            f"cannot load the rank library: {error}. Run `make build`, or install the package again."
        ) from None
    if (protocol := loaded.ws_protocol()) != PROTOCOL:
        raise errors.Unavailable(
            f"{PATH} speaks protocol {protocol}, and the client speaks protocol {PROTOCOL}. Run `make build`."
        )
    for name, (result, *arguments) in _SIGNATURES.items():
        function = getattr(loaded, name)
        function.restype, function.argtypes = result, arguments
    return loaded


def failure() -> errors.Unavailable:
    """The error of this thread's last call into the library."""
    return errors.Unavailable(library().ws_error().decode(errors="replace"))


def check(status: int) -> int:
    if status == FAILED:
        raise failure()
    return status
