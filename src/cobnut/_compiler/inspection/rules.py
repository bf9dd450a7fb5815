"""How the verifier reports a broken rule."""

import contextlib
from collections.abc import Callable, Iterator


class MalformedIR(AssertionError):
    """A bug in the compiler, and never a user's mistake. The message is the rule that was broken."""


def require(holds: object, rule: str) -> None:
    if not holds:
        raise MalformedIR(rule)


@contextlib.contextmanager
def showing(culprit: Callable[[], str]) -> Iterator[None]:
    """Adds to an error what was being checked, which is printed only then."""
    try:
        yield
    except MalformedIR as error:
        error.add_note(culprit())
        raise
