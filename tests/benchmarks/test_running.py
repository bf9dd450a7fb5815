"""The running of NUTS comparisons, with made-up peers. Nothing here depends on a time."""

import copy
import json
import time
from pathlib import Path

import pytest

from benchmarks import __main__ as command
from benchmarks import nuts, peer_process, results
from benchmarks.machine import describe_run
from benchmarks.models import MODELS
from benchmarks.report import page
from benchmarks.sampling import run_cobnut
from benchmarks.workloads import POSTERIORS, Workload
from tests.benchmarks.rows import side


def on_cpu(peer, model, work, seeds, options, wait=False):
    options = copy.copy(options)
    options.device = "cpu"
    return peer_process.PeerProcess(peer, model, work, seeds, options, wait)


@pytest.fixture
def measure(tmp_path, monkeypatch):
    """From flags to rows by name. Our side samples at as many ESS a second as it keeps draws."""
    monkeypatch.setattr(peer_process, "SCRIPT", Path(__file__).with_name("fake_peer.py"))
    monkeypatch.setattr(nuts, "PeerProcess", on_cpu)
    monkeypatch.setattr(nuts, "our_sides", lambda model, options, works, seeds: {w: side(w.draws) for w in works})

    def run(flags):
        options = command.parse(["--posteriors", str(tmp_path), "--out", str(tmp_path), *flags.split()])
        command.measure(options, describe_run("cpu"))
        found = results.read_folder(tmp_path)
        page.render(found)
        return {row["name"]: row for row in found[options.device]}

    return run


def test_the_workloads_name_every_reference_posterior():
    assert tuple(MODELS) == POSTERIORS


def test_each_fate_of_a_peer_is_recorded(measure):
    peers = "cmdstan numpyro-dense nutpie stanli"
    rows = measure(f"--device cpu --parts nuts --models arK --peer-limit 9 --peers {peers}")
    assert rows["arK, cmdstan"]["theirs"] is None
    assert "it broke" in rows["arK, numpyro-dense"]["error"]
    assert rows["arK, nutpie"]["theirs"] == {"runs": [], "cold": [], "stopped_after": 9}
    slow_to_mix = rows["arK, stanli"]["theirs"]
    assert [(run["seed"], run["steps"]) for run in slow_to_mix["runs"]] == [(1, 3), (2, 3), (3, 3)]
    assert [(each["draws"], each["seconds"]) for each in slow_to_mix["cold"]] == [(1000, 3.5), (2000, 3.5)]


def test_gpu_peers_compile_together_and_sample_in_turn_beside_our_run_of_their_lengths(measure, tmp_path):
    rows = measure("--device cuda --parts nuts --models arK --lengths *:chees=50+40")
    log = (tmp_path / "log").read_text().splitlines()
    assert sorted(log[:2]) == ["ready chees", "ready numpyro"]
    assert log[2:] == ["begin numpyro", "end numpyro", "begin chees", "end chees"]
    assert "error" in rows["arK, numpyro-dense"]
    for peer, draws in (("numpyro", 500), ("chees", 40)):
        row = rows[f"arK, {peer}"]
        assert (row["draws"], row["shortened"]) == (draws, peer == "chees")
        assert row["ours"]["runs"] == side(draws)["runs"]
        assert len(row["theirs"]["runs"]) == 1


def test_a_part_that_fails_does_not_lose_the_next(measure, monkeypatch):
    monkeypatch.setitem(command.PARTS, "gp", ("absent", "rows"))
    rows = measure("--device cpu --parts gp nuts --models arK --peers")
    assert "ModuleNotFoundError" in rows[results.WHOLE_PART]["error"]
    assert "ours" in rows["arK, cobnut"]


@pytest.mark.parametrize("flags", ["--lengths arK=1+1", "--lengths ark:chees=1+1", "--device cpu --parts opencl"])
def test_bad_flags_are_refused(flags):
    with pytest.raises(SystemExit):
        command.parse(["--posteriors", ".", *flags.split()])


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_our_side_keeps_every_seed_and_one_cold_start(tmp_path):
    (tmp_path / "eight_schools").mkdir()
    (tmp_path / "eight_schools" / "data.json").write_text(json.dumps({"J": 2, "y": [1, 2], "sigma": [9, 9]}))
    works = [Workload(4, 100, 100), Workload(4, 100, 50)]
    whole, short = run_cobnut("eight_schools", tmp_path, "cpu", works, [1, 2], time.time()).values()
    assert [run["seed"] for run in short["runs"]] == [1, 2]
    assert whole["cold"] == short["cold"]
    assert whole["cold"][0]["ess"] == whole["runs"][0]["ess"]
