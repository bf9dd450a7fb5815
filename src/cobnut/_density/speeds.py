"""The cost model: how long a step takes on each device and engine. docs/engines.md explains the terms.

Choices are made from these predictions and never from a timing, so the same call gives the same bits.
"""

import math
from typing import NamedTuple

import torch

from cobnut._compiler.costs import Work
from cobnut._runtime import Device

_CORE_RATE, _CORE_SERIAL_RATE = 1.5e10, 2e9  # Rough instructions a second.
_CORE_PRODUCT_RATE, _CORE_BLAS_RATE, _CORE_FACTOR_RATE = 5e9, 2e10, 2e9  # Multiplications a second.
_CORE_CACHE, _HOST_MEMORY_RATE = 2**20, 1.5e9  # Numbers, and numbers a second.
_BLAS_ROWS = 16  # A product with fewer rows takes about as long as one with this many.
_LANE_RATE, _LANE_PRODUCT_RATE = 2e8, 2e7
_MEMBER_RATE = 4e8  # A lane with a whole series to itself overlaps its instructions.
_SCAN = 1000  # Instructions that a team's parallel scans wait for.
_UNIT_DIM = 512  # The coordinates whose working vectors always fit in shared memory.
_UNIT_CACHE, _LANE_MEMORY_RATE = 2**13, 5e6  # Rows that a multiprocessor holds, and rows a second from beyond it.
_OVERLAPPED_WAITS = 2  # A batched stage has more threads in flight than the teams do, which hide one another's waits.
_GPU_BLAS_RATE, _GPU_MEMORY_RATE = 1.5e11, 2.5e9  # For each multiprocessor.


class Speed(NamedTuple):
    """Seconds for all chains."""

    step: float
    metric_row: float  # What each row of a dense or low-rank metric adds.


def predict(work: Work, dim: int, chains: int, device: Device, engine: str) -> Speed:
    if device.type == "cpu":
        return _on_cores(work, dim, chains, engine)
    units = torch.cuda.get_device_properties(device).multi_processor_count if isinstance(device, torch.device) else 64
    return _on_gpu(work, dim, chains, engine, units)


def _on_cores(work: Work, dim: int, chains: int, engine: str) -> Speed:
    threads = torch.get_num_threads()
    turns, row = math.ceil(chains / threads), 4 * dim / _CORE_PRODUCT_RATE
    own = 1.5e-7 + (work.pointwise + 40 * dim) / _CORE_RATE + work.serial / _CORE_SERIAL_RATE
    dense = (work.blocked + work.sweeps) / _CORE_BLAS_RATE
    reading = work.matrix_elements / _HOST_MEMORY_RATE if work.matrix_elements > _CORE_CACHE else 0
    if engine == "fused":
        products = max(reading, work.products / _CORE_PRODUCT_RATE + dense) + work.factorisations / _CORE_FACTOR_RATE
        return Speed(turns * (own + products), turns * row)
    products = max(reading, max(chains, _BLAS_ROWS) * work.products / _CORE_BLAS_RATE + chains * dense)
    # Each stage writes its results to memory, and starts its threads anew.
    shared = products + chains * (2 * own + 1e-6 * work.calls + 4 * work.factorisations / _CORE_BLAS_RATE)
    launches = 1e-5 + 3e-5 * work.calls + (1e-4 if work.longest > 2**16 else 0.0)
    return Speed(launches + max(shared / math.sqrt(threads), min(shared, 5e-4)), chains * row)


def _on_gpu(work: Work, dim: int, chains: int, engine: str, units: int) -> Speed:
    lanes = 512 * units
    team = min(max(32, min(512, lanes // chains)), max(32, work.longest, dim, work.members))
    rounds = math.ceil(chains * team / lanes)
    row = rounds * (2e-8 + 2 * dim / (team * _LANE_PRODUCT_RATE))
    serial = rounds * (work.serial - work.scanned + min(work.scanned, _SCAN)) / _LANE_RATE
    reading = work.longest / _LANE_MEMORY_RATE if work.longest > _UNIT_CACHE else 0
    # Long vectors cost a lane its waits for memory, and all chains together the memory's time.
    spilled, traffic = max(0, dim - _UNIT_DIM), chains / (units * _GPU_MEMORY_RATE)
    if engine == "fused":
        multiplications = work.products + work.blocked + work.factorisations + 2 * work.sweeps
        shared = (work.pointwise + 100 * dim + 200 * spilled) / _LANE_RATE + multiplications / _LANE_PRODUCT_RATE
        # The warps of one team compete for its cache, where a batched stage gives each a multiprocessor.
        members = math.ceil(work.members / team) * work.member / (_MEMBER_RATE if work.members <= 32 else _LANE_RATE)
        return Speed(rounds * (3e-6 + (shared + reading) / team + members) + serial + 12 * spilled * traffic, row)
    spread = chains * ((work.pointwise + 200 * dim) / _LANE_RATE + reading / _OVERLAPPED_WAITS) / lanes
    spread = max(spread, work.member / _MEMBER_RATE) + 16 * spilled * traffic
    multiplications = work.products + work.blocked + 30 * work.factorisations + 2 * work.sweeps
    products = max(chains * multiplications / _GPU_BLAS_RATE, work.matrix_elements / _GPU_MEMORY_RATE)
    return Speed(2e-5 + 5e-6 * work.calls + spread + products / units + serial, row)
