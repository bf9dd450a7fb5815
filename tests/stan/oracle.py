"""Stan's own compiler, from the CmdStan that CMDSTAN names, and cobnut's verdict on the same text."""

import os
import subprocess
from pathlib import Path

import pytest

from cobnut._stan.syntax.parser import parse_text
from cobnut._stan.syntax.positions import StanError
from cobnut._stan.types.program import check_program

needs_stanc = pytest.mark.skipif("CMDSTAN" not in os.environ, reason="CMDSTAN is not set")


def stanc(*arguments):
    return subprocess.run([Path(os.environ["CMDSTAN"], "bin", "stanc"), *arguments], capture_output=True, text=True)


def their_error(text, folder):
    (folder / "checked_by_stanc.stan").write_text(text)
    run = stanc("--info", folder / "checked_by_stanc.stan")
    return run.stderr if run.returncode else ""


def our_error(text):
    try:
        check_program(parse_text(text))
    except StanError as error:
        return str(error)
    return ""
