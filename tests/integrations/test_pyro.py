"""`from_pyro` against Pyro's own densities."""

import contextlib
import math
import subprocess
import sys

import pytest
import torch
from torch import nn

import cobnut as cn
from tests.statistics import assert_mean

pyro = pytest.importorskip("pyro")

from pyro import distributions as dist  # noqa: E402
from pyro import poutine  # noqa: E402
from pyro.distributions import constraints  # noqa: E402
from pyro.infer.mcmc.util import initialize_model  # noqa: E402
from pyro.infer.reparam import LocScaleReparam, TransformReparam  # noqa: E402
from pyro.nn import PyroModule, PyroParam, PyroSample  # noqa: E402

from cobnut._density.traced import TracedModel  # noqa: E402
from cobnut._model.running import torch_settings  # noqa: E402
from cobnut.integrations.pyro import from_pyro  # noqa: E402

X = torch.randn(5, 2, generator=torch.Generator().manual_seed(1))
Y = X.sum(1).sin()
SEEN = torch.tensor([True, False, True, True, False])


@pytest.fixture(autouse=True)
def seeded_and_empty():
    torch.manual_seed(1)
    pyro.clear_param_store()


def regression(x, y=None):
    weights = pyro.sample("weights", dist.Normal(0, 1).expand([2]).to_event(1))
    sigma = pyro.sample("sigma", dist.HalfCauchy(1.0))
    with pyro.plate("rows", len(x)):
        mean = pyro.deterministic("mean", x @ weights)
        return pyro.sample("y", dist.Normal(mean, sigma), obs=y)


def plates(x, y):
    rows, columns = pyro.plate("rows", 5, dim=-2), pyro.plate("columns", 2, dim=-1)
    with columns:
        scale = pyro.sample("scale", dist.Gamma(2.0, 3.0))
    with rows:
        level = pyro.sample("level", dist.StudentT(4.0))
    with rows, columns:
        pyro.sample("x", dist.Normal(level, scale), obs=x)
        pyro.sample("each column", dist.Laplace(level, scale), obs=y[:, None])
    for i in pyro.plate("steps", 2):
        pyro.sample(f"y{i}", dist.Normal(pyro.sample(f"step{i}", dist.Normal(0, 1)), 1), obs=y[i])
    pyro.sample("soft zero", dist.Normal(level, 2).to_event(2), obs=torch.tensor(0.0))


def supports(x, y):
    below = pyro.sample("below", dist.Uniform(-1, 2))
    flat = pyro.sample("flat", dist.ImproperUniform(constraints.greater_than(1.0), (), (2,)))
    free = pyro.sample("free", dist.Normal(0, 1).mask(False))
    cuts = pyro.sample("cuts", dist.ImproperUniform(constraints.ordered_vector, (), (2,)))
    rising = dist.TransformedDistribution(dist.Normal(0, 1).expand([3]).to_event(1), dist.transforms.OrderedTransform())
    pyro.sample("rising", rising)
    with pyro.plate("rows", 5):
        shares = pyro.sample("shares", dist.Dirichlet(torch.tensor([1.0, 2, 3])))
        pyro.sample("class", dist.Categorical(shares), obs=torch.tensor([0, 2, 1, 1, 0]))
        pyro.sample("seen", dist.Bernoulli(pyro.sample("chance", dist.Beta(2, 3))), obs=SEEN * 1.0)
        pyro.sample("x", dist.Normal(cuts + below + free, flat).to_event(1), obs=x)


def weights(x, y):
    with poutine.scale(scale=0.25):
        spread = pyro.sample("spread", dist.Exponential(2.0))
    with pyro.plate("rows", 5):
        with poutine.mask(mask=SEEN), poutine.scale(scale=1 + y.abs()):
            level = pyro.sample("level", dist.Gamma(3.0, spread))
            pyro.sample("y", dist.Normal(level, 1), obs=y)
            pyro.sample("x", dist.Normal(level[:, None], spread).mask(x > 0).to_event(1), obs=x)
            pyro.factor("penalty", -(spread**2))
        pyro.sample("every level", dist.Normal(level, 1), obs=y)  # So that the masked ones stay flat, as in Pyro.
        with poutine.mask(mask=False):
            pyro.sample("ignored", dist.Normal(level, 1), obs=y)
            pyro.factor("ignored too", spread)
    with poutine.scale(scale=spread):
        pyro.sample("tempered", dist.Normal(spread, 1), obs=y[0])


def hierarchy(x, y):
    tau = pyro.sample("tau", dist.HalfNormal(pyro.param("width", torch.tensor(2.0), constraint=constraints.positive)))
    with pyro.plate("rows", 5):
        theta = pyro.sample("theta", dist.Normal(1, tau))
        pyro.sample("y", dist.Normal(theta, pyro.sample("noise", dist.LogNormal(tau, 0.5))), obs=y)


def hidden_markov(x, y):
    moves = pyro.sample("moves", dist.Normal(0, 1).expand([2, 2]).to_event(2))
    pyro.sample("y", dist.DiscreteHMM(x[0], moves, dist.Normal(x[1], 1.0)), obs=y)


class Net(PyroModule):
    def __init__(self):
        super().__init__()
        self.fixed, self.last = nn.Linear(2, 3), PyroModule[nn.Linear](3, 1)
        self.last.weight = PyroSample(dist.Normal(0.0, 1.0).expand([1, 3]).to_event(2))
        self.floor = PyroParam(torch.tensor(0.5), constraints.positive)

    @PyroSample
    def sigma(self):
        return dist.Exponential(self.floor)

    def forward(self, x, y):
        mean, sigma = self.last(self.fixed(x).tanh()).squeeze(-1), self.sigma + self.floor
        with pyro.plate("rows", len(x)):
            pyro.sample("y", dist.Normal(mean, sigma), obs=y)


MODELS = {
    "regression": lambda: regression,
    "plates": lambda: plates,
    "supports": lambda: supports,
    "scales and masks": lambda: weights,
    "condition": lambda: poutine.condition(poutine.scale(regression, 3.0), {"sigma": torch.tensor(0.75)}),
    "reparam": lambda: poutine.reparam(hierarchy, {"theta": LocScaleReparam(), "noise": TransformReparam()}),
    "hidden Markov": lambda: hidden_markov,
    "module": Net,
    "handled module": lambda: poutine.mask(poutine.trace(Net()), mask=True),
}


def check_against_pyro(density, model, tolerance=1e-10):
    """Pyro's potential energy. Its transforms give the same coordinates as ours."""
    with torch_settings(torch.float64):
        improper = dict.fromkeys(["flat", "cuts"], torch.tensor([2.0, 3.0]))  # Pyro cannot draw these.
        options = {"init_strategy": pyro.infer.autoguide.init_to_value(values=improper), "max_plate_nesting": 2}
        first, potential, *_ = initialize_model(model, (X.double(), Y.double()), **options)
        assert dict(density.layout.shapes) == {name: each.shape for name, each in first.items()}
        q = torch.randn(density.dim, requires_grad=True)
        parts = q.split([each.numel() for each in first.values()])
        total = -potential({name: part.view(first[name].shape) for name, part in zip(first, parts, strict=True)})
    found = density.log_density_and_gradient(q.detach().to(density.device))
    expected = total, *torch.autograd.grad(total, q)
    torch.testing.assert_close(found, expected, rtol=tolerance, atol=tolerance, check_device=False)


@pytest.mark.slow_in("supports", "plates", "hidden Markov", "scales and masks")
@pytest.mark.parametrize("name", MODELS)
def test_density_and_gradient_are_pyros(name, device):
    with torch_settings(torch.float64):
        model = MODELS[name]()
    check_against_pyro(cn.compile(from_pyro(model), {"x": X, "y": Y, "other": [1]}, device=device), model)


@pytest.mark.parametrize(
    "function, data",
    [
        (from_pyro(regression, X, y=Y), None),
        (from_pyro(regression, X), {"y": Y}),
        (from_pyro(lambda m, model: regression(m, model), model=Y), {"m": X}),
        (from_pyro(lambda *args, **kwargs: regression(*args, **kwargs), X), {"y": Y}),
        (from_pyro(lambda: regression(X, Y)), None),
    ],
    ids=["bound", "partly bound", "awkward names", "any arguments", "float32 closure"],
)
def test_ways_to_give_data(function, data):
    check_against_pyro(cn.compile(function, data), regression)


@pytest.mark.slow
@pytest.mark.parametrize("has_plate", [True, False])
def test_obs_mask_imputes_and_leaves_nothing_improper(has_plate, device):
    def model(y, seen):
        mu = pyro.sample("mu", dist.Normal(0.0, 1.0))
        with pyro.plate("rows", 4) if has_plate else contextlib.nullcontext():
            pyro.sample("y", dist.LogNormal(mu, 1.0), obs=y, obs_mask=seen)

    y = torch.tensor([1.0, 2, math.nan, math.nan]).exp()
    fit = cn.sample(from_pyro(model, y, ~y.isnan()), chains=16, seed=1, device=device)
    assert_mean(fit["mu"], 1, 0.03)
    assert_mean((fit["y"][..., 2:].log() - 1).square(), 4 / 3, 0.1)
    assert_mean(fit["y"][..., 2:].log().diff().square(), 2, 0.2)
    assert fit["y_unobserved"].log().abs().max() < 10


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_an_unused_masked_element_weighs_on_nothing():
    def model():
        top = pyro.sample("top", dist.Exponential(1.0))
        with pyro.plate("rows", 2), poutine.mask(mask=torch.tensor([True, False])):
            below = pyro.sample("below", dist.Uniform(0.0, top))
            pyro.sample("after", dist.Normal(below, 1.0))

    fit = cn.sample(from_pyro(model), chains=128, seed=1, device="cpu")
    assert_mean(fit["top"], 1, 0.05)  # Flat on (0, top), the masked one would make it 2.
    assert fit["after"][..., 1].abs().max() < 10


def test_log_prob_honours_a_distributions_own_mask():
    def model(y):
        rate = pyro.sample("rate", dist.Normal(0.0, 1.0).mask(False))
        pyro.factor("y", dist.Poisson(rate).mask(y >= 0).log_prob(y))

    density = cn.compile(from_pyro(model, torch.tensor([0.0, -1.0])), device="cpu")
    total, _ = density.log_density_and_gradient(torch.tensor([[2.0], [-2.0]], dtype=torch.float64))
    assert total.tolist() == [-2, -math.inf]


def test_a_support_follows_the_site_that_bounds_it():
    """Pyro's potential energy would keep the bound of the model's first run."""

    def model():
        pyro.sample("below", dist.Uniform(0.0, pyro.sample("top", dist.Exponential(1.0))))

    q = torch.tensor([0.5, -1.0], dtype=torch.float64, requires_grad=True)
    top, share = q[0].exp(), q[1].sigmoid()
    trace = poutine.trace(poutine.condition(model, {"top": top, "below": top * share})).get_trace()
    total = trace.log_prob_sum() + (top**2 * share * (1 - share)).log()
    found = cn.compile(from_pyro(model), device="cpu").log_density_and_gradient(q.detach())
    torch.testing.assert_close(found, (total, *torch.autograd.grad(total, q)))


def test_a_float32_module_in_a_float64_model():
    net = Net()
    density = cn.compile(from_pyro(net, X, Y))
    assert {each.dtype for each in net.parameters()} == {torch.float32}
    pyro.clear_param_store()
    with torch_settings(torch.float64):
        twin = Net()
    twin.load_state_dict(net.state_dict())
    check_against_pyro(density, twin, tolerance=1e-6)


def test_deterministic_and_reparameterised_sites_are_recorded():
    model = poutine.reparam(regression, {"weights": LocScaleReparam(0.0)})
    values = cn.compile(from_pyro(model, X, Y), device="cpu").constrain(torch.tensor([2.0, -1, 0]).double())
    assert list(values) == ["weights_decentered", "weights", "sigma", "mean"]
    torch.testing.assert_close(values["mean"], X.double() @ torch.tensor([2.0, -1]).double())


def test_a_param_is_a_constant_with_the_stores_value():
    def model():
        pyro.sample("x", dist.Normal(pyro.param("trained") + pyro.param("fresh", lambda: torch.randn(())), 1))

    pyro.param("trained", torch.tensor(3.0))
    gradient = cn.compile(from_pyro(model), device="cpu").log_density_and_gradient(torch.zeros(1).double())[1]
    assert gradient.item() == pytest.approx(3 + pyro.param("fresh").item())


def test_masked_outcomes_may_be_nan():
    def model(y):
        pyro.sample("y", dist.Normal(pyro.sample("mu", dist.Normal(0, 1)), 1).mask(~y.isnan()).to_event(1), obs=y)

    density = cn.compile(from_pyro(model), {"y": [1.0, math.nan, 2.0]}, device="cpu")
    assert density.log_density_and_gradient(torch.zeros(1).double())[1].item() == pytest.approx(3)


def test_only_a_site_with_no_density_counts_as_flat():
    assert TracedModel(from_pyro(supports, X, Y), None, torch.float64).flat == ["flat", "free", "cuts"]
    assert TracedModel(from_pyro(weights, X, Y), None, torch.float64).flat == []


@pytest.mark.slow
def test_a_conjugate_posterior(device):
    def model(counts):
        rate = pyro.sample("rate", dist.Gamma(2.0, 1.0))
        with pyro.plate("rows", len(counts)):
            pyro.sample("counts", dist.Poisson(rate), obs=counts)

    rate = cn.sample(from_pyro(model), {"counts": [3, 0, 5, 2]}, chains=32, seed=1, device=device)["rate"]
    assert_mean(rate, 12 / 5, 0.01)
    assert_mean((rate - 12 / 5) ** 2, 12 / 25, 0.01)


def within(handler, *args, **kwargs):
    with handler:
        return pyro.sample(*args, **kwargs)


OUTSIDE = torch.zeros(2)
MISTAKES = {
    "Site 'z' is discrete.*does not enumerate": lambda: pyro.sample("z", dist.Bernoulli(0.5)),
    "Site 'k' is discrete": lambda: pyro.sample("k", dist.Poisson(3.0).mask(False)),
    "Plate 'rows' subsamples 2 of its 5": lambda: pyro.plate("rows", 5, subsample_size=2),
    "Plate 'rows' subsamples 1 of its 5": lambda: pyro.plate("rows", 5, subsample=torch.tensor([3])),
    "Observation 'y'.*NaN at row 1": lambda: pyro.sample("y", dist.Normal(0, 1), obs=Y.where(SEEN, math.nan)),
    "Observation 'y'.*outside the support": lambda: pyro.sample("y", dist.Exponential(1.0), obs=-Y.abs()),
    r"\(5, 5\).*\(5,\)": lambda: within(pyro.plate("rows", 5), "y", dist.Normal(Y[:, None], 1), obs=Y),
    r"\(5,\).*\(5, 1\)": lambda: within(pyro.plate("rows", 5), "y", dist.Normal(Y, 1), obs=Y[:, None]),
    "argument 'scale'.*NaN or outside": lambda: within(poutine.scale(scale=-Y.abs()), "y", dist.Normal(0, 1), obs=Y),
    "'x' is used twice": lambda: [pyro.sample("x", dist.Normal(0, 1)) for _ in range(2)],
    "branches on a parameter": lambda: bool(pyro.sample("x", dist.Normal(0, 1)) > 0),
    "made outside it": lambda: OUTSIDE.add_(pyro.sample("x", dist.Normal(0, 1))),
    "where a distribution belongs": lambda: pyro.sample("x", torch.rand),
    "passes .* on to its distribution": lambda: pyro.sample("x", dist.Normal(0, 1), (3,)),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_mistakes_name_the_users_line(message):
    with pytest.raises(ValueError, match=rf"{message}.*\n  at .*test_pyro.py, line \d+: .*pyro\."):
        cn.compile(from_pyro(MISTAKES[message]))
    assert not poutine.runtime.am_i_wrapped() and pyro.settings.get("validate_poutine")


def test_bad_arguments():
    with pytest.raises(TypeError, match=r"model is 3\. Give a Pyro model"):
        from_pyro(3)
    with pytest.raises(TypeError, match=r"unexpected keyword argument 'z'.*\(x, y=None\)"):
        from_pyro(regression, z=1)
    with pytest.raises(ValueError, match=r"takes 'x'.*\n  at .*def regression"):
        cn.compile(from_pyro(regression), {"y": Y})


@pytest.mark.slow
def test_importing_cobnut_leaves_pyro_alone():
    subprocess.run([sys.executable, "-c", "import sys, cobnut; assert 'pyro' not in sys.modules"], check=True)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_an_outcome_that_is_none_is_predicted():
    def counts(x, y=None):
        slope = pyro.sample("slope", pyro.distributions.Normal(0.0, 1.0))
        with pyro.plate("rows", len(x)):
            pyro.sample("y", pyro.distributions.Poisson((slope * x).exp()), obs=y)

    fit = cn.sample(from_pyro(counts), {"x": [1.0, 2.0], "y": [3, 8]}, seed=1, device="cpu")
    draws = cn.predict(from_pyro(counts), fit, {"x": [0.0, 0.0, 0.0]}, seed=1)["y"]
    assert draws.shape == (4, 1000, 3) and draws.double().mean().item() == pytest.approx(1, abs=0.05)
