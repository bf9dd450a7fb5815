"""However a chain's lanes are arranged, and wherever its vectors lie, it takes the same path."""

import itertools
import warnings

import pytest
import torch

import cobnut as cn
from cobnut import distributions as D
from cobnut._inference.engines import batched, fused
from cobnut._inference.engines.teams import Team, batched_team
from tests.devices import needs_cuda
from tests.recorder import Recorder


@pytest.mark.parametrize("largest_cluster", [1, 8])
def test_every_team_fits_on_the_card_and_has_work_for_each_lane(largest_cluster):
    target, kinds = Recorder(), set()
    target.largest_cluster = largest_cluster
    for chains, size in itertools.product((1, 4, 15, 57, 64, 132, 133, 265, 4096), (1, 100, 513, 4000, 10**5)):
        team = batched_team(target, chains, size, 0)
        kinds.add((team.blocks > 1, team.is_cluster))
        assert 32 <= team.block_lanes <= 512 and team.lanes <= max(32, size) and team.lanes.bit_count() == 1
        assert team.blocks <= (largest_cluster if team.is_cluster else 32)
        if team.blocks > 1 or team.resident:
            assert chains * team.blocks <= target.multiprocessors * (team.resident or 2)
    assert len(kinds) == 2 + (largest_cluster > 1)


def draws(size, engine):
    def model(m):
        m.param("x", D.Normal(0, torch.linspace(0.5, 2, size)))

    options = {"chains": 3, "warmup": 20, "draws": 5, "seed": 1, "device": "cuda", "metric": "low_rank"}
    with warnings.catch_warnings(action="ignore"):
        fit = cn.sample(model, engine=engine, **options)
    return fit["x"], int(fit.choices["team"].split()[0])


@needs_cuda
@pytest.mark.slow
@pytest.mark.parametrize("engine, size, lanes", [("batched", 2500, 2048), ("fused", 7000, 512)])
def test_a_few_chains_spread_out_and_give_the_draws_of_a_plain_team(engine, size, lanes, monkeypatch):
    spread = draws(size, engine)
    monkeypatch.setattr({"batched": batched, "fused": fused}[engine], f"{engine}_team", lambda *_: Team(64))
    plain = draws(size, engine)
    assert (spread[1], plain[1]) == (lanes, 64)
    torch.testing.assert_close(spread[0], plain[0], rtol=1e-5, atol=1e-5)
