"""Finds a mode by L-BFGS."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

_REFUSED = 1e30  # Makes a line search step back, which infinity or NaN would not.


def maximise(
    objective: Callable[..., Tensor], start: Sequence[Tensor], max_steps: int, tolerance: float
) -> tuple[list[Tensor], bool]:
    """The best arguments found, and whether a step gained less than `tolerance` before `max_steps` were taken."""
    # The optimiser's own arithmetic is hundreds of tiny steps, each of which would wait for a GPU.
    flat = torch.cat([each.detach().flatten() for each in start]).cpu().requires_grad_()
    optimiser = torch.optim.LBFGS(
        [flat],
        max_iter=max_steps,
        max_eval=25 * max_steps,
        tolerance_grad=0,
        tolerance_change=tolerance,
        history_size=30,
        line_search_fn="strong_wolfe",
    )

    def unpacked(vector: Tensor) -> list[Tensor]:
        parts = vector.to(start[0].device).split([each.numel() for each in start])
        return [part.view(each.shape) for part, each in zip(parts, start, strict=True)]

    def loss() -> Tensor:
        value = -objective(*unpacked(flat)).cpu()
        (gradient,) = torch.autograd.grad(value, flat)
        usable = bool(value.isfinite() and gradient.isfinite().all())
        flat.grad = gradient if usable else torch.zeros_like(flat)
        return value.detach() if usable else value.new_tensor(_REFUSED)

    optimiser.step(loss)
    return unpacked(flat.detach()), optimiser.state[flat]["n_iter"] < max_steps
