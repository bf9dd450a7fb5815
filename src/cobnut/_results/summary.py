"""The summary table."""

import pandas as pd

from cobnut._results.diagnostics.measures import Chunk, Statistic, measure
from cobnut._results.posterior import Posterior

COLUMNS: dict[str, Statistic] = {
    "mean": Chunk.mean,
    "sd": Chunk.sd,
    "q5": lambda chunk: chunk.quantile(0.05),
    "q50": lambda chunk: chunk.quantile(0.5),
    "q95": lambda chunk: chunk.quantile(0.95),
    "mcse_mean": Chunk.mcse_mean,
    "mcse_sd": Chunk.mcse_sd,
    "ess_bulk": Chunk.ess_bulk,
    "ess_tail": Chunk.ess_tail,
    "r_hat": Chunk.rhat,
}


def summarise(posterior: Posterior) -> pd.DataFrame:
    """Compute the columns on the draws' device; only the table comes to the host."""
    columns = measure(list(posterior.draws.values()), COLUMNS)
    # Plain objects, because pandas' Arrow strings cannot hold every Python string.
    rows = pd.Index(posterior.element_names(), dtype=object)
    return pd.DataFrame({name: values.cpu().numpy() for name, values in columns.items()}, index=rows)
