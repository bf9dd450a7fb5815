"""What the command writes: messages, tables and errors. Users' names stay text in all of them."""

import contextlib
import csv
import os
import re
import warnings
from collections.abc import Iterator
from pathlib import Path

import pandas as pd
import torch
import typer

from cobnut._results import Fit, check_writable
from cobnut._results.fit import sample_shape
from cobnut._results.io.atomic import replacing
from cobnut._support.source_lines import with_notes

READING_OPTIONS = (
    "sep", "decimal", "thousands", "encoding", "skiprows", "skipfooter", "na_values", "on_bad_lines", "names",
    "sheet_name", "totals", "date_format",
)  # fmt: skip
_SAME_NAME = (*READING_OPTIONS, "one_based", "zero_based", "store", "resume", "new_levels", "split")
_FLAGS = {name: f"--{name.replace('_', '-')}" for name in _SAME_NAME} | {"factors": "--factor"}
_PHRASES = {
    "dayfirst=False": "--monthfirst",
    "dayfirst=True": "--dayfirst",
    "dayfirst=": "--dayfirst, --monthfirst",
    "parse_dates=False": "--text-dates",
    "header=0 with": "--skiprows 1 with",
    " to cn.Data": "",
}
_KEYWORD = re.compile(rf"""(?<![\w'"-])({"|".join(_FLAGS)})=('[^']*'|"[^"]*"|\[[^\]]*\]|\w+)?""")


def is_first_rank() -> bool:
    return (
        not torch.distributed.is_available()
        or not torch.distributed.is_torchelastic_launched()
        or os.environ["RANK"] == "0"
    )


def _printable(text: str) -> str:
    """Names and labels are shown as text, never passed on as a terminal's control codes."""
    return "".join(each if each.isprintable() or each == "\n" else ascii(each)[1:-1] for each in text)


def say(text: str, err: bool = False) -> None:
    typer.echo(_printable(text), err=err)


@contextlib.contextmanager
def plain_messages() -> Iterator[None]:
    """A warning or an error is one message on standard error, with no traceback."""
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *where, **more: say(f"Warning: {message}", err=True)
        try:
            yield
        except BrokenPipeError:  # A reader such as `head` has seen enough.
            raise
        except Exception as error:
            kind = "" if isinstance(error, ValueError | OSError | MemoryError) else f"{type(error).__name__}: "
            say(_with_flags(f"Error: {kind}{with_notes(error)}"), err=True)
            raise typer.Exit(1) from None


def _with_flags(message: str) -> str:
    """A remedy such as `decimal=','` is spelled as the command takes it. A quoted line of the model is left alone."""

    def flag(match: re.Match[str]) -> str:
        name, value = _FLAGS[match[1]], (match[2] or "").strip("[]")
        return name if value in ("", "True", "...") else f"{name} {value.strip(chr(34))}"

    def respelled(line: str) -> str:
        for phrase, flags in _PHRASES.items():
            line = line.replace(phrase, flags)
        return _KEYWORD.sub(flag, line)

    return "\n".join(line if line.startswith("  at ") else respelled(line) for line in message.split("\n"))


def check_output(output: Path, inputs: list[Path]) -> None:
    if output.resolve() in [path.resolve() for path in inputs]:
        raise ValueError(f"--output {output} is one of the input files. Give another name, such as fit.nc.")
    check_writable(output)


def print_summary(fit: Fit) -> None:
    table = fit.summary().rename(index=_printable)
    formats = {"ess_bulk": "{:.0f}".format, "ess_tail": "{:.0f}".format, "r_hat": "{:.3f}".format}
    say(table.to_string(formatters=formats, float_format="{:.4g}".format))
    chains, draws = sample_shape(fit)
    say(f"\n{chains:,} chains of {draws:,} draws on {fit.device}, seed {fit.seed}")
    for subject, reason in fit.choices.items():
        say(f"{subject}: {reason}")


def prediction_table(predictions: Fit) -> pd.DataFrame:
    return predictions.summary()[["mean", "sd", "q5", "q50", "q95"]].rename(index=_printable)


def write_table(table: pd.DataFrame, path: Path) -> None:
    """Writes a CSV file in which no name can be taken for a spreadsheet's formula.

    A name that starts as a formula does gets an apostrophe. Every name is also quoted, since a spreadsheet that splits
    at semicolons would find a formula inside a;=1+1.
    """
    table = table.rename(index=lambda name: f"'{name}" if name.lstrip().startswith(tuple("=+-@")) else name)
    with replacing(path) as file:
        table.to_csv(file, index_label="name", encoding="utf-8-sig", quoting=csv.QUOTE_NONNUMERIC)
