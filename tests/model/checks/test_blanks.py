"""A blank that is compared joins no class: the model is refused if, and only if, the answer counts."""

import math

import numpy as np
import pandas as pd
import pytest
import torch
import torch.nn.functional as F

import cobnut as cn
from cobnut import distributions as D
from cobnut._density.traced import TracedModel

DATA = {
    "sex": ["f", "m", None, "f", "m"],
    "x": [1.5, -1.0, math.nan, 0.5, 2.0],
    "known": [True, True, False, True, True],
    "y": [0.1, 0.2, 0.3, 0.4, 0.5],
}
EDGES = torch.tensor([0.0, 1.0], dtype=torch.float64)
REFUSAL = r"(?s)compares data '(sex|x)' where it is blank.*test_blanks.py, line"


def traced(formula, masked=False):
    def model(m, **columns):
        names = formula.__code__.co_varnames[: formula.__code__.co_argcount]
        b = m.param("b", shape=3)
        mean = b[0] * formula(*({"b": b, **columns}[name] for name in names))
        m.observe("y", D.Normal(mean, 1.0), columns["y"], mask=columns["known"] if masked else None)

    return TracedModel(model, DATA, torch.float64)


def assigned(sex, b):
    mean = torch.zeros(5)
    mean[sex == "f"] = b[1]
    return mean


def overwritten(x):
    classes = (x > 0).long()
    classes[x.isnan()] = 2
    return classes


def narrowed_in_place(x):
    high = x > 0
    high &= x.isfinite()
    return high


def each_step(step, b, *xs):
    return cn.scan(lambda carry, items: (carry * b[1], carry + step(*items)), b[2], xs)[1]


def summed(step, b, *xs):
    return cn.scan(lambda carry, items: (carry * b[1] + step(*items), carry), b[2], xs)[1]


def lagged(step, b, x):
    return cn.scan(lambda last, item: (item, b[1] * step(last)), x[0], x)[1]


# The answer for the blank stays in its own row.
IN_ITS_ROW = {
    "==": lambda sex: sex == "f",
    "!=": lambda sex: sex != "f",
    "code": lambda sex: 1 - (sex > 0).double(),
    "isin": lambda sex: torch.isin(sex, torch.tensor([0])),
    "label as bool": lambda sex: ~sex.bool(),
    "label as float": lambda sex: sex.double() == 1,
    "dummies": lambda sex, b: (sex[:, None] == torch.arange(2)).double() @ b[1:],
    "two columns": lambda sex: sex == sex[[0, 0, 2, 1, 1]],
    ">": lambda x: x > 0,
    "interval": lambda x: (x > 0) & ~(x > 1),
    "derived": lambda x: torch.le((x - x.nanmean()).abs(), 1),
    "bool": lambda x: x.bool(),
    "long": lambda x: x.long() % 2,
    "in place": lambda x: x.clone().gt_(0),
    "count": lambda x: x[:, None].count_nonzero(1),
    "any": lambda x: (x[:, None] > EDGES).any(1),
    "sign": lambda x: x.sign(),
    "where": lambda x, b: torch.where(x > 0, b[1], b[2]),
    "threshold": lambda x, b: torch.where(x * b[1] > b[2], 1.0, 0.0),
    "bucketize": lambda x, b: b[torch.bucketize(x, EDGES)],
    "searchsorted": lambda x, b: b.index_select(0, torch.searchsorted(EDGES, x)),
    "one_hot": lambda x, b: F.one_hot(torch.bucketize(x, EDGES)) @ b,
    "argmax": lambda x, y: torch.stack([x, y], 1).argmax(1),
    "stacked": lambda x, y, b: torch.stack([y, x > 0, y * y], 1) @ b,
    "wrong guard": lambda x, y: (x > 0) & ~y.isnan(),
    "or of a guard": lambda x: (x > 0) | ~x.isnan(),
    "assigned": assigned,
    "in a step": lambda x, b: each_step(lambda x: x > 0, b, x),
    "code in a step": lambda sex, b: each_step(lambda sex: sex == 0, b, sex),
    "indexed in a step": lambda x, b: each_step(lambda t: x[t] > 0, b, torch.arange(5)),
    "label in a step": lambda sex, b: each_step(lambda sex: sex == "f", b, sex),
    "another's indicator": lambda sex, x, b: b[1] * (sex == "f") + b[2] * x.isnan(),
    "filled beside it": lambda x, b: b[1] * (x > 0) + b[2] * torch.where(x.isnan(), 0, x),
    "a count of blanks": lambda x, b: b[1] * (x > 0) + x.isnan().sum(),
    "before a scan": lambda x, b: each_step(lambda high: high, b, b[1] * (x > 0)),
}
IN_OTHER_ROWS = {
    "centred": lambda sex: (sex == "f").double().mean(),
    "shifted": lambda x: (x > 0).roll(1),
    "cumulative": lambda x: (x > 0).cumsum(0),
    "ranks": lambda x: x.argsort().argsort(),
    "selected": lambda sex, y: y[sex != "f"].mean(),
    "class totals": lambda x, y: torch.zeros(2).index_add(0, (x > 0).long(), y)[0],
    "branch": lambda sex: torch.tensor([1.0 if each == "f" else 0.0 for each in sex]),
    "list": lambda x: torch.tensor((x > 0).tolist()),
    "carried": lambda x, b: summed(lambda x: x > 0, b, x),
    "lagged": lambda x, b: lagged(lambda last: last > 0, b, x),
    "ode": lambda x, b: cn.odeint(lambda t, y: -y * b[1] * (x > 0).sum(), b[2], range(5)),
}
SOUND = {
    "tests of a code": lambda sex: (sex >= 0) * 1 + (sex == -1) + (sex < 0) + (sex != -1) + (sex > -1),
    "tests of a number": lambda x: (x != x) * 1 + (x == x) + x.isnan() + x.isfinite() + x.isinf() + (x < math.inf),
    "and": lambda x: (x > 0) & ~x.isnan(),
    "or": lambda sex: (sex == "f") | (sex < 0),
    "product": lambda sex, b: b[1] * (sex == "f") * (sex >= 0),
    "another column": lambda x, known: torch.logical_and(known, x > 0),
    "all": lambda x: torch.stack([x > 0, x == x]).all(0),
    "listed": lambda sex: torch.isin(sex, torch.tensor([-1, 0])),
    "where": lambda x, b: torch.where(x.isnan(), b[1], b[2] * (x > 0)),
    "filled": lambda x: (x.nan_to_num() > 0) * 1 + (x.masked_fill(x.isnan(), 0) > 0),
    "filled code": lambda sex, b: b[sex.clamp(min=0)] + (torch.where(sex < 0, 2, sex) == 2),
    "imputed": lambda x, b: x.masked_scatter(x.isnan(), b[1:2]) > 0,
    "guarded threshold": lambda x, b: ((x * b[1]).detach() > 0) & ~(x * b[1]).isnan(),
    "selected": lambda sex, x, y: y[sex == "f"].mean() + x[x > 0].mean() + y[(x > 0).nonzero()].sum(),
    "other rows": lambda x, known: (x > 0)[known].sum() + (x > 0)[:2].sum(),
    "levels": lambda sex: torch.ones(int(sex.max()) + 1).sum(),
    "a check": lambda x: 0.0 if (x < -5).any() else 1.0,
    "unused": lambda x, y: [x > 0, y][1],
    "indicator": lambda sex, b: b[1] * (sex == "f") + b[2] * (sex < 0),
    "indicator first": lambda x, y, b: b[2] * x.isnan() + y - b[1] * (x > 0),
    "indicator in a matrix": lambda sex, b: torch.stack([sex == "f", sex == -1], 1) @ b[1:],
    "indicator in a step": lambda sex, b: summed(lambda sex: b[0] * (sex == "f") + b[2] * (sex < 0), b, sex),
    "overwritten": overwritten,
    "in place": narrowed_in_place,
    "in a step": lambda x, b: summed(lambda x: (x > 0) & ~x.isnan(), b, x),
    "by a second series": lambda x, known, b: summed(lambda x, known: torch.where(known, x > 0, False), b, x, known),
    "indexed in a step": lambda x, known, b: summed(lambda t: (x[t] > 0) & known[t], b, torch.arange(5)),
    "lagged": lambda x, b: lagged(lambda last: (last > 0) & ~last.isnan(), b, x),
}


@pytest.mark.parametrize("name", IN_ITS_ROW)
def test_a_compared_blank_is_refused_unless_its_row_is_masked(name):
    with pytest.raises(ValueError, match=REFUSAL) as caught:
        traced(IN_ITS_ROW[name])
    assert "observation 'y' at row 2 (counting from 0)" in str(caught.value)
    assert traced(IN_ITS_ROW[name], masked=True).terms[-1].value.isfinite().all()


@pytest.mark.parametrize("name", IN_OTHER_ROWS)
def test_a_mask_does_not_excuse_what_reaches_other_rows(name):
    with pytest.raises(ValueError, match=REFUSAL):
        traced(IN_OTHER_ROWS[name], masked=True)


@pytest.mark.parametrize("name", SOUND)
def test_a_model_that_settles_its_blanks_is_accepted(name):
    assert traced(SOUND[name]).terms[-1].value.isfinite().all()


OUTSIDE_TORCH = {
    "numpy": lambda x: torch.from_numpy(x.numpy() > 0),
    "derived": lambda x: torch.from_numpy(np.asarray(2 * x[:, None]) > 0)[:, 0],
    "inside numpy": lambda x: torch.as_tensor(np.digitize(x, [0, 1])),
    "pandas": lambda x: torch.tensor(pd.Series(x).gt(0).tolist()),
    "list": lambda x: torch.tensor([each > 0 for each in x.tolist()]),
    "floats": lambda x: torch.tensor([float(each) > 0 for each in x]),
    "codes": lambda sex: torch.tensor([code == 0 for code in sex.tolist()]),
    "items": lambda sex: torch.tensor([code.item() != 0 for code in sex]),
    "lookup": lambda sex: torch.tensor([[0.5, 2.0][code] for code in sex]),
}


@pytest.mark.parametrize("name", OUTSIDE_TORCH)
def test_a_blank_may_not_leave_torch(name):
    with pytest.raises(ValueError, match=r"(?s)takes data '(sex|x)' out to NumPy or Python with a blank.*, line"):
        traced(OUTSIDE_TORCH[name])


@pytest.mark.parametrize(
    "formula, expected",
    [
        (lambda x: np.median(x[~x.isnan()].numpy()), 1.0),
        (lambda x: sum(each > 0 for each in x.nan_to_num(-1.0).tolist()), 3),
        (lambda x: x.isnan().numpy().sum() + x.nanmean().item() + x[:2].numpy().sum(), 2.25),
        (lambda sex: len(set(sex[sex >= 0].tolist())) + len(f"{sex}") * 0, 2),
        (lambda sex: sex.masked_fill(sex < 0, 2).tolist().count(2), 1),
    ],
)
def test_what_is_filled_in_may_leave_torch(formula, expected):
    def model(m, **columns):
        m.observe("y", D.Normal(m.param("a") - float(formula(columns[formula.__code__.co_varnames[0]])), 1.0), 0.0)

    assert cn.optimize(model, DATA)["a"].item() == pytest.approx(expected, abs=1e-6)


def test_a_mean_in_numpy_is_pointed_to_torch():
    with pytest.raises(ValueError, match=r"torch, which has nanmean.*~x.isnan\(\)"):
        traced(lambda x: np.nanmean(x.numpy()))


def test_a_blank_may_be_printed_but_not_be_an_index():
    texts = set()
    traced(lambda sex, x: texts.add(f"{sex[2]} {sex[2]:3d} {sex[2]!r} {x[2]:.1f}") or 1.0)
    assert texts == {"-1  -1 tensor(-1) nan"}
    with pytest.raises(ValueError, match="has a blank label"):
        traced(lambda b, sex: b[sex[2]])


@pytest.mark.slow
def test_a_blank_outcome_that_is_predicted_may_leave_torch_but_not_a_blank_predictor():
    def model(m, x, y):
        mean = m.record("mean", float(y.numpy().mean()) + m.param("b", D.Normal(0, 1)) * torch.tensor(x.numpy() > 0))
        m.observe("y", D.Normal(mean, 1.0), y)

    fit = cn.sample(model, {"x": [1.0, -1.0, 2.0], "y": [3.0, 4.0, 8.0]}, draws=500, seed=1, device="cpu")
    predicted = cn.predict(model, fit, {"x": [-1.0, -2.0], "y": [math.nan] * 2}, seed=1)
    assert (predicted["mean"] == 5).all()
    with pytest.raises(ValueError, match="takes data 'x' out"):
        cn.predict(model, fit, {"x": [math.nan] * 2, "y": [math.nan] * 2}, seed=1)


def test_a_nan_in_a_closure_is_a_blank_too():
    dose = torch.tensor(DATA["x"], dtype=torch.float64)
    for formula in (lambda b: dose.expand(2, 5).gt(0)[0], lambda b: each_step(lambda each: each > 0, b, dose)):
        with pytest.raises(ValueError, match=r"compares a value where it is blank.*row 2"):
            traced(formula)
        assert traced(formula, masked=True).terms[-1].value.isfinite().all()
    assert traced(lambda b: (dose > 0) & ~dose.isnan()).terms[-1].value.isfinite().all()


def test_the_items_of_a_scan_or_a_vmap_are_labels_too():
    def model(m, sex, step):
        b = m.param("b", D.Normal(0, 1))
        m.record("count", cn.scan(lambda carry, item: (carry + steps[step](item), carry), 0 * b, sex)[0])
        m.record("mapped", torch.vmap(lambda item: item == "f")(sex).sum() + 0 * b)

    steps = [lambda item: item == "f", lambda item: 0.5 * item]
    found = cn.optimize(model, {"sex": ["f", "m", "f"], "step": 0})
    assert found["count"] == found["mapped"] == 2
    with pytest.raises(ValueError, match=r"arithmetic \(mul\) on 'sex'"):
        cn.optimize(model, {"sex": ["f", "m", "f"], "step": 1})


def test_a_mask_may_leave_a_blank_out_but_not_take_it_in():
    def model(m, sex, y, keep):
        m.observe("y", D.Normal(m.param("mean"), 1.0), y, mask=sex == "f" if keep else sex != "m")

    assert cn.optimize(model, DATA | {"keep": True})["mean"].item() == pytest.approx(0.25, abs=1e-6)
    with pytest.raises(ValueError, match=REFUSAL):
        cn.optimize(model, DATA | {"keep": False})


@pytest.mark.parametrize(
    "model",
    [
        lambda m, x: m.observe("high", D.Bernoulli(logits=m.param("a")), x > 0),
        lambda m, x: m.add(m.param("a") * (x > 0)),
        lambda m, x: m.param("a", D.Normal(m.constant("share", (x > 0).mean()), 1.0)),
    ],
)
def test_outcomes_added_terms_and_priors_count_too(model):
    with pytest.raises(ValueError, match=REFUSAL):
        TracedModel(model, DATA, torch.float64)


def difference(m, sex, y, known):
    mean = m.record("mean", m.param("a", D.Normal(0, 1)) + m.param("b", D.Normal(0, 1)) * (sex == "f"))
    m.observe("y", D.Normal(mean, 1.0), y, mask=known)


@pytest.fixture(scope="module")
def fit():
    complete = {name: column[:2] + column[3:] for name, column in DATA.items()}
    return cn.sample(difference, complete, draws=500, seed=1, device="cpu")


@pytest.mark.slow
def test_new_rows_with_a_blank_are_refused(fit):
    with pytest.raises(ValueError, match=REFUSAL):
        cn.log_likelihood(difference, fit, DATA | {"known": [True] * 5})
    with pytest.raises(ValueError, match=REFUSAL):
        cn.predict(difference, fit, DATA | {"known": [True] * 5})


def test_a_masked_row_with_a_blank_gets_no_prediction(fit):
    with pytest.warns(UserWarning, match="NaN"):
        predicted = cn.predict(difference, fit, DATA, seed=1)
    for name in ("mean", "y"):
        assert predicted[name].isnan().any(1)[0].tolist() == [False, False, True, False, False]


@pytest.mark.slow
def test_each_of_many_data_sets_answers_for_its_own_blanks():
    def model(m, x, y):
        m.observe("y", D.Normal(m.param("b", D.Normal(0, 1)) * (x > 0), 1.0), y, mask=~y.isnan())

    rows = pd.DataFrame({"shop": np.repeat(range(5), 4), "x": [1.0, -1.0] * 10, "y": 1.0})
    rows.loc[[4, 9, 14], "x"] = rows.loc[[4, 14, 16], "y"] = math.nan
    with pytest.warns(UserWarning, match=REFUSAL):
        fits = cn.sample_many(model, rows, by="shop", draws=500, seed=1, device="cpu")
    assert list(fits.failures) == [2]
    means = [fits[shop]["b"].mean().item() for shop in (0, 1, 3, 4)]
    assert means == pytest.approx([2 / 3, 1 / 2, 1 / 2, 1 / 2], abs=0.12)
