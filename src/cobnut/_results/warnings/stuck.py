"""Find chains that never or hardly move."""

import torch
from torch import Tensor

from cobnut._results.diagnostics.chunks import chunks
from cobnut._results.io.mapped import working_device

# A working NUTS chain moves on most transitions.
MIN_MOVING_SHARE = 0.1
# Working chains vary in log density by similar amounts, about sqrt(dim / 2).
MIN_RELATIVE_SPREAD = 0.01


def stuck_chains(variables: list[Tensor], lp: Tensor | None) -> list[int]:
    """Chains that rarely leave their place, or whose steps are minute beside the other chains'."""
    if not any(variable.numel() for variable in variables):
        return []
    # The log density nearly always settles the matter, without a pass over the draws.
    # It cannot when the density is flat, so the draws have the last word.
    if lp is None:
        return _rarely(_moves(variables)).nonzero().flatten().tolist()
    lp = lp.double()
    moves = _changes(lp)
    if _rarely(moves).any():
        moves |= _moves(variables).to(lp.device)
    spread = lp.std(1)
    creeping = spread < MIN_RELATIVE_SPREAD * spread.nanmedian()
    return (_rarely(moves) | creeping).nonzero().flatten().tolist()


def _moves(variables: list[Tensor]) -> Tensor:
    chains, draws = variables[0].shape[:2]
    moves = torch.zeros((chains, draws - 1), dtype=torch.bool, device=working_device(variables))
    for chunk in chunks(variables):
        moves |= _changes(chunk).any(0)
    return moves


def _changes(series: Tensor) -> Tensor:
    # Not `!=`, which would count a NaN that stays NaN as a move.
    return series.diff().abs() > 0


def _rarely(moves: Tensor) -> Tensor:
    return moves.sum(1) < MIN_MOVING_SHARE * moves.shape[1]
