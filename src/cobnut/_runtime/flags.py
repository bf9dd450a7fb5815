"""Errors about bad values, which a kernel finds and the host raises.

A kernel sets a flag in a table in host memory (flags.h). A GPU's table is pinned, so the host reads it without a copy
or a wait. Row 0 says whether any flag is set. Every other row belongs to one message, and holds its flag and the bad
value.
"""

import functools
import threading

import numpy as np
import torch

_ROWS = 4096
_messages: list[str] = [""]
_lock = threading.RLock()
_host = threading.local()  # A CPU kernel's errors belong to the thread that launched it.
_tables: dict[torch.device, "_FlagTable"] = {}


class _FlagTable:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        tensor = torch.zeros(_ROWS, 2, dtype=torch.float64, device="cpu", pin_memory=device.type == "cuda")
        self.address, self._rows = tensor.data_ptr(), tensor.numpy()

    def poll(self) -> None:
        if not self._rows[0, 0]:
            return
        late = ""
        if self.device.type == "cuda":
            if torch.cuda.is_current_stream_capturing():
                return
            torch.cuda.synchronize(self.device)  # A kernel that is still running would raise the flag again.
            late = f" An earlier call on {self.device} found this, and gave NaN there."
        with _lock:
            raised = np.flatnonzero(self._rows[1:, 0]) + 1
            found = [describe(_messages[row], self._rows[row, 1]) for row in raised]
            self._rows[:] = 0
        if found:
            raise ValueError(" ".join(found) + late)


def describe(message: str, value: float) -> str:
    """`message` with `value` for its `{}`, in no more digits than the value had."""
    with np.errstate(over="ignore"):
        single = np.float32(value)
    return message.replace("{}", str(single if float(single) == value else float(value)))


@functools.cache
def first_row(messages: tuple[str, ...]) -> int:
    """Reserves consecutive rows of the tables for `messages`, and returns the first."""
    with _lock:
        if len(_messages) + len(messages) > _ROWS:
            raise RuntimeError(f"There are more than {_ROWS} kinds of error message. Each must be a fixed string.")
        _messages.extend(messages)
        return len(_messages) - len(messages)


def table_for(device: torch.device) -> _FlagTable:
    if (known := _tables.get(device)) is not None:
        return known
    if device.type == "cpu":
        if not hasattr(_host, "table"):
            _host.table = _FlagTable(device)
        return _host.table
    with _lock:
        if device not in _tables:
            _tables[device] = _FlagTable(device)
        return _tables[device]


def check() -> None:
    """Waits for every GPU that has run one of cobnut's tensor operations, and raises any pending error.

    An operation that meets a bad value on a GPU, such as a negative rate, gives NaN there and goes on. The
    `ValueError` comes from a later operation, or from this function. It is raised once, and the device stays usable.
    """
    for each in list(_tables.values()):
        torch.cuda.synchronize(each.device)
        each.poll()
