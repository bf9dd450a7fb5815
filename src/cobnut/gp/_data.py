"""Checks the points and outputs that a user gives, and finds their scales."""

from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from cobnut.gp._system import check_missing


def _as_array(value: Any) -> np.ndarray:
    array = np.asarray(value)
    if array.dtype.kind in "cmM":  # A time would be counted in whatever unit its array has.
        raise TypeError(f"it is of type {array.dtype}")
    missing = pd.isna(array) | (value.mask if isinstance(value, np.ma.MaskedArray) else False)
    return np.where(missing, np.nan, array).astype(np.float64)


def column_names(table: Any) -> list[Any] | None:
    return list(table.columns) if isinstance(table, pd.DataFrame) else None


def in_order(name: str, table: Any, columns: list[Any] | None) -> Any:
    """If the model was made from a data frame, a later frame's columns go by name."""
    if columns is None or column_names(table) in (None, columns):
        return table
    if absent := [each for each in columns if each not in table.columns]:
        raise ValueError(f"{name} has no column {absent[0]!r:.60}. Give the columns that the model was made with.")
    return table[columns]


def as_tensor(name: str, value: Any, device: torch.device | None = None) -> Tensor:
    """An array, a data frame or a list joins `device`. A tensor must be there already."""
    if not isinstance(value, Tensor):
        try:
            return torch.tensor(_as_array(value), device=device)
        except (TypeError, ValueError) as error:
            raise TypeError(f"{name} is not a table of numbers ({error}). Give real numbers.") from None
    if value.is_complex():
        raise TypeError(f"{name} is of type {value.dtype}. Give real numbers.")
    if device is not None and value.device != device and value.dim():
        raise ValueError(f"{name} is on {value.device}, and the other data are on {device}. Move them to one device.")
    return value.to(device)


def _refuse(name: str, table: Tensor, bad: Tensor, remedy: str) -> None:
    if bad.any():
        row, column = bad.nonzero()[0].tolist()
        raise ValueError(f"{name} holds {table[row, column].item()} in row {row}, column {column}. {remedy}")


def observations(x: Any, y: Any) -> tuple[Tensor, Tensor]:
    """Copies, as two tables of one dtype, without the rows in which nothing is observed."""
    device = next((each.device for each in (x, y) if isinstance(each, Tensor)), None)
    x, y = as_tensor("x", x, device).detach(), as_tensor("y", y, device).detach()
    x, y = (each.unsqueeze(-1) if each.dim() == 1 else each for each in (x, y))
    for name, table, columns in (("x", x, "inputs"), ("y", y, "tasks")):
        if table.dim() != 2 or not table.shape[1]:
            raise ValueError(f"{name} has shape {tuple(table.shape)}. Give one table, (points, {columns}).")
    if len(x) != len(y):
        raise ValueError(f"x has {len(x):,} rows and y has {len(y):,}. Give one row of each for every point.")
    _refuse("x", x, ~x.isfinite(), "Inputs must be finite: drop the row, or fill in the value.")
    _refuse("y", y, y.isinf(), "Give finite outputs, with NaN for those that are missing.")
    narrow = all(each.is_floating_point() and each.dtype != torch.float64 for each in (x, y))
    dtype, kept = torch.float32 if narrow else torch.float64, ~y.isnan().all(1)
    return x[kept].to(dtype), y[kept].to(dtype)


def check_outputs(y: Tensor) -> None:
    missing = y.isnan()
    if len(unobserved := missing.all(0).nonzero()):
        raise ValueError(
            f"Task {unobserved[0].item()} has no observations in y. Give it some, or leave its column out."
        )
    check_missing(int(missing.sum()))


def noise_variances(noise: Any, y: Tensor) -> Tensor:
    noise, tasks = as_tensor("noise", noise, y.device).detach().double(), y.shape[1]
    if noise.shape not in ((), (1,), (tasks,)):
        raise ValueError(f"noise has shape {tuple(noise.shape)}. Give one variance, or one for each of {tasks} tasks.")
    if len(bad := noise[~((noise > 0) & noise.isfinite())]):
        raise ValueError(f"noise holds {bad[0].item()}. Give positive variances, or None to estimate them.")
    return noise.expand(tasks).clone()


def input_scales(x: Tensor) -> tuple[Tensor, Tensor]:
    """The least value and the range of each input."""
    low, high = x.double().aminmax(dim=0)
    return low, torch.where(high > low, high - low, 1.0)


def output_scales(y: Tensor) -> tuple[Tensor, Tensor]:
    """The mean and the standard deviation of each task. A constant task gets its own size, or 1, for a scale."""
    y = y.double()
    centre = y.nanmean(0)
    varies = y.nan_to_num(-torch.inf).amax(0) > y.nan_to_num(torch.inf).amin(0)
    spread = torch.where(varies, (y - centre).square().nanmean(0).sqrt(), centre.abs())
    return centre, torch.where(spread > 0, spread, 1.0)


def check_observation_noise(observation_noise: Any) -> None:
    if not isinstance(observation_noise, bool | np.bool_):
        raise TypeError(
            f"observation_noise is {observation_noise!r:.60}. Give True to add the model's noise, or False."
        )
