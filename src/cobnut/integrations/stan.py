"""Stan programs as cobnut models. A path that ends in `.stan` is also taken wherever a model is."""

from cobnut._stan.model import from_stan
from cobnut._stan.syntax.positions import StanError

__all__ = ["StanError", "from_stan"]
