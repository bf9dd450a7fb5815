"""`ess=` and `keep=` in `cn.sample_many`."""

import pytest
import torch

import cobnut as cn
from cobnut import distributions as D
from cobnut._many import launch
from tests.inference.run.test_goal import is_usable, length
from tests.results.builders import assert_same_draws

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

# Given starts, chains never jump between modes. So they cannot mix in the shop whose modes are far apart.
DATA = {"shop": ["easy", "hopeless", "other"], "gap": [0.0, 9.0, 0.2]}
OPTIONS = {"by": "shop", "warmup": 100, "draws": 50, "seed": 1, "init": {"z": torch.tensor([-9.0, -9, 9, 9])}}
GOAL = {"ess": 500, "max_draws": 3000}


def shop(m, gap):
    m.param("w", D.Normal(0, 1))
    m.add(-0.5 * (m.param("z", D.Normal(0, 10)).abs() - gap) ** 2)


@pytest.mark.slow_in("w")
@pytest.mark.parametrize("keep", [None, "w"])
def test_each_fit_goes_on_as_far_as_it_needs(keep, device):
    options = OPTIONS | {"device": device, "keep": keep}
    fits = cn.sample_many(shop, DATA, **options, **GOAL)
    assert list(fits) == DATA["shop"] and list(fits.problems) == ["hopeless"]
    assert "short of ess" in fits.problems["hopeless"] and "R-hat" in fits.problems["hopeless"]
    assert length(fits["hopeless"]) == 3000 and "do not mix in z (" in fits["hopeless"].warnings[0]
    for label in "easy", "other":
        fit = fits[label]
        assert 50 < length(fit) < 3000 and is_usable(fit, 500) and fit.complete
        assert_same_draws(fit, cn.sample_many(shop, DATA, **options | {"draws": length(fit)})[label])
        assert fits.summary().loc[(label, "w"), "ess_bulk"] == fit.summary().loc["w", "ess_bulk"]


@pytest.mark.slow
def test_ctrl_c_keeps_the_last_whole_round_and_a_store_goes_on(tmp_path, monkeypatch):
    def interrupted(engine, *arguments, sound=launch.drive, **options):
        if engine.settings.draws > 100:
            raise KeyboardInterrupt
        sound(engine, *arguments, **options)

    options = OPTIONS | GOAL | {"device": "cpu", "keep": "w"}
    with monkeypatch.context() as patch:
        patch.setattr(launch, "drive", interrupted)
        fit = cn.sample_many(shop, DATA, store=tmp_path, **options)["hopeless"]
    assert length(fit) == 100 and not fit.complete and "interrupted before it reached ess=500" in fit.warnings[0]
    whole = cn.sample_many(shop, DATA, **options)
    for _ in range(2):
        for label, fit in cn.sample_many(shop, DATA, store=tmp_path, resume=True, **options).items():
            assert_same_draws(fit, whole[label])
            assert fit.warnings == whole[label].warnings


@pytest.mark.slow
def test_fits_of_other_sizes_name_their_own_dropped_elements():
    def model(m, item, gap):
        m.param("kept", D.Normal(0, 1), dims="item")
        size = m.param("z", D.Normal(0, 10), dims="item").abs()
        m.add(-0.5 * (size[item] - gap) ** 2)

    data = {"shop": [*"aabbb"], "item": [*"pqrst"], "gap": [0.0, 9.0, 9.0, 0.0, 0.0]}
    fits = cn.sample_many(model, data, by="shop", chains=12, seed=1, keep="kept", init={"kept": 0.0}, device="cpu")
    for label, element in ("a", "z[q]"), ("b", "z[r]"):
        assert any(
            f"R-hat is above 1.01 for {element} (" in each and "more:" not in each for each in fits[label].warnings
        )
