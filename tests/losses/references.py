"""What the tests of the losses share."""

import torch

REDUCTIONS = ["mean", "sum", "none"]


def operands(*shapes, device="cpu", dtype=torch.float32):
    """An input, a target and a variance."""
    generator = torch.Generator().manual_seed(1)
    input, target, root = (torch.randn(shape, generator=generator) for shape in (shapes * 3)[:3])
    return [each.to(device, dtype) for each in (input, target, root.square() + 0.1)]


def formula(input, target, var, reduction="mean"):
    losses = (var.double().log() + (input.double() - target.double()) ** 2 / var.double()) / 2
    return losses if reduction == "none" else getattr(losses, reduction)()


def loss_and_gradients(function, tensors, wanted=(0, 1, 2), **options):
    tensors = [each.detach().requires_grad_(place in wanted) for place, each in enumerate(tensors)]
    loss = function(*tensors, **options)
    weights = torch.arange(loss.numel(), device=loss.device).view(loss.shape) % 7 + 0.5
    return loss, *torch.autograd.grad(loss, [tensors[place] for place in wanted], weights.to(loss.dtype))
