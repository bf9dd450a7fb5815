"""`m.module` against eager PyTorch, and the nets that it must refuse."""

import copy

import pytest
import torch
from torch import nn

import cobnut as cn
from cobnut import distributions as D
from cobnut._density.traced import TracedModel
from cobnut._support.torch_internals import DispatchMode, name_of

X = torch.randn(6, 3, dtype=torch.float64, generator=torch.Generator().manual_seed(1))
DATA = {"x": X, "y": X.sum(1).sin()}
PRIOR = D.Normal(0.0, 2.0)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(1)


def mlp(*middle):
    return nn.Sequential(nn.Linear(3, 4), *middle, nn.Tanh(), nn.Linear(4, 1))


def regression(net, prior=PRIOR):
    def model(m, x, y):
        function = m.module("net", net, prior)
        m.observe("y", D.Normal(function(x).squeeze(-1), 0.5), y)

    return model


def state(net):
    return [(name, id(each), each.dtype, each.tolist()) for name, each in net.state_dict(keep_vars=True).items()]


def check_against_eager(net, prior=PRIOR, device="cpu", dtype=torch.float64):
    twin, before = copy.deepcopy(net).to("cpu", torch.float64), state(net)
    density = cn.compile(regression(net, prior), DATA, device=device, dtype=dtype)
    assert state(net) == before
    free = {name: weight for name, weight in twin.named_parameters() if weight.requires_grad}
    assert dict(density.layout.shapes) == {f"net.{name}": weight.shape for name, weight in free.items()}
    priors = {name: prior(name, weight.detach().clone()) if callable(prior) else prior for name, weight in free.items()}
    q = torch.randn(density.dim, dtype=torch.float64)
    nn.utils.vector_to_parameters(q, free.values())
    total = D.Normal(twin(X).squeeze(-1), 0.5).log_prob(DATA["y"]).sum()
    total = total + sum(priors[name].log_prob(weight).sum() for name, weight in free.items())
    expected = total, nn.utils.parameters_to_vector(torch.autograd.grad(total, list(free.values())))
    found, tolerance = density.log_density_and_gradient(q.to(device, dtype)), 1e-11 if dtype.itemsize == 8 else 1e-4
    torch.testing.assert_close(found, expected, rtol=tolerance, atol=tolerance, check_device=False, check_dtype=False)


@pytest.mark.parametrize("own, dtype", [(torch.float32, torch.float64), (torch.float64, torch.float32)])
def test_frozen_weights_and_buffers_stay_fixed_in_any_dtype_on_any_device(own, dtype, device):
    net = nn.Sequential(nn.BatchNorm1d(3, affine=False), *mlp(nn.Dropout(0.5)))
    net(X.float())
    net[1].weight.requires_grad_(False)
    check_against_eager(net.eval().to(device, own), device=device, dtype=dtype)


def test_a_prior_for_each_weight():
    def prior(name, weight):
        rows = D.Independent(D.Laplace(weight, weight.shape[-1] ** -0.5), 1)
        return rows if name in ("0.weight", "3.weight") else D.StudentT(3.0)

    check_against_eager(mlp(nn.Dropout(0.0)), prior)


def test_tied_weights_and_a_layer_used_twice_are_one_parameter():
    first, second = nn.Linear(4, 4), nn.Linear(4, 4)
    second.weight = first.weight
    check_against_eager(mlp(first, nn.Tanh(), second, nn.Tanh(), first))


def test_a_norm_without_running_statistics_may_train():
    TracedModel(regression(mlp(nn.BatchNorm1d(4, track_running_stats=False))), DATA, torch.float64)


def test_the_callable_takes_the_nets_arguments_and_the_priors_support():
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.gain = nn.Parameter(torch.tensor(1.0))

        def forward(self, first, second, *, shift):
            return {"sum": self.gain * (first + second) + shift}

    def model(m):
        function = m.module("net", Net(), D.Exponential(1.0))
        m.record("out", function(1.0, 2.0, shift=function(0.0, 1.0, shift=5.0)["sum"])["sum"])

    values = cn.compile(model, device="cpu").constrain(torch.tensor([2.0], dtype=torch.float64).log())
    assert (values["net.gain"].item(), values["out"].item()) == pytest.approx((2, 13))


class Stateful(nn.Module):
    def __init__(self, step):
        super().__init__()
        self.step, self.mean, self.variance = step, nn.Buffer(torch.zeros(4)), nn.Buffer(torch.ones(4))

    def forward(self, x):
        self.step(self, x)
        return x


IMPURE = {
    "dropout": ("draws random numbers", lambda: nn.Dropout(0.5)),
    "an RNN's dropout": ("draws random numbers", lambda: nn.GRU(4, 4, 2, dropout=0.5)),
    "batch norm": ("updates '1.num_batches_tracked'", lambda: nn.BatchNorm1d(4)),
    "instance norm": (
        "updates the running statistics",
        lambda: nn.Sequential(nn.Unflatten(1, (2, 2)), nn.InstanceNorm1d(2, track_running_stats=True)),
    ),
    "functional batch norm": (
        "updates the running statistics",
        lambda: Stateful(lambda self, x: nn.functional.batch_norm(x, self.mean, self.variance, training=True)),
    ),
    "a write through a view": ("updates '1.mean'", lambda: Stateful(lambda self, _: self.mean[:2].add_(1))),
    "an assignment": ("updates '1.mean'", lambda: Stateful(lambda self, _: setattr(self, "mean", self.mean + 1))),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("case", IMPURE)
def test_randomness_and_updates_raise(case, dtype):
    words, make = IMPURE[case]
    net = mlp(make()).to(dtype)
    before = state(net)
    with pytest.raises(ValueError, match=rf"Module 'net' {words}.*net\.eval\(\).*\n  at .*test_modules.py, line"):
        cn.compile(regression(net), DATA)
    assert state(net) == before and net.training and flags() == (True, True, True)


@pytest.mark.parametrize(
    "message, net, prior",
    [
        ("has net=.*Give an instance of torch.nn.Module", nn.Tanh, PRIOR),
        ("has prior=None. Give a distribution", nn.Linear(3, 1), None),
        ("has prior=<class", nn.Linear(3, 1), D.Normal),
        ("prior gives None for 'bias'", nn.Linear(3, 1), lambda name, _: {"weight": PRIOR}.get(name)),
        (r"'bias' has shape \(1,\), but its prior has shape \(3,\)", nn.Linear(3, 1), PRIOR.expand((3,))),
        (r"'weight' has shape \(1, 3\), but its prior has shape \(1,\)", nn.Linear(3, 1), D.Dirichlet(torch.ones(1))),
        ("'weight' has no shape yet", nn.LazyLinear(1), PRIOR),
        ("'weight' has dtype torch.complex64", nn.Linear(3, 1, dtype=torch.complex64), PRIOR),
    ],
)
def test_bad_arguments(message, net, prior):
    with pytest.raises(ValueError, match=rf"Module 'net'.*{message}.*\n  at .*m\.module"):
        cn.compile(regression(net, prior), DATA)


def flags():
    backends = torch.backends
    return backends.mkldnn.enabled, backends.mha.get_fastpath_enabled(), backends.cuda.flash_sdp_enabled()


class Names(DispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.seen.add(name_of(func))
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize(
    "make",
    [lambda: nn.LSTM(4, 2), lambda: nn.TransformerEncoderLayer(4, 2, 4, batch_first=True).eval()],
    ids=["LSTM", "transformer"],
)
def test_no_operation_belongs_to_the_cpu_alone(make):
    net, names = make(), Names()
    attributes = [dict(vars(each)) for each in net.modules()]

    def model(m):
        function = m.module("net", net, PRIOR)
        with names:
            result = function(torch.ones(2, 3, 4))
        m.add(result[0])

    TracedModel(model, None, torch.float32)
    assert "addmm" in names.seen and not [name for name in names.seen if "mkldnn" in name or "cpu" in name]
    assert flags() == (True, True, True)
    for each, before in zip(net.modules(), attributes, strict=True):
        assert all(value is before[name] for name, value in vars(each).items())
