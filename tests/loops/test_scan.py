import pytest
import torch

import cobnut as cn
from cobnut import distributions as D
from tests.compiler.checks import assert_matches_eager

SERIES = torch.sin(torch.arange(23.0, dtype=torch.float64) * 1.3)
CLASSES = torch.arange(23) * 7 % 3


def python_scan(step, carry, xs):
    ys = []
    for x in xs:
        carry, y = step(carry, x)
        ys.append(y)
    return carry, torch.stack(ys)


def scalar(a, b, xs):
    return cn.scan(lambda carry, x: ((a * carry + x).tanh(), carry * x), b, xs)


def swapping(a, b):
    """The new carry is the old one, crossed. `double` is computed from `a`, and the step reads both."""
    double = (2 * a).exp()
    (first, second), ys = cn.scan(lambda c, x: ((c[1], c[0] * 0.5 + x * double), (a * c[0], x)), (b, 0), SERIES)
    return [first, second, *ys]


def forward_algorithm(transition, emissions):
    def step(forward, emission):
        return (forward[:, None] + transition.log_softmax(1)).logsumexp(0) + emission, None

    return cn.scan(step, emissions[0], emissions[1:])[0]


def kalman(root, start):
    """A factorisation and a solve in each step, with a matrix as the carry."""
    noise = root @ root.T + torch.eye(len(root))

    def step(carry, x):
        mean, covariance = carry
        factor = torch.linalg.cholesky(covariance + noise)
        gain = torch.cholesky_solve(covariance, factor).T
        log_density = D.MultivariateNormal(mean, scale_tril=factor).log_prob(x.expand(len(root)))
        rest = covariance - gain @ covariance
        return (mean + gain @ (x - mean), (rest + rest.T) / 2 + torch.eye(len(root))), log_density

    (mean, covariance), terms = cn.scan(step, (start, torch.eye(len(root))), SERIES[:6])
    return [mean, covariance, terms]


def indexed(table, start):
    def step(carry, x):
        k, count = x
        return carry.sin() * table[:, k] + table[..., k, None][1] + table[0, count % 3], carry

    return cn.scan(step, start, (CLASSES, torch.arange(23)))


def written(a, xs):
    def step(carry, x):
        k, count, value = x
        carry[k] = a * carry[:, 1].sum().sin()
        carry[..., count % 4] += value
        carry[count % 3, k] = value * a
        return carry, carry[k, 0]

    return cn.scan(step, torch.ones(3, 4), (CLASSES, torch.arange(23), xs))


def cached(a):
    """The first step computes the distribution's logits, and later ones find them."""
    coin = torch.distributions.Bernoulli(a.sigmoid())
    return cn.scan(lambda c, x: (c + coin.log_prob((x > c).double()), c), 0.0, SERIES)


def nested(a, xs):
    def outer(carry, row):
        inner, ys = cn.scan(lambda c, x: ((c * a + x * carry).sin(), c), carry, row)
        return inner, ys.sum() * carry

    return cn.scan(outer, 0.3, xs)


def chained(a, xs):
    """Each loop closes over the last one's result, and over a name that is later bound to something else."""
    total = a
    for scale in (0.5, 0.7, 0.9):
        total, xs = cn.scan(lambda c, x: ((c * scale + total * x + a).sin(), c), 0.0, xs)  # noqa: B023
    return [total, xs]


def in_place(a, xs):
    def step(carry, x):
        scaled = a * 2
        scaled += x
        carry[0] = carry[1] + scaled.sin()
        return carry.flip(0), carry.sum()

    return cn.scan(step, torch.ones(2), xs)


def costly_without_the_carry(a, wide):
    """Some of it is a condition, some is data alone, and some meets a carry that lies in memory."""

    def step(carry, x):
        level, vector = carry
        pull = (a * x).exp()
        level = torch.where(pull.log1p() > 0.7, level * x.cos(), level.sin()) + pull
        return (level, (vector * pull + level).tanh()), pull.erf()

    (level, vector), ys = cn.scan(step, (a, wide), SERIES)
    return [level, vector, ys]


def custom_function(a):
    """The only use of `shape` is as the input of an autograd.Function."""
    shape = a.exp() + 1
    return cn.scan(lambda c, x: (c + D.Gamma(shape, 1.0).log_cdf(x.exp()), None), 0.0, SERIES[:5])[0]


CASES = {
    "scalar": (scalar, [(), (), (23,)]),
    "one_step": (scalar, [(), (), (1,)]),
    "no_steps": (lambda a, b: scalar(a, b, SERIES[:0])[0], [(), ()]),
    "wide_carry": (scalar, [(70,), (70,), (9, 70)]),
    "matrix_carry": (scalar, [(6,), (5, 6), (6, 5, 1)]),
    "swapping": (swapping, [(), ()]),
    "two_states": (forward_algorithm, [(2, 2), (12, 2)]),
    "two_states_for_long": (forward_algorithm, [(2, 2), (75, 2)]),
    "three_states_for_long": (forward_algorithm, [(3, 3), (40, 3)]),
    "costly_without_the_carry": (costly_without_the_carry, [(), (5,)]),
    "nested_for_long": (nested, [(), (17, 18)]),
    "eleven_states": (forward_algorithm, [(11, 11), (12, 11)]),
    "small_kalman": (kalman, [(2, 2), (2,)]),
    "kalman": (kalman, [(5, 5), (5,)]),
    "indexed": (indexed, [(2, 3), (2,)]),
    "written": (written, [(), (23,)]),
    "cached": (cached, [()]),
    "nested": (nested, [(), (5, 7)]),
    "chained": (chained, [(), (9,)]),
    "in_place": (in_place, [(), (9,)]),
    "custom_function": (custom_function, [()]),
    "constant_results": (lambda a, b: cn.scan(lambda c, x: (a, b), 0.0, SERIES), [(), (7,)]),
    "data_alone": (lambda a: a * cn.scan(lambda c, x: (c + x, c), 0.0, SERIES)[1].sort().values[3].item(), [()]),
}


@pytest.mark.slow_except(
    "scalar",
    "two_states",
    "matrix_carry",
    "small_kalman",
    "custom_function",
    "in_place",
    "data_alone",
    "nested_for_long",
)
@pytest.mark.parametrize("case", CASES)
def test_a_compiled_scan_matches_the_plain_one(case, device):
    assert_matches_eager(*CASES[case], device)


@pytest.mark.slow_in("kalman", "eleven_states")
@pytest.mark.parametrize("case", ["scalar", "eleven_states", "kalman", "two_states_for_long"])
def test_in_the_batched_engine(case, device):
    assert_matches_eager(*CASES[case], device, engine="batched")


def test_a_step_that_no_kernel_can_run_is_unrolled(device):
    def sorting(a, xs):
        return cn.scan(lambda c, x: ((c * a + x).sort().values, c), torch.zeros(5), xs)

    assert_matches_eager(sorting, [(), (4, 5)], device, engine="auto")


def test_float32(device):
    assert_matches_eager(scalar, [(), (), (23,)], device, dtype=torch.float32, tolerance=1e-5)


def test_the_plain_function_is_a_python_loop_with_gradients():
    a, xs = torch.tensor(0.7, dtype=torch.float64, requires_grad=True), SERIES.clone().requires_grad_()

    def run(a, xs, scan=cn.scan):
        return scan(lambda c, x: ((a * c + x).sin(), c * x), a * a, xs)

    torch.testing.assert_close(run(a, xs), run(a, xs, python_scan))
    assert torch.autograd.gradcheck(run, (a, xs)) and torch.autograd.gradgradcheck(run, (a, xs))
    batch = torch.stack([a, -a]).detach()
    torch.testing.assert_close(torch.func.vmap(run, (0, None))(batch, SERIES)[0][1], run(-a, SERIES)[0])


def test_the_kernel_does_not_grow_with_the_series():
    def model(m, y):
        a = m.param("a")
        m.observe("y", D.Normal(cn.scan(lambda c, x: (a * c + x, c), 0.0, y)[1], 1), y)

    short, long = (cn.compile(model, {"y": torch.ones(n)}, device="cpu", engine="fused") for n in (50, 500_000))
    assert short.source.count("\n") == long.source.count("\n")


def leak(m, x):
    kept = []
    cn.scan(lambda c, item: (kept.append(c * x) or c, None), 0.0, SERIES)
    m.add(kept[0] + 1)


def write_outside(m, x):
    total = torch.zeros(())
    cn.scan(lambda c, item: (total.add_(x), None), 0.0, SERIES)


def python_counter(m, x):
    counts = iter(range(23))
    cn.scan(lambda c, _: (c * x, SERIES[next(counts)]), 0.0, SERIES)


def python_carry(m, x):
    last = x

    def step(carry, item):
        nonlocal last
        carry, last = carry + last, item * x
        return carry, None

    cn.scan(step, 0.0, SERIES)


def second_derivative(m, x):
    m.add(torch.autograd.grad(scalar(x, x, SERIES)[0], x, create_graph=True)[0])


BAD = {
    r"carry changes from shape \(\) to shape \(2,\)": lambda m, x: cn.scan(lambda c, y: (x.expand(2), y), 0.0, SERIES),
    "carry changes from a tuple": lambda m, x: cn.scan(lambda c, y: (x, y), (x, x), SERIES),
    "step returns a Tensor": lambda m, x: cn.scan(lambda c, y: c + x, 0.0, SERIES),
    "same length": lambda m, x: cn.scan(lambda c, y: (c, None), x, (SERIES, SERIES[1:])),
    "xs is None": lambda m, x: cn.scan(lambda c, y: (c, None), x, None),
    "branches on": lambda m, x: cn.scan(lambda c, y: (c if c > 0 else x, None), x, SERIES),
    "is 2 at row 2.*out of range": lambda m, x: cn.scan(lambda c, k: (x.expand(2)[k], None), x, CLASSES),
    "inside cn.scan": lambda m, x: cn.scan(lambda c, y: (m.observe("y", D.Normal(c, 1), y) or x, None), x, SERIES),
    "after that has ended": leak,
    "made outside it": write_outside,
    "changes within cn.scan": lambda m, x: cn.scan(lambda c, k: (c + SERIES[k : k + 2].sum(), None), x, CLASSES),
    "different each time": python_counter,
    "keeps in Python": python_carry,
    "no second derivative": second_derivative,
}


@pytest.mark.parametrize("message", BAD)
def test_misuse_names_the_line(message):
    with pytest.raises(ValueError, match=rf"(?s){message}.*test_scan.py, line"):
        cn.compile(lambda m: BAD[message](m, m.param("x")), device="cpu")


def test_integers_that_the_dtype_would_round_are_refused():
    def model(m, stamps):
        rate = m.param("rate")
        m.add(cn.scan(lambda last, now: (now, rate * (now - last)), stamps[0], stamps)[1])

    data = {"stamps": torch.tensor([5, 6, 2**24 + 3])}
    density = cn.compile(model, data, device="cpu")
    assert density.log_density_and_gradient(torch.ones(1).double())[1].item() == 2**24 - 2
    with pytest.raises(ValueError, match=r"(?s)integer 16,777,219, but torch.float32.*test_scan.py, line"):
        cn.compile(model, data, dtype=torch.float32)


def remainders(steps):
    def model(m):
        x = m.param("x", D.Normal(0, 1))
        last = cn.scan(lambda c, _: (c * 1000, x * (c * 1000 % 7 == 1000**steps % 7)), 1, torch.arange(steps))[1][-1]
        m.record("last", last)

    return model


def test_an_integer_carry_is_exact(runner):
    density = cn.compile(remainders(5), **runner)
    assert density.constrain(torch.ones(1, device=density.device).double())["last"].item() == 1


@pytest.mark.slow
@pytest.mark.parametrize("run", [cn.compile, cn.sample, cn.optimize])
def test_an_integer_carry_that_outgrows_the_dtype_is_refused(run):
    with pytest.raises(ValueError, match=r"(?s)integer 1,000,000,000,000,000,000.*test_scan.py, line"):
        run(remainders(6))


def test_a_gap_late_in_the_series_is_named():
    def model(m, y):
        a = m.param("a", D.Normal(0, 1))
        m.add(-(cn.scan(lambda c, x: (a * c + x, None), 0.0, y)[0] ** 2))

    with pytest.raises(ValueError, match=r"(?s)no starting point.*'y' is NaN or infinite at row 20"):
        cn.sample(model, {"y": SERIES.index_fill(0, torch.tensor(20), torch.nan)}, seed=1)
