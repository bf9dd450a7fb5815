"""Hidden Markov models, by the forward and backward algorithms, and dynamic linear models, by Kalman's filter."""

import numpy as np
import torch
from torch import Tensor

from cobnut import distributions as D
from cobnut._loops.scan import scan
from cobnut._stan.dataflow.boxes import Array, number
from cobnut._stan.dataflow.ops import Op
from cobnut._stan.functions.constraints import check_covariance, check_shaped
from cobnut._stan.functions.multivariate import draw_class
from cobnut._stan.functions.use import Builtin, Use, table
from cobnut.distributions._multivariate.covariance import cholesky


def _expanded(*pairs: tuple[Tensor, int]) -> list[Tensor]:
    """To one batch, as a carry needs. Each tensor is given with its core's rank."""
    batch = np.broadcast_shapes(*(each.shape[: each.dim() - rank] for each, rank in pairs))
    return [each.expand(*batch, *each.shape[each.dim() - rank :]) for each, rank in pairs]


def _filtered(logs: Tensor, moves: Tensor, first: Tensor) -> tuple[Tensor, Tensor]:
    """By time: each state's probability given the outcomes so far, and the log density of the latest outcome."""
    logs, moves, first = _expanded((logs, 2), (moves, 2), (first, 1))
    peaks = logs.detach().amax(-2)

    def step(predicted: Tensor, likelihoods: Tensor) -> tuple[Tensor, tuple[Tensor, Tensor]]:
        total = (joint := predicted * likelihoods).sum(-1)
        chances = joint / total.unsqueeze(-1)
        return (chances.unsqueeze(-1) * moves).sum(-2), (chances, total)

    chances, totals = scan(step, first, (logs - peaks.unsqueeze(-2)).exp().movedim(-1, 0))[1]
    return chances, totals.log() + peaks.movedim(-1, 0)


def _smoothed(logs: Tensor, moves: Tensor, first: Tensor) -> Tensor:
    def step(later: Tensor, chances: Tensor) -> tuple[Tensor, Tensor]:
        joint = chances.unsqueeze(-1) * moves
        now = (joint * (later / joint.sum(-2).clamp(min=torch.finfo(later.dtype).tiny)).unsqueeze(-2)).sum(-1)
        return now, now

    chances = _filtered(logs, moves, first)[0]
    return torch.cat([scan(step, chances[-1], chances[:-1].flip(0))[1].flip(0), chances[-1:]]).movedim(0, -1)


def _states(logs: Tensor, moves: Tensor, first: Tensor) -> Tensor:
    def step(reaches: Tensor, chances: Tensor) -> tuple[Tensor, Tensor]:
        state = draw_class(chances * reaches)
        return moves.take_along_dim(state[..., None, None] - 1, -1).squeeze(-1), state

    chances = _filtered(logs, moves, first)[0]
    return scan(step, torch.ones_like(chances[0]), chances.flip(0))[1].flip(0).movedim(0, -1)


def _hidden_markov(op: Op) -> Builtin:
    def builtin(use: Use, logs: Array, moves: Array, first: Array) -> Array:
        check_shaped(use, "the transition matrix", moves, "row_stochastic_matrix")
        check_shaped(use, "the initial distribution", first, "simplex")
        return use(op, logs, moves, first)

    return builtin


def _kalman(y: Tensor, design: Tensor, moves: Tensor, noise: Tensor, shocks: Tensor, *first: Tensor) -> Tensor:
    def step(state: tuple[Tensor, Tensor], outcome: Tensor) -> tuple[tuple[Tensor, Tensor], Tensor]:
        mean, covariance = moves @ state[0], moves @ state[1] @ moves.mT + shocks
        error = outcome.unsqueeze(-1) - design.mT @ mean
        factor = cholesky(design.mT @ covariance @ design + noise)
        gain = torch.linalg.solve_triangular(factor, design.mT @ covariance, upper=False).mT
        mean, covariance = (
            mean + gain @ torch.linalg.solve_triangular(factor, error, upper=False),
            covariance - gain @ gain.mT,
        )
        density = D.MultivariateNormal(error[..., 0], scale_tril=factor).log_prob(torch.zeros_like(outcome))
        return (mean, (covariance + covariance.mT) / 2), density

    matrices = (y, design, moves, noise, shocks, first[0].unsqueeze(-1), first[1])
    *_, mean, covariance = _expanded(*((each, 2) for each in matrices))
    return scan(step, (mean, covariance), y.movedim(-1, 0))[1].sum(0)


_KALMAN = Op(_kalman, "(r,t),(n,r),(n,n),(r,r),(n,n),(n),(n,n)->()")
_CHAIN = "(k,t),(k,k),(k)->"


def _dynamic_linear(use: Use, y: Array, design: Array, moves: Array, noise: Array, *others: Array) -> Array:
    noise = noise if noise.ndim == 3 else np.where(np.eye(noise.shape[1], dtype=bool), noise[:, :, None], 0.0)
    check_covariance(use, "the initial covariance", others[-1])
    return use(_KALMAN, y, design, moves, noise, *others) if y.size else number(0)


STATE_SPACE = table(
    ("hmm_marginal", _hidden_markov(Op(lambda *args: _filtered(*args)[1].sum(0), f"{_CHAIN}()"))),
    ("hmm_hidden_state_prob", _hidden_markov(Op(_smoothed, f"{_CHAIN}(k,t)"))),
    ("hmm_latent_rng", _hidden_markov(Op(_states, f"{_CHAIN}(t)", is_random=True))),
    ("gaussian_dlm_obs_lpdf", _dynamic_linear),
)
