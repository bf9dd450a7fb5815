"""Lets the path of a Stan program stand wherever a model does."""

import os
from typing import Any

from cobnut._model.programs import Program


def is_stan_path(model: Any) -> bool:
    return isinstance(model, str | os.PathLike) and str(model).lower().endswith(".stan")


def as_model(model: Any, seed: int | None = None) -> Any:
    """`seed` is for any data that a program draws for itself."""
    if is_stan_path(model):
        from cobnut._stan.model import from_stan  # Other models do not wait for the parser's import.

        model = from_stan(model)
    return model.seeded(int(seed)) if isinstance(model, Program) and seed is not None else model


def refuse_program(model: Any, message: str) -> None:
    if is_stan_path(model) or isinstance(model, Program):
        raise ValueError(message)
