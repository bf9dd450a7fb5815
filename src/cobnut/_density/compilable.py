"""Hands a model's graph to the compiler."""

import contextlib
from collections import Counter
from collections.abc import Iterator, Mapping

import torch

from cobnut._compiler.ir.expr import MAX_EXPRESSIONS, TooLong
from cobnut._compiler.ir.graph import Graph
from cobnut._compiler.program import Program, Signature, generate
from cobnut._compiler.staged_program import USUAL_ROWS, StagedProgram, generate_stages
from cobnut._model.running import BoundModel, torch_settings
from cobnut._runtime import Target
from cobnut._support.source_lines import located


class Compilable:
    bound: BoundModel
    graph: Graph
    dtype: torch.dtype

    def program(self, functions: Mapping[str, Signature], target: Target, graph: Graph | None = None) -> Program:
        with self._compiling(graph or self.graph):
            return generate(graph or self.graph, functions, self.dtype, target)

    def stages(
        self, signature: Signature, target: Target, graph: Graph | None = None, rows: int = USUAL_ROWS
    ) -> StagedProgram:
        with self._compiling(graph or self.graph):
            return generate_stages(graph or self.graph, signature, self.dtype, target, rows)

    @contextlib.contextmanager
    def _compiling(self, graph: Graph) -> Iterator[None]:
        try:
            with torch_settings(self.dtype):
                yield
        except TooLong:
            message = (
                f"The model and its gradient unroll to more than {MAX_EXPRESSIONS:,} expressions, the most that can be "
                "compiled. A Python loop is unrolled in full: vectorise it, so that each operation covers all rows, "
                "or write it with cn.scan."
            )
            lines = Counter(call.line for call in graph.calls if call.line)
            raise ValueError(located(message, lines.most_common(1)[0][0] if lines else self.bound.line)) from None
