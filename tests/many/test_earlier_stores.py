"""Stores whose data sets were padded to prime lengths, and launches that hold other data sets than are expected.

Release 0.1.0 wrote `unfinished-0.1.0/NAME`, by the call in `resumed`, and was interrupted in its second launch.
"""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import cobnut as cn
from cobnut import distributions as D
from cobnut._many.launch import into_launches

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

COUNTS = {"padded": [1, 3, 2, 4], "by-length": [2, 2, 40, 40]}


def padded(m, y):
    """Rows that are recorded lie in the store at the capacity's length. The branch makes two launches."""
    a = m.param("a", D.Normal(0, 100))
    m.observe("y", D.Gumbel(m.record("residual", a - y), 0.1), torch.zeros_like(y))
    if y.max() > 15:
        m.param("extra", D.Normal(0, 1))


def by_length(m, y):
    """That release traced it for each length. It can now be padded, into groups with the very same members."""
    m.observe("y", D.Normal(m.param("a", D.Normal(0, 100)) + torch.zeros(y.shape[0]), 0.1), y)


def resumed(name, store):
    shop = np.repeat(np.arange(4), COUNTS[name])
    options = {"chains": 1, "warmup": 100, "draws": 20, "seed": 1, "device": "cpu", "store": store, "resume": True}
    return cn.sample_many(
        padded if name == "padded" else by_length, {"shop": shop, "y": 10.0 * shop}, by="shop", **options
    )


@pytest.mark.slow_except("padded")
@pytest.mark.parametrize("name", COUNTS)
def test_an_unfinished_store_gives_each_label_its_own_draws(name, tmp_path):
    store = shutil.copytree(Path(__file__).with_name("unfinished-0.1.0") / name, tmp_path / "store")
    saved, fits = np.load(store / "launch-0" / "0.npy"), resumed(name, store)
    np.testing.assert_array_equal(torch.cat([fits[0]["a"], fits[1]["a"]]), saved[..., 0])
    for label, fit in fits.items():
        assert fit.complete and (fit["a"] - 10 * label).abs().max() < 2
        if name == "padded":
            torch.testing.assert_close(
                fit["residual"], (fit["a"] - 10 * label)[..., None].expand(1, 20, COUNTS[name][label])
            )


@pytest.mark.slow
def test_a_launch_refuses_the_draws_of_other_data_sets(tmp_path, monkeypatch):
    resumed("padded", tmp_path)
    monkeypatch.setattr("cobnut._many.rounds.into_launches", lambda *given: into_launches(*given)[::-1])
    with pytest.raises(ValueError, match="it holds other data sets"):
        resumed("padded", tmp_path)
