"""A GPU that is not there: it takes an H100's decisions, and keeps the sources that it is asked to run."""

import torch

from cobnut._runtime.cuda import Cuda


class Recorder(Cuda):
    def __init__(self, shared_bytes=Cuda.shared_bytes, dialect=Cuda.dialect):
        self.device, self.multiprocessors, self._full = torch.device("cpu"), 132, 132 * 512
        self.largest_cluster, self.block_shared_bytes = 8, 227 * 2**10
        self.shared_bytes, self.dialect, self.sources = shared_bytes, dialect, set()

    def load(self, source, *options, **named):
        self.sources.add(source)
        return lambda *arguments: None

    def free_bytes(self):
        return 2**40
