"""Turns the codes of labels into the numbers that a distribution describes."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Categorical, Distribution, constraints

from cobnut._model.checks.label_codes import IF_NUMBERS, Labelled
from cobnut._model.checks.validity import arguments, parts
from cobnut._model.run import Run
from cobnut._support.source_lines import error_here
from cobnut.constraints._supports import innermost
from cobnut.distributions._base.support import support_of
from cobnut.distributions._combinators.truncated import Truncated
from cobnut.distributions._discrete.ordered_logistic import OrderedLogistic

_ANSWERS = (("no", "yes"), ("false", "true"), ("n", "y"), ("f", "t"), ("0", "1"))


def labels_in(run: Run, value: Tensor) -> Labelled | None:
    """The labelled data whose codes `value` holds, as a whole or as one item of a loop or of `vmap`."""
    return run.codes.find(run.tracer.whole_series(torch.func.debug_unwrap(value)))


def as_outcome(run: Run, subject: str, dist: Distribution, value: Tensor) -> Tensor:
    """`value` in the model's dtype. A blank label is a missing outcome, NaN."""
    if isinstance(getattr(dist, "base_dist", dist), Categorical):
        run.json_indices.check_classes(value)
    numbers = value.to(torch.get_default_dtype())
    if not (labelled := labels_in(run, value)):
        return numbers
    if not _takes_labels(dist):
        raise error_here(
            f"{subject}: {type(dist).__name__} describes amounts, but the value is {labelled}. "
            f"Labels need Bernoulli or Categorical. {IF_NUMBERS}"
        )
    run.observed_labels.add(labelled.name)
    count, is_ordered = _class_count(dist), any(isinstance(each, OrderedLogistic | Truncated) for each in parts(dist))
    if count == 2 and not _names_its_classes(run, dist, labelled):
        numbers = as_successes(run, subject, labelled, value)
    elif labelled.alphabetical and is_ordered:
        raise error_here(
            f"{subject}: {type(dist).__name__} needs its classes in order, but the value is {labelled}, sorted by "
            f"spelling. List them from lowest to highest, as in cn.Data(..., coords={{{labelled.name!r}: [...]}})."
        )
    elif labelled.alphabetical and count and len(labelled.labels) < count:
        raise error_here(
            f"{subject}: {type(dist).__name__} has {count} classes, but the value is {labelled}, so nothing says which "
            f"these are. List all {count} in order, as in cn.Data(..., coords={{{labelled.name!r}: [...]}})."
        )
    return torch.where(value < 0, torch.nan, numbers)


def as_successes(run: Run, subject: str, labelled: Labelled, codes: Tensor) -> Tensor:
    """1 for a success and 0 for a failure: by the order that the labels were given, or else by what they say."""
    name, labels, key = labelled.name, labelled.labels, _yes_no_key(labelled.name)
    if labelled.alphabetical or len(labels) == 1 or key in (run.frozen or {}):
        if (meanings := _meanings(labels)) is None:
            raise error_here(
                f"{subject} has two classes, but {labelled}, does not say which is the success. List the failure and "
                f"then the success, as in cn.Data(..., coords={{{name!r}: [failure, success]}}), or compare it with "
                f"the success, as in {name} == {labels[-1]!r}."
            )
        if meanings != [0, 1]:
            # When predicting, the fit supplies these labels as coords. That must not count as the user's order.
            run.constants[key] = True
            return _recoded(codes, meanings)
    elif _meanings(labels) == [1, 0] and not run.dimensions.has_coords(name):
        # A frame's categories may be in the order of their first appearance, or of a questionnaire.
        raise error_here(
            f"{subject} has two classes, and the categories of {name!r} list {labels[1]!r} second, as the success. "
            f"Say which it is, as in cn.Data(..., coords={{{name!r}: {labels[::-1]!r}}}), or compare it with the "
            f"success, as in {name} == {labels[0]!r}."
        )
    return codes.to(torch.get_default_dtype())


def class_labels(name: str, labels: list[Any], constants: Mapping[str, Any] | None) -> list[Any]:
    """The labels of the numbers that are drawn for the outcome in data `name`, given the constants of its model."""
    if _yes_no_key(name) not in (constants or {}):
        return labels
    known = {_word(label): label for label in reversed(labels)}
    pair = next((pair for pair in _ANSWERS if _word(labels[0]) in pair), _ANSWERS[0])
    return [
        known.get(word, word if isinstance(labels[0], str) else type(labels[0])(meaning))
        for meaning, word in enumerate(pair)
    ]


def _yes_no_key(name: str) -> str:
    """The name of the constant which says that these labels mean yes and no. Saved fits hold it, so it is fixed."""
    return f"the labels of {name!r} are read by their meaning"


def _word(label: Any) -> str:
    return str(label).strip().casefold()


def _meanings(labels: Sequence[Any]) -> list[int] | None:
    """1 for each yes and 0 for each no. None if a label is neither."""
    words = list(map(_word, labels))
    if set(words) == {"f"}:  # Alone, it is as likely to be a sex or a grade.
        return None
    known = {word: meaning for pair in _ANSWERS for meaning, word in enumerate(pair)}
    has_stray_letter = "f" in words and not {"t", "true", "false"} & set(words)
    return [known[word] for word in words] if set(words) <= known.keys() and not has_stray_letter else None


def _recoded(codes: Tensor, meanings: list[int]) -> Tensor:
    found = torch.zeros(codes.shape)
    for code in (code for code, meaning in enumerate(meanings) if meaning):
        found = torch.where(codes == code, 1.0, found)
    return found


def _takes_labels(dist: Distribution) -> bool:
    """Whether the outcomes are a fixed number of classes."""
    if isinstance(dist, Truncated):
        return _takes_labels(dist.base)
    support = support_of(dist)
    classes = isinstance(support and innermost(support), (constraints.integer_interval, type(constraints.boolean)))
    return classes and not hasattr(dist, "total_count")


def _class_count(dist: Distribution) -> int | None:
    inner = innermost(support_of(dist) or constraints.real)
    if isinstance(inner, type(constraints.boolean)):
        return 2
    high = getattr(inner, "upper_bound", None)
    return int(high) + 1 if isinstance(high, int | float) else None


def _names_its_classes(run: Run, dist: Distribution, labelled: Labelled) -> bool:
    """Whether the classes are an axis that bears their labels, as with dims= on a Dirichlet. None is then a success."""
    if isinstance(innermost(support_of(dist) or constraints.real), type(constraints.boolean)):
        return False
    axes = (labels for _, value, _ in arguments(dist) for labels in run.axis_labels(value).values())
    return labelled.labels in axes
