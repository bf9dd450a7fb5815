"""What a run leaves behind: the `Fit`, its diagnostics and warnings, and its file."""

from cobnut.results.atomic import check_writable
from cobnut.results.fit import Fit
from cobnut.results.loading import load
from cobnut.results.problems import find_problems

__all__ = ["Fit", "check_writable", "find_problems", "load"]
