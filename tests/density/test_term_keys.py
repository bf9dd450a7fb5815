"""Saved fits and stores know a term by its kind and site, and those from before that are translated.

The files beside this one hold `every_kind()`, sampled with `OPTIONS`. Only the fit of version 5 has keys.
"""

import enum
import json
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest

import cobnut as cn
from cobnut import distributions as D
from cobnut._density.old_keys import migrate_fit_sums, migrate_model_identity
from cobnut._model import terms
from cobnut._model.terms import TermKind, kind_and_site, term_key

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

HERE = Path(__file__).parent
DATA = {"y": [0.5, 1.5, 2.5]}
OPTIONS = {"chains": 1, "warmup": 20, "draws": 4, "seed": 1, "device": "cpu"}
CHANGES = {
    "prior": 'the prior of "it\'s: a mean"',
    "jacobian": "the Jacobian of parameter 'scale'",
    "observation": "its observation 'y'",
    "added": "a term given to m.add",
}


def every_kind(change=None):
    def model(m, y):
        mean = m.param("it's: a mean", D.Normal(0, 1 + (change == "prior")))
        scale = m.param(np.str_("scale"), support=cn.constraints.interval(0, 2 + (change == "jacobian")))
        m.observe("y", D.Normal(mean, scale + (change == "observation")), y)
        m.add(-(mean**2))
        m.add(-scale * (1 + (change == "added")))
        m.record("observation 'y'", mean + (change == "variable"))

    return model


def check_fit(fit, reworded=False):
    assert cn.log_likelihood(every_kind(), fit)["y"].shape == (1, 4, 3)
    for change, words in CHANGES.items():
        with pytest.raises(ValueError, match=f"{f'<{change}>' if reworded else words} has another density"):
            cn.log_likelihood(every_kind(change), fit)


def check_store(store):
    assert cn.sample(every_kind(), DATA, store=store, resume=True, **OPTIONS).complete
    for change in [*CHANGES, "variable"]:
        with pytest.raises(ValueError, match="the model has changed"):
            cn.sample(every_kind(change), DATA, store=store, resume=True, **OPTIONS)


@pytest.mark.slow_in("5")
@pytest.mark.parametrize("version", [4, 5])
def test_a_saved_fit_knows_its_model_and_names_a_changed_term(version, tmp_path):
    fit = cn.load(HERE / f"every-kind-version-{version}.nc")
    check_fit(fit)
    fit.save(tmp_path / "again.nc")
    check_fit(pickle.loads(pickle.dumps(cn.load(tmp_path / "again.nc"))))


def test_a_fit_of_version_3_has_the_sums_of_its_observations():
    fit = cn.load(HERE / "every-kind-version-3.nc")
    assert cn.log_likelihood(every_kind(), fit)["y"].shape == (1, 4, 3)
    with pytest.raises(ValueError, match="its observation 'y' has another density"):
        cn.log_likelihood(every_kind("observation"), fit)
    for change in ("prior", "added"):
        with pytest.raises(ValueError, match="its priors give another density"):
            cn.log_likelihood(every_kind(change), fit)


@pytest.mark.slow_in("1")
@pytest.mark.parametrize("version", [1, 2])
def test_an_old_store_knows_its_model(version, tmp_path):
    check_store(shutil.copytree(HERE / f"every-kind-store-version-{version}", tmp_path / "store"))


@pytest.mark.slow
def test_rewording_the_messages_changes_no_file(tmp_path, monkeypatch):
    cn.sample(every_kind(), DATA, store=tmp_path / "store", **OPTIONS).save(tmp_path / "fit.nc")
    for kind in TermKind:
        monkeypatch.setitem(terms._DESCRIPTIONS, kind, f"<{kind.value}>")
    check_store(tmp_path / "store")
    check_store(shutil.copytree(HERE / "every-kind-store-version-2", tmp_path / "old"))
    for path in (tmp_path / "fit.nc", HERE / "every-kind-version-4.nc"):
        check_fit(cn.load(path), reworded=True)


@pytest.mark.slow
def test_a_store_of_many_fits_says_which_of_its_sums_follow_an_ode(tmp_path):
    def decay(m, hours, level):
        rate = m.param("rate", D.LogNormal(0, 1))
        m.observe("level", D.Normal(cn.odeint(lambda t, y: -rate * y, 9.0, hours), 1), level)

    rows = {"patient": ["a", "a"], "hours": [0.0, 1.0], "level": [9.0, 3.0]}
    cn.sample_many(decay, rows, by="patient", store=tmp_path, **OPTIONS)
    stored = json.loads((tmp_path / "cobnut-store.json").read_text())["model"]
    assert stored["solved"] == ["0: observation:level"]
    assert set(stored["sums"]) == {"0: jacobian:rate", "0: prior:rate", "0: observation:level", "0: variable:rate"}


class Name(enum.StrEnum):
    A = "a"


@pytest.mark.parametrize("site", ["a", "", "a:b", "it's", "'\"", "\\", "a\n\0", "\ud800树", np.str_("a"), Name.A])
def test_the_old_words_for_each_kind_of_term(site):
    old = {
        f"the prior of {site!r}": 1.0,
        f"the Jacobian of parameter {site!r}": 2.0,
        f"observation {site!r}": 3.0,
        f"the masked elements of {site!r}": 4.0,
        "a term given to m.add": 5.0,
    }
    kinds = ["prior", "jacobian", "observation", "masked_prior"]
    assert migrate_fit_sums(old) == dict(
        zip([*(f"{kind}:{site}" for kind in kinds), "added:"], old.values(), strict=True)
    )
    assert migrate_fit_sums(migrate_fit_sums(old)) == migrate_fit_sums(old)
    assert all(kind_and_site(term_key(kind, site)) == (kind, site) for kind in TermKind)


@pytest.mark.parametrize("group", ["", "12: "])
def test_a_variable_in_an_old_store_may_have_any_name(group):
    def keyed(sums):
        return {group + key: values for key, values in sums.items()}

    names = ["0: x", "observation 'y'", "the prior of 'z'", r"observation '\x'"]
    old = {"observation 'w'": [1], "0: x": [2], "observation 'y'": [3, 4], "the prior of 'z'": [5], names[3]: [6]}
    new = {"observation:w": [1], "observation:y": [3]}
    new |= {f"variable:{name}": [value] for name, value in zip(names, [2, 4, 5, 6], strict=True)}
    stored = {"sums": keyed(old), "solved": [group + "observation 'w'", group + "0: x"]}
    found = migrate_model_identity(stored, {"sums": keyed(new)}, is_many=bool(group))
    assert found == {"sums": keyed(new), "solved": [group + "observation:w", group + "variable:0: x"]}
