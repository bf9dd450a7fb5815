"""Turns each of Pyro's sites into a statement of a `Model`."""

import copy
from typing import Any

import torch
from pyro.distributions import Delta, ImproperUniform, Unit
from pyro.distributions.hmm import HiddenMarkovModel
from pyro.poutine.messenger import Messenger
from pyro.poutine.util import site_is_subsample
from torch import Tensor
from torch.distributions import Distribution, constraints

from cobnut._model.dimensions import expands_to
from cobnut._model.model import Model, run_of
from cobnut._model.terms import TermKind
from cobnut._support.source_lines import error_here
from cobnut._support.torch_internals import untraced
from cobnut.constraints._supports import bounds
from cobnut.distributions._base.support import support_of
from cobnut.integrations.pyro._masked import MaskedSite
from cobnut.integrations.pyro._weighted import Mask, Weighted, by_row, renamed_support, unmasked, weighted


class Sites(Messenger):
    """The outermost handler, so a message reaches it after plates, scales, masks and conditions have been applied."""

    def __init__(self, m: Model) -> None:
        super().__init__()
        self._m, self._run = m, run_of(m)
        self._seen: set[str] = set()
        self.masked: list[MaskedSite] = []

    def _pyro_param(self, msg: Any) -> None:
        if msg["value"] is None:
            with untraced():  # The first value may be a random one. The store keeps it for the model's later runs.
                msg["value"] = msg["fn"](*msg["args"], **msg["kwargs"])

    def _pyro_sample(self, msg: Any) -> None:
        if site_is_subsample(msg):
            _check_plate(msg)
            return
        _check_site(msg)
        name, value = msg["name"], msg["value"]
        self._seen.add(name)
        fn, mask = unmasked(msg["fn"], True if msg["mask"] is None else msg["mask"])
        scale = by_row(msg["scale"], msg["fn"], fn)
        if isinstance(fn, Delta):  # From pyro.deterministic, or what a reparameteriser leaves of a site.
            value = self._m.record(name, fn.v if value is None else value)
        if isinstance(fn, Delta | Unit):
            if mask is not False:
                self._m.add(weighted(fn.log_prob(value), scale, mask))
        elif value is None and name in self._run.known_outcomes:
            self._m.observe(name, fn, None)
            value = torch.full(fn.batch_shape + fn.event_shape, torch.nan)
        elif value is None:
            value = self._latent(name, fn, scale, mask)
        elif mask is not False:
            fn = _with_duration(fn, value)
            observed = _across_plates(value, msg) if isinstance(value, Tensor | int | float) else value
            dist = fn if _is_one(scale) else Weighted(fn, scale)
            self._m.observe(name, dist, observed, mask=None if mask is True else mask)
        msg["value"], msg["done"] = value, True

    def _latent(self, name: str, fn: Distribution, scale: Tensor | float, mask: Mask) -> Tensor:
        own, renamed = support_of(fn), renamed_support(fn)
        if own and own.is_discrete:
            raise error_here(
                f"Site {name!r} is discrete and not observed. NUTS moves continuous parameters only, and cobnut does "
                "not enumerate. Give it obs=, or sum it out with MixtureSameFamily, or torch.logsumexp and pyro.factor."
                + (" For missing outcomes, use poutine.mask and not obs_mask=." if name.endswith("_unobserved") else "")
            )
        run = self._run
        is_imputed = name.endswith("_unobserved") and name.removesuffix("unobserved") + "observed" in self._seen
        if is_imputed and isinstance(mask, Tensor):  # With no plate, Pyro would give all the missing rows one value.
            fn = fn.expand(torch.broadcast_shapes(fn.batch_shape, mask.shape))
        if mask is False or _is_flat(fn):
            value = self._m.param(name, shape=fn.batch_shape + fn.event_shape, support=renamed or own)
        else:
            plain = mask is True and _is_one(scale) and not renamed
            value = self._m.param(name, fn if plain else Weighted(fn, scale, mask))
        has_masked_elements = mask is not True and value.numel() and not run.tracer.is_traced(mask)
        if has_masked_elements and not self._has_fixed_volume(name, fn):
            jacobian = next((term for term in run.terms if term.kind is TermKind.JACOBIAN and term.site == name), None)
            masked = _masked_rows(mask, fn.batch_shape)
            self.masked.append(MaskedSite(name, value, run.tracer.inputs[-1], jacobian, masked, is_imputed))
        return value

    def _has_fixed_volume(self, name: str, fn: Distribution) -> bool:
        """Whether a flat prior on the site is proper, with a volume that depends on no other parameter."""
        run, ends = self._run, bounds(renamed_support(fn) or support_of(fn) or constraints.real)
        is_bounded = not any(run.tracer.is_traced(end) or torch.as_tensor(end).isinf().any() for end in ends)
        return is_bounded or name in run.auxiliary


def _masked_rows(mask: Mask, batch: torch.Size) -> Tensor:
    """A mask may have more axes than the site. An element then counts if any of its copies does."""
    counts = torch.as_tensor(mask) + torch.zeros(batch)
    return counts.sum_to_size(batch) == 0


def _with_duration(fn: Distribution, value: Any) -> Distribution:
    """A hidden Markov model with no duration takes that of its value."""
    if isinstance(fn, HiddenMarkovModel) and fn.duration is None and torch.as_tensor(value).dim() >= fn.event_dim:
        fn = copy.copy(fn)
        fn._event_shape = torch.Size([torch.as_tensor(value).shape[-len(fn.event_shape)], *fn.event_shape[1:]])
    return fn


def _is_one(scale: Tensor | float) -> bool:
    return not isinstance(scale, Tensor) and scale == 1


def _is_flat(fn: Distribution) -> bool:
    return _is_flat(fn.base_dist) if isinstance(fn, torch.distributions.Independent) else type(fn) is ImproperUniform


def _check_plate(msg: Any) -> None:
    size, count = msg["fn"].size, msg["fn"].subsample_size if msg["value"] is None else len(msg["value"])
    if count is not None and count < size:
        raise error_here(
            f"Plate {msg['name']!r} subsamples {count} of its {size} rows, and NUTS needs the density of them all. "
            "Leave out subsample_size and subsample."
        )


def _check_site(msg: Any) -> None:
    if not isinstance(msg["fn"], Distribution):
        raise error_here(
            f"Site {msg['name']!r} has {msg['fn']!r:.60} where a distribution belongs. "
            "Give one built on torch's, such as pyro.distributions.Normal(0, 1)."
        )
    if msg["args"] or msg["kwargs"]:
        raise error_here(
            f"Site {msg['name']!r} passes {(*msg['args'], *msg['kwargs'])} on to its distribution. "
            "For several values, use pyro.plate or .expand()."
        )


def _across_plates(observed: Tensor | float, msg: Any) -> Tensor:
    """An observed value, repeated as Pyro would where that is plainly meant: if it is one number, or if plates declare
    every axis. Other shapes are left for `m.observe` to judge, since (N, 1) against (N,) is a mistake in Pyro too."""
    value, fn = torch.as_tensor(observed), msg["fn"]
    shape, plates = fn.batch_shape + fn.event_shape, {frame.dim for frame in msg["cond_indep_stack"]}
    declared = all(size == 1 or dim in plates for dim, size in enumerate(fn.batch_shape, -len(fn.batch_shape)))
    return value.expand(shape) if expands_to(value.shape, shape) and (declared or value.numel() == 1) else value
