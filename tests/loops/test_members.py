"""Independent scans, batched by hand or by `torch.vmap`, each of which a lane runs alone."""

import random

import pytest
import torch

import cobnut as cn
from cobnut import distributions as D
from tests.compiler.checks import assert_matches_eager
from tests.loops.paths import elements_written, kinds_of_loops, on_runners, steps_of

STEPS, MEMBERS = 9, 37
Y = torch.sin(torch.arange(STEPS * MEMBERS, dtype=torch.float64) * 1.3).view(STEPS, MEMBERS)
LENGTHS = torch.arange(MEMBERS) * 5 % STEPS + 1
CHOICES = (Y > 0.3).long() + (Y > -0.5)


def own_and_shared(own, shared):
    return cn.scan(lambda h, y: ((own * h + shared * y).tanh(), h * y), shared.expand(MEMBERS), Y)


def forward_algorithm(move, means):
    emissions = D.Normal(means, 0.7).log_prob(Y[..., None])
    step = lambda a, e: ((a[..., None] + move.log_softmax(1)).logsumexp(-2) + e, None)  # noqa: E731
    return cn.scan(step, emissions[0], emissions[1:])[0].logsumexp(-1)


def members_last(move, start):
    return cn.scan(lambda h, y: ((move @ h).sin() + y, h[0] * h[1]), start, Y)


def kalman(root, noise):
    """The covariance is the same for all series, so its gradient is a sum over them, at every step."""
    move = torch.tensor([[1.0, 1], [0, 0.9]])

    def step(carry, y):
        mean, covariance = carry
        variance = covariance[0, 0] + noise.exp()
        gain, error = covariance[:, 0] / variance, y - mean[:, 0]
        rest = covariance - gain[:, None] * covariance[0]
        following = (mean + error[:, None] * gain) @ move.T, move @ rest @ move.T + root @ root.T
        return following, D.Normal(0, variance.sqrt()).log_prob(error).sum()

    return cn.scan(step, (torch.zeros(MEMBERS, 2), torch.eye(2)), Y)[1]


def kalman_with_gaps(move, noise):
    """Each series has its own covariance. torch folds those into one tall matrix, to multiply them by `move`."""

    def step(carry, y):
        mean, covariance = move @ carry[0], move @ carry[1] @ move.T + noise.exp() * torch.eye(2)
        gain = torch.where(y > -0.5, covariance[0] / (covariance[0, 0] + 1), 0)
        return (mean + gain * (y - mean[0]), covariance - gain[:, None] * covariance[0]), mean[0]

    return torch.vmap(lambda y: cn.scan(step, (torch.zeros(2), torch.eye(2)), y)[1], 1)(Y)


def shared_items(rates, start):
    return cn.scan(lambda h, x: (h * x[0].sigmoid() + x[1], h), start, (rates, Y))[1]


def learning(rate, values):
    """Each subject changes the value of the option that it chose."""

    def step(q, y):
        choice = (y[:, None] > 0.3).long() + (y[:, None] > -0.5)
        chosen = q.gather(1, choice)
        return q.scatter(1, choice, chosen + rate.sigmoid()[:, None] * (1 - chosen)), q.log_softmax(1).gather(1, choice)

    return cn.scan(step, values.expand(MEMBERS, 3), Y)[1]


def learning_by_index(rate, values):
    def step(q, choice):
        rows, following = torch.arange(MEMBERS), q.clone()
        following[rows, choice] += rate.sigmoid() * (1 - q[rows, choice])
        return following, q.log_softmax(1)[rows, choice]

    return cn.scan(step, values.expand(MEMBERS, 3), CHOICES)[1]


def learning_by_vmap(rates, values):
    """The indices are batched, and so are a distribution's arguments and a sum of booleans."""

    def one(group, choices):
        def step(q, choice):
            following, reward = q.clone(), (choice > 0) * 1 + (choice > 1)
            following[choice] += rates[group].sigmoid() * (reward - q[choice])
            return following, D.Categorical(logits=q).log_prob(choice) * ((choice == 0) + (choice == 2))

        return cn.scan(step, values + 0 * group, choices)[1]

    return torch.vmap(one, (0, 1))(LENGTHS % 2, CHOICES)


def ragged(own, shared):
    def one(y, length, own):
        def step(h, x):
            following = torch.where(x[1] < length, (own * h + shared * x[0]).tanh(), h)
            return following, following * shared

        return cn.scan(step, 0.0, (y, torch.arange(STEPS)))

    return torch.vmap(one, (1, 0, 0))(Y, LENGTHS, own)


def nested_vmap(own, shared):
    one = lambda y, own: cn.scan(lambda h, y: ((own * h + shared * y).tanh(), h), shared, y)[1]  # noqa: E731
    return torch.vmap(torch.vmap(one, (1, 0)), (None, 0))(Y, own)


def only_the_closure_is_batched(own, start):
    return torch.vmap(lambda own: cn.scan(lambda h, y: ((own * h).sin() + y, None), start, Y[:, 0])[0])(own)


INDEPENDENT = {
    "own_and_shared": (own_and_shared, [(MEMBERS,), ()]),
    "two_states": (forward_algorithm, [(2, 2), (2,)]),
    "three_states": (forward_algorithm, [(3, 3), (3,)]),
    "seven_states": (forward_algorithm, [(7, 7), (7,)]),
    "members_last": (members_last, [(2, 2), (2, MEMBERS)]),
    "large_state": (members_last, [(11, 11), (11, MEMBERS)]),
    "kalman": (kalman, [(2, 2), ()]),
    "kalman_with_gaps": (kalman_with_gaps, [(2, 2), ()]),
    "shared_items": (shared_items, [(STEPS,), (MEMBERS,)]),
    "learning": (learning, [(MEMBERS,), (3,)]),
    "learning_by_index": (learning_by_index, [(MEMBERS,), (3,)]),
    "learning_by_vmap": (learning_by_vmap, [(2,), (3,)]),
    "ragged": (ragged, [(MEMBERS,), ()]),
    "nested_vmap": (nested_vmap, [(2, MEMBERS), ()]),
    "closure": (only_the_closure_is_batched, [(MEMBERS,), (2,)]),
}


@pytest.mark.slow_except(
    "fused-cpu-own_and_shared",
    "fused-cpu-kalman",
    "fused-cpu-ragged",
    "fused-cpu-learning_by_vmap",
    "batched-cpu-three_states",
)
@on_runners(INDEPENDENT, everywhere=["three_states", "large_state"])
def test_members_match_eager(name, runner):
    assert_matches_eager(*INDEPENDENT[name], **runner)


@pytest.mark.parametrize("name", INDEPENDENT)
def test_both_passes_run_side_by_side(name):
    assert kinds_of_loops(steps_of(*INDEPENDENT[name])) == ["members", "members"]


@pytest.mark.slow
def test_members_in_float32(device):
    assert_matches_eager(*INDEPENDENT["three_states"], dtype=torch.float32, tolerance=1e-4, device=device)


@pytest.mark.slow
def test_many_members_are_shared_among_teams(runner):
    def function(own):
        return cn.scan(lambda h, y: ((own * h + y).tanh(), h), own, Y[:, 0])

    assert_matches_eager(function, [(1031,)], **runner)


MIXING = {
    "mean": lambda h: h - h.mean(),
    "neighbour": lambda h: h + h.roll(1),
    "first": lambda h: h * h[0],
    "running_sum": lambda h: h.cumsum(0) / 9,
    "largest": lambda h: h - h.max(),
    "gather": lambda h: h[LENGTHS],
}


@pytest.mark.slow_except("mean")
@pytest.mark.parametrize("name", MIXING)
def test_members_that_mix_stay_in_one_loop(name, device):
    def function(start):
        return cn.scan(lambda h, y: (MIXING[name](h).sin() + y, h), start, Y)

    assert "members" not in kinds_of_loops(steps_of(function, [(MEMBERS,)]))
    assert_matches_eager(function, [(MEMBERS,)], device)


def test_a_diagonal_is_indexed_by_one_range_twice(device):
    def step(h, choice):
        rows = torch.arange(5)
        return h.index_put((rows, rows, choice), h[rows, rows, choice].sin(), accumulate=True), h[rows, rows, choice]

    assert_matches_eager(lambda start: cn.scan(step, start, CHOICES[:, :5]), [(5, 5, 3)], device)


def random_step(seed):
    """Mostly independent members, with a shared state beside them, and now and then an operation that mixes them."""
    pick = random.Random(seed).choice
    for_members = [
        lambda h, s, y, own, w: (h @ w).tanh(),
        lambda h, s, y, own, w: h * own[:, None].sigmoid() + y[:, None],
        lambda h, s, y, own, w: h.log_softmax(1) * s.sin(),
        lambda h, s, y, own, w: torch.where(y[:, None] > 0, h, h.flip(1) * s[0].cos()),
        lambda h, s, y, own, w: torch.stack([h[:, 1], h.sum(1).sin(), own * y], 1),
        lambda h, s, y, own, w: (h[..., None] + w).logsumexp(1) - h.amax(1, keepdim=True),
        lambda h, s, y, own, w: (h.square() + s.exp()).sqrt() / 2,
    ]
    chosen = [pick(for_members) for _ in range(3)] + [pick([lambda h, *_: h] * 5 + [lambda h, *_: h - h.mean(0)])]
    for_shared = pick([lambda s, h, w: (w @ s).tanh(), lambda s, h, w: s, lambda s, h, w: s / 2 + h.sin().mean(0)])
    for_item = pick([lambda s, h: h, lambda s, h: h.T * s[0], lambda s, h: (h * s).sum(), lambda s, h: s])

    def function(start, shared, own, w):
        def step(carry, y):
            h, s = carry
            for each in chosen:
                h = each(h, s, y, own, w)
            return (h, for_shared(s, h, w)), for_item(s, h)

        return cn.scan(step, (start, shared), Y)

    return function


@pytest.mark.slow_except("0")
@pytest.mark.parametrize("seed", range(10))
def test_random_batched_scans(seed, device):
    assert_matches_eager(random_step(seed), [(MEMBERS, 3), (3,), (MEMBERS,), (3, 3)], device, tolerance=1e-9)


@pytest.mark.slow
def test_each_of_many_fits_has_its_own_members():
    def model(m, y):
        decay = m.param("decay", D.Beta(2, 2))
        series = y.view(-1, 8)
        m.observe("y", D.Normal(cn.scan(lambda h, y: ((decay * h + y).tanh(), h), series[0], series)[1], 0.1), series)

    def simulated(decay, steps):
        h, noise = torch.zeros(8), 0.1 * torch.randn(steps, 8, generator=torch.Generator().manual_seed(steps))
        return torch.cat([0 * h, *((y := h + each, h := (decay * h + y).tanh())[0] for each in noise)])

    rows = {"fit": [0] * 8 * 41 + [1] * 8 * 51, "y": torch.cat([simulated(0.2, 40), simulated(0.8, 50)])}
    fits = cn.sample_many(model, rows, by="fit", chains=2, warmup=200, draws=200, seed=1)
    assert [fits[label]["decay"].mean().item() for label in (0, 1)] == pytest.approx([0.2, 0.8], abs=0.1)


def test_the_gradient_of_a_sliced_series_is_summed_where_it_lies(device):
    y = torch.sin(torch.arange(65 * 130, dtype=torch.float64)).view(65, 130, 1)

    def function(weights):
        items = y * weights
        return cn.scan(lambda h, x: ((h + x).sin(), None), items[0], items[1:])[0]

    assert_matches_eager(function, [(2,)], device)
    # Each pass writes once for each item, and one sum reads them. A copy would make it four.
    assert elements_written(steps_of(function, [(2,)])) < 3.5 * 2 * y.numel()
