"""ArviZ's plots, to an image file."""

import os
import warnings
from pathlib import Path
from typing import Any

from cobnut._results.fit import Fit, contents_of
from cobnut._results.io.atomic import replacing
from cobnut._results.io.tree import Group

KINDS = ("trace", "pair", "predictive")
_FORMATS = ("png", "svg", "pdf", "jpg", "jpeg")
_MOST_CHAINS, _MOST_TRACES, _MOST_PAIRED, _MOST_PREDICTIONS = 8, 20, 6, 100


def write_plot(fit: Fit, kind: str, names: list[str], path: Path) -> list[str]:
    """Returns notes on what it left out."""
    if (suffix := path.suffix.lower().removeprefix(".")) not in _FORMATS:
        raise ValueError(f"--output {path} does not name an image. End it with one of .{', .'.join(_FORMATS)}.")
    arviz, pyplot = _libraries()
    groups, notes = contents_of(fit).tree(), list[str]()
    group = _group(kind, groups)
    names = [Group(groups[group]).names[name] for name in _chosen(kind, names, groups[group].draws, notes)]
    tree = fit.to_xarray()
    if not (sizes := tree[group].sizes)["draw"]:
        raise ValueError("The fit has no draws to plot. Let it run, or resume it.")
    if sizes["chain"] > _MOST_CHAINS:
        notes.append(f"It shows {_MOST_CHAINS} of {sizes['chain']:,} chains.")
        tree = tree.isel(chain=slice(_MOST_CHAINS))
    # A label with dollar signs is text, not mathematics.
    with pyplot.rc_context({"text.parse_math": False, "figure.constrained_layout.use": True}), replacing(path) as file:
        _draw(arviz, tree, kind, group, names)
        pyplot.gcf().savefig(file, format=suffix, bbox_inches="tight")
    pyplot.close("all")
    return notes


def _libraries() -> tuple[Any, Any]:
    os.environ["MPLBACKEND"] = "agg"
    try:
        with warnings.catch_warnings(action="ignore"):
            import arviz
            from matplotlib import pyplot
    except ImportError as error:
        raise ValueError(f"Plots need ArviZ ({error}). Install it with: pip install arviz matplotlib") from None
    return arviz, pyplot


def _group(kind: str, groups: dict[str, Any]) -> str:
    wanted = ("posterior_predictive", "prior_predictive") if kind == "predictive" else ("posterior", "prior")
    found = [name for name in wanted if name in groups and groups[name].draws]
    if not found or (kind == "predictive" and "observed_data" not in groups):
        remedy = "Write one that does with cobnut predict, without --data" if kind == "predictive" else "Give a fit"
        raise ValueError(f"The file holds no {wanted[0].replace('_', ' ')} draws of the fitted data. {remedy}.")
    return found[0]


def _chosen(kind: str, names: list[str], draws: dict[str, Any], notes: list[str]) -> list[str]:
    sizes = {name: each.shape[2:].numel() for name, each in draws.items() if each.shape[2:].numel()}
    if unknown := [name for name in names if name not in sizes]:
        raise ValueError(f"--var {unknown[0]!r} is not in the fit. Choose from {', '.join(map(repr, sizes))}.")
    if not names:
        names = [name for name in sizes if kind != "pair" or sizes[name] == 1]
        names = names[: _MOST_PAIRED if kind == "pair" else _MOST_TRACES]
        if len(names) < len(sizes):
            notes.append(f"It shows {len(names)} of {len(sizes)} variables; --var chooses.")
    if kind == "pair" and not 2 <= (count := sum(sizes[name] for name in names)) <= 2 * _MOST_PAIRED:
        raise ValueError(f"A pair plot takes 2 to {2 * _MOST_PAIRED} elements, not {count:,}. Choose them with --var.")
    return names


def _draw(arviz: Any, tree: Any, kind: str, group: str, names: list[str]) -> None:
    count = min(_MOST_PREDICTIONS, tree[group].sizes["chain"] * tree[group].sizes["draw"])
    # With few elements, each gets a panel and so a title.
    compact = sum(tree[group][name][0, 0].size for name in names) > _MOST_TRACES
    if arviz.__version__.startswith("0."):
        data = arviz.from_datatree(tree)
        if kind == "predictive":
            arviz.plot_ppc(data, var_names=names, group=group.partition("_")[0], num_pp_samples=count, random_seed=0)
        elif kind == "pair":
            with arviz.rc_context({"plot.max_subplots": None}):
                arviz.plot_pair(
                    data, var_names=names, group=group, divergences=group == "posterior" and _can_diverge(tree)
                )
        else:
            arviz.plot_trace(data if group == "posterior" else data[group], var_names=names, compact=compact)
        return
    with arviz.rc_context({"plot.max_subplots": None, "plot.backend": "matplotlib"}):
        if kind == "predictive":
            arviz.plot_ppc_dist(tree, var_names=names, group=group, num_samples=count)
        elif kind == "pair":
            visuals = {"divergence": group == "posterior" and _can_diverge(tree)}
            arviz.plot_pair(tree, var_names=names, group=group, visuals=visuals)
        else:
            arviz.plot_trace_dist(tree, var_names=names, group=group, compact=compact)


def _can_diverge(tree: Any) -> bool:
    return "sample_stats" in tree.children and "diverging" in tree["sample_stats"]
