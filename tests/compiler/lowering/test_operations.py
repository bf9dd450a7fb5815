"""Each operation against eager PyTorch, at sizes that are unrolled, partly unrolled and looped over."""

import pytest
import torch
import torch.nn.functional as F
from torch import special

from tests.compiler.checks import assert_matches_eager

SHAPES = [(3, 2), (3, 41), (70, 5), (35, 35), (12, 150)]


def each(*functions):
    return lambda x: [function(x) for function in functions]


def positive(x):
    return x.abs() + 0.1


def index(count, extent, seed=0):
    """Irregular indices. A model may not draw random ones."""
    return (torch.arange(count) * 7919 + seed).square() // 13 % extent


def assign(x):
    out = torch.zeros(x.shape[0] + 1, x.shape[1])
    out[1:] = x
    out[0] = x[1] * 2
    out[:, 0] += x[0, 1]
    out[::2, 1].mul_(3)
    out.diagonal().fill_(0.25)
    out.view(-1)[1::3] = 7.0
    return out


def assign_through_an_old_view(x):
    y = x * 1
    row = y[1]
    y += 2
    y.T[0].zero_()
    return row.exp(), y


def assign_under_masks(x):
    y = x.clone()
    y[x > 0] = 0.5
    y[index(len(x), 2).bool()] *= 2
    y[torch.tensor([2, 0])] = x[:2].sin()
    return y


POINTWISE = {
    "arithmetic": lambda x: [
        x + 3,
        2 - x,
        x * x[0],
        x / positive(x[:, :1]),
        -x,
        3 / positive(x),
        torch.add(x, x, alpha=3),
    ],
    "powers": lambda x: [
        *(positive(x) ** p for p in (2, 3, 4, -1, -2, 0.5, -0.5, 1.7, 0)),
        2**x,
        positive(x) ** x,
        x.square(),
    ],
    "exponentials": each(torch.exp, torch.exp2, torch.expm1, torch.sinh, torch.cosh, torch.tanh, torch.asinh),
    "logarithms": lambda x: each(torch.log, torch.log2, torch.log10, torch.log1p, torch.sqrt, torch.rsqrt)(positive(x)),
    "angles": lambda x: [x.sin(), x.cos(), (x / 9).tan(), x.atan(), (x / 9).asin(), (x / 9).acos(), x.atan2(x[0] + 9)],
    "more_angles": lambda x: [(x / 9).atanh(), (positive(x) + 1).acosh(), x.hypot(x[0] + 1), x.sinc()],
    "rounding": lambda x: [
        x.floor(),
        x.ceil(),
        x.round(),
        x.trunc(),
        x.sign(),
        x.frac(),
        x.round(decimals=1),
        x.long(),
    ],
    "division": lambda x: [x % 0.7, x.fmod(-0.7), x.detach() // 0.3, x.div(0.3, rounding_mode="trunc")],
    "logistic": lambda x: [x.sigmoid(), F.logsigmoid(x), F.softplus(x), F.softplus(x, 3, 2), x.sigmoid().logit()],
    "activations": each(
        F.relu, F.elu, F.gelu, F.silu, F.leaky_relu, F.hardtanh, F.mish, lambda x: F.gelu(x, approximate="tanh")
    ),
    "choices": lambda x: [
        x.where(x > 0, x**2),
        x.clamp(-0.5, 0.7),
        x.clamp(min=x[0] - 1),
        x.maximum(x[0]),
        x.minimum(-x),
    ],
    "logic": lambda x: [
        (x > 0) & (x < 1),
        (x >= 0) | (x <= -1),
        ~(x == 0),
        (x > 0) ^ (x > 1),
        x.isfinite(),
        x.signbit(),
    ],
    "pairs": lambda x: [x.logaddexp(x[0]), x.xlogy(positive(x[0])), special.xlog1py(x, positive(x)), x.lerp(x[0], 0.3)],
    "gamma": lambda x: each(
        torch.lgamma, torch.digamma, lambda x: torch.polygamma(1, x), lambda x: torch.polygamma(2, x)
    )(positive(x) * 3),
    "error_functions": lambda x: [
        x.erf(),
        x.erfc(),
        special.erfcx(x),
        (x / 9).erfinv(),
        special.ndtr(x),
        special.log_ndtr(3 * x),
    ],
    "more_special": lambda x: [
        special.ndtri(x.sigmoid()),
        x.i0(),
        special.i0e(x),
        special.i1(x),
        special.i1e(x),
        special.entr(positive(x)),
    ],
    "incomplete_gamma": lambda x: [
        torch.igamma(torch.tensor(2.5), 3 * positive(x)),
        torch.igammac(torch.tensor(0.5), positive(x)),
    ],
    "losses": lambda x: [F.mse_loss(x, x[0].expand_as(x) / 2), F.binary_cross_entropy_with_logits(x, x.sigmoid() / 2)],
    "detach": lambda x: x * x.detach(),
}

STRUCTURAL = {
    "sums": lambda x: [x.sum(), x.exp().sum(0), x.sin().sum(1, keepdim=True), x.mean(0), x[0].expand(4, -1).sum()],
    "centring": lambda x: [
        (x - x.mean(0)).exp(),
        (x / x.exp().sum(1, keepdim=True)).cos(),
        x.std(0),
        x.var(),
        x.var(1),
    ],
    "extremes": lambda x: [
        x.exp().max(),
        x.amin(0),
        x.amax((0, 1)),
        *x.sin().max(1),
        *x.min(0),
        x.argmax(),
        x.argmin(1),
    ],
    "products": lambda x: [(1 + x / 9).prod(), (1 + x / 9).prod(0), (1 + x / 9).prod(1)],
    "norms": lambda x: [x.norm(), x.norm(1, dim=0), x.norm(3, dim=1), x.norm(torch.inf), F.normalize(x)],
    "any_all": lambda x: [(x > 1).any(0), (x > -2).all(1), (x > 0).sum(), (x > 9).any()],
    "logsumexp": lambda x: [x.logsumexp(0), x.logsumexp(1), (300 * x).logsumexp((0, 1))],
    "softmax": lambda x: [x.softmax(0), x.softmax(1), x.log_softmax(0), (300 * x).log_softmax(1)],
    "cumulative": lambda x: [x.cumsum(0), x.exp().cumsum(1), x.flatten().cumsum(0), x.logcumsumexp(1)],
    "cumprod": lambda x: [(1 + x / 9).cumprod(0), (1 + x / 9).cumprod(1)],
    "cumprod with zeros": lambda x: torch.cumprod(1 + x / 9 - (x > 1) * (1 + x / 9).detach(), dim=-1),
    "matrix_products": lambda x: [x @ x.T, x.T @ x.sin(), x @ x[0], x[:, 0] @ x, x[0] @ x[1], x[0].outer(x[:, 1])],
    "layers": lambda x: [
        F.linear(F.linear(x, x[:3], x[:3, 0]).tanh(), x[:3, :2].T),
        torch.einsum("ij,kj,k->i", x, x, x[:, 0]),
    ],
    "batched_products": lambda x: torch.stack([x, x.cos()]) @ torch.stack([x.T, x.T.sin()]),
    "slices": lambda x: [
        x[1:] - x[:-1],
        x[:, ::2],
        x[-1, 1],
        x.exp()[1:, 1:] * x.exp()[:-1, :-1],
        x[:0],
        x.diff(dim=1),
    ],
    "reshapes": lambda x: [
        x.T.reshape(-1),
        x.reshape(x.shape[::-1]) * x.T,
        x.exp().flatten()[2:],
        x[None, :, None].squeeze(0),
    ],
    "windows": lambda x: [x.unfold(0, 2, 1), x.diagonal(), x.diagonal(1), *x.chunk(2), *x[:3].unbind(0)],
    "joins": lambda x: [
        torch.cat([x, x[:1].exp(), torch.ones(2, x.shape[1])]),
        torch.stack([x, -x, x * x], -1).logsumexp(-1),
    ],
    "pads": lambda x: [F.pad(x, (1, 2, 0, 1)), F.pad(x, (-1, 2), value=3.0), x.repeat(2, 3), x.repeat_interleave(2, 0)],
    "turns": lambda x: [x.flip(0), x.flip(0, 1) * x, x.roll(1, 1), x.tril(), x.triu(1), x[0].diag(), x[:2, :2].trace()],
    "gathers": lambda x: [x[index(200, len(x))].sin(), x[0][index(90, x.shape[1])] ** 2, x[:, index(5, x.shape[1])]],
    "paired_gathers": lambda x: [
        x[index(99, len(x)), index(99, x.shape[1], 3)].exp(),
        x[index(24, len(x)).reshape(4, 6)],
        x[[-1, 0]],
    ],
    "crossed_gathers": lambda x: (x[0][index(300, x.shape[1])] * x[:, 1][index(300, len(x), 5)]).sigmoid().log(),
    "torch_gather": lambda x: [
        x.gather(1, index(len(x), x.shape[1])[:, None]),
        x.gather(0, index(12 * x.shape[1], len(x)).reshape(12, -1)),
    ],
    "selections": lambda x: [
        x.index_select(1, index(50, x.shape[1])),
        F.embedding(index(30, len(x)), x),
        x.take(index(20, x.numel())),
    ],
    "scatters": lambda x: [
        torch.zeros(4, x.shape[1]).index_add(0, index(len(x), 4), x).exp(),
        x.scatter_add(1, index(x.numel(), 2).reshape(x.shape), x.sin()),
    ],
    "masks": lambda x: [x[index(x.numel(), 3).reshape(x.shape) == 1], x.masked_fill(index(x.shape[1], 2) == 1, 2.0)],
    "masked_copies": lambda x: [
        x.masked_select(index(x.shape[1], 2) == 1),
        x.sin().masked_scatter(index(x.shape[1], 2) == 1, x.T),
    ],
    "index_from_parameters": lambda x: [x.gather(1, x.argmax(1, keepdim=True)), x[0][(x[:, 0] > 0).long()]],
    "searches": lambda x: [
        x * torch.bucketize(x, torch.linspace(-2, 2, 13)),
        x * torch.bucketize(x.round(), torch.arange(-2.0, 2), right=True),
        x * torch.searchsorted(x.exp().cumsum(1), x.abs() * 9),
        x * torch.searchsorted(x[0].exp().cumsum(0), 2.0, side="right"),
    ],
    "assignment": assign,
    "old_view": assign_through_an_old_view,
    "masked_assignment": assign_under_masks,
}


@pytest.mark.slow_in("pairs", "activations", "powers", "logistic", "more_special", "angles")
@pytest.mark.parametrize("name", POINTWISE)
def test_pointwise(name, device):
    function = POINTWISE[name]
    assert_matches_eager(lambda a, b: [function(a), function(b)], [(2, 1), (12, 37)], device, tolerance=1e-9)


@pytest.mark.slow_except("sums", "gathers", "any_all", "old_view", "masks", "masked_copies")
@pytest.mark.parametrize("name", STRUCTURAL)
def test_structural(name, device):
    assert_matches_eager(lambda *xs: [STRUCTURAL[name](x) for x in xs], SHAPES, device)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["sums", "extremes", "softmax", "cumulative", "matrix_products", "gathers"])
def test_float32(name, device):
    shapes = [(3, 2), (70, 5), (35, 35)]
    assert_matches_eager(
        lambda *xs: [STRUCTURAL[name](x) for x in xs], shapes, device, dtype=torch.float32, tolerance=2e-4
    )


@pytest.mark.parametrize("rows, groups", [(1, 3), (9, 1), (40, 1000), (5000, 3), (30_000, 700)])
def test_gradient_of_a_gather_with_one_huge_group_and_empty_ones(rows, groups, device):
    generator = torch.Generator().manual_seed(2)
    group = torch.randint(groups, (rows,), generator=generator)
    group[torch.rand(rows, generator=generator) < 0.6] = groups // 2
    data = {"group": group, "y": torch.randn(rows, generator=generator, dtype=torch.float64)}
    assert_matches_eager(lambda a, s, group, y: ((y - a[group]) * s).tanh(), [(groups,), ()], device, data)


@pytest.mark.parametrize("side", [3, 35])
def test_views_of_data_that_share_a_copy_keep_their_own_order(side, device):
    def function(x, cube):
        face, windows = cube[1], cube[0, 0].unfold(0, 2, 1)
        views = [cube, cube.permute(2, 0, 1), cube.mT, face, face.T, face.T[::2], face.T[:, None].expand(-1, 2, -1)]
        return [[(view @ x).sin() for view in views], windows * x[:2], windows.T * x[1:], face.T[x.argmax()[None]] * x]

    cube = torch.randn(side, side, side, dtype=torch.float64, generator=torch.Generator().manual_seed(2))
    assert_matches_eager(function, [(side,)], device, {"cube": cube})


def test_long_rows_use_a_wide_team(device):
    def function(x, w):
        return [x.cumsum(0).sin(), x.softmax(0), x.max(), (x[:, None] * w).tanh().sum(0)]

    assert_matches_eager(function, [(20_000,), (40,)], device, tolerance=1e-9)


@pytest.mark.slow
def test_a_python_loop_over_elements(device):
    def function(x, rate):
        state, states = x[0], []
        for t in range(1, len(x)):
            state = rate.tanh() * state + x[t]
            states.append(state)
        return torch.stack(states).sin()

    assert_matches_eager(function, [(300,), ()], device)


def test_a_custom_autograd_function_keeps_its_own_gradient(device):
    class Doubled(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.sin()

        @staticmethod
        def backward(ctx, grad):
            return 2 * grad

    assert_matches_eager(Doubled.apply, [(9,)], device)


def test_the_comparison_rejects_a_planted_error():
    runs = []

    def drifting(x):
        runs.append(None)
        return x.exp() * (1 if len(runs) <= 2 else 1 + 1e-8)  # The compiler runs it twice.

    with pytest.raises(AssertionError, match="not close"):
        assert_matches_eager(drifting, [(9,)], "cpu")
