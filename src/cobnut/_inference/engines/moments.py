"""Running moments, on the device, of the parameters that `keep=` drops. They let the diagnostics cover those too."""

from collections.abc import Mapping

import numpy as np
import torch

from cobnut._inference.engines.chains import Arrays
from cobnut._inference.engines.draw_buffer import KeptValues
from cobnut._inference.engines.settings import Settings
from cobnut._results.diagnostics.batch_means import BatchMoments
from cobnut._runtime import Memory, Target, defines, kernel_source

CHECKPOINT_KEY = "moments"
_SHORTEST_BATCH = 4
_BATCHES_A_FIT, _FEWEST_BATCHES = 128, 8  # With 128, an effective sample size has an error of about an eighth.


def batches_for(chains: int) -> int:
    """How many batches each chain of a fit gets."""
    return max(_FEWEST_BATCHES, _BATCHES_A_FIT // chains // 2 * 2)


class RunningMoments:
    """A chain's kept draws fall into batches of one length. Each has a mean and a sum of squares for every element."""

    def __init__(self, target: Target, settings: Settings, kept: KeptValues) -> None:
        self._target, self._kept, self._batches = target, kept, settings.batches
        self._length = max(_SHORTEST_BATCH, -(-settings.kept // settings.batches))
        self._shape = (settings.chains, settings.batches, 2, len(kept.dropped))
        self._is_whole = True  # Whether they hold every draw. An older store's checkpoint has none.
        self.arrays: Arrays = {"moments": (self._shape, target.wide), "batch_length": ((1,), torch.int64)}

    @property
    def source(self) -> str:
        kept = self._kept
        sizes = {"FIRST_DROPPED": kept.dropped.start, "DROPPED_SIZE": len(kept.dropped), "ROW_SIZE": kept.row_size}
        return defines({**sizes, "BATCHES": self._batches}) + kernel_source("cobnut._inference.engines", "moments.h")

    def begin(self, memory: Mapping[str, Memory]) -> None:
        """`memory` holds the `arrays`, as zeros."""
        self.arguments = self._sums, self._length_on_device = memory["moments"], memory["batch_length"]
        self._target.overwrite(self._length_on_device, torch.tensor([self._length], device="cpu"))

    def extend(self, count: int, kept: int) -> None:
        """Joins neighbouring batches until there is room for `kept` draws. Every chain has `count`."""
        while self._length * self._batches < kept:
            sums, length = self._target.download(self._sums), self._length
            sizes = (count - length * torch.arange(self._batches, device=sums.device)).clamp(0, length).to(sums.dtype)
            earlier, later = sums[:, 0::2], sums[:, 1::2]
            share = (sizes[1::2] / (sizes[0::2] + sizes[1::2]).clamp(min=1))[:, None]
            gap, joined = later[:, :, 0] - earlier[:, :, 0], torch.zeros_like(sums)
            means, squares = joined[:, : self._batches // 2].unbind(2)
            means.copy_(earlier[:, :, 0] + share * gap)
            squares.copy_(earlier[:, :, 1] + later[:, :, 1] + sizes[0::2, None] * share * gap.square())
            self._target.overwrite(self._sums, joined)
            self._length *= 2
        self._target.overwrite(self._length_on_device, torch.tensor([self._length], device="cpu"))

    def results(self, count: int) -> BatchMoments | None:
        """The batches that the first `count` draws fill. None unless each half of a chain has one."""
        if not self._is_whole or count < 2 * self._length:
            return None
        return BatchMoments(self._target.download(self._sums)[:, : count // self._length], self._length)

    def named_arrays(self) -> dict[str, np.ndarray]:
        return {CHECKPOINT_KEY: self._target.download(self._sums).numpy(force=True)} if self._is_whole else {}

    def restore(self, arrays: Mapping[str, np.ndarray], has_draws: bool) -> None:
        self._is_whole = CHECKPOINT_KEY in arrays or not has_draws
        if CHECKPOINT_KEY in arrays:
            self._target.overwrite(self._sums, torch.from_numpy(arrays[CHECKPOINT_KEY]))
