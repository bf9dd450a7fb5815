"""CRC-32 checksums of files and of JSON objects. They find accidents, not forgery.

A *sealed* file ends in a line that holds the checksum of all that precedes it. HDF5 and zip readers ignore the line,
and cobnut checks it before either sees the file, since HDF5 can hang or crash on damage.
"""

import json
import os
import re
import zlib
from collections.abc import Mapping
from typing import Any, BinaryIO

MISMATCH = "its contents do not match its checksum"
MISSING = "its checksum is missing"

_SEAL = b"\ncobnut crc32 %08x\n"
_SEAL_PATTERN = re.compile(rb"\ncobnut crc32 ([0-9a-f]{8})\n")
SEAL_BYTES = len(_SEAL % 0)
_BLOCK_BYTES = 2**20


def of_bytes(file: BinaryIO, start: int, count: int) -> int:
    """Reads a block at a time, and leaves the file's position alone."""
    checksum, end = 0, start + count
    for place in range(start, end, _BLOCK_BYTES):
        checksum = zlib.crc32(os.pread(file.fileno(), min(_BLOCK_BYTES, end - place), place), checksum)
    return checksum


def seal(file: BinaryIO) -> None:
    file.flush()
    file.write(_SEAL % of_bytes(file, 0, file.seek(0, os.SEEK_END)))


def verified_seal(file: BinaryIO) -> int | None:
    """The file's checksum, or None if it is not sealed. Raises ValueError if its bytes have changed."""
    start = max(0, os.fstat(file.fileno()).st_size - SEAL_BYTES)
    if not (found := _SEAL_PATTERN.fullmatch(os.pread(file.fileno(), SEAL_BYTES, start))):
        return None
    if (checksum := int(found[1], 16)) != of_bytes(file, 0, start):
        raise ValueError(MISMATCH)
    return checksum


def of_json(contents: Mapping[str, Any]) -> int:
    """The checksum of all but the key "checksum", which is where it is kept."""
    return zlib.crc32(json.dumps({key: value for key, value in contents.items() if key != "checksum"}).encode())
