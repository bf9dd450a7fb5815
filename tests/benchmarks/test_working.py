"""The working models' benchmarks. Nothing here depends on a time."""

import argparse
import sys

import numpy as np
import pytest

from benchmarks import __main__ as command
from benchmarks import results
from benchmarks.machine import describe_run
from benchmarks.report import page
from benchmarks.working import ours, parts, turns
from benchmarks.workloads import WORKING
from tests.benchmarks.rows import side

# Stands in for a worker. It hangs if its model is "hmm", and fails at 128 chains if that is "saas".
FAKE = """
import pickle, sys, time
from pathlib import Path
folder = Path(sys.argv[-1])
job = pickle.loads((folder / "job.pickle").read_bytes())
def log(event): print(event, job["model"], job["side"], file=open(LOG, "a"))
log("ready"), (folder / "ready").touch(), sys.stdin.readline(), log("begin")
found = {"times": [1 if job["side"] == "ours" else 8], "engine": "fused", "version": "fake 1"}
is_peer = job["side"] == "theirs"
last = ("error", "it broke") if is_peer and job["model"] == "saas" else (128, found)
(folder / "results.pickle").write_bytes(pickle.dumps((4, found)))
time.sleep(60 * (is_peer and job["model"] == "hmm"))
(folder / "results.pickle").write_bytes(pickle.dumps((4, found)) + pickle.dumps(last))
"""


def measured(folder, flags):
    options = command.parse(["--out", str(folder), "--device", "cuda", *flags.split()])
    command.measure(options, describe_run("cpu"))
    found = results.read_folder(folder)
    return {row["name"]: row for row in found["cuda"]}, page.render(found)[page.PAGE]


def test_all_compile_and_then_each_has_its_turn_and_a_failure_costs_one_cell(tmp_path, monkeypatch):
    (tmp_path / "fake.py").write_text(FAKE.replace("LOG", repr(str(tmp_path / "log"))))
    monkeypatch.setattr(turns, "PROGRAM", ["-S", tmp_path / "fake.py"])
    monkeypatch.setattr(turns.os, "sched_getaffinity", lambda _: range(3))
    rows, text = measured(tmp_path, "--parts steps --models spatial saas hmm --peer-limit 1")
    assert [line.split()[0] for line in (tmp_path / "log").read_text().splitlines()] == ["ready"] * 6 + ["begin"] * 6
    assert {name: row["error"] for name, row in rows.items() if "error" in row} == {
        "saas, 128 chains": "RuntimeError: it broke",
        "hmm, 128 chains": "RuntimeError: It was stopped.",
    }
    assert "a step over NumPyro's, geometric mean | at least 7 | 8.00 (4 of 20) | met so far |" in text


def test_a_worker_reports_why_it_failed():
    job = {"side": "points", "measure": "absent"}
    ((_, (found,)),) = turns.in_turns({"a": [job]}, argparse.Namespace(peer_python=sys.executable))
    with pytest.raises(RuntimeError, match="AttributeError"):
        found["step"]


def test_a_fit_is_judged_by_the_elements_that_move(tmp_path, monkeypatch):
    draws = np.random.default_rng(1).normal(size=(4, 50, 2, 2)) * np.tri(2)
    run = {"seed": 1, "seconds": 20.0, "warmup_seconds": 10.0, "steps": 7.0, "divergences": 0, "draws": [draws]}
    theirs = turns.Results({"compiled": {"compile_seconds": 5.0}, 1: run})
    own = turns.Results(side=side(1000) | {"answer": {"seconds": 3.0, "is_usable": True}})
    monkeypatch.setattr(parts, "in_turns", lambda jobs, options: [("spatial", [own, theirs])])
    options = command.parse(["--device", "cpu", "--parts", "fits"])
    (row,) = parts.fit_rows(options)
    ess = row["theirs"]["runs"][0]["ess"]
    assert 100 < ess < 400
    text = page.render({"cpu": [row | {"part": "fits", "run": describe_run("cpu")}]})[page.PAGE]
    assert f"| about {15 + 10 * 400 / ess:.1f} |" in text


@pytest.mark.slow
def test_our_steps_make_whole_trees():
    assert all(hasattr(module, model) for model in WORKING for module in (ours.points, ours.in_cobnut, ours.datasets))
    ((chains, found),) = ours.steps(lambda: None, "volatility", 0.01, "cpu", [3])
    assert chains == 3 and min(found["times"]) > 0
