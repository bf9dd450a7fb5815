"""Where a last digit or a NaN decides, the kernel computes what torch does; and what it cannot compute, it refuses."""

import numpy as np
import pytest
import torch

import cobnut as cn
from cobnut import distributions as D
from tests.compiler.checks import assert_matches_eager

COUNTS = torch.arange(200, dtype=torch.float64)


def each_item(function, a, t):
    return cn.scan(lambda carry, item: (carry, a * function(item)), torch.zeros(()), t)[1]


def counted(a, t):
    """The counter is in the carry, and is divided a step before it is rounded."""

    def step(carry, _):
        count, share = carry
        return (count + 1, count / 49), a * share.floor()

    return cn.scan(step, (torch.zeros(()), torch.zeros(())), t)[1]


def whole(a, t):
    """`t`, but made from a parameter."""
    return (t + a.sigmoid()).floor()


EDGES = [
    lambda a, t: each_item(lambda x: (x / 49).floor() + (x / 10).ceil() + (x / 98).long(), a, t),
    lambda a, t: each_item(lambda x: (x / 10 <= 0.3) * 1.0 + (x * 0.1 - 0.6 > 0) + (x / 49 % 1 == 0), a, t),
    lambda a, t: each_item(lambda x: (0.3 - x / 10).sqrt(), a, t[:4]),
    counted,
    lambda a, t: a * (whole(a, t) / 49).floor(),
    lambda a, t: a * (whole(a, t) * 0.1 * 3).floor(),
    lambda a, t: a * (whole(a, t) / whole(a, t).clamp(min=1) == 1),
    lambda a, t: a * (whole(a, t)[:49].clamp(1, 1).mean() >= 1),
    lambda a, t: a * torch.bucketize(whole(a, t) / 10, t / 10),
]
MASKED = [
    lambda a, t: (torch.where(t > 9, a.detach() * t, 0) / torch.where(t > 9, a.detach() + t, 0)).nan_to_num(1.0) * a,
    lambda a, t: (torch.where(t > 9, a.detach(), 0) * t.log()).isnan() * a,
    lambda a, t: ((t > 9) * (t - 9 + a.detach().sigmoid()).sqrt()).sum().isnan() * a,
]


@pytest.mark.parametrize("programs", [EDGES, MASKED], ids=["edges", "masked zeros"])
def test_matches_eager(runner, programs):
    assert_matches_eager(lambda a, t: [each(a, t) for each in programs], [()], data={"t": COUNTS}, **runner)


def reusing_a_buffer(combine):
    def model(m):
        a, buffer = m.param("a"), np.ones(50)
        shared = torch.from_numpy(buffer)
        for _ in range(3):
            m.add(combine(a, shared))
            buffer *= 2

    return model


def test_a_write_by_numpy_is_seen():
    density = cn.compile(reusing_a_buffer(lambda a, shared: (a + shared) ** 2), device="cpu")
    value, gradient = density.log_density_and_gradient(torch.zeros(1).double())
    assert (value.item(), gradient.item()) == (50 * (1 + 4 + 16), 100 * (1 + 2 + 4))


def test_a_write_by_numpy_that_would_change_the_gradient_is_refused():
    with pytest.raises(ValueError, match="changes an array through NumPy"):
        cn.compile(reusing_a_buffer(torch.mul), device="cpu")


def test_a_parameter_is_not_written_where_numpy_could_read_it():
    def model(m):
        total = torch.zeros(3)
        array = total.numpy()
        total += m.param("a")
        m.add(total * array[0].item())

    with pytest.raises(ValueError, match=r"(?s)memory NumPy can read.*total \+="):
        cn.compile(model, device="cpu")


def without_gradients(a):
    with torch.no_grad():
        return a * 1


CUTS = {
    "detach": torch.Tensor.detach,
    "data": lambda a: a.data,
    "no_grad": without_gradients,
    "tensor": torch.tensor,
    "new_tensor": lambda a: torch.ones(2).new_tensor(a) * a.new_tensor(1.0),
    "derivative": lambda a: torch.autograd.grad(a * a / 2, a)[0],
}


@pytest.mark.filterwarnings("ignore:To copy construct")
@pytest.mark.parametrize("cut", CUTS.values(), ids=CUTS)
def test_the_mode_is_found_through_a_cut_gradient(cut):
    def model(m):
        m.observe("y", D.Normal(cut(m.param("a", D.Normal(0, 1))), 1.0), 3.0)

    assert cn.optimize(model)["a"].item() == pytest.approx(1.5, abs=1e-6)
    assert cn.laplace(model, seed=1)["a"].std().item() == pytest.approx(0.5**0.5, rel=0.06)


def test_the_mode_is_not_sought_through_inference_mode():
    def model(m):
        a = m.param("a", D.Normal(0, 1))
        with torch.inference_mode():
            b = a * 1
        m.observe("y", D.Normal(b.clone(), 1.0), 3.0)

    with pytest.raises(ValueError, match=r"(?s)inference_mode cuts.*b = a \* 1"):
        cn.optimize(model)


def test_a_grid_has_the_gradient_of_its_ends():
    def grids(a, b):
        return [torch.linspace(a, b, 7), torch.linspace(0, b, steps=1), torch.logspace(a, 2, 3, base=2)]

    def twin(a, b):
        return [a + (b - a) * torch.arange(7) / 6, torch.zeros(1), 2 ** (a + (2 - a) * torch.arange(3) / 2)]

    assert_matches_eager(grids, [(), ()], "cpu", twin=twin)


def test_a_count_that_is_only_recorded_adds_nothing_to_the_density():
    def source(records):
        def model(m, x):
            a = m.param("a", D.Normal(0, 1))
            m.record("count", 2 * (x > a).sum() if records else a)

        return cn.compile(model, {"x": COUNTS}, device="cpu").source

    assert source(True) == source(False)


HUGE = {
    "broadcast": lambda a, x: a * x[:, None] - x,
    "on data": lambda a, x: a * torch.outer(x, x),
    "product": lambda a, x: (a * x)[:, None] @ x[None],
    "distances": lambda a, x: a * torch.cdist(x[:, None], x[:, None]),
    "identity": lambda a, x: a * torch.eye(len(x)),
    "zeros": lambda a, x: a + torch.zeros(len(x), len(x)),
    "diagonal": lambda a, x: torch.diag(a * x),
    "repeat": lambda a, x: (a * x).repeat(len(x), 1),
    "expand": lambda a, x: (a * x).expand(len(x), -1).exp(),
    "mesh": lambda a, x: a * torch.stack(torch.meshgrid(x, x, indexing="ij")),
    "triangle": lambda a, x: (a * x).expand(len(x), -1).tril(),
    "index_select": lambda a, x: (a * x)[None].index_select(0, torch.zeros(len(x), dtype=torch.int64)),
    "index": lambda a, x: (a * x)[None][torch.zeros(len(x), dtype=torch.int64)],
}


@pytest.mark.parametrize("case", HUGE)
def test_a_tensor_past_the_limit_is_refused_before_it_is_made(case):
    with pytest.raises(ValueError, match=r"(?s)1,000,000,000,000 elements, and the limit.*test_exactness.py, line"):
        cn.compile(lambda m, x: m.add(HUGE[case](m.param("a"), x)), {"x": torch.ones(10**6)}, device="cpu")
