"""Each mistake raises before anything is compiled, and names the variable and the model's line."""

import inspect
import itertools
import math
import random

import numpy as np
import pytest
import torch

import cobnut as cn
from cobnut import distributions as D

DATA = {
    "y": [0.5, -1.0, 2.0],
    "gap": [0.5, math.nan, 2.0],
    "index": [0, 1, 3],
    "minus": [0, -1, 1],
    "label": ["a", "b", "a"],
    "blank": ["a", None, "b"],
}
N = D.Normal(0.0, 1.0)
SHIFTED = D.TransformedDistribution(D.Exponential(1.0), [torch.distributions.AffineTransform(-0.5, 1.0)])
OUTSIDE = torch.zeros(3)


def scalar(m):
    return m.param("mu", N)


def vector(m):
    return m.param("v", N, shape=3)


MISTAKES = {
    "takes 'absent', but the data have only 'y'": lambda m, absent: None,
    "'obs'.*data 'gap'.*NaN at row 1": lambda m, gap: m.observe("obs", D.Normal(scalar(m), 1), gap),
    "Data 'gap' is NaN or infinite at row 1.*'obs'": lambda m, y, gap: m.observe(
        "obs", D.Normal(scalar(m) * gap, 1), y
    ),
    "'obs'.*data 'y'.* -1.0 at row 1.*outside the support": lambda m, y: m.observe("obs", D.LogNormal(scalar(m), 1), y),
    "0.5 at row 0.*outside the support of Poisson": lambda m, y: m.observe("obs", D.Poisson(scalar(m).exp()), y),
    "is 3.0 at row 2.*Categorical": lambda m, index: m.observe("obs", D.Categorical(logits=vector(m)), index),
    "argument 'scale' .from data 'y'.*row 1": lambda m, y: m.observe("obs", D.Normal(scalar(m), y), y),
    "data 'index'. is 3 at row 2.*one_based": lambda m, index: vector(m)[index],
    "data 'minus'. is -1 at row 1": lambda m, minus: vector(m)[minus],
    "data 'minus'. is -1": lambda m, minus, y: y.gather(0, minus),
    "data 'blank'. has a blank label at row 1": lambda m, blank: vector(m)[blank],
    "data 'blank'. has a blank label": lambda m, blank: vector(m)[blank[1]],
    "data 'gap'. holds floating-point numbers, and is blank at row 1": lambda m, gap: vector(m)[gap],
    "arithmetic .mul. on 'label'": lambda m, label: scalar(m) * label[1:].double(),
    r"'obs'.*\(3, 1\).*\(3,\)": lambda m, y: m.observe("obs", D.Normal(vector(m)[:, None], 1), y),
    r"'obs'.*\(3,\).*\(3, 1\)": lambda m, y: m.observe("obs", D.Normal(vector(m), 1), y[:, None]),
    r"mask has shape \(2,\)": lambda m, y: m.observe("obs", N, y, mask=y[:2] > 0),
    "'x' is used twice": lambda m: m.record("x", m.param("x")),
    "Normal describes amounts.*'label', which holds the labels 'a', 'b'": lambda m, label: m.observe("obs", N, label),
    "Binomial describes amounts": lambda m, label: m.observe("obs", D.Binomial(5, 0.5), label),
    "compares 'label'.* with 'c'": lambda m, label: label == "c",
    "compares a tensor of numbers with 'a'": lambda m, y: y != "a",
    "-1.0 at row 1.*outside the support of Transformed": lambda m, y: m.observe("obs", SHIFTED, y),
    "cannot differentiate.*igamma": lambda m: m.add(torch.igamma(scalar(m).exp(), torch.ones(()))),
    "'k' is discrete": lambda m: m.param("k", D.Poisson(3)),
    "'x' has support.*reaches outside": lambda m: m.param("x", D.Gamma(1, 1), support=cn.constraints.real),
    "'x': the support is empty": lambda m: m.param("x", support=cn.constraints.interval(1, 0)),
    "'x' has shape ...*set of vectors": lambda m: m.param("x", support=cn.constraints.simplex),
    "'x' cannot be sized.*'index'": lambda m: m.param("x", N, dims="index"),
    "'x'.*'label' has length 2, not 3": lambda m: m.param("x", N, shape=3, dims="label"),
    "'x'.*does not expand": lambda m, y: m.param("x", D.Normal(y, 1), shape=2),
    "'x' brings the model to": lambda m: m.param("x", shape=(10**6, 10**6)),
    "1.5 would be cut to an integer": lambda m: torch.tensor(1.5, dtype=torch.int64),
    "draws random numbers": lambda m: m.add(torch.nn.functional.dropout(vector(m))),
    "something different each time": lambda m: m.add(scalar(m) * random.random()),
    "changes a tensor that was made outside": lambda m: OUTSIDE.add_(1),
    "more than 10,000 tensor operations.*vectorise": lambda m: [x * 2 for x in [scalar(m)] for _ in range(10**7)],
}

ESCAPES = [
    lambda x: 1 if x[0] > 0 else 2,
    lambda x: x[0].item(),
    lambda x: x.tolist(),
    lambda x: x.detach().numpy(),
    lambda x: np.asarray(x.detach()),
    lambda x: math.exp(x[0]),
    lambda x: int(x[0]),
    lambda x: max(x[0], x[1]),
    lambda x: torch.tensor([x[0], x[1]]),
    lambda x: torch.Tensor([x[0], x[1]]),
    lambda x: x[x > 0],
    lambda x: x.nonzero(),
    lambda x: torch.equal(x, x),
    lambda x: x.data.tolist(),
    lambda x: torch.full((2,), x[0].detach()),
]


def line_of(function):
    return f"test_bad_models.py, line {function.__code__.co_firstlineno}"


@pytest.mark.parametrize("message", MISTAKES)
def test_mistake(message):
    with pytest.raises(ValueError, match=message) as caught:
        cn.sample(MISTAKES[message], DATA)
    assert line_of(MISTAKES[message]) in str(caught.value)
    assert torch.get_default_dtype() == torch.float32 and not OUTSIDE.any()


@pytest.mark.parametrize("escape", ESCAPES, ids=lambda escape: inspect.getsource(escape).strip()[10:-1])
def test_a_parameter_cannot_escape_into_python(escape):
    with pytest.raises(ValueError, match=r"branches on a parameter.*parameter 'v'") as caught:
        cn.compile(lambda m: escape(vector(m)), device="cpu")
    assert line_of(escape) in str(caught.value)


def test_a_matrix_that_is_transposed_between_runs_is_noticed():
    square = torch.arange(9.0, dtype=torch.float64).view(3, 3)
    turns = itertools.cycle([square, square.T])
    with pytest.raises(ValueError, match="something different each time"):
        cn.compile(lambda m: m.add(next(turns) @ vector(m)), device="cpu")


def test_torchs_own_errors_gain_the_line():
    def model(m):
        return vector(m) + torch.ones(4)

    with pytest.raises(RuntimeError) as caught:
        cn.sample(model)
    assert "vector(m) + torch.ones(4)" in caught.value.__notes__[0]


@pytest.mark.slow
@pytest.mark.parametrize(
    "message, model, init",
    [
        ("value of a term given to m.add is NaN", lambda m: m.add((-scalar(m).exp()).log()), None),
        (
            "gradient of a term given to m.add with respect to 'x' is not finite, because the slope of sqrt",
            lambda m: m.add(m.param("x").sqrt()),
            {"x": 0},
        ),
        (
            "Observation 'obs': the value is outside the support of Uniform at row 2",
            lambda m, y: m.observe("obs", D.Uniform(-5, scalar(m).tanh() + 1), y.clamp(min=0) ** 4 - 1),
            None,
        ),
        (
            "Data 'gap' is NaN or infinite at row 1",
            lambda m, y, gap: m.observe("obs", D.Normal(scalar(m) * (gap - gap.mean()), 1), y),
            None,
        ),
    ],
)
def test_no_starting_point_names_the_term(message, model, init, device):
    with pytest.raises(ValueError, match=f"(?s)no starting point.*{message}") as caught:
        cn.sample(model, DATA, init=init, seed=1, device=device)
    assert line_of(model) in str(caught.value)


@pytest.mark.slow
def test_a_short_loop_over_small_matrices_that_unrolls_too_far_names_its_line():
    def model(m):
        state = x = m.param("x", shape=(4, 4))
        for _ in range(1000):
            state = (state @ x).tanh()
        m.add(state)

    with pytest.raises(ValueError, match=r"(?s)more than 60,000 expressions.*vectorise.*state @ x"):
        cn.compile(model, device="cpu")


def test_a_column_against_a_row_is_refused_in_add():
    with pytest.raises(ValueError, match=r"shape \(3, 3\), from data 'y' of shape \(3, 1\).*squeeze.*term.sum"):
        cn.compile(lambda m, y: m.add(D.Normal(vector(m), 1).log_prob(y)), {"y": torch.ones(3, 1)}, device="cpu")
    cn.compile(lambda m, y: m.add(D.Normal(vector(m), 1).log_prob(y).sum()), {"y": torch.ones(3, 1)}, device="cpu")


def test_data_that_float32_blurs_warn():
    with pytest.warns(UserWarning, match="changes data 'time' by up to"):
        cn.compile(lambda m, time: scalar(m), {"time": [1.7e9, 1.7e9 + 30]}, device="cpu", dtype=torch.float32)
