"""What a store records of a call of `cn.sample_many`, and what its ranks compare."""

from typing import Any

import torch

from cobnut._density.identity import data_identity, digest, model_identity, rough_sums
from cobnut._inference.run.options import Options
from cobnut._many.data_sets import DataSets
from cobnut._many.groups import Grouping


def models_identity(grouping: Grouping) -> dict[str, Any]:
    """The `model_identity` of every group's trace, as one."""
    models = [model_identity(group.traced) for group in grouping.groups]
    members = [group.members.tolist() for group in grouping.groups]
    return models[0] | {
        "sums": {f"{number}: {key}": own for number, each in enumerate(models) for key, own in each["sums"].items()},
        "solved": [f"{number}: {key}" for number, each in enumerate(models) for key in each["solved"]],
        "constants": [
            *(own for each in models for own in each["constants"]),
            *(rough_sums(table) for group in grouping.groups for table in group.tables),
        ],
        "graph": digest(*(each["graph"] for each in models)),
        "shapes": digest(members, *(each["shapes"] for each in models)),
    }


def call_identity(sets: DataSets, grouping: Grouping, options: Options, by: str) -> dict[str, Any]:
    division = digest(sets.labels_as_given, torch.from_numpy(sets.owners))
    return {
        "by": by,
        "options": options.recorded(),
        "data": data_identity(sets.whole) | {by: division},
        "model": models_identity(grouping),
        "capacities": [group.capacity for group in grouping.groups],
    }
