"""Phrases that the warnings share."""

from cobnut._results.contents import Contents


def count_of(fit: Contents, stat: str) -> int:
    """The draws that are marked with that statistic."""
    return int(fit.stats[stat].count_nonzero()) if stat in fit.stats else 0


def share_of(fit: Contents, count: int) -> str:
    total = fit.chains * fit.length
    percent = 100 * count / total
    return f"{count:,} of {total:,} draws ({f'{percent:.1f}' if percent >= 0.1 else 'under 0.1'}%)"


def chains_are(chains: list[int]) -> str:
    listed = and_more([str(chain) for chain in chains[:8]], len(chains))
    return f"Chain {listed} is" if len(chains) == 1 else f"Chains {listed} are"


def and_more(named: list[str], total: int) -> str:
    *rest, last = [*named, f"{total - len(named):,} more"] if total > len(named) else named
    return f"{', '.join(rest)} and {last}" if rest else last


def printable(name: str) -> str:
    return name if name.isprintable() and name.strip() else repr(name)
