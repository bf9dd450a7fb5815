"""cobnut's Kronecker multi-task GP as a BoTorch model."""

from cobnut.integrations.botorch._model import KroneckerMultiTaskGP

__all__ = ["KroneckerMultiTaskGP"]
