"""Saves the tensors of a run on the fitted rows, and tags them so that their later uses can be traced back."""

from torch import Tensor

from cobnut._compiler.tracing.trace import Tracer
from cobnut._model.origins import Origin
from cobnut._prediction.freezing.calls import Call, CallSite, CallWatcher
from cobnut._prediction.freezing.fitted_calls import FittedValue
from cobnut._prediction.freezing.shapes import copied
from cobnut._prediction.replay.snapshot import Snapshot
from cobnut._support.torch_internals import is_view, untraced


class Marks:
    def __init__(self, watcher: CallWatcher) -> None:
        self._watcher = watcher
        self._tags: dict[CallSite, Origin] = {}
        self._left_torch: dict[float, frozenset[Origin]] = {}  # The tags of each number that has left torch.

    @property
    def tracer(self) -> Tracer:
        return self._watcher.run.tracer

    def can_save(self, tensors: list[Tensor]) -> bool:
        """A function of parameters cannot be saved inside a loop, whose step must trace to one graph each time."""
        return not (self.tracer.open_loops and any(map(self.tracer.is_traced, tensors)))

    def save(self, tensor: Tensor) -> FittedValue:
        snapshot = Snapshot(self.tracer, tensor) if self.tracer.is_traced(tensor) else None
        return FittedValue(copied(tensor), snapshot, self._watcher.run.codes.find(tensor))

    def tag(self, call_site: CallSite) -> Origin:
        """An origin that marks every tensor computed from what is frozen at this call site."""
        return self._tags.setdefault(call_site, Origin("call", str(len(self._tags))))

    def follow_number(self, call: Call, number: float) -> None:
        """Keeps the tags of a number that the call hands to Python, where it has no origins."""
        origins = self.tracer.origins(call.operands)
        self._left_torch[number] = frozenset(each for each in origins if each.kind == "call")

    def tag_results(self, call: Call, results: list[Tensor]) -> None:
        """Tags the results with this call site, and with the tags of any Python numbers among its operands."""
        numbers = [each for each in call.operands if isinstance(each, float)]
        tags = {self.tag(call.site)}.union(*(self._left_torch.get(each, ()) for each in numbers))
        self.add_origins(call, results, tags)

    def add_origins(self, call: Call, results: list[Tensor], tags: set[Origin]) -> None:
        """A view is left out, since it shares its origins with all of its base."""
        with untraced():
            for each in results:
                if each is call.target or not is_view(each):
                    self.tracer.add_origins(each, tags)
