"""Which of two labels is the success."""

import math

import pandas as pd
import pytest
import torch
from torch import distributions as T

import cobnut as cn
from cobnut import distributions as D


def observed(m, y):
    m.observe("y", D.Bernoulli(logits=m.param("b", D.Normal(0, 2))), y)


def added(m, y):
    m.add(T.Bernoulli(logits=m.param("b", D.Normal(0, 2))).log_prob(y))


def scanned(m, y):
    law = D.Bernoulli(logits=m.param("b", D.Normal(0, 2)))
    m.add(cn.scan(lambda total, value: (total + law.log_prob(value), None), 0.0, y)[0])


def two_classes(m, y):
    p = m.param("b", D.Normal(0, 2)).sigmoid()
    m.observe("y", D.Categorical(torch.stack([1 - p, p])), y)


def successes(model, data, rows=3):
    """The slope at a logit of zero is the successes less half of the rows."""
    slope = cn.compile(model, data, device="cpu").log_density_and_gradient(torch.zeros(1, dtype=torch.float64))[1]
    return round(slope.item() + rows / 2, 9)


@pytest.mark.parametrize(
    "data, expected",
    [
        ({"y": ["yes", "yes", "yes"]}, 3),
        ({"y": ["No", "No", "No"]}, 0),
        ({"y": ["Yes", "no", "Yes"]}, 2),
        ({"y": ["YES", "yes", "No"]}, 2),
        ({"y": ["True", "false", "false"]}, 1),
        ({"y": ["Y", "n", "Y"]}, 2),
        ({"y": pd.Categorical(["yes"] * 3)}, 3),
        (cn.Data({"y": [1, 1, 1]}, factors="y"), 3),
        (cn.Data({"y": ["dead", "alive", "alive"]}, coords={"y": ["dead", "alive"]}), 2),
        (cn.Data({"y": ["dead", "alive", "alive"]}, coords={"y": ["alive", "dead"]}), 1),
        (cn.Data({"y": ["yes", "yes", "no"]}, coords={"y": ["yes", "no"]}), 1),
        ({"y": pd.Categorical(["high"] * 3, ["low", "high"])}, 3),
    ],
)
def test_a_success_comes_from_meaning_or_from_a_given_order(data, expected):
    assert successes(observed, data) == expected


@pytest.mark.parametrize("model", [added, scanned, two_classes])
def test_every_way_to_state_two_classes(model):
    assert successes(model, {"y": ["Yes", "no", "Yes"]}) == 2
    with pytest.raises(ValueError, match="does not say which is the success"):
        successes(model, {"y": ["cured", "ill", "ill"]})


@pytest.mark.parametrize("labels", [["dead", "alive"], ["cured"], ["F"], ["F", "M"], ["no", "yes", "maybe"]])
def test_other_labels_are_refused(labels):
    with pytest.raises(ValueError, match=r"'y'.*coords=\{'y': \[failure, success\]\}.*y == "):
        successes(observed, {"y": labels})


@pytest.mark.slow
def test_a_frames_categories_do_not_make_no_a_success():
    data = {"y": pd.Categorical(["yes", "yes", "no"], ["yes", "no"]), "shop": ["a"] * 3}
    with pytest.raises(ValueError, match=r"list 'no' second.*coords=\{'y': \['no', 'yes'\]\}"):
        successes(observed, data)
    assert successes(observed, cn.Data(data, coords={"y": ["no", "yes"]})) == 2
    listed = cn.Data(data, coords={"y": ["yes", "no"]})
    assert not cn.sample_many(observed, listed, by="shop", seed=1, device="cpu").failures


def test_classes_along_a_labelled_axis_need_no_order():
    def model(m, y):
        m.observe("y", D.Categorical(m.param("p", D.Dirichlet(torch.ones(2)), dims="y")), y)

    assert cn.compile(model, {"y": ["cat", "dog"]}, device="cpu").dim == 1
    with pytest.raises(ValueError, match=r"has 3 classes.*List all 3"):
        cn.compile(lambda m, y: m.observe("y", D.Categorical(logits=m.param("b", shape=3)), y), {"y": ["b", "c"]})


def test_a_mask_of_labels_goes_by_meaning():
    def model(m, y, seen):
        m.observe("y", D.Bernoulli(logits=m.param("b")), y, mask=seen)

    assert successes(model, {"y": [1, 1, 0, 0], "seen": ["Yes", "Yes", "no", None]}, rows=2) == 2


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:The bulk")
@pytest.mark.parametrize("y", [["Yes"] * 19 + ["no"], ["Yes"] * 20])
def test_predictions_and_saved_fits_keep_the_meaning(y, tmp_path):
    cn.sample(observed, {"y": y}, chains=2, warmup=200, draws=200, seed=1, device="cpu").save(tmp_path / "fit.nc")
    fit = cn.load(tmp_path / "fit.nc")
    for data in (None, {"y": ["Yes"] * 3}, {}):
        predicted = cn.predict(observed, fit, data, seed=1)
        assert predicted.coords["y"] == ["no", "Yes"] and predicted["y"].double().mean() > 0.8
    assert cn.log_likelihood(observed, fit, {"y": ["Yes"]})["y"].mean() > math.log(0.8)
    assert cn.sample_prior(observed, {"y": y}, draws=10, seed=1).coords["y"] == ["no", "Yes"]
