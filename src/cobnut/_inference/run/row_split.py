"""Divides a model's rows among ranks, if their densities add up to the whole's."""

from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

from cobnut._compiler.ir.graph import Value
from cobnut._data.row_subsets import Table
from cobnut._density.traced import TracedModel
from cobnut._inference.run.row_proof import RowProof
from cobnut._model.origins import data_names
from cobnut._model.run import Run
from cobnut._model.running import BoundModel
from cobnut._model.terms import Term, describe_term
from cobnut._runtime.ranks import Ranks
from cobnut._support.source_lines import located, warn_here

_SHARE_OF_A_CARD = 0.4  # The engine also holds what it computes from the data.
_REMEDY = (
    "Each rank sees only its own rows, so wrap whatever is computed from all of them, such as x.mean() or len(x), in "
    "m.constant. A model whose rows depend on each other cannot be divided."
)


def exceeds_a_card(bound: BoundModel) -> bool:
    size = sum(entry.value.nbytes for entry in bound.entries.values() if isinstance(entry.value, Tensor))
    cards = range(torch.cuda.device_count() if torch.cuda.is_available() else 0)
    return not bound.program and any(
        size > _SHARE_OF_A_CARD * torch.cuda.get_device_properties(card).total_memory for card in cards
    )


class RowSplit:
    """`part` is this rank's model. Rank 0's also has the terms that use no rows, such as the priors."""

    def __init__(self, whole: TracedModel, ranks: Ranks) -> None:
        self._whole, self._ranks, bound = whole, ranks, whole.bound
        if bound.program:
            raise ValueError('split="rows" cannot divide the data of a Stan program. Use split="chains".')
        lengths = {
            name: shape[0] for name, each in bound.entries.items() if (shape := getattr(each.value, "shape", ()))
        }
        self._rows = max(lengths.values(), default=0)
        self._divided = {name for name, length in lengths.items() if length == self._rows}
        if self._rows < ranks.size:
            raise ValueError(f'split="rows" needs a row for each of {ranks.size} ranks; the data have {self._rows}.')
        self._own = ranks.share(self._rows)

        def counted(run: Run) -> Iterable[Term]:
            by_row = (term for term in run.terms if self._divided & set(data_names(run.tracer, term.value)))
            return by_row if ranks.rank else run.terms

        with ranks.together():
            data = Table(bound.data, self._rows).part(np.array(self._own))
            own = BoundModel(bound.function, data, bound.dtype, whole.usage.constants)
            own.spares = whole.spares
            self.part = TracedModel(own, None, whole.dtype, counted, whole.may_centre, ranks.rank == 0)
            if self.part.free_shapes != whole.free_shapes or len(self.part.terms) != len(whole.terms):
                raise ValueError(f'With split="rows", the parameters or the statements depend on the rows. {_REMEDY}')
        # A location or a scale that is computed from the rows would give each rank coordinates of its own.
        centring = self.part.centring
        found = ranks.gather(centring and [centring.is_centred, [each.item() for each in centring.fingerprint]])
        if any(each != found[0] for each in found):
            self.part.centring = None
        self._proof = RowProof(whole.graph, self.part.graph, self._rows, self._own)
        sums = ranks.gather([term.value.double().sum().item() for term in self.part.terms])
        with ranks.together():
            self._check([sum(each) for each in zip(*sums, strict=True)])

    def _check(self, sums: list[float]) -> None:
        """The values at one point also show an operation that mixes rows and keeps their number, such as cumsum."""
        for ours, whole, total in zip(self.part.terms, self._whole.terms, sums, strict=True):
            found, wanted = ours.value, whole.value
            if found.shape == wanted.shape and self._divided & set(ours.data):
                found, wanted = torch.tensor(total, dtype=found.dtype), wanted.double().sum().to(found.dtype)
            fault = self._proof.fault(whole.view, ours.view, True) if isinstance(ours.view.base, Value) else False
            if fault or not self._proof.has_own_rows(wanted, found):
                term = describe_term(whole.kind, whole.site)
                message = f'With split="rows", {term} is not what it is with all the rows. {_REMEDY}'
                raise ValueError(located(message, getattr(fault, "line", whole.line)))

    def kept(self, names: list[str], were_named: bool) -> list[str]:
        """No rank could compute a recorded quantity that uses all the rows."""
        whole, part = (each.values(names).outputs for each in (self._whole, self.part))
        faults = self._ranks.gather([bool(self._proof.fault(a, b, False)) for a, b in zip(whole, part, strict=True)])
        lost = [name for name, *found in zip(names, *faults, strict=True) if any(found)]
        if lost:
            message = (
                f'With split="rows", {", ".join(map(repr, lost))} cannot be kept, since each rank has only some rows.'
            )
            if were_named:
                raise ValueError(f"{message} Take it out of keep=, and compute it afterwards with cn.predict.")
            warn_here(f"{message} cn.predict computes it afterwards.")
        return [name for name in names if name not in lost]
