import pytest
import torch

from cobnut._inference.approximate import lbfgs


def rosenbrock(points):
    x = points.clone().requires_grad_()
    values = -(100 * (x[:, 1:] - x[:, :-1] ** 2) ** 2 + (1 - x[:, :-1]) ** 2).sum(1)
    return values.detach(), torch.autograd.grad(values.sum(), x)[0]


def paths_on(device, count=6, dim=3):
    starts = torch.randn(count, dim, dtype=torch.float64, generator=torch.Generator().manual_seed(1)).to(device)
    return lbfgs.begin(starts, *rosenbrock(starts))


def test_every_path_follows_a_curved_valley_to_its_end(device):
    paths = paths_on(device)
    lbfgs.advance(rosenbrock, paths, 500, precisely=True)
    assert paths.has_converged.all() and not paths.is_running(precisely=True).any()
    torch.testing.assert_close(paths.position, torch.ones_like(paths.position), atol=1e-8, rtol=0)


def test_a_path_is_the_same_alone_and_in_pieces(device):
    together = paths_on(device)
    alone = together[torch.tensor([2], device=device)]
    lbfgs.advance(rosenbrock, together, 12)
    for _ in range(4):
        lbfgs.advance(rosenbrock, alone, 3)
    torch.testing.assert_close(alone.position[0], together.position[2])


def test_a_path_that_has_stopped_stands_still_until_the_host_looks(device):
    paths = paths_on(device)
    lbfgs.advance(rosenbrock, paths, 10)
    rows = torch.arange(6, device=device)
    after = lbfgs._turn(rosenbrock, paths[rows], is_running=rows > 2)
    for name in ("position", "value", "gradient", "diagonal", "steps", "has_ended"):
        assert torch.equal(getattr(after, name)[:3], getattr(paths, name)[:3])
    assert not torch.equal(after.position[3:], paths.position[3:])


@pytest.mark.parametrize("turns", [12, 35])
def test_the_triangular_solves_are_the_updates_of_bfgs(turns, device):
    paths = paths_on(device, dim=5)
    lbfgs.advance(rosenbrock, paths, turns)
    size = paths.steps.shape[1]
    assert (paths.learned.max() > size) == (turns > size)  # The ring has gone round, or is not yet full.
    identity = torch.eye(5, dtype=torch.float64, device=device)
    for row, found in enumerate(paths.times_inverse_hessian(identity.expand(6, 5, 5))):
        expected = paths.diagonal[row].diag()
        for number in range(paths.learned[row])[-size:]:
            step, fall = paths.steps[row, number % size], paths.falls[row, number % size]
            projection = identity - step.outer(fall)
            expected = projection @ expected @ projection.T + step.outer(step)
        assert paths.steps[row].any()
        torch.testing.assert_close(found, expected)
