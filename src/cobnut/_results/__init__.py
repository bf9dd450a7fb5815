"""What a run leaves behind: the `Fit`, its diagnostics and warnings, and its file."""

from cobnut._results.fit import Fit
from cobnut._results.io.atomic import check_writable
from cobnut._results.loading import load
from cobnut._results.warnings.problems import find_problems

__all__ = ["Fit", "check_writable", "find_problems", "load"]
