"""A fit as CmdStan would have written it: for each chain a CSV file, and the JSON file that cmdstanpy 2 looks for."""

import itertools
import json
import os
import re
import unicodedata
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from cobnut._results.contents import Contents
from cobnut._results.io.atomic import replacing
from cobnut._results.posterior import Posterior

_STATS = {
    "lp__": "lp",
    "accept_stat__": "acceptance_rate",
    "stepsize__": "step_size",
    "treedepth__": "tree_depth",
    "n_leapfrog__": "n_steps",
    "divergent__": "diverging",
    "energy__": "energy",
}
_VERSION = {"stan_version_major": 2, "stan_version_minor": 36, "stan_version_patch": 0}  # Whose layout this follows.
_BLOCK_VALUES = 2**18

_HEAD = """\
# model = cobnut_model
# method = sample
#   sample
#     num_samples = {draws}
#     num_warmup = {warmup}
#     save_warmup = false
#     thin = 1
#     algorithm = {algorithm}
#       hmc
#         engine = nuts
#           nuts
#             max_depth = {max_depth}
#         metric = diag_e
# id = {chain}
"""
_ADAPTATION = "# Adaptation terminated\n# Step size = {}\n# Diagonal elements of inverse mass matrix:\n# nan\n"
_TIMES = """\
#
#  Elapsed Time: 0 seconds (Warm-up)
#                {0:.3f} seconds (Sampling)
#                {0:.3f} seconds (Total)
#
"""


def check_folder(folder: Path, chains: int) -> list[Path]:
    """The chains' files, if they can be written there."""
    paths = [folder / f"chain-{chain + 1}.csv" for chain in range(chains)]
    if folder.exists() and not folder.is_dir():
        raise NotADirectoryError(f"{folder} is a file. Give a folder, which gets one file for each chain.")
    if stale := sorted(set(folder.glob("chain-*.csv")) - set(paths)):
        raise FileExistsError(f"{stale[0]} would be read with this fit, and is another's. Give a new folder.")
    return paths


def write(folder: str | os.PathLike[str], contents: Contents) -> list[Path]:
    (chains, draws), posterior, stats = contents.sample_shape, contents.posterior, contents.stats
    if not draws:
        raise ValueError("The fit has no draws to write. Let it run, or resume it.")
    paths = check_folder(Path(folder).expanduser(), chains)
    paths[0].parent.mkdir(parents=True, exist_ok=True)
    is_nuts = stats.keys() >= set(_STATS.values())
    zeros = torch.zeros(()).expand(chains, draws)
    stat_columns = list(_STATS) if is_nuts else ["lp__", "accept_stat__"]
    leading = {column: stats.get(_STATS[column], zeros) for column in stat_columns}
    columns, order = _columns(posterior)
    header, order = ",".join([*leading, *columns]), [*range(len(leading)), *(len(leading) + each for each in order)]
    facts = {
        "draws": draws,
        "warmup": contents.facts.warmup or 1,  # cmdstanpy 1 refuses 0.
        "algorithm": "hmc" if is_nuts else "fixed_param",
        "max_depth": _depth_limit(stats) if is_nuts else 0,
    }
    version = "".join(f"# {key} = {value}\n" for key, value in _VERSION.items())
    for chain, path in enumerate(paths):
        head = version + _HEAD.format(chain=chain + 1, **facts)
        adaptation = _ADAPTATION.format(stats["step_size"][chain].mean().item()) if is_nuts else ""
        series = [each[chain] for each in (*leading.values(), *posterior.draws.values())]
        step = 1 + _BLOCK_VALUES // header.count(",")
        with replacing(path) as file:
            file.write(f"{head}{header}\n{adaptation}".encode())
            for start in range(0, draws, step):
                rows = np.hstack([_by_column(each[start : start + step]) for each in series])
                np.savetxt(file, rows[:, order], "%.17g", ",")
            file.write(_TIMES.format(contents.facts.timings.get("sample", 0)).encode())
        with replacing(path.with_name(f"{path.stem}_config.json")) as file:
            file.write(json.dumps(_configuration(path.name, chain + 1, facts), indent=1).encode())
    return paths


def _depth_limit(stats: Mapping[str, Tensor]) -> int:
    """Stan's tools count the draws at this depth as having been stopped."""
    deepest = int(stats["tree_depth"].max())
    return deepest if stats["reached_max_treedepth"].any() else max(10, deepest + 1)


def _by_column(draws: Tensor) -> np.ndarray:
    """In Stan, the first index runs fastest."""
    return draws.numpy(force=True).astype(np.float64).reshape((len(draws), draws.shape[1:].numel()), order="F")


def _columns(posterior: Posterior) -> tuple[list[str], list[int]]:
    """Their names in Stan's order, and where each lies among those of `_by_column`. Only tuples differ in that."""
    names, keys, firsts = [], [], dict[str, int]()
    for name, own in stan_names(list(posterior.draws)).items():
        levels, shape = re.findall(r"(\w+)(\[,*\])?", own), posterior.draws[name].shape[2:]
        ranks = [max(len(axes) - 1, 0) for _, axes in levels[:-1]]
        numbers = [firsts.setdefault(levels[0][0], len(firsts)), *(int(member) for member, _ in levels[1:])]
        ends = [0, *itertools.accumulate(ranks), len(shape)]
        for index in np.ndindex(*reversed(shape)):
            parts = [index[::-1][start:end] for start, end in itertools.pairwise(ends)]
            spelled = (
                "".join([word, *(f".{at + 1}" for at in part)]) for (word, _), part in zip(levels, parts, strict=True)
            )
            names.append(":".join(spelled))
            keys.append([(number, part[::-1]) for number, part in zip(numbers, parts, strict=True)])
    order = sorted(range(len(keys)), key=keys.__getitem__)
    return [names[place] for place in order], order


def stan_names(names: list[str]) -> dict[str, str]:
    """Stan's identifiers, so that no name is taken for an index, a statistic or a spreadsheet's formula."""

    def usable(name: str) -> str:
        if re.fullmatch(r"[A-Za-z]\w*((\[,*\])?:\d+)+", name, re.ASCII):  # A member of a tuple.
            return name
        plain = "".join(each for each in unicodedata.normalize("NFKD", name) if not unicodedata.combining(each))
        plain = re.sub("__+$", "_", re.sub("[^A-Za-z0-9_]", "_", plain))
        return plain if plain[:1].isalpha() else f"v{plain}"

    found, taken = {}, {name for name in names if name == usable(name)}
    for name in names:
        found[name], copy = usable(name), 1
        while found[name] != name and found[name] in taken:
            copy += 1
            found[name] = f"{usable(name)}_{copy}"
        taken.add(found[name])
    return found


def _configuration(file: str, chain: int, facts: Mapping[str, object]) -> dict[str, object]:
    algorithm = {
        "value": facts["algorithm"],
        "hmc": {"engine": {"value": "nuts", "nuts": {"max_depth": facts["max_depth"]}}},
    }
    sample = {
        "num_samples": facts["draws"],
        "num_warmup": facts["warmup"],
        "save_warmup": False,
        "thin": 1,
        "num_chains": 1,
    }
    return {
        **{f"stan_{key.rpartition('_')[2]}_version": str(value) for key, value in _VERSION.items()},
        "model_name": "cobnut_model",
        "method": {"value": "sample", "sample": sample | {"algorithm": algorithm}},
        "id": chain,
        "output": {"file": file, "sig_figs": 17},
    }
