"""Lets `torch.compile` put an operation in its graph whole; Dynamo cannot trace a function that has a `jvp`.

Marking a function imports Dynamo, which takes seconds, so this module is imported only while compiling.
"""

from typing import Any

import torch

from cobnut._operators.dispatch import call


@torch.compiler.allow_in_graph
def call_in_graph(name: str, *args: Any) -> Any:
    return call(name, *args)
