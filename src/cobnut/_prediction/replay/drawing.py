"""Draws from one site's distribution, once for each of a chunk of posterior draws."""

import math

import torch
from torch import Tensor

from cobnut._model.checks.validity import along
from cobnut._prediction.replay.sites import Site
from cobnut._support.torch_internals import quiet_vmap
from cobnut.distributions._combinators.truncated import Truncated


def draw(site: Site, leaves: list[Tensor], count: int) -> Tensor:
    """Shape `(count, *site.shape)`. Each leaf starts with `count` too. A row with a bad argument is NaN."""
    valid = leaves[0].reshape(count, *[1] * (len(site.batch) - leaves[0].dim() + 1), *leaves[0].shape[1:])
    valid, dtype = valid.expand(count, *site.batch), torch.get_default_dtype()
    if not valid.any() or not math.prod(site.shape):
        return torch.full((count, *site.shape), math.nan, device=valid.device)
    if valid.all():
        return _sample(site, leaves).to(dtype)
    draws = _sample(site, _with_stand_ins(site, leaves, valid)).to(dtype)
    return draws.where(along(valid, draws), math.nan)


def _sample(site: Site, leaves: list[Tensor]) -> Tensor:
    def one(*tensors: Tensor) -> Tensor:
        _, dist, bounds = site.snapshot.rebuilt(tensors, leaves[0].device)
        dist = Truncated(dist, *bounds) if bounds else dist
        extra = len(site.batch) - len(dist.batch_shape)
        if site.batch[extra:] == dist.batch_shape:
            return dist.sample(torch.Size(site.batch[:extra]))
        return dist.expand(site.batch).sample()

    try:
        with quiet_vmap():
            return torch.vmap(one, randomness="different")(*leaves)
    except RuntimeError as error:  # A sampler that loops until it accepts, as torch's von Mises does.
        if "vmap" not in str(error) and "batching rule" not in str(error).lower():
            raise
        return torch.stack([one(*tensors) for tensors in zip(*leaves, strict=True)])


def _with_stand_ins(site: Site, leaves: list[Tensor], valid: Tensor) -> list[Tensor]:
    """Samplers raise at a bad argument, and torch's may halt the GPU. So such rows borrow a valid row's arguments."""
    donor, *row = torch.unravel_index(valid.flatten().byte().argmax(), valid.shape)
    dist = site.snapshot.rebuilt([leaf[0] for leaf in leaves], valid.device).dist
    batch_axes, changed = len(dist.batch_shape), []
    row = [place % extent for place, extent in zip(row[len(row) - batch_axes :], dist.batch_shape, strict=True)]
    by_row = valid.reshape(len(valid), -1, *site.batch[len(site.batch) - batch_axes :]).all(1)
    for leaf, shape in zip(leaves, site.snapshot.shapes, strict=True):
        if shape[:batch_axes] == dist.batch_shape == by_row.shape[1:]:
            whole = leaf.expand(len(leaf), *shape)
            changed.append(whole.where(along(by_row, whole), whole[donor, *row]))
        else:
            changed.append(leaf.where(along(valid.reshape(len(valid), -1).any(1), leaf), leaf[donor]))
    return changed
