"""The interface of a model that is written in another language, and so names its data in its own way."""

import abc
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from cobnut._data.data import Data, Entry
from cobnut._model.dimensions import Shape
from cobnut._support.source_lines import Line


class Generated(NamedTuple):
    """Each tensor has a first axis of draws."""

    values: dict[str, Tensor]
    failures: dict[str, Tensor]  # By the message of each check, the draws that have failed it.


class Generator(Protocol):
    """Computes what a program generates from its parameters, after they have been drawn."""

    parameters: dict[str, Shape]
    kinds: dict[str, tuple[Shape, bool]]  # The shape of each result, and whether it holds integers.
    row_values: int  # About how many numbers it needs for each draw.

    def __call__(
        self, parameters: Mapping[str, Tensor], count: int, device: torch.device, solve: Callable[..., Tensor]
    ) -> Generated:
        """`solve(function, *tensors)` applies a function that is too slow unless it is compiled."""


class Program(abc.ABC):
    line: Line
    generates: bool

    @abc.abstractmethod
    def __call__(self, m: Any, /, **arguments: Any) -> None: ...

    @abc.abstractmethod
    def read_entries(self, data: Data) -> dict[str, Entry]:
        """Those that it takes, of the ones that are there."""

    @abc.abstractmethod
    def seeded(self, seed: int) -> "Program":
        """This program, with that seed for any data that it draws for itself."""

    @abc.abstractmethod
    def generator(self, entries: Mapping[str, Entry], with_transformed: bool = False) -> Generator:
        """`with_transformed` adds what it records while it is sampled."""
