"""The lanes that share a chain. On CUDA a few chains would leave most of the card idle, so each gets more of it."""

import functools
from typing import NamedTuple

import torch

from cobnut._runtime import Kernel, Target, defines, kernel_source, load_fitting, prelude
from cobnut._runtime.cuda import Cuda

_SUM_WORDS = 512  # The memory through which blocks that are no cluster add up their sums.
_ROOMY_LANES = 256  # With no more on a multiprocessor, a lane has 255 registers, which hold a chain's whole state.
_CACHE_BYTES = 24 * 2**10  # What a team leaves of its shared memory, for its sums and as a cache.
_CLUSTER_ELEMENTS = 128  # The fewest for each block of a cluster.
_COOPERATING_ELEMENTS, _MOST_COOPERATING = (
    1024,
    32,
)  # The same for other blocks, and how many of those may share a chain.


class Team(NamedTuple):
    block_lanes: int
    blocks: int = 1
    is_cluster: bool = False
    resident: int | None = None  # If they are few, how many blocks share a multiprocessor's registers and memory.

    @property
    def lanes(self) -> int:
        return self.block_lanes * self.blocks

    @property
    def words(self) -> int:
        """Its share of the kernel's `team_memory`, which begins as zeros."""
        return _SUM_WORDS if self.blocks > 1 and not self.is_cluster else 0

    def room(self, target: Target) -> int:
        """The bytes that its LAUNCH_SHARED_ARRAY may take."""
        if isinstance(target, Cuda) and self.resident:
            return max(0, target.block_shared_bytes // self.resident - _CACHE_BYTES)
        return 0

    def load(
        self, target: Target, dtype: torch.dtype, body: str, name: str, teams: int, shared_bytes: int = 0
    ) -> tuple[Kernel, int]:
        """The kernel `name` of `body`, bound to its number of workers; and the lanes that a team could be given."""
        sizes = {"BLOCKS": self.blocks, "IS_CLUSTER": int(self.is_cluster), "TEAM_WORDS": self.words}
        sizes |= {"RESIDENT_TEAMS": self.resident} if self.resident else {}
        joined = kernel_source("cobnut._runtime", "cuda_blocks.h") if self.blocks > 1 else ""

        def source(lanes: int) -> str:
            return defines(sizes) + prelude(target.dialect, dtype, lanes) + joined + body

        if isinstance(target, Cuda):
            lanes = self.block_lanes
            kernel = target.load(source(lanes), name, lanes, self.words > 0, shared_bytes)
        else:
            kernel, lanes = load_fitting(target, source, name, self.block_lanes)
        return functools.partial(kernel, teams * self.blocks), lanes * self.blocks


def _resident(target: Target, chains: int) -> int | None:
    count = -(-chains // target.multiprocessors) if isinstance(target, Cuda) else None
    return count if count in (1, 2) else None


def fused_team(target: Target, chains: int, width: int, work: int) -> Team:
    """For a step of about `work` operations, in loops at most `width` long."""
    # Every warp of a team repeats the scalar work. So once teams must share multiprocessors, and fill half of the
    # device, a team gets more warps only if it has eight times the usual work for them.
    resident = _resident(target, chains)
    usual = target.lanes(chains if resident == 1 else 2 * chains, width, work)
    return Team(max(usual, target.lanes(chains, width, work // 8)), resident=resident)


def batched_team(target: Target, chains: int, size: int, metric_work: int) -> Team:
    """For the sampler's own kernel, with vectors of `size`. Each of its passes waits for memory."""
    lanes, resident = target.lanes(chains, size, 400 * size + 2 * metric_work), _resident(target, chains)
    if not isinstance(target, Cuda):
        return Team(lanes)
    # A cluster lies within one group of multiprocessors, so some of those stay idle.
    clustered = _power_of_two(
        target.largest_cluster, target.multiprocessors * 7 // 8 // chains, size // _CLUSTER_ELEMENTS
    )
    # Blocks that cooperate must all fit on the device at once. Their barrier is far slower than a cluster's.
    cooperating = _power_of_two(_MOST_COOPERATING, 2 * target.multiprocessors // chains, size // _COOPERATING_ELEMENTS)
    if cooperating >= 4 * clustered and (clustered == 1 or cooperating == _MOST_COOPERATING):
        return Team(_ROOMY_LANES, cooperating)
    if clustered > 1 and size > 2 * _ROOMY_LANES:
        return Team(_power_of_two(_ROOMY_LANES, size // clustered), clustered, is_cluster=True, resident=1)
    return Team(min(lanes, _ROOMY_LANES // resident) if resident else lanes, resident=resident)


def _power_of_two(*limits: int) -> int:
    """The largest within all the limits, or 1."""
    return int(2 ** (max(1, min(limits)).bit_length() - 1))
