"""The multinomial and Dirichlet-multinomial distributions."""

from typing import Self

import torch
from torch import Tensor
from torch.distributions import constraints

from cobnut import random
from cobnut._special.logarithms import safe_log
from cobnut.constraints._supports import widest_dtype
from cobnut.distributions._base.arguments import Parameter
from cobnut.distributions._base.discrete import Trials, entropy_terms
from cobnut.distributions._discrete.binomial import Binomial
from cobnut.distributions._discrete.categorical import ByClasses
from cobnut.distributions._discrete.count_draws import draw_multinomial
from cobnut.distributions._discrete.count_masses import log_dirichlet_multinomial, log_factorial, log_multinomial


class _ClassCounts(constraints.multinomial):
    """torch's constraint, with an allowance for counts that are too large to be exact in their dtype."""

    _description = "whole numbers that are not negative, and sum to total_count or less"

    def check(self, value: Tensor) -> Tensor:
        room = 1 + (torch.finfo(value.dtype).eps if value.is_floating_point() else 0)
        whole = ((value >= 0) & (value % 1 == 0)).all(-1)
        return whole & (value.to(widest_dtype(value.device)).sum(-1) <= self.upper_bound * room)


class _ClassTrials(Trials):
    """As in torch, `log_prob` takes the number of trials from the sum of the value."""

    @property
    def support(self) -> constraints.Constraint:
        return _ClassCounts(self.total_count)

    def _for_sampling(self) -> Self:
        return self._widest()

    def _trials(self) -> Tensor:
        return torch.zeros(self.batch_shape, dtype=self._dtype, device=self._device) + self.total_count


class Multinomial(ByClasses, _ClassTrials, torch.distributions.Multinomial):
    """The counts of `total_count` draws from `Categorical`. `total_count` may be a tensor, with one for each row."""

    arg_constraints = {  # noqa: RUF012
        "total_count": constraints.nonnegative_integer,
        **torch.distributions.Multinomial.arg_constraints,
    }

    def __init__(
        self,
        total_count: Parameter = 1,
        probs: Tensor | None = None,
        logits: Tensor | None = None,
        validate_args: bool | None = None,
    ) -> None:
        self._declare_classes(probs, logits, validate_args, vectors=True, total_count=total_count)
        self._keep_trials(total_count)
        if isinstance(total_count, int):  # torch's class keeps a plain integer here.
            object.__setattr__(self, "total_count", total_count)

    @property
    def mean(self) -> Tensor:
        return self._trials().unsqueeze(-1) * self.probs

    @property
    def variance(self) -> Tensor:
        return self.mean * (1 - self.probs)

    def entropy(self) -> Tensor:
        """From the binomial distribution of each count."""
        wide = self._for_sampling()
        trials, (log_probs, probs) = wide._trials(), wide._log_probs_and_probs()
        counts = wide._outcomes(len(self.param_shape))
        masses = Binomial(trials.unsqueeze(-1), probs, validate_args=False).log_prob(counts).exp()
        ways = log_factorial(trials) - (masses * log_factorial(counts)).sum((0, -1))
        return (trials * entropy_terms(log_probs).sum(-1) - ways).to(self._dtype)

    def _log_probs_and_probs(self) -> tuple[Tensor, Tensor]:
        """Normalised afresh, since many trials magnify the rounding of a narrower dtype."""
        given = self._normalised().expand(self.param_shape)
        return (given, given.exp()) if "logits" in self._argument_names else (safe_log(given), given)

    def _log_mass(self, count: Tensor) -> Tensor:
        return log_multinomial(count, *self._log_probs_and_probs())

    def _draw(self, shape: torch.Size) -> Tensor:
        return draw_multinomial(self._trials().expand(shape[:-1]), self._log_probs_and_probs()[1])

    def __repr__(self) -> str:
        return f"Multinomial(total_count: {self.total_count}, {self._argument_names[-1]}: {self.param_shape})"


class DirichletMultinomial(_ClassTrials):
    """Multinomial(`total_count`, p), where p is Dirichlet(`concentration`)."""

    arg_constraints = {  # noqa: RUF012
        "concentration": constraints.independent(constraints.positive, 1),
        "total_count": constraints.nonnegative_integer,
    }
    concentration: Tensor

    def __init__(self, concentration: Tensor, total_count: Parameter = 1, validate_args: bool | None = None) -> None:
        arguments = {"concentration": concentration, "total_count": total_count}
        classes = concentration.shape[-1:] if isinstance(concentration, Tensor) else ()
        if classes == (0,):
            raise ValueError("DirichletMultinomial: concentration is empty. Give it a last axis of classes.")
        self._declare(arguments, validate_args, event_dims={"concentration": 1}, event_shape=classes)
        self._keep_trials(total_count)

    @property
    def mean(self) -> Tensor:
        return self.total_count.unsqueeze(-1) * (self.concentration / self.concentration.sum(-1, keepdim=True))

    @property
    def variance(self) -> Tensor:
        size = self.concentration.sum(-1, keepdim=True)
        return self.mean * (1 - self.concentration / size) * ((size + self.total_count.unsqueeze(-1)) / (size + 1))

    def _log_mass(self, count: Tensor) -> Tensor:
        return log_dirichlet_multinomial(count, self.concentration)

    def _draw(self, shape: torch.Size) -> Tensor:
        probs = random.log_gamma(self.concentration.expand(shape)).softmax(-1)
        return draw_multinomial(self.total_count.expand(shape[:-1]), probs)
