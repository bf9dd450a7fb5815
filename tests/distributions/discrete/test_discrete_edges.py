"""The discrete families at large counts, at the edge of the support, beside torch's classes, and given bad input."""

import itertools
import math

import numpy as np
import pytest
import torch
from scipy import stats
from torch import distributions as stock
from torch.autograd import forward_ad

import cobnut as cn
from cobnut import distributions as D
from cobnut._special.logarithms import safe_log
from cobnut.distributions._discrete import saddle_point
from tests.distributions.harness import double

INF, NAN = math.inf, math.nan
WEIGHTS = torch.tensor([0.2, 0.5, 0.3])


pytestmark = pytest.mark.usefixtures("seeded_and_validated")


@pytest.mark.parametrize(
    "family, arguments, count, expected",
    [
        (D.Poisson, {"rate": 1e3}, 1e3, -4.372899506026297),
        (D.Poisson, {"rate": 1e4}, 1e4, -5.524117052526095),
        (D.Poisson, {"rate": 1e5}, 1e5, -6.67540209902312),
        (D.Poisson, {"rate": 1e6}, 1e6, -7.826693895520143),
        (D.Poisson, {"rate": 1e8}, 1e8, -10.12927890601419),
        (D.Poisson, {"rate": INF}, 3, -INF),
        (D.Poisson, {"log_rate": -INF}, 0, 0),
        (D.Binomial, {"total_count": 1e4, "probs": 0.5}, 5e3, -4.830986538632777),
        (D.Binomial, {"total_count": 1e6, "probs": 0.5}, 5e5, -7.133546881626865),
        (D.Binomial, {"total_count": 1e7, "probs": 0.5}, 5e6, -8.284839203123887),
        (D.Binomial, {"total_count": 1e8, "probs": 0.5}, 5e7, -9.43613172712091),
        (D.Binomial, {"total_count": 1e9, "probs": 2**-30}, 1, -1.002472153969785),
        (D.Binomial, {"total_count": 1, "probs": 2**-40}, 1, -27.725887222397812),
        (D.Binomial, {"total_count": 1e6, "probs": 0}, 0, 0),
        (D.Binomial, {"total_count": 1e6, "probs": 0}, 1, -INF),
        (D.Binomial, {"total_count": 1, "logits": 120}, 1, 0),
        (D.Binomial, {"total_count": 4, "logits": INF}, 4, 0),
        (D.Binomial, {"total_count": 4e6, "logits": INF}, 4e6, 0),
        (D.Binomial, {"total_count": 4e6, "logits": INF}, 3, -INF),
        (D.NegativeBinomial, {"total_count": 1e4, "logits": 0}, 1e4, -5.870694809472732),
        (D.NegativeBinomial, {"total_count": 1e6, "logits": 0}, 1e6, -8.173267527466782),
        (D.NegativeBinomial, {"total_count": 1e7, "logits": 0}, 1e7, -9.324559961463805),
        (D.NegativeBinomial, {"total_count": 1e6, "logits": -12.206072807312012}, 5, -1.7403046806057763),
        (D.NegativeBinomial, {"total_count": 5, "probs": 0}, 0, 0),
        (D.NegativeBinomial, {"total_count": 5, "probs": 0}, 1, -INF),
        (D.NegativeBinomial, {"total_count": 0, "probs": 0.5}, 0, 0),
        (D.NegativeBinomial, {"total_count": 0, "probs": 0.5}, 1, -INF),
        (D.NegativeBinomial2, {"mean": 1e3, "concentration": INF}, 1e3, -4.372899506026297),
        (D.Bernoulli, {"probs": 0}, 1, -INF),
        (D.Bernoulli, {"logits": INF}, 1, 0),
        (D.Categorical, {"logits": [INF, 0, INF]}, 2, -math.log(2)),
        (D.Categorical, {"logits": [-INF, 0]}, 0, -INF),
    ],
)
def test_known_masses_in_float32(family, arguments, count, expected, device):
    tensors = {name: torch.tensor(each, dtype=torch.float32, device=device) for name, each in arguments.items()}
    got = family(**tensors).log_prob(torch.tensor(float(count), device=device))
    assert got.dtype == torch.float32 and got.item() == pytest.approx(expected, rel=1e-6, abs=1e-7)


def test_known_masses_in_float64():
    assert D.Poisson(double(1e15)).log_prob(1e15).item() == pytest.approx(-18.188326730660016, rel=1e-12)
    nearly_poisson = D.NegativeBinomial(1e16, logits=double(-35.23192357547063))
    assert nearly_poisson.log_prob(7).item() == pytest.approx(-2.2590959740267134, rel=1e-12)


def _weights(first):
    return torch.stack([first, torch.full_like(first, 0.25), torch.full_like(first, 0.75)])


def _rare_or_not(rate):
    return D.MixtureSameFamily(D.Categorical(rate.new_ones(2)), D.Poisson(torch.stack([rate, rate.new_tensor(2.0)])))


SLOPES_AT_AN_END = [
    (D.Poisson, 0, "log_prob", [0, 1, 5000], [-1, INF, INF]),
    (D.Poisson, 0, "log_survival", [0], [INF]),
    (D.Bernoulli, 0, "log_prob", [0, 1], [-1, INF]),
    (D.Bernoulli, 1, "log_prob", [0, 1], [-INF, 1]),
    (D.Bernoulli, 1, "cdf", [0], [-1]),
    (D.Geometric, 1, "log_prob", [0, 2], [1, -INF]),
    (lambda p: D.Binomial(3, p), 1, "log_prob", [2, 3], [-INF, 3]),
    (lambda p: D.Binomial(3, p), 0, "log_cdf", [0, 1], [-3, 0]),
    (lambda n: D.NegativeBinomial(n, 0.5), 0, "log_prob", [0, 1], [-math.log(2), INF]),
    (lambda mean: D.NegativeBinomial2(mean, 2), 0, "log_prob", [0, 1], [-1, INF]),
    (lambda p: D.Categorical(_weights(p)), 0, "log_prob", [0, 1], [INF, -1]),
    (lambda p: D.Multinomial(2, _weights(p)), 0, "log_prob", [[1, 1, 0], [0, 1, 1]], [INF, -2]),
    (lambda gate: D.Hurdle(D.Gamma(2, 1), gate=gate), 0, "log_prob", [0, 1], [INF, -1]),
    (lambda rate: D.Truncated(D.Poisson(rate), high=3), 0, "log_cdf", [0], [-1]),
    (_rare_or_not, 0, "log_prob", [1, 2], [math.exp(2) / 2, 0]),
]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("make, end, method, values, slopes", SLOPES_AT_AN_END)
def test_the_slope_at_the_end_of_an_arguments_range(make, end, method, values, slopes, dtype, device):
    """Each row in turn, so the others, which `index` discards, must leave no NaN."""
    argument = torch.tensor(end, dtype=dtype, device=device, requires_grad=True)
    values = torch.tensor(values, dtype=dtype, device=device)
    rows = getattr(make(argument), method)(values)
    assert torch.equal(rows, getattr(make(argument.detach()), method)(values))
    found = [torch.autograd.grad(row, argument, retain_graph=True)[0].item() for row in rows]
    assert found == pytest.approx(slopes, rel=1e-5, abs=1e-5)


def test_only_the_argument_at_fault_has_an_infinite_slope():
    slopes = torch.func.grad(lambda probs: D.Categorical(probs).log_prob(1))(double([1, 0, 0]))
    assert slopes.tolist() == pytest.approx([-1, INF, -1])


def test_tail_near_the_poisson_limit():
    """The gradient in the concentration cancels there, so it is judged against the tail itself."""
    size = double(1e9, requires_grad=True)
    tail = D.NegativeBinomial2(5.0, size).log_cdf(7)
    assert tail.item() == pytest.approx(stats.poisson(5).logcdf(7) - 6.025931715e-10, rel=1e-12)
    assert (size * torch.autograd.grad(tail, size)[0]).item() == pytest.approx(6.025931715e-10, abs=1e-15)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_higher_and_forward_derivatives():
    counts = double([0, 3, 1500, 2000, 5000])  # Large enough for the saddle-point form.

    def log_prob(mean, size):
        return D.NegativeBinomial2(mean, size).log_prob(counts) + D.Poisson(mean).log_prob(counts)

    point = double(1800.0, requires_grad=True), double(2.5, requires_grad=True)
    assert torch.autograd.gradgradcheck(log_prob, point)
    expected = torch.func.jacrev(log_prob)(*point)
    torch.testing.assert_close(torch.func.jacfwd(log_prob)(*point), expected)
    with forward_ad.dual_level():
        dual = log_prob(forward_ad.make_dual(point[0].detach(), double(1.0)), point[1].detach())
        torch.testing.assert_close(forward_ad.unpack_dual(dual).tangent, expected)


def test_the_saddle_point_kernel_matches_plain_torch(monkeypatch, device):
    counts = double([0, 0.1, 1, 15, 16, 99, 101, 1e6, 1e15], device=device)[:, None]
    ratios = double([1e-30, 0.49, 0.51, 0.8, 1, 1 + 1e-7, 1.26, 1.49, 1.51, 1e30], device=device)

    def evaluate():
        count, mean = (each.clone().requires_grad_() for each in torch.broadcast_tensors(counts, counts * ratios))
        mass = saddle_point.poisson_mass(count, mean, safe_log(mean), count - mean)
        in_count, in_mean = torch.autograd.grad(mass.sum(), (count, mean))
        return mass, in_count, in_mean

    found = evaluate()
    monkeypatch.setattr(saddle_point, "has_kernels", lambda _: False)
    torch.testing.assert_close(found, evaluate(), rtol=1e-12, atol=1e-13)


def test_failures_are_drawn_when_success_is_nearly_certain():
    failures = 1e7 - D.Binomial(1e7, logits=torch.tensor(17.0)).sample((200_000,))
    assert failures.mean().item() == pytest.approx(0.41399375473943306, abs=0.008)


@pytest.mark.parametrize(
    "distribution",
    [D.Poisson(double(1e16)), D.Binomial(1e8, 0.3), D.Binomial(10**16, double(0.3)), D.NegativeBinomial2(1e8, 1e9)],
    ids=repr,
)
def test_moments_of_huge_draws(distribution):
    z = (distribution.sample((200_000,)).double() - distribution.mean) / distribution.stddev
    assert abs(z.mean()) < 0.016 and abs(z.var() - 1) < 0.016


def test_draws_at_the_ends():
    assert D.Binomial(torch.tensor([9, 9, 0]), torch.tensor([0, 1, 0.5])).sample().tolist() == [0, 9, 0]
    assert D.Poisson(torch.tensor([0, INF])).sample().tolist() == [0, INF]
    assert D.Poisson(double(1e20)).sample().item() == pytest.approx(1e20, rel=1e-8)
    assert D.NegativeBinomial(torch.tensor([0, 3]), torch.tensor([0.5, 0])).sample().tolist() == [0, 0]
    assert D.Categorical(torch.tensor([0, 1, 0])).sample((1000,)).unique().tolist() == [1]
    assert D.Multinomial(torch.tensor([0, 7]), WEIGHTS).sample().sum(-1).tolist() == [0, 7]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_draws_in_half_precision(dtype):
    draws = D.Binomial(40, torch.tensor(0.5, dtype=dtype)).sample((200_000,))
    assert draws.dtype == dtype and draws.double().mean().item() == pytest.approx(20, abs=0.04)


def test_unvalidated_values_outside_the_support_have_no_mass():
    counts = torch.tensor([-1, 4, INF, NAN])
    for each in (D.Binomial(3, 0.5, validate_args=False), D.Categorical(WEIGHTS, validate_args=False)):
        torch.testing.assert_close(each.log_prob(counts), torch.tensor([-INF, -INF, -INF, NAN]), equal_nan=True)


def test_tails_between_and_beyond_the_outcomes():
    values, twin = double([-INF, -0.5, 0, 2.7, 6, 9, INF]), stats.binom(6, 0.3)
    np.testing.assert_allclose(D.Binomial(6, double(0.3)).log_cdf(values), twin.logcdf(values), rtol=1e-12)
    np.testing.assert_allclose(D.log_survival(stock.Binomial(6, double(0.3)), values), twin.logsf(values), rtol=1e-12)


TWINS = [
    (D.Poisson(double(4.0)), stats.poisson(4)),
    (D.Binomial(12, double(0.3)), stats.binom(12, 0.3)),
    (D.Geometric(double(0.25)), stats.geom(0.25, loc=-1)),
    (D.NegativeBinomial2(double(6.0), 2), stats.nbinom(2, 0.25)),
    (D.BetaBinomial(double(2.0), 3, 12), stats.betabinom(12, 2, 3)),
]
each_twin = pytest.mark.parametrize("base, twin", TWINS, ids=[type(base).__name__ for base, _ in TWINS])


@each_twin
def test_moments(base, twin):
    assert (base.mean.item(), base.variance.item()) == pytest.approx(twin.stats("mv"), rel=1e-12)


@each_twin
@pytest.mark.parametrize("low, high", [(1, None), (None, 5), (2.5, 7)])
def test_truncated(base, twin, low, high):
    counts, truncated = np.arange(math.ceil(low or 0), (high or 10) + 1), D.Truncated(base, low, high)
    mass = twin.cdf(high or INF) - twin.cdf(counts[0] - 1)
    np.testing.assert_allclose(truncated.log_prob(torch.tensor(counts)).exp(), twin.pmf(counts) / mass, rtol=1e-11)


@each_twin
def test_censored(base, twin):
    left, right = torch.tensor([True, False, False]), torch.tensor([False, False, True])
    got = D.Censored(base, left=left, right=right).log_prob(torch.tensor([2, 3, 9]))
    np.testing.assert_allclose(got, [twin.logcdf(2), twin.logpmf(3), twin.logsf(9)], rtol=1e-11)


def test_truncated_and_censored_counts_in_a_model(device):
    counts, capped = torch.tensor([1, 4, 2, 6, 6]), torch.tensor([False, False, False, True, True])

    def model(m):
        base = D.Truncated(D.NegativeBinomial2(log_mean=m.param("b"), concentration=2), low=1)
        m.observe("y", D.Censored(base, right=capped), counts)

    def expected(b):
        twin = stats.nbinom(2, 2 / (2 + math.exp(b)))
        return (np.where(capped, twin.logsf(counts), twin.logpmf(counts)) - twin.logsf(0)).sum()

    total, gradient = cn.compile(model, device=device).log_density_and_gradient(double([1.1], device=device))
    assert total.item() == pytest.approx(expected(1.1), rel=1e-11)
    assert gradient.item() == pytest.approx((expected(1.10001) - expected(1.09999)) / 2e-5, rel=1e-7)


@pytest.mark.slow
@pytest.mark.parametrize("largest", [30, 3e6])
def test_regression_on_many_rows(largest, device):
    """Small counts share a table, and large ones take the saddle-point form."""
    x = torch.rand(300, dtype=torch.float64)
    counts = (largest * x).round()

    def terms(slope, size):
        mean = largest * (slope * (x - 1)).exp()
        return D.NegativeBinomial2(mean, size).log_prob(counts) + D.Poisson(mean).log_prob(counts) / largest

    density = cn.compile(lambda m: m.add(terms(m.param("slope"), m.param("size"))), device=device)
    point = double([1.5, 3.0], requires_grad=True)
    total, gradient = density.log_density_and_gradient(point.detach().to(device))
    mean = largest * np.exp(1.5 * (x.numpy() - 1))
    expected = stats.nbinom(3, 3 / (3 + mean)).logpmf(counts) + stats.poisson(mean).logpmf(counts) / largest
    assert total.item() == pytest.approx(expected.sum(), rel=1e-9)
    torch.testing.assert_close(gradient.cpu(), torch.autograd.grad(terms(*point).sum(), point)[0])


ATTRIBUTES = ("mean", "variance", "mode", "probs", "logits", "total_count", "entropy", "enumerate_support")
IN_TORCH = {
    "Bernoulli": (),
    "Binomial": (5,),
    "Geometric": (),
    "NegativeBinomial": (2.5,),
    "Categorical": (),
    "OneHotCategorical": (),
    "OneHotCategoricalStraightThrough": (),
    "Multinomial": (5,),
    "Poisson": (),
}


def _made(library, name, argument, values):
    return getattr(library, name)(*IN_TORCH[name], **{"rate" if name == "Poisson" else argument: values})


@pytest.mark.parametrize("argument", ["probs", "logits"])
@pytest.mark.parametrize("name", IN_TORCH)
def test_agrees_with_torch(name, argument):
    first, second = torch.rand(2, 2, 3, dtype=torch.float64)
    ours, theirs = (_made(library, name, argument, first) for library in (D, stock))
    if not ours.event_shape:
        torch.testing.assert_close(D.log_cdf(theirs, 0), ours.log_cdf(0))
    assert isinstance(ours, type(theirs)) and repr(ours).startswith(name)
    assert (ours.batch_shape, ours.event_shape) == (theirs.batch_shape, theirs.event_shape)
    assert ours.has_rsample == theirs.has_rsample and ours.has_enumerate_support == theirs.has_enumerate_support
    draws = ours.sample((4,))
    assert draws.dtype == theirs.sample().dtype
    torch.testing.assert_close(ours.log_prob(draws), theirs.log_prob(draws))
    for attribute in ATTRIBUTES:
        try:
            expected = getattr(theirs, attribute)
            expected = expected() if callable(expected) else expected
        except (AttributeError, NotImplementedError):
            continue
        got = getattr(ours, attribute)
        got = got() if callable(got) else got
        torch.testing.assert_close(got, expected, equal_nan=True, rtol=1e-6, atol=1e-6, msg=attribute)
    if name not in ("NegativeBinomial", "Multinomial"):
        expected = stock.kl_divergence(theirs, _made(stock, name, argument, second))
        for left, right in itertools.product((D, stock), repeat=2):
            got = stock.kl_divergence(_made(left, name, argument, first), _made(right, name, argument, second))
            torch.testing.assert_close(got, expected)


def test_divergences_at_certainty():
    certain, fair = D.Bernoulli(0.0), D.Bernoulli(0.5)
    assert stock.kl_divergence(certain, fair).item() == pytest.approx(math.log(2))
    assert stock.kl_divergence(fair, certain) == INF and stock.kl_divergence(certain, certain) == 0
    assert stock.kl_divergence(D.Poisson(0.0), D.Poisson(2.0)) == 2
    assert stock.kl_divergence(D.Binomial(3, 0.5), D.Binomial(2, 0.5)) == INF


def test_straight_through_draws_have_the_gradient_of_the_probabilities():
    logits = torch.zeros(2, requires_grad=True)
    draw = D.OneHotCategoricalStraightThrough(logits=logits).rsample()
    assert sorted(draw.tolist()) == [0, 1] and torch.autograd.grad(draw[0], logits)[0].tolist() == [0.25, -0.25]


@pytest.mark.parametrize(
    "make, message",
    [
        (lambda: D.Bernoulli(1.5), r"Bernoulli: probs holds 1\.5\. Give values from 0"),
        (lambda: D.Bernoulli(0.5, 0.5), "exactly one of probs and logits"),
        (lambda: D.Bernoulli(0.5).log_prob(2), "Bernoulli: the value holds 2.* Give"),
        (lambda: D.Bernoulli(1.5, validate_args=False).sample(), r"probs holds 1\.5\. Give"),
        (lambda: D.Binomial(2.5, 0.5), r"total_count holds 2\.5\. Give whole numbers"),
        (lambda: D.Binomial(torch.ones(2), torch.ones(3)), r"total_count \(2,\), probs \(3,\)\. Make"),
        (lambda: D.Binomial(3, 0.5).log_prob(4), "the value holds 4.* Give whole numbers"),
        (lambda: D.Poisson(-1), "Poisson: rate holds -1.* Give values of 0"),
        (lambda: D.Poisson(log_rate=NAN), "log_rate holds nan. Give"),
        (lambda: D.Poisson(1).log_prob(0.5), r"the value holds 0\.5\. Give whole numbers"),
        (lambda: D.Geometric(0), "probs holds 0.* Give values above 0"),
        (lambda: D.NegativeBinomial(2, 1.0), "probs holds 1.* Give values of 0 or more, and below 1"),
        (lambda: D.NegativeBinomial2(2, 0), "concentration holds 0.* Give values above 0"),
        (lambda: D.NegativeBinomial2(2), "concentration is missing. Give"),
        (lambda: D.BetaBinomial(1, -2, 3), "concentration0 holds -2.* Give"),
        (lambda: D.Categorical(torch.tensor([-1, 2])), "probs holds -1.* Give"),
        (lambda: D.Categorical(torch.zeros(2)), "probs holds 0.* not all zero"),
        (lambda: D.Categorical(logits=torch.full((2,), -INF)), "logits holds -inf. Give"),
        (lambda: D.Categorical(0.5), r"probs has shape \(\)\. Give it a last axis"),
        (lambda: D.Categorical([0.5, 0.5]), r"probs is \[0\.5, 0\.5\]\. Give a real tensor"),
        (lambda: D.Categorical(WEIGHTS).log_prob(3), "the value holds 3.* from 0 to 2"),
        (lambda: D.Multinomial(2, WEIGHTS).log_prob(torch.ones(3)), "the value holds 1.* sum to total_count"),
        (lambda: D.DirichletMultinomial(torch.zeros(2)), "concentration holds 0.* Give"),
        (lambda: D.DirichletMultinomial(2.0), r"concentration has shape \(\)\. Give"),
        (lambda: D.OrderedLogistic(0, torch.tensor([1, 0])), "cutpoints holds 1.* increase along the last axis"),
        (lambda: D.OrderedLogistic(0, torch.zeros(0)), "cutpoints is empty. Give"),
        (lambda: D.OrderedLogistic(0, 1.0), r"cutpoints has shape \(\)\. Give"),
    ],
)
def test_bad_input(make, message):
    with pytest.raises(ValueError, match=message):
        make()
