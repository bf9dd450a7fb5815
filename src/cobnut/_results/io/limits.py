"""Limits on the memory and recursion that reading a saved fit or a store may take."""

import json
import re
from typing import Any

import numpy as np

MAX_NESTING = 100
MAX_EXPANSION = 100
"""Bytes of arrays for each byte of a fit's file. cobnut does not compress, but another program may have."""


def parse_json(text: str | bytes) -> dict[str, Any]:
    """A JSON object. Its depth is measured first, since the parser recurses."""
    raw = text.encode() if isinstance(text, str) else text
    outside_strings = b"".join(re.sub(rb"\\.", b"", raw).split(b'"')[::2])
    signs = np.frombuffer(re.sub(rb"[^][{}]+", b"", outside_strings), np.uint8)
    depth = np.where(np.isin(signs, list(b"[{")), 1, -1).cumsum().max(initial=0)
    if depth > MAX_NESTING:
        raise ValueError(f"its JSON is nested {depth:,} deep, and the limit is {MAX_NESTING}")
    if not isinstance(contents := json.loads(raw.decode()), dict):
        raise ValueError("its JSON is not an object")
    return contents
