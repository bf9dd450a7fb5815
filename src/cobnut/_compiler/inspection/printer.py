"""Prints what each pass has made."""

import contextlib
import typing
from typing import Any

from cobnut._compiler.inspection.print_expressions import arrays_text, rewrite_text
from cobnut._compiler.inspection.print_graph import graph_text
from cobnut._compiler.inspection.print_schedule import schedule_text, segments_text, stages_text
from cobnut._compiler.ir.passes import Pass, observing


def printing(*passes: Pass) -> contextlib.AbstractContextManager[None]:
    """Within this, the compiler prints the result of each of these passes, by default all but the many "call"s."""
    known = typing.get_args(Pass)
    if unknown := [name for name in passes if name not in known]:
        raise ValueError(f"printing: there is no pass {unknown[0]!r}. Choose among {', '.join(known)}.")

    chosen = passes or [name for name in known if name != "call"]

    def show(name: Pass, *made: Any) -> None:
        if name in chosen:
            print(f"== {name} ==\n{_text(name, *made)}\n")

    return observing(show)


def _text(name: Pass, *made: Any) -> str:
    match name:
        case "trace":
            return graph_text(*made)
        case "call":
            call, arrays = made
            return f"# {call.name}\n{arrays_text(arrays)}"
        case "least_squares" | "logarithms" | "lookahead":
            return rewrite_text(*made)
        case "lower":
            return arrays_text(*made)
        case "segments":
            return segments_text(*made)
        case "schedule" | "tiles":
            return schedule_text(*made)
        case "stages":
            return stages_text(*made)
