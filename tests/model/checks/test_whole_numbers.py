"""Integer and boolean columns give what the same values as floats give, and still index."""

import math

import numpy as np
import pandas as pd
import pytest
import torch
import torch.distributions as T
import torch.nn.functional as F

import cobnut as cn
from cobnut import distributions as D
from cobnut._density.traced import TracedModel

WHOLE = {
    "x": np.array([31, 45, 52, 38, 61, 27]),
    "big": np.array([1, 2, 3, 4, 5, 6]) * 10**6,
    "small": np.array([100, 120, 90, 3, 7, 127], dtype=np.int8),
    "flag": np.array([False, True, True, False, True, False]),
    "other": np.array([True, True, False, False, True, False]),
    "dummies": np.eye(3, dtype=bool)[[0, 1, 2, 0, 1, 2]],
}
FLOATS = {name: column.astype(float) for name, column in WHOLE.items()}
GROUP = torch.tensor([0, 1, 1, 0, 1, 2])
NARROW = torch.tensor([100, 120, 90, 3, 7, 127], dtype=torch.int8)


def evaluated(formula, data):
    """The value of `formula`, and its gradient in the parameter `b`."""

    def model(m, **columns):
        b = m.param("b", shape=3)
        names = formula.__code__.co_varnames[: formula.__code__.co_argcount]
        value = m.record("value", formula(*({"b": b, "m": m, **columns}[name] for name in names)))
        if value.requires_grad:
            m.record("gradient", torch.autograd.grad(value.sum(), b)[0])

    recorded = TracedModel(model, data, torch.float64).recorded
    return recorded["value"], recorded.get("gradient", torch.zeros(3))


def lagged(x, b):
    mu = torch.zeros_like(x)
    mu[1:] = b[0] * x[:-1]
    return mu


def through_views(x, b):
    mu = x.new_zeros(2, 6)
    first, tail = mu[0], mu[:, 1:]
    tail += b[1] * x[:-1]
    first[0] = 0.25
    return mu + first


def in_place(x, flag, other):
    x /= 2
    flag -= flag.mean()
    other += other
    other[0] = 7
    return x + flag + other


def wraps_in_place(big):
    big **= 3
    return big


def by_index(x, flag, b):
    mu, copy = torch.zeros(6), x.clone()
    mu[GROUP[:2]] = x[:2]
    copy[GROUP[:2]] = b[:2]
    copy[x > 60] = 0.5
    flag[3:] = x[3:]
    return mu + copy + flag


def smoothed(x, flag, b):
    def step(carry, item):
        level, count = carry
        level += b[0] * (item[0] - level) * (1 - item[1])
        return (level, count + item[1]), level + count + item[0] ** -1 + 2 ** -item[0]

    return cn.scan(step, (x[0], flag[1]), (x, flag))[1]


NET = torch.nn.Linear(3, 1)
FORMULAS = {
    "moments": lambda x, flag: (x - x.mean()) / x.std() + flag.var() + flag.mean() + x.norm(),
    "quantiles": lambda x, flag: x.quantile(0.3) + x.median() + flag.median() + F.normalize(x, dim=0),
    "products": lambda dummies, x, b: dummies @ b + torch.einsum("ij,j", dummies, b) + x @ (x * b[0]),
    "cross products": lambda dummies: dummies.T @ dummies + torch.einsum("ij,ik->jk", dummies, dummies),
    "linear": lambda dummies, b: F.linear(dummies, b[None], b[:1]),
    "float32": lambda dummies, b: dummies.float() @ b,
    "module": lambda m, dummies: m.module("net", NET, D.Normal(0, 1))(dummies).detach(),
    "distances": lambda x, b: torch.cdist(x[:, None], x[:, None]) * b[0],
    "differences": lambda flag, other: torch.stack([1 - flag, -flag, flag - other, flag - 0.5, flag.abs()]),
    "sums": lambda flag, other: torch.stack([flag + other, flag + other + flag, flag + True, sum([flag, other])]),
    "changes": lambda flag: flag.diff(),
    "counts": lambda flag: flag.new_zeros(3).index_add(0, GROUP, flag) + torch.zeros(3).scatter_add(0, GROUP, flag),
    "group means": lambda x: x.new_zeros(3).scatter_reduce(0, GROUP, x, "mean", include_self=False),
    "moving mean": lambda x: F.avg_pool1d(x[None], 4, 1),
    "negative powers": lambda x, flag: torch.stack([x**-1, 2**-x, x ** (-1 * flag)]),
    "large powers": lambda big, x: torch.stack([big**3, big * big * big, 10**x, big.square().square(), big.cumprod(0)]),
    "large sums": lambda big: torch.stack([big.prod(), (big * 10**12).sum(), (big * 1000) @ (big * 1000)]),
    "narrow column": lambda small: small * small + small,
    "narrow tensor": lambda small: NARROW.to(torch.int8 if small.dtype == torch.int64 else small.dtype) * 3,
    "fills": lambda x, flag: torch.stack(
        [
            torch.full_like(x, 0.5),
            torch.full_like(flag, 3),
            x.new_full((6,), 1.5),
            x.new_tensor([0.5] * 6),
            x.masked_fill(x > 40, 0.5),
            F.pad(x[1:], (1, 0), value=0.5),
            x.clone().fill_(2.5),
            x.clone().clamp_(min=40.5),
        ]
    ),
    "borrowed dtype": lambda x, b: b.to(x) + b.type_as(x) + b.to(x.dtype) + torch.tensor(0.5, dtype=x.dtype),
    "borrowed by a sum": lambda x, flag, b: x.mean(dtype=x.dtype) + flag.sum(dtype=flag.dtype) + b.sum(dtype=x.dtype),
    "borrowed grid": lambda x: torch.linspace(0, 1, 5, dtype=x.dtype, device=x.device),
    "vmap": lambda x, flag, dummies, b: torch.vmap(lambda x, f, row: (f + f) * x**-2 + row @ b)(x, flag, dummies),
    "lagged": lagged,
    "through views": through_views,
    "in place": in_place,
    "wraps in place": wraps_in_place,
    "by index": by_index,
    "scan": smoothed,
    "ode": lambda x, b: cn.odeint(lambda t, y: -b[0] * y, x, [0, 1]),
    "torch's gamma": lambda x, b: T.Gamma(x, 1.5).log_prob(b[0]) + T.StudentT(x, 0.5, 2.5).log_prob(b[0]),
    "torch's coins": lambda x, flag, b: T.Bernoulli(b[0]).log_prob(flag) + T.Binomial(x, b[1]).log_prob(flag),
    "torch's vectors": lambda x, b: T.MultivariateNormal(x[:3], x[:3].diag()).log_prob(b),
}


@pytest.mark.parametrize("name", FORMULAS)
def test_whole_numbers_act_as_floats(name):
    for ours, theirs in zip(evaluated(FORMULAS[name], WHOLE), evaluated(FORMULAS[name], FLOATS), strict=True):
        torch.testing.assert_close(ours.double(), theirs.double(), rtol=1e-12, atol=0)


def shifted(x):
    index = torch.zeros_like(x)
    index[1:] = (x[1:] / 30).floor()
    index[0] = 2.0
    index += 1
    return index


@pytest.mark.parametrize(
    ("formula", "expected"),
    [
        (lambda x: x // 10 * 2 + x % 2, [7, 9, 10, 6, 13, 5]),
        (lambda x: (x / 10).long() + (x / 10).to(torch.int64), [6, 8, 10, 6, 12, 4]),
        (lambda x: (x + 2**60) - 2**60, WHOLE["x"]),
        (lambda flag: torch.tensor([5, 7])[1 - flag], [7, 5, 5, 7, 5, 7]),
        (lambda flag, other: torch.tensor([5, 7, 9])[(flag + other).long()], [7, 9, 7, 5, 9, 5]),
        (lambda x, flag, other: torch.cat([x[flag * other], x[~flag & ~other]]), [45, 61, 38, 27]),
        (lambda x: torch.bincount(x // 20) + F.one_hot(x // 20).sum(0), [0, 6, 4, 2]),
        (lambda flag: torch.ones(flag.sum(), dtype=torch.int64), [1, 1, 1]),
        (shifted, [3, 2, 2, 2, 3, 1]),
    ],
)
def test_exact_results_stay_integers(formula, expected):
    value, _ = evaluated(formula, WHOLE)
    assert value.dtype == torch.int64 and value.tolist() == list(expected)


@pytest.mark.parametrize("formula", [lambda x, flag, other: x[flag + other], lambda flag, other: ~(flag + other)])
def test_a_sum_of_booleans_is_no_mask(formula):
    with pytest.raises(ValueError, match=r"sum of booleans.*a \| b"):
        evaluated(formula, WHOLE)


def test_a_dtype_that_may_be_a_columns_does_not_truncate():
    def formula(x, b):
        dtype = x.dtype
        return b.to(dtype)

    with pytest.raises(ValueError, match=r"casts to torch.int64, which would truncate.*\.long\(\)"):
        evaluated(formula, WHOLE)


def test_a_tensor_from_outside_keeps_its_dtype():
    with pytest.raises(ValueError, match="made outside"):
        evaluated(lambda: GROUP.div_(2), WHOLE)
    assert GROUP.dtype == torch.int64


def test_labels_are_still_no_amounts():
    with pytest.raises(ValueError, match=r"arithmetic \(cdist\) on 'g'"):
        evaluated(lambda g: torch.cdist(g[:, None], g[:, None]), {"g": list("abc")})


def regression(m, age, treated, y):
    b = m.param("b", D.Normal(0, 1), shape=3)
    mean = torch.zeros_like(age)
    mean += b[0] * (1 - treated) + b[1] * (age * 10**6) ** 3 / 1e23
    age -= age.mean()
    m.observe("y", T.Normal(m.record("mean", mean + b[2] * age * treated.mean()), 1.5), y)


def table(rows):
    random = np.random.default_rng(3)
    age = random.integers(20, 70, rows)
    return pd.DataFrame({"age": age, "treated": random.random(rows) < 0.5, "y": age / 10 + random.normal(size=rows)})


@pytest.mark.slow
def test_fits_and_predictions_are_those_of_floats():
    results = []
    for data in (table(20), table(20).astype(float)):
        fit = cn.sample(regression, data, draws=500, seed=1, device="cpu")
        predicted, likelihood = cn.predict(regression, fit, data, seed=1), cn.log_likelihood(regression, fit)
        results.append([cn.optimize(regression, data, seed=1)["b"], fit["b"], predicted["y"], likelihood["y"]])
    torch.testing.assert_close(*results)


@pytest.mark.slow
def test_many_data_sets_are_those_of_floats():
    rows = table(45).assign(shop=np.repeat(range(4), [9, 11, 11, 14]))
    rows.loc[rows.shop == 1, "age"] //= 40  # These alone do not overflow.
    fits = cn.sample_many(regression, rows, by="shop", draws=500, seed=1, device="cpu")
    for shop, own in rows.groupby("shop"):
        age, treated = own.age.to_numpy(float), own.treated.to_numpy(float)
        design = np.stack([1 - treated, age**3 / 1e5, (age - age.mean()) * treated.mean()], 1) / 1.5
        covariance = np.linalg.inv(design.T @ design + np.eye(3))
        errors = fits[shop]["b"].mean((0, 1)).numpy() - covariance @ design.T @ own.y.to_numpy() / 1.5
        assert (abs(errors) < 6 * np.sqrt(covariance.diagonal()) / math.sqrt(500)).all()
