"""Loss functions with torch's arguments, each one pass over its tensors."""

from cobnut.losses._gaussian_nll import GaussianNLLLoss, gaussian_nll_loss

__all__ = ["GaussianNLLLoss", "gaussian_nll_loss"]
