"""When, where and with which versions a run is made."""

import contextlib
import datetime
import os
import platform
import re
import shlex
import subprocess
from pathlib import Path

import torch

import cobnut

ROOT = Path(__file__).parents[1]


def first_line(*command):
    """Of the command's output. None if it fails or is not installed."""
    with contextlib.suppress(OSError, subprocess.SubprocessError, IndexError):
        return subprocess.check_output(command, cwd=ROOT, text=True, stderr=subprocess.DEVNULL).splitlines()[0]


def git_commit():
    commit = first_line("git", "rev-parse", "--short", "HEAD")
    return commit and commit + " with changes" * bool(first_line("git", "status", "--porcelain", "src"))


def processor():
    """A virtual machine may hide the model's name, but not its numbers."""
    facts = dict(re.findall(r"^(model name|cpu family|model)\s*: (.+)$", Path("/proc/cpuinfo").read_text(), re.M))
    numbers = f" (family {facts['cpu family']}, model {facts.get('model')})" if "cpu family" in facts else ""
    return facts.get("model name", platform.machine()) + numbers


def cuda_versions():
    from cuda.bindings import nvrtc

    return {
        "driver": first_line("nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"),
        "NVRTC": ".".join(map(str, nvrtc.nvrtcVersion()[1:])),
    }


def describe_run(device, commit=None):
    hardware = {"cpu": processor(), "cores": len(os.sched_getaffinity(0))}
    versions = {
        "cobnut": cobnut.__version__,
        "commit": commit or git_commit(),
        "Python": platform.python_version(),
        "torch": str(torch.__version__),
        "compiler": first_line(*shlex.split(os.environ.get("CC") or "cc"), "--version"),
    }
    if device == "cuda":
        hardware["gpu"] = torch.cuda.get_device_name()
        versions |= cuda_versions()
    date = datetime.datetime.now(datetime.UTC).isoformat(timespec="milliseconds")
    return {"date": date, "hardware": hardware, "versions": versions}
