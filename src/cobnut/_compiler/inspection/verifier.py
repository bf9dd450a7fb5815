"""Checks what each pass has made against what the later ones rely on."""

import contextlib
from typing import Any

from cobnut._compiler.inspection.rules import MalformedIR
from cobnut._compiler.inspection.verify_expressions import ExpressionVerifier
from cobnut._compiler.inspection.verify_graph import verify_graph
from cobnut._compiler.inspection.verify_schedule import verify_schedule, verify_segments, verify_stages
from cobnut._compiler.ir.passes import Pass, observing


def verifying() -> contextlib.AbstractContextManager[None]:
    """Within this, the first pass whose result breaks a rule raises `MalformedIR`."""
    return observing(_Verifier())


class _Verifier:
    def __init__(self) -> None:
        self._expressions = ExpressionVerifier()

    def __call__(self, name: Pass, *made: Any) -> None:
        try:
            self._verify(name, *made)
        except MalformedIR as error:
            error.add_note(f"Found after the pass {name!r}.")
            raise

    def _verify(self, name: Pass, *made: Any) -> None:
        match name:
            case "trace":
                self._expressions = ExpressionVerifier()  # The last one holds on to another function's expressions.
                verify_graph(*made)
            case "call":
                self._expressions.verify_call(*made)
            case "least_squares" | "logarithms" | "lookahead":
                self._expressions.verify_rewrite(*made)
            case "lower":
                self._expressions.verify_outputs(*made)
            case "segments":
                verify_segments(self._expressions, *made)
            case "schedule" | "tiles":
                verify_schedule(self._expressions, *made)
            case "stages":
                verify_stages(self._expressions, *made)
