"""The checks that every family must pass. A test file declares a table of `Case`s and runs these over it."""

import contextlib
import copy
import math
import pickle
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import mpmath
import numpy as np
import torch

import cobnut as cn
from tests.statistics import assert_distributed

DIGITS = 80
TOLERANCE = {torch.float64: 1e-11, torch.float32: 1e-5}


@dataclass
class Case:
    """A point is `(*parameters, value)`, each a number or a nested list. References take the same, in mpmath numbers.

    The first point is an ordinary one: draws, transforms and the fused engine use it. The rest should be hard.
    """

    name: str
    make: Callable[..., torch.distributions.Distribution]  # From one tensor for each parameter.
    log_prob: Callable
    points: Sequence[tuple]
    tails: Callable | None = None  # Gives P(X <= value) and P(X > value).
    tail_points: Sequence[tuple] = ()  # For the tails, beside the first point.
    scipy: Callable | None = None  # From the parameters, a frozen distribution to hold `statistic(draws)` to.
    statistic: Callable = lambda draws: draws
    fixed: Sequence[int] = ()  # Places in a point that have no gradient, such as -1 for a discrete value.

    def __str__(self):
        return self.name

    def methods(self):
        return ("log_prob", "log_cdf", "log_survival") if self.tails else ("log_prob",)

    def free(self):
        count = len(self.points[0])
        return [place for place in range(count) if place not in self.fixed and place - count not in self.fixed]

    def tensors(self, point=None, dtype=torch.float64, device="cpu"):
        return [torch.tensor(each, dtype=dtype, device=device) for each in point or self.points[0]]

    def evaluate(self, method, *tensors):
        return getattr(self.make(*tensors[:-1]), method)(tensors[-1])

    def total(self, *tensors):
        return sum((place + 1) * self.evaluate(method, *tensors).sum() for place, method in enumerate(self.methods()))

    def reference(self, method, *arguments):
        if method == "log_prob":
            return self.log_prob(*arguments)
        wanted, other = self.tails(*arguments)[:: 1 if method == "log_cdf" else -1]
        return mpmath.log(wanted) if wanted < other else mpmath.log1p(-other)


def double(values, **options):
    return torch.tensor(values, dtype=torch.float64, **options)


def validate():
    """The first call of `torch.compile` in a process switches validation off."""
    torch.distributions.Distribution.set_default_validate_args(True)


def _exact(case, method, tensors):
    """The reference at exactly these inputs, and its gradients by central differences in high precision."""
    arrays = [np.array(np.frompyfunc(mpmath.mpf, 1, 1)(each.detach().double().cpu().numpy())) for each in tensors]

    def at(place=0, index=None, step=0):
        shifted = [each.copy() for each in arrays]
        if index is not None:
            shifted[place][index] += step
        return mpmath.re(case.reference(method, *(each.tolist() for each in shifted)))

    with mpmath.workdps(DIGITS):
        value, gradients = at(), {place: np.zeros(arrays[place].shape) for place in case.free()}
        for place, gradient in gradients.items():
            for index in np.ndindex(gradient.shape):
                step = (abs(arrays[place][index]) or 1) * mpmath.mpf(10) ** -25
                gradient[index] = (at(place, index, step) - at(place, index, -step)) / (2 * step)
    return float(value), gradients


def check_accuracy(case, dtype, device="cpu"):
    """Values and gradients of the density and both tails. A gradient is judged on the scale of its argument."""
    tolerance = TOLERANCE[dtype]
    for method in case.methods():
        for point in case.points if method == "log_prob" else [case.points[0], *case.tail_points]:
            tensors = [each.requires_grad_() for each in case.tensors(point, dtype, device)]
            got, (expected, gradients) = case.evaluate(method, *tensors), _exact(case, method, tensors)
            subject = f"{case}.{method} at {point}"
            floor = tolerance if method == "log_prob" else torch.finfo(dtype).tiny
            scale = 1 if method == "log_prob" else 20  # A tail near 0 is the exponential of one far below it.
            assert got.dtype == dtype and got.shape == (), subject
            assert math.isclose(got.item(), expected, rel_tol=scale * tolerance, abs_tol=floor), (
                f"{subject} is {got.item()}, not {expected}"
            )
            if not math.isfinite(expected):
                continue
            found = torch.autograd.grad(got, tensors, materialize_grads=True)
            for place, gradient in gradients.items():
                size = np.abs(tensors[place].detach().double().cpu().numpy())
                allowed = 100 * (tolerance * np.abs(gradient) + floor / np.where(size > 0, size, 1))
                error = np.abs(found[place].double().cpu().numpy() - gradient)
                assert (error <= allowed).all(), f"{subject}: gradient {place} is {found[place]}, not {gradient}"


def check_draws(case, device="cpu", point=None, count=20_000, dtype=torch.float64):
    """Goodness of fit. Discrete draws are spread evenly over their step of the CDF, which makes them uniform."""
    validate()
    point = point or case.points[0]
    distribution, reference = case.make(*case.tensors(point, dtype, device)[:-1]), case.scipy(*point[:-1])
    torch.manual_seed(1)
    draws = distribution.sample((count,))
    assert draws.shape == (count, *distribution.event_shape) and draws.device.type == device
    assert distribution.log_prob(draws).isfinite().all()
    values = case.statistic(draws).double().cpu().numpy()
    levels = reference.cdf(values)
    if hasattr(reference, "pmf"):
        levels -= np.random.default_rng(1).random(count) * reference.pmf(values)
    assert_distributed(torch.as_tensor(levels), "uniform")


def check_pathwise_gradients(case, device="cpu", count=4000):
    """A draw's level is uniform whatever the parameters are, so its total derivative in each has mean zero."""
    parameters = [each.repeat(count).requires_grad_() for each in case.tensors(device=device)[:-1]]
    distribution = case.make(*parameters)
    torch.manual_seed(1)
    for place, slopes in enumerate(torch.autograd.grad(distribution.cdf(distribution.rsample()).sum(), parameters)):
        error = slopes.std() / math.sqrt(count)
        assert error < 0.002 and slopes.mean().abs() < 5 * error + 1e-9, f"{case}: gradient {place} is biased"


def check_protocol(case):
    """Expanding, broadcasting, copying, and half precision."""
    validate()
    *parameters, value = case.tensors()
    distribution = case.make(*parameters)
    expanded = distribution.expand((2, 3))
    assert type(expanded) is type(distribution) and expanded.batch_shape == (2, 3) and repr(expanded)
    assert expanded.sample((4,)).shape == (4, 2, 3, *distribution.event_shape)
    assert expanded.sample((0,)).shape == (0, 2, 3, *distribution.event_shape)
    for method in case.methods():
        expected = getattr(distribution, method)(value)
        for each in (expanded, copy.deepcopy(expanded), pickle.loads(pickle.dumps(expanded))):
            torch.testing.assert_close(getattr(each, method)(value), expected.expand(2, 3))
        rows = value.expand(4, 1, 1, *value.shape)
        torch.testing.assert_close(getattr(expanded, method)(rows), expected.expand(4, 2, 3))
        for dtype in (torch.float16, torch.bfloat16):
            got = case.evaluate(method, *case.tensors(dtype=dtype))
            torch.testing.assert_close(got, expected.to(dtype), rtol=0.1, atol=0.1)
    assert case.make(*case.tensors(dtype=torch.bfloat16)[:-1]).sample((2,)).isfinite().all()


def _gradients(case, function, tensors):
    leaves = [each.clone().requires_grad_(place in case.free()) for place, each in enumerate(tensors)]
    value = function(*leaves)
    return value, torch.autograd.grad(value, [leaves[place] for place in case.free()], materialize_grads=True)


def check_transforms(case, device="cpu"):
    """`func.grad` and `vmap`, with the distribution made inside them."""
    validate()
    tensors = case.tensors(device=device)
    expected, gradients = _gradients(case, case.total, tensors)
    both = torch.func.grad_and_value(case.total, argnums=tuple(case.free()))
    torch.testing.assert_close(both(*tensors), (gradients, expected))
    found, values = torch.vmap(both)(*(torch.stack([each, each]) for each in tensors))
    torch.testing.assert_close((tuple(each[1] for each in found), values[1]), (gradients, expected))
    draw = torch.vmap(lambda *parameters: case.make(*parameters).sample((20,)), randomness="different")
    first, second = draw(*(torch.stack([each, each]) for each in tensors[:-1]))
    assert not torch.equal(first, second)


def check_torch_compile(case, device="cpu", backend="aot_eager"):
    """One graph that makes the distribution, evaluates it and draws from it."""

    def function(*tensors):
        return case.total(*tensors) + 0 * case.make(*tensors[:-1]).sample((2,)).sum()

    torch.compiler.reset()
    tensors = case.tensors(dtype=torch.float32, device=device)  # With a float64 scalar, torch compiles twice.
    compiled = torch.compile(function, fullgraph=True, backend=backend)
    validate()
    torch.testing.assert_close(_gradients(case, compiled, tensors), _gradients(case, case.total, tensors))


@contextlib.contextmanager
def _never_waiting():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def check_never_waits(case, device):
    """On the CPU's turn, the meta device, where reading a value raises. On CUDA, a side stream and then a graph."""
    validate()
    tensors = case.tensors(device="meta" if device == "cpu" else device)

    def work():
        return _gradients(case, case.total, tensors), case.make(*tensors[:-1]).sample((50,))

    if device == "cpu":
        assert work()[1].is_meta
        return
    expected, stream, graph = work()[0], torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream), _never_waiting():
        work()
    torch.cuda.current_stream().wait_stream(stream)
    with torch.cuda.graph(graph):
        found, draws = work()
    graph.replay()
    first = draws.clone()
    graph.replay()
    torch.testing.assert_close(found, expected)
    assert not torch.equal(first, draws)


def check_fused(cases, device="cpu", dtype=torch.float64):
    """All of `cases` in one compiled model, with every free place a parameter, against eager torch."""

    def model(m):
        for case in cases:
            tensors = case.tensors(dtype=dtype)
            for place in case.free():
                tensors[place] = m.param(f"{case} {place}", shape=tensors[place].shape)
            m.add(case.total(*tensors))

    density = cn.compile(model, device=device, dtype=dtype)
    q = torch.cat([case.tensors()[place].flatten() for case in cases for place in case.free()]).to(device, dtype)
    total, gradient = density.log_density_and_gradient(q)
    expected, start, tolerance = 0, 0, 100 * TOLERANCE[dtype]
    for case in cases:
        value, gradients = _gradients(case, case.total, case.tensors())
        wanted = torch.cat([each.flatten() for each in gradients])
        found = gradient[start : start + len(wanted)].double().cpu()
        assert torch.allclose(found, wanted, rtol=tolerance, atol=tolerance), f"{case}: gradient {found}, not {wanted}"
        expected, start = expected + value.item(), start + len(wanted)
    assert math.isclose(total.item(), expected, rel_tol=tolerance, abs_tol=tolerance)


def check_fused_rows(cases, device="cpu", beyond=()):
    """A float32 kernel keeps scalars in float64, so here every point but those `beyond` it is a row of data.

    Each row has a weight, whose gradient is that row's term. The cases' places must be numbers.
    """
    rows, blocks = 40, []
    for case in cases:
        for method in case.methods():
            points = case.points if method == "log_prob" else [case.points[0], *case.tail_points]
            points = [(1, *point) for point in points if point not in beyond]
            blocks.append((case, method, torch.tensor(points * rows, dtype=torch.float32)[:rows].T))

    def model(m):
        for case, method, block in blocks:
            weight, *tensors = (m.param(f"{case} {method} {place}", shape=rows) for place in range(len(block)))
            m.add(weight * case.evaluate(method, *tensors))

    q = torch.cat([block for _, _, block in blocks]).flatten().to(device)
    gradient = cn.compile(model, device=device, dtype=torch.float32).log_density_and_gradient(q)[1].double().cpu()
    parts = gradient.view(-1, rows).split([len(block) for _, _, block in blocks])
    for (case, method, block), found in zip(blocks, parts, strict=True):
        tensors, subject = block[1:].double().requires_grad_(), f"{case}.{method}"
        expected = case.evaluate(method, *tensors)
        assert torch.allclose(found[0], expected, rtol=2e-5, atol=2e-5), subject
        scale, finite = torch.where(tensors == 0, 1, tensors), expected.isfinite()
        pair = ((each * scale)[:, finite] for each in (found[1:], *torch.autograd.grad(expected.sum(), tensors)))
        assert torch.allclose(*pair, rtol=2e-3, atol=2e-3), f"{subject}: gradient"
