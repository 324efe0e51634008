"""Reading and making DLPack capsules."""

import ctypes
import dataclasses
import math
from typing import Any

import ml_dtypes
import numpy as np

CPU, CUDA, CUDA_HOST = 1, 2, 3

# By DLPack's code for a kind of type.
_TYPES = {
    0: "int8 int16 int32 int64",
    1: "uint8 uint16 uint32 uint64",
    2: "float16 float32 float64",
    4: "bfloat16",
    5: "complex64 complex128",
    6: "bool",
    7: "float8_e3m4",
    8: "float8_e4m3",
    9: "float8_e4m3b11fnuz",
    10: "float8_e4m3fn",
    11: "float8_e4m3fnuz",
    12: "float8_e5m2",
    13: "float8_e5m2fnuz",
    14: "float8_e8m0fnu",
}
CODES = {np.dtype(getattr(ml_dtypes, name, name)): code for code, names in _TYPES.items() for name in names.split()}
_DTYPES = {(code, 8 * dtype.itemsize, 1): dtype for dtype, code in CODES.items()}


class _DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_size_t),
        ("device", ctypes.c_int32 * 2),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


# By a capsule's name, where its DLTensor starts.
_OFFSETS = {b"dltensor": 0, b"dltensor_versioned": 32}
_name_of = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_pointer_in = ctypes.PYFUNCTYPE(ctypes.c_size_t, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def address_in(capsule: object) -> int:
    """What a capsule of any name points to."""
    return int(_pointer_in(capsule, _name_of(capsule)))


def _tensor_in(capsule: object) -> _DLTensor:
    name = _name_of(capsule)
    if name not in _OFFSETS:
        raise BufferError(f"expected an unused DLPack capsule, not one named {name!r}")
    return _DLTensor.from_address(_pointer_in(capsule, name) + _OFFSETS[name])


def row_major(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


@dataclasses.dataclass(frozen=True)
class Tensor:
    """An array anywhere in memory, which `owner` keeps alive. Its strides count elements."""

    address: int
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    owner: object
    read_only: bool = False
    on_card: bool = False

    @staticmethod
    def read(capsule: object) -> "Tensor":
        """The capsule stays unused, so that its own destructor releases the memory."""
        tensor = _tensor_in(capsule)
        dtype = _DTYPES.get((tensor.code, tensor.bits, tensor.lanes))
        if dtype is None:
            raise BufferError(f"JAX has no type for DLPack's {tensor.lanes} x {tensor.bits} bits of code {tensor.code}")
        shape = tuple(tensor.shape[axis] for axis in range(tensor.ndim))
        strides = tuple(tensor.strides[: tensor.ndim]) if tensor.strides else row_major(shape)
        # CuPy divides a negative stride in bytes as if it were unsigned.
        strides = tuple(ctypes.c_int64(stride * dtype.itemsize).value // dtype.itemsize for stride in strides)
        return Tensor(
            tensor.data + tensor.byte_offset, dtype, shape, strides, capsule, on_card=tensor.device[0] == CUDA
        )

    @property
    def is_row_major(self) -> bool:
        axes = zip(self.shape, self.strides, row_major(self.shape), strict=True)
        return all(size == 1 or stride == dense for size, stride, dense in axes)

    @property
    def __array_interface__(self) -> dict[str, Any]:
        """Describes the array to NumPy by a type of the right size, since NumPy lacks some of the real ones."""
        size = self.dtype.itemsize
        return {
            "version": 3,
            "data": (self.address, self.read_only),
            "typestr": "<c16" if size == 16 else f"<u{size}",
            "shape": self.shape,
            "strides": tuple(stride * size for stride in self.strides),
        }

    def to_numpy(self) -> np.ndarray[Any, Any]:
        """Only for memory on the host."""
        return np.asarray(self).view(self.dtype)

    def to_capsule(self, device: tuple[int, int], max_version: tuple[int, int] | None = None) -> object:
        """NumPy makes the capsule, without reading the memory, since a capsule's destructor must be native code."""
        options: Any = {"max_version": max_version} if max_version else {}
        capsule = np.asarray(self).__dlpack__(**options)
        tensor = _tensor_in(capsule)
        tensor.device[:], tensor.code = device, CODES[self.dtype]
        return capsule
