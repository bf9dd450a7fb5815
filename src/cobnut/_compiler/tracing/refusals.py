"""What a model may not do while it is traced, since a kernel could not repeat it."""

from collections.abc import Mapping
from typing import Any

import torch

from cobnut._compiler.ir.graph import leaves
from cobnut._compiler.tracing.storages import Storages
from cobnut._support.source_lines import error_here
from cobnut._support.torch_internals import Operator


def refuse_side_effects(storages: Storages, func: Operator, name: str, written: list[torch.Tensor]) -> None:
    if torch.Tag.nondeterministic_seeded in func.tags:
        raise error_here(
            f"The model draws random numbers ({name}), so its density is not a function of its parameters. "
            "Declare the random quantity with m.param, or draw it outside the model. net.eval() stops dropout."
        )
    if any(storages[tensor].layout is None or not tensor.is_cpu for tensor in written):
        raise error_here(
            f"The model changes a tensor that was made outside it ({name}), which a compiled model "
            "cannot repeat. Work on a .clone() of it."
        )


def check_shared_memory(
    storages: Storages, operands: list[torch.Tensor], written: list[torch.Tensor], is_backward: bool
) -> None:
    """NumPy reads and writes with no operation that the tracer sees. Memory that it shares is not resizable."""
    if not all(tensor.untyped_storage().resizable() for tensor in written):
        raise error_here(
            "The model writes a value that depends on parameters into a tensor whose memory NumPy can read and "
            "change. Work on a .clone() of it."
        )
    for tensor in (each for each in operands if not each.untyped_storage().resizable()):
        storage = storages[tensor]
        storage.drop_stale_snapshots(tensor)
        if storage.was_changed and is_backward:
            raise error_here(
                "The model changes an array through NumPy after its tensor has been used, and the gradient needs "
                "the old values. Make the tensor with torch.tensor(array), which copies it."
            )


def refuse_value_of_ended_loop(storages: Storages, operands: Any, open_loops: Mapping[int, int]) -> None:
    if not storages.loops(operands) <= open_loops.keys():
        raise error_here(
            "The model uses a value from inside cn.scan or cn.odeint after that has ended. A compiled loop hands "
            "out only what it returns: return the value as part of y."
        )


def refuse_write_outside_loop(
    storages: Storages, name: str, written: list[torch.Tensor], open_loops: Mapping[int, int]
) -> None:
    start = max(open_loops.values(), default=0)
    if any(storages[tensor].created < start for tensor in written):
        raise error_here(
            f"A step of a loop changes a tensor that was made outside it ({name}). Pass that tensor along in the "
            "carry, or return the new values as y."
        )


def refuse_escape(storages: Storages, func: Operator, name: str, args: Any) -> None:
    """Refuses an operation that would hand a traced value, or a shape made from it, to Python."""
    if name == "index":
        escapes = any(storages.is_traced(index) and index.dtype == torch.bool for index in args[1])
    elif name == "masked_select":
        escapes = storages.is_traced(args[1])
    else:
        escapes = torch.Tag.data_dependent_output in func.tags or torch.Tag.dynamic_output_shape in func.tags
    if escapes:
        raise escape_error(storages, args)


def escape_error(storages: Storages, tree: Any) -> ValueError:
    traced = list(filter(storages.is_traced, leaves(tree)))
    if storages.loops(traced):
        return error_here(
            "The model branches on a value that changes within cn.scan or cn.odeint, or turns one into a Python "
            "value, a slice or a shape. The function is traced once for all steps, so keep it a tensor: use "
            "torch.where for a choice, torch.stack to join values, and y[t + torch.arange(2)] for y[t : t + 2]."
        )
    names = sorted(map(str, storages.origins(traced)))
    return error_here(
        f"The model branches on a parameter, or turns one into a Python value or a shape (it comes from "
        f"{', '.join(names)}). That value would be frozen in the compiled model. Keep it a tensor: use "
        "torch.where for a choice, torch.stack to join values, and torch's functions rather than math's or NumPy's."
    )
