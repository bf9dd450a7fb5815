"""Several processes on loopback."""

import json
import os
import socket
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import torch

import cobnut as cn
from cobnut._runtime import ranks
from tests.devices import needs_cuda
from tests.inference.run import ranks_script
from tests.inference.run.ranks_script import DATA, line
from tests.results.builders import assert_same_draws
from tests.statistics import assert_mean

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}


def address():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return "127.0.0.1", str(server.getsockname()[1])


def torchrun(count, *arguments):
    host, port = address()
    launcher = [
        "-m",
        "torch.distributed.run",
        f"--nproc-per-node={count}",
        f"--master-addr={host}",
        f"--master-port={port}",
    ]
    command = [sys.executable, *launcher, ranks_script.__file__, *map(str, arguments)]
    return subprocess.run(command, env=os.environ | LOOPBACK, capture_output=True, text=True, timeout=400)


def assert_exact(fit, priors=1):
    design = np.column_stack([np.ones(31), DATA["x"] - DATA["x"].mean()])
    covariance = np.linalg.inv(design.T @ design + priors * 25 * np.eye(2))
    centre = torch.from_numpy(covariance @ design.T @ DATA["y"])
    assert_mean(fit["b"], centre, largest_error=0.005)
    assert_mean((fit["b"] - centre).square(), covariance.diagonal().copy(), largest_error=0.002)


@pytest.mark.slow
def test_two_ranks_divide_the_chains_of_one_fit(tmp_path):
    finished = torchrun(2, "one_fit", tmp_path, "cpu")
    assert finished.returncode == 0, finished.stderr
    fit = cn.load(tmp_path / "0.nc")
    assert fit.choices["ranks"] == "2 ranks that divide the chains." and fit["b"][:, -1, 0].unique().numel() == 16
    assert_same_draws(cn.load(tmp_path / "1.nc"), fit)
    assert_exact(fit)


@pytest.mark.slow
def test_two_ranks_generate_a_stan_programs_quantities_alike(tmp_path):
    finished = torchrun(2, "stan_program", tmp_path, "cpu")
    assert finished.returncode == 0, finished.stderr
    for name in ("plain", "stored"):
        fit = cn.load(tmp_path / f"{name}-0.nc")
        assert_same_draws(cn.load(tmp_path / f"{name}-1.nc"), fit)
        noise = fit["b"] - fit["a"]
        assert noise.unique().numel() == 4000
        assert_mean(noise.square(), 1.0, largest_error=0.05)


@pytest.mark.slow
def test_three_ranks_divide_chains_rows_and_data_sets(device, tmp_path):
    finished = torchrun(3, "everything", tmp_path, device)
    assert finished.returncode == 0, finished.stderr
    for split, divided in (("auto", "chains"), ("rows", "rows")):
        fit = cn.load(tmp_path / f"{split}-0.nc")
        assert (
            fit["b"][:, -1, 0].unique().numel() == len(fit["b"])
            and fit.choices["ranks"] == f"3 ranks that divide the {divided}."
        )
        assert ("mean" in fit) == (split == "auto") and fit.to_xarray()["observed_data"]["y"].size == 31
        assert_same_draws(cn.load(tmp_path / f"{split}-2.nc"), fit)
        assert_exact(fit)
        with pytest.raises(AssertionError, match="wrong mean"):
            assert_exact(fit, priors=2)
    assert cn.load(tmp_path / "one-2.nc")["b"].shape == (1, 9, 2)

    alone = cn.sample_many(line, DATA, by="shop", seed=1, warmup=150, device=device).summary()
    for path in tmp_path.glob("many-*.json"):
        table = json.loads(path.read_text())
        assert pd.MultiIndex.from_tuples(table["index"]).equals(alone.index)
        np.testing.assert_allclose([row[0] for row in table["data"]], alone["mean"], atol=1e-9)

    assert [cn.load(tmp_path / f"own-{rank}.nc").seed for rank in range(3)] == [0, 1, 2]
    first, second = (json.loads((tmp_path / f"errors-{rank}.json").read_text()) for rank in (0, 1))
    assert "observation 'y' is not what it is with all the rows" in first[0] and "m.constant" in second[0]
    assert "different models, data or options" in first[1]
    assert "Rank 1 failed with ValueError: The model takes 'y'" in first[2] and first[3] == [3, 9, 2]


@pytest.mark.slow
def test_three_ranks_go_on_together_to_an_effective_sample_size(device, tmp_path):
    finished = torchrun(3, "to_a_goal", tmp_path, device)
    assert finished.returncode == 0, finished.stderr
    fits = {name: cn.load(tmp_path / f"{name}-0.nc") for name in ("chains", "stored", "rows", "apart", "many")}
    for name, fit in fits.items():
        assert_same_draws(cn.load(tmp_path / f"{name}-2.nc"), fit)
        assert cn.load(tmp_path / f"{name}-2.nc").warnings == fit.warnings
    for name, ess in {"chains": 600, "rows": 300, "many": 600}.items():
        assert fits[name].summary()[["ess_bulk", "ess_tail"]].min(axis=None) >= ess
    assert_same_draws(fits["stored"], fits["chains"])
    assert "do not mix in z (" in fits["apart"].warnings[0] and fits["apart"]["w"].shape == (3, 200)


@pytest.mark.slow
@pytest.mark.parametrize("split", ["chains", "rows"])
def test_a_rank_that_dies_ends_the_job_which_then_resumes(split, device, tmp_path):
    """At first there is no torchrun to stop the others, so they must notice."""
    host, port = address()
    command = [sys.executable, ranks_script.__file__, "stored", tmp_path, device, split]
    job = os.environ | LOOPBACK | {"MASTER_ADDR": host, "MASTER_PORT": port, "WORLD_SIZE": "2"}
    first, second = (
        subprocess.Popen(command, env=job | {"RANK": rank}, stderr=subprocess.PIPE, text=True) for rank in "01"
    )
    assert "Rank 0 has lost touch" in first.communicate(timeout=200)[1] and (first.returncode, second.wait()) == (1, -9)
    partial = cn.load(tmp_path / "store")
    assert not partial.complete and partial["b"].shape[0] == 4 and partial["b"].shape[1] > 10
    with pytest.raises(ValueError, match=f"begun by 2 ranks that divide the {split}, not by one process"):
        cn.sample(line, DATA, warmup=30, draws=1000 if split == "chains" else 40, store=tmp_path / "store", resume=True)
    (tmp_path / "spare").touch()
    finished = torchrun(2, "stored", tmp_path, device, split)
    assert finished.returncode == 0, finished.stderr
    assert_same_draws(cn.load(tmp_path / "store"), cn.load(tmp_path / "unbroken.nc"))


@needs_cuda
def test_a_rank_with_a_card_of_its_own_adds_through_nccl(monkeypatch):
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    place, ones = ranks._ProcessGroups(torch.distributed.HashStore(), 0, 1), torch.ones(3, device="cuda")
    ranks.Ranks(place).adder(ones.device)(ones)
    assert ones.tolist() == [1, 1, 1] and "nccl" in vars(place)
