"""The `.npy` and `.npz` files of a store. NumPy allocates whatever a header declares, so sizes are checked first."""

import io
import math
import os
import zipfile
from collections.abc import Iterable
from typing import BinaryIO, NamedTuple

import numpy as np


class Header(NamedTuple):
    shape: tuple[int, ...]
    dtype: np.dtype
    start: int  # Of the values.

    @property
    def row_bytes(self) -> int:
        """Of one draw of one chain."""
        return math.prod(self.shape[2:]) * self.dtype.itemsize

    def place(self, chain: int, draw: int) -> int:
        return self.start + (chain * self.shape[1] + draw) * self.row_bytes


def write_empty(file: BinaryIO, shape: tuple[int, ...], dtype: np.dtype) -> None:
    """An array whose values are a hole in the file."""
    np.lib.format.write_array_header_1_0(file, {"descr": dtype.str, "fortran_order": False, "shape": shape})
    file.truncate(file.tell() + math.prod(shape) * dtype.itemsize)


def read_header(file: BinaryIO) -> Header:
    """Raises ValueError unless the file holds exactly the values that it declares."""
    if np.lib.format.read_magic(file) != (1, 0):
        raise ValueError("its header is not one that cobnut writes")
    shape, is_fortran, dtype = np.lib.format.read_array_header_1_0(file)
    if is_fortran:
        raise ValueError("its header is not one that cobnut writes")
    start = file.tell()
    declared, held = math.prod(shape) * dtype.itemsize, file.seek(0, os.SEEK_END) - start
    if declared != held:
        raise ValueError(f"it declares an array of {declared:,} bytes, and holds {held:,}")
    return Header(shape, dtype, start)


def names_in_archive(file: BinaryIO) -> list[str]:
    with zipfile.ZipFile(file) as archive:
        return [name.removesuffix(".npy") for name in archive.namelist()]


def read_archive(file: BinaryIO, names: Iterable[str]) -> dict[str, np.ndarray]:
    """The arrays of these names in an `.npz` file."""
    size, arrays = os.fstat(file.fileno()).st_size, {}
    with zipfile.ZipFile(file) as archive:
        declared = sum(max(member.file_size, member.compress_size) for member in archive.infolist())
        if declared > size:
            raise ValueError(f"it declares arrays of {declared:,} bytes, and holds {size:,}")
        for name in names:
            if archive.getinfo(f"{name}.npy").compress_type != zipfile.ZIP_STORED:
                raise ValueError("it is compressed, which cobnut does not do")
            member = io.BytesIO(archive.read(f"{name}.npy"))
            read_header(member)
            member.seek(0)
            arrays[name] = np.load(member)
    return arrays
