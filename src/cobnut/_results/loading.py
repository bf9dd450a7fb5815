"""`cn.load`."""

import os

from cobnut._results.fit import Fit
from cobnut._results.io.store import Store


def load(path: str | os.PathLike[str]) -> Fit:
    """Read a file written by `Fit.save`, or the folder of a run with `store=`. The tensors are on the CPU.

    A store may be unfinished, or still being written. Its draws are read from the disk as they are used.
    Either is first checked against its checksums, and raises ValueError if it is damaged.
    """
    from cobnut._results.io.netcdf import read

    return Fit(Store(path).load() if os.path.isdir(os.path.expanduser(path)) else read(path))
