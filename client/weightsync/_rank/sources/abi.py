"""What the rank library needs of this process's Python and torch to match a pattern. See pattern.h."""

import ctypes
from collections.abc import Callable

import torch

_PYTHON = (
    *("Py_IncRef", "Py_DecRef", "PyObject_Type", "PyObject_GetAttr", "PyObject_GenericGetAttr"),
    *("PyObject_RichCompareBool", "PyObject_GetIter", "PyIter_Next", "PyDict_Size", "PyDict_Next"),
    "PyList_Append",
)
_SHIM = ("data_ptr", "storage_size", "storage_offset", "dtype", "device_index", "dim", "sizes", "strides")
_REQUIRES_GRAD = "_ZNK3c1010TensorImpl13requires_gradEv"
_WORD = 8
_IMPL_BYTES = 208  # torch asserts that a TensorImpl is no larger.


def python_table() -> list[int]:
    """A ws_python."""
    return [*(_address(ctypes.pythonapi, name) for name in _PYTHON), dict.__basicsize__]


def torch_table() -> list[int]:
    """A ws_torch. Raises AttributeError or LookupError if this torch is not built as expected."""
    library = ctypes.CDLL(torch._C.__file__)  # A lookup also searches the libraries that it links.
    names = [*(f"aoti_torch_get_{name}" for name in _SHIM), _REQUIRES_GRAD]
    return [*(_address(library, name) for name in names), *_offsets()]


def _address(library: ctypes.CDLL, name: str) -> int:
    return ctypes.cast(library[name], ctypes.c_void_p).value or 0


def _offsets() -> tuple[int, int, int]:
    """torch's C interface does not show these, and they differ by release, so a sample is searched."""
    sample = torch.empty(1, dtype=torch.complex64, device="cpu")
    impl, storage = sample._cdata, sample.untyped_storage()._cdata
    impl_at = _search(0, torch._C.TensorBase.__basicsize__, lambda at: _word(id(sample) + at) == impl)
    storage_at = _search(0, _IMPL_BYTES, lambda at: _word(impl + at) == storage)

    def holds_keys(at: int) -> bool:
        before = _word(impl + at)
        torch._C._set_conj(sample, not sample.is_conj())
        return _word(impl + at) != before

    return impl_at, storage_at, _search(storage_at, _IMPL_BYTES, holds_keys)


def _search(begin: int, end: int, wanted: Callable[[int], bool]) -> int:
    for at in range(begin, end, _WORD):
        if wanted(at):
            return at
    raise LookupError("a tensor's fields are not where they are looked for")


def _word(address: int) -> int:
    return ctypes.c_uint64.from_address(address).value
