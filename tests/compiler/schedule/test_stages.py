"""Which steps share a kernel, and programs as a GPU has them against eager PyTorch."""

import pytest
import torch

from cobnut._compiler.ir.passes import observing
from cobnut._compiler.schedule.stages import kernels_of
from cobnut._density.traced import TracedModel
from cobnut._model.running import torch_settings
from tests.compiler.checks import weighted
from tests.recorder import Recorder
from tests.staged import ON_A_GPU, as_on_a_gpu


def kernels(model):
    found, traced = [], TracedModel(model, None, torch.float64)
    with observing(lambda name, *made: found.extend(kernels_of(made[0]) if name == "stages" else ())):
        traced.stages(traced.log_density, Recorder(), rows=4)
    return found


def test_independent_loops_share_a_kernel():
    def model(m):
        for count in (20_000, 30_000, 40_000):
            m.add(m.param(f"x{count}", shape=count).sin())

    first, last = kernels(model)
    assert [stage.parts > 1 for stage in first] == [True] * 3 and last[-1].parts == 1


def test_a_shared_fill_ends_before_the_pieces_are_written():
    def model(m):
        m.add(weighted(torch.stack([torch.zeros(99, 98, 5), m.param("x", shape=(99, 98, 5)).sin()], 2)))

    for kernel in kernels(model):
        loops = [step for stage in kernel if stage.parts > 1 for step in stage.steps]
        targets = [target for loop in loops for target in {write.target for write in loop.writes}]
        assert len(targets) == len(set(targets))


@pytest.mark.parametrize("device", ON_A_GPU)
def test_scalars_pass_from_kernel_to_kernel(device):
    def density(s, x, table):
        scale = (s[0].exp() + s[1].sin()).log()
        centred = (x * scale).sin() - (x * scale).sin().mean()
        rows = (table[:, None] * centred).tanh().sum(1)
        return weighted([(centred.square().mean() * scale).sqrt(), rows.cos() * scale])

    shapes = {"s": 2, "x": 3001, "table": 41}
    traced, compiled = as_on_a_gpu(
        lambda m: m.add(density(*(m.param(name, shape=shape) for name, shape in shapes.items()))), None, device
    )
    assert "part == 0) totals[" in compiled.source
    q = 1 + torch.rand(3, traced.dim, dtype=torch.float64, generator=torch.Generator().manual_seed(1))
    values, gradients = (each.cpu() for each in compiled(q.cuda() if device == "cuda" else q))
    with torch_settings(torch.float64):
        expected = torch.stack([density(*row.split([*shapes.values()])) for row in q.requires_grad_()])
    torch.testing.assert_close((values, gradients), (expected, *torch.autograd.grad(expected.sum(), q)))
