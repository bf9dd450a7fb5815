"""The terms of a log density. Each has a kind, and a site: the name of the statement that made it."""

import enum
from typing import NamedTuple

from torch import Tensor

from cobnut._support.source_lines import Line


class TermKind(enum.Enum):
    """Saved fits and stores hold these values, so they must never change."""

    PRIOR = "prior"
    JACOBIAN = "jacobian"
    OBSERVATION = "observation"
    ADDED = "added"  # By `m.add`, which takes no name, so the site is empty.
    MASKED_PRIOR = "masked_prior"  # A stand-in prior for the masked elements of a latent site of Pyro's.
    CONDITION = "condition"  # Zero where a condition on parameters holds, and otherwise minus infinity.


class Term(NamedTuple):
    kind: TermKind
    site: str
    line: Line | None
    value: Tensor  # Not yet summed.
    holds: Tensor | None = None  # For a condition: the rows in which it holds.
    failure: str = ""  # For a condition: what to tell the user when it does not hold.


_DESCRIPTIONS = {
    TermKind.PRIOR: "the prior of {!r}",
    TermKind.JACOBIAN: "the Jacobian of parameter {!r}",
    TermKind.OBSERVATION: "observation {!r}",
    TermKind.ADDED: "a term given to m.add",
    TermKind.MASKED_PRIOR: "the masked elements of {!r}",
    TermKind.CONDITION: "a condition on {!r}",
}


def describe_term(kind: TermKind, site: str) -> str:
    """A term as messages name it. Nothing compares or stores these words, so they may be changed."""
    return _DESCRIPTIONS[kind].format(site)


def term_key(kind: TermKind, site: str) -> str:
    """A term as saved fits and stores name it."""
    return ":".join((kind.value, site))


def kind_and_site(key: str) -> tuple[TermKind, str]:
    """The inverse of `term_key`."""
    kind, _, site = key.partition(":")
    return TermKind(kind), site
