"""Fit `shop` to each data set in a JSON list, one after another: `loop.py PEER FILE`. Prints JSON."""

import importlib
import json
import sys
import time
from pathlib import Path

from common import Job
from run import PEERS


def main() -> None:
    peer, sampling, started = PEERS[sys.argv[1]], 0.0, time.perf_counter()
    for seed, data in enumerate(json.loads(Path(sys.argv[2]).read_text()), 1):
        sample = importlib.import_module(peer.module).prepare(Job("shop", data, "cpu", 4, 1000, 1000), **peer.options)
        sampling += sample(seed).seconds
    print(json.dumps({"sample": sampling, "all": time.perf_counter() - started}))


if __name__ == "__main__":
    main()
