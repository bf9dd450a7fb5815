"""Reads the sums in saved fits of versions 3 and 4, and in stores of versions 1 and 2.

Those files name a term by the words that error messages used for it at the time. The words here are part of those
formats, so they must not follow the messages.
"""

import ast
import re
from typing import Any

from cobnut._density.identity import variable_key
from cobnut._model.terms import TermKind, term_key

_ADDED = "a term given to m.add"
_BEFORE_THE_SITE = {
    "the prior of ": TermKind.PRIOR,
    "the Jacobian of parameter ": TermKind.JACOBIAN,
    "observation ": TermKind.OBSERVATION,
    "the masked elements of ": TermKind.MASKED_PRIOR,
}
# The site was written with `repr`. A subclass of str puts more around the quotes, as in np.str_('a').
_QUOTED = re.compile(r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*" """, re.VERBOSE)


def _term_key(words: str) -> str | None:
    if words == _ADDED:
        return term_key(TermKind.ADDED, "")
    for start, kind in _BEFORE_THE_SITE.items():
        if words.startswith(start) and (site := _QUOTED.search(words)):
            try:
                return term_key(kind, ast.literal_eval(site[0]))
            except (SyntaxError, ValueError):
                return None
    return None


def migrate_fit_sums(sums: dict[str, float]) -> dict[str, float]:
    """Today's keys are kept. A sum whose site cannot be read is left out, since no term could be compared with it."""
    new_starts = tuple(term_key(kind, "") for kind in TermKind)
    keys = (old if old.startswith(new_starts) else _term_key(old) for old in sums)
    return {key: total for key, total in zip(keys, sums.values(), strict=True) if key}


def migrate_model_identity(stored: dict[str, Any], current: dict[str, Any], is_many: bool) -> dict[str, Any]:
    """What `model_identity` wrote in an old store, with today's keys. `current` is of the model that is to resume it.

    A variable's sum was stored under its bare name, which may be any string, even the words for a term. So only the
    model can say which are its variables. `cn.sample_many` put the number of a group before every key.
    """

    def keys_of(old: str) -> tuple[str | None, str]:
        """Its new key if it names a term, and its new key if it names a variable."""
        number, separator, words = old.partition(": ") if is_many else ("", "", old)
        term = _term_key(words)
        return term and number + separator + term, number + separator + variable_key(words)

    sums = {}
    for old, values in stored["sums"].items():
        term, variable = keys_of(old)
        if term and variable not in current["sums"]:
            sums[term] = values
        elif term and len(values) > 1:  # The variable's sum came after those of the terms.
            sums[term], sums[variable] = values[:-1], values[-1:]
        else:
            sums[variable] = values
    solved = [key for old in stored.get("solved", ()) for key in keys_of(old) if key in sums]
    return stored | {"sums": sums, "solved": solved}
