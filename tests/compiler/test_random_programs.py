"""Random compositions of operations, against eager PyTorch."""

import os

import pytest
import torch
import torch.nn.functional as F
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

import cobnut as cn
from tests.compiler.checks import assert_matches_eager

EXAMPLES = int(os.environ.get("COBNUT_RANDOM_PROGRAMS", "40"))


def dim_of(x, n):
    return n % x.dim()


def indices(count, extent, n):
    return (torch.arange(count) * 31 + n).square() // 7 % extent


def fitted(y, x):
    """`y`'s elements, cycled into the shape of `x`."""
    if y.dim() <= x.dim() and all(a in (1, b) for a, b in zip(y.shape[::-1], x.shape[::-1], strict=False)):
        return y
    return y.flatten()[torch.arange(x.numel()) % y.numel()].reshape(x.shape)


def overwritten(x, y, n):
    x = x.clone()
    window = x.transpose(0, dim_of(x, n))[n % 2 :: 1 + n % 3]
    window.copy_(fitted(y, window))
    return x


def whole_numbers(x, n):
    """From 1 to 9, as a function of `x` whose gradient is zero."""
    return (4 * x.sin() + 5.5 + n / 100).floor().clamp(max=9)


def stepped(x, n):
    """A loop that rounds and compares quotients of its data, which are often whole."""
    divisor = (49, 10, 98, 103)[n % 4]

    def step(carry, t):
        return carry / 2 + x.mean() * ((t / divisor).floor() + (t / 10 - 0.3 > 0) + (t * 0.1 - 0.6 > 0)), carry

    return x + cn.scan(step, torch.zeros(()), torch.tensor([3.0, 6, divisor, 2 * divisor]))[1].sum()


def masked_quotient(x, y, n):
    """0 / 0 and 0 * inf where the mask is false. The quotient is detached, since torch's gradient would be NaN."""
    mask, fixed = indices(x.shape[-1], 3, n) == 1, x.detach()
    zeros = torch.where(mask, 2 + fixed.sin(), 0.0)
    return x * (zeros / zeros.square()).nan_to_num(1.0) + (zeros * zeros.log()).isnan()


# Each takes two earlier values with at least one axis, and a number that settles its choices.
STEPS = [
    lambda x, y, n: x + fitted(y, x),
    lambda x, y, n: x * fitted(y, x).tanh(),
    lambda x, y, n: x / (1 + fitted(y, x) ** 2),
    lambda x, y, n: x.unsqueeze(-1) - y.flatten()[: 2 + n % 11],
    lambda x, y, n: (torch.sin, torch.sigmoid, F.softplus, F.logsigmoid, torch.erf, torch.neg)[n % 6](x),
    lambda x, y, n: x * (0.5 + n / 100) - y.mean(),
    lambda x, y, n: torch.where(x > 0.123, x, fitted(y, x)),
    lambda x, y, n: torch.where(indices(x.shape[-1], 3, n) == 1, x, 0.0),
    lambda x, y, n: x.mean(dim_of(x, n), keepdim=n % 3 == 0),
    lambda x, y, n: x.logsumexp(dim_of(x, n), keepdim=n % 3 == 0),
    lambda x, y, n: x.softmax(dim_of(x, n)),
    lambda x, y, n: x.cumsum(dim_of(x, n)) / 3,
    lambda x, y, n: x.transpose(0, dim_of(x, n)),
    lambda x, y, n: x.flip(dim_of(x, n)),
    lambda x, y, n: x.reshape(x.shape[::-1]) if n % 2 else x.flatten(),
    lambda x, y, n: x.select(dim_of(x, n), n % x.shape[dim_of(x, n)]),
    lambda x, y, n: x[..., n % x.shape[-1] // 2 :: 1 + n % 3],
    lambda x, y, n: x.unsqueeze(0).expand(2 + n % 9, *x.shape),
    lambda x, y, n: torch.cat([x, fitted(y, x).expand_as(x)], dim_of(x, n)),
    lambda x, y, n: torch.stack([x, fitted(y, x).expand_as(x)], dim_of(x, n)),
    lambda x, y, n: x.index_select(dim_of(x, n), indices(1 + n, x.shape[dim_of(x, n)], n)),
    lambda x, y, n: x.gather(-1, indices(x.numel(), x.shape[-1], n).reshape(x.shape)),
    lambda x, y, n: torch.zeros(5, *x.shape[1:]).index_add(0, indices(len(x), 5, n), x) / 3,
    lambda x, y, n: x @ fitted(y, torch.ones(x.shape[-1], 1 + n % 13)).expand(x.shape[-1], 1 + n % 13) / 4,
    overwritten,
    lambda x, y, n: x * (whole_numbers(x, n) * 49 / 49).floor(),
    lambda x, y, n: torch.where(whole_numbers(x, n) / 10 <= (0.3, 0.6, 0.7)[n % 3], x, fitted(y, x)),
    lambda x, y, n: stepped(x, n),
    masked_quotient,
]

shapes = st.lists(st.sampled_from([1, 2, 3, 5, 9, 9, 34]), min_size=1, max_size=3).map(tuple)
steps = st.tuples(st.integers(0, len(STEPS) - 1), st.integers(0, 2), st.integers(0, 9), st.integers(0, 60))


@pytest.mark.slow
@settings(
    max_examples=EXAMPLES,
    derandomize=True,
    database=None,
    deadline=None,
    phases=[Phase.generate],
    suppress_health_check=list(HealthCheck),
)
@given(st.lists(shapes, min_size=1, max_size=3), st.lists(steps, min_size=4, max_size=10))
def test_random_program(device, shapes, program):
    def function(*inputs):
        values = list(inputs)
        for step, first, second, n in program:
            result = STEPS[step](values[-1 - first % len(values)], values[second % len(values)], n)
            if result.numel() <= 50_000:
                values.append(torch.atleast_1d(result))
        return values[len(inputs) :] or values

    assert_matches_eager(function, shapes, device, points=2, tolerance=1e-9)
