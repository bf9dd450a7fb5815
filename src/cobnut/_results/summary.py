"""The summary table."""

import pandas as pd

from cobnut._results.diagnostics.cache import SummaryCache
from cobnut._results.posterior import Posterior


def summarise(posterior: Posterior, cache: SummaryCache) -> pd.DataFrame:
    """What is not in the `cache` is computed on the draws' device; only the table comes to the host."""
    # Plain objects, because pandas' Arrow strings cannot hold every Python string.
    rows = pd.Index(posterior.element_names(), dtype=object)
    return pd.DataFrame(cache.columns(posterior.draws), index=rows)
