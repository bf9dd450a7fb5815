"""The processes of one `torch.distributed` job. As in MPI, each is called a *rank*.

cobnut communicates through process groups of its own, and leaves the user's alone.
"""

import atexit
import contextlib
import datetime
import functools
import itertools
import json
import os
import time
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

JOIN_TIMEOUT = 60
"""Seconds to wait for the other ranks, unless the user has said that they will come."""

_FOREVER = datetime.timedelta(days=365)  # One rank's chains may take days longer than another's.
_calls = itertools.count()


class Ranks:
    """Every rank must call the same methods in the same order. This one class also serves a process by itself."""

    def __init__(self, groups: "_ProcessGroups | None" = None) -> None:
        self._groups = groups
        self.rank, self.size = (groups.rank, groups.size) if groups else (0, 1)

    def describe(self, divided: str | None) -> str:
        return f"{self.size} ranks that divide the {divided}" if self.size > 1 else "one process"

    def share(self, count: int) -> range:
        """This rank's part of `count` things. The parts differ in size by at most one."""
        return range(-(-count * self.rank // self.size), -(-count * (self.rank + 1) // self.size))

    def gather(self, value: Any) -> list[Any]:
        """Each rank's JSON value."""
        if self.size == 1:
            return [value]
        text = torch.frombuffer(bytearray(json.dumps(value).encode()), dtype=torch.uint8)
        lengths = [torch.zeros(1, dtype=torch.int64, device="cpu") for _ in range(self.size)]
        self._wait("allgather", [lengths], [torch.tensor([len(text)], device="cpu")])
        texts = [self.copy_from(rank, text, (int(length),)) for rank, length in enumerate(lengths)]
        return [json.loads(each.numpy().tobytes()) for each in texts]

    def copy_from(self, rank: int, tensor: Tensor, shape: tuple[int, ...]) -> Tensor:
        """That rank's `tensor`, which has this shape and the same dtype as ours, on the CPU."""
        copy = tensor.cpu().contiguous() if rank == self.rank else tensor.new_empty(shape, device="cpu")
        if self.size > 1 and copy.numel():
            self._wait("broadcast", copy.view(-1).view(torch.uint8), rank)
        return copy

    def adder(self, device: torch.device) -> Any:
        """A function that sums a tensor over the ranks, in place. NCCL needs a card for each rank."""
        assert self._groups is not None
        cards = self.gather(str(torch.cuda.get_device_properties(device).uuid) if device.type == "cuda" else None)
        if all(cards) and len(set(cards)) == self.size and dist.is_nccl_available():
            return lambda tensor, group=self._groups.nccl: group.allreduce([tensor]).wait()
        return lambda tensor: self._wait("allreduce", [tensor])

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        """If the block raises on any rank, it raises on all, where the others would wait for ever."""
        try:
            yield
        except BaseException as error:
            with contextlib.suppress(ConnectionError):
                self.gather(f"{type(error).__name__}: {error}")
            raise
        for rank, failure in enumerate(self.gather(None)):
            if failure:
                raise RuntimeError(f"Rank {rank} failed with {failure}")

    def own_card(self) -> contextlib.AbstractContextManager[Any]:
        """Makes "cuda" mean this rank's card, unless the program has chosen one."""
        if self.size == 1 or not torch.cuda.is_available() or torch.cuda.current_device():
            return contextlib.nullcontext()
        return torch.cuda.device(int(os.environ.get("LOCAL_RANK", self.rank)) % torch.cuda.device_count())

    def _wait(self, collective: str, *arguments: Any) -> None:
        assert self._groups is not None
        try:
            getattr(self._groups.gloo, collective)(*arguments).wait()
        except RuntimeError as error:
            raise ConnectionError(
                f"Rank {self.rank} has lost touch with another, which has probably died. If the job has store=, start "
                f"it again with resume=True. torch.distributed says: {error}"
            ) from None


ALONE = Ranks()


class _ProcessGroups:
    def __init__(self, store: Any, rank: int, size: int) -> None:
        # torchrun's store outlives the processes that it restarts.
        self.store = dist.PrefixStore(f"cobnut/{os.environ.get('TORCHELASTIC_RESTART_COUNT', '')}", store)
        self.rank, self.size = rank, size
        atexit.register(self._close)

    def _close(self) -> None:
        """Drops the groups before Python shuts down. A group's thread that freed a tensor after that would abort."""
        vars(self).pop("gloo", None)
        if group := vars(self).pop("nccl", None):
            group.abort()

    @functools.cached_property
    def gloo(self) -> Any:
        return dist.ProcessGroupGloo(dist.PrefixStore("gloo", self.store), self.rank, self.size, _FOREVER)

    @functools.cached_property
    def nccl(self) -> Any:
        options = dist.ProcessGroupNCCL.Options()
        return dist.ProcessGroupNCCL(dist.PrefixStore("nccl", self.store), self.rank, self.size, options)


@functools.cache
def _in_group(group: Any) -> _ProcessGroups:
    return _ProcessGroups(group.get_group_store(), group.rank(), group.size())


@functools.cache
def _under_torchrun() -> _ProcessGroups:
    return _ProcessGroups(*next(dist.rendezvous("env://")))


def join(is_shared: bool) -> Ranks | None:
    """The job's ranks, once all have called this.

    None if some have not called it within `JOIN_TIMEOUT`. If the user has said that the job `is_shared`, it waits
    without a limit.
    """
    if not dist.is_available():
        return ALONE
    if dist.is_initialized() and dist.get_world_size() > 1:
        groups = _in_group(dist.group.WORLD)
    elif int(os.environ.get("WORLD_SIZE", 1)) > 1 and (is_shared or dist.is_torchelastic_launched()):
        groups = _under_torchrun()
    else:
        return ALONE
    return Ranks(groups) if is_shared or _all_arrive(groups) else None


def _all_arrive(groups: _ProcessGroups) -> bool:
    """Whether every rank makes this call in time.

    The first rank to see all the others, or to time out, decides for all. After one timeout, no later call waits.
    """
    store, call, deadline = groups.store, next(_calls), time.monotonic() + JOIN_TIMEOUT
    arrived = store.add(f"came/{call}", 1)
    while arrived < groups.size and time.monotonic() < deadline and not store.check(["timed_out"]):
        time.sleep(0.005)
        arrived = store.add(f"came/{call}", 0)
    together = store.compare_set(f"verdict/{call}", "", "yes" if arrived == groups.size else "no") == b"yes"
    if not together:
        store.set("timed_out", "yes")
    return bool(together)
