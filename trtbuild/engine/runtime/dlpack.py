"""Reads the device and address of another library's GPU array through the DLPack protocol."""

from __future__ import annotations

import ctypes
from typing import Any

_CUDA = 2  # This is kDLCUDA in dlpack.h.


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device", ctypes.c_int32 * 2),
        ("ndim", ctypes.c_int32),
        ("dtype", ctypes.c_uint32),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def gpu_of(value: Any) -> int | None:
    """Return the index of the GPU that holds an array, or None if it is not on a GPU."""
    kind, index = value.__dlpack_device__() if hasattr(value, "__dlpack_device__") else (0, 0)
    return index if kind == _CUDA else None


def address_of(array: Any, stream: int | None) -> int | None:
    """Return the array's address, or None if the array is not C-contiguous.

    `stream` is made to wait for any pending work that writes the array.
    """
    capsule = array.__dlpack__(stream=stream)
    tensor = _Tensor.from_address(_capsule_pointer(capsule, b"dltensor"))
    if tensor.strides and 0 not in array.shape:
        dense = 1
        for axis in reversed(range(tensor.ndim)):
            if tensor.shape[axis] > 1 and tensor.strides[axis] != dense:
                return None
            dense *= tensor.shape[axis]
    return (tensor.data or 0) + tensor.byte_offset
