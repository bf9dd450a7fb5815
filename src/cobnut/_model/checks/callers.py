"""Finds the code that called a torch function, from within a mode that handles the call."""

import sys
from types import FrameType

from cobnut._support.source_lines import is_users

_RELAYS = {"torch.overrides", "torch._tensor", "torch.functional", "cobnut._model.checks.label_codes"}


def module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__", ""))


def caller() -> FrameType:
    """The first frame beyond those of the modes, and beyond those that only pass the call on."""
    found = frame = sys._getframe(1)
    while frame.f_back and not is_users(frame.f_code.co_filename):
        if frame.f_code.co_name == "__torch_function__" or (frame is found and module_of(frame) in _RELAYS):
            found = frame.f_back
        frame = frame.f_back
    return found


def is_passed_on(func: object) -> bool:
    """Whether each mode above was itself called for `func`, and is not calling it for its own ends."""
    frame = sys._getframe(1)
    while frame.f_back and not is_users(frame.f_code.co_filename):
        if frame.f_code.co_name == "__torch_function__" and frame.f_locals.get("func") != func:
            return False
        frame = frame.f_back
    return True


def is_called_by_model() -> bool:
    """Whether the model's own code called the function, perhaps through NumPy, as `np.digitize(x, edges)` does."""
    frame = caller()
    while frame.f_back and module_of(frame).partition(".")[0] == "numpy":
        frame = frame.f_back
    return is_users(frame.f_code.co_filename)
