"""The loss under torch's transforms, compiler, autocast, streams and graphs."""

import functools

import pytest
import torch
from torch.autograd import gradcheck, gradgradcheck
from torch.nn import functional

import cobnut as cn
from cobnut.losses import _gaussian_nll, gaussian_nll_loss
from tests.devices import needs_cuda
from tests.losses.references import REDUCTIONS, formula, loss_and_gradients, operands

close = functools.partial(torch.testing.assert_close, check_dtype=False, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("reduction", REDUCTIONS)
def test_first_and_second_derivatives_in_both_modes(reduction, device):
    tensors = [each.requires_grad_() for each in operands((2, 3), (2, 3), (3,), device=device, dtype=torch.float64)]
    loss = functools.partial(gaussian_nll_loss, reduction=reduction)
    assert gradcheck(loss, tensors, check_forward_ad=True, check_batched_grad=True, check_batched_forward_grad=True)
    assert gradgradcheck(loss, tensors, check_fwd_over_rev=True)


@pytest.mark.parametrize("reduction", REDUCTIONS)
@pytest.mark.parametrize("axes", [(0, 0, 0), (None, None, 0), (1, None, None)])
def test_vmap(axes, reduction, device):
    shapes = [(2, 3), (2, 3), (3,)]
    shapes = [shape if at is None else (*shape[:at], 4, *shape[at:]) for shape, at in zip(shapes, axes, strict=True)]
    tensors = operands(*shapes, device=device, dtype=torch.float64)
    ours, expected = (torch.vmap(functools.partial(f, reduction=reduction), axes) for f in (gaussian_nll_loss, formula))
    close(loss_and_gradients(ours, tensors), loss_and_gradients(expected, tensors))


def test_per_sample_gradients_and_hessians(device):
    input, target, var = operands((2, 3), (2, 3), (3,), device=device, dtype=torch.float64)
    for transform in (
        lambda f: torch.vmap(torch.func.grad(f, (0, 1, 2)), (0, 0, None)),
        lambda f: torch.func.hessian(f, (0, 2)),
    ):
        close(transform(gaussian_nll_loss)(input, target, var), transform(formula)(input, target, var))


def test_the_plain_formulas_agree_with_torch(monkeypatch):
    monkeypatch.setattr(_gaussian_nll, "has_kernels", lambda device: False)
    tensors, options = operands((50, 3), (50, 3), (50,)), {"full": True, "eps": 0.5}
    expected = loss_and_gradients(functional.gaussian_nll_loss, tensors, **options)
    close(loss_and_gradients(gaussian_nll_loss, tensors, **options), expected)
    assert gaussian_nll_loss(*tensors[:2], -tensors[2]).isnan()


def test_in_a_model(device):
    input, target, var = operands((20,), dtype=torch.float64)
    density = cn.compile(lambda m: m.add(gaussian_nll_loss(input, target, m.param("var", shape=20))), device=device)
    value, gradient = density.log_density_and_gradient(var.to(device))
    close((value.cpu(), 0.5 * gradient.cpu()), loss_and_gradients(formula, (input, target, var), (2,)))


def test_a_device_with_no_kernel():
    loss, *gradients = loss_and_gradients(gaussian_nll_loss, operands((5, 3), device="meta", dtype=torch.float16))
    assert (loss.shape, loss.dtype, gradients[2].shape) == ((), torch.float32, (5, 3))


@pytest.mark.slow_except("mean")
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_compile_with_changing_sizes(reduction, device):
    torch.compiler.reset()
    module = cn.losses.GaussianNLLLoss(reduction=reduction)

    def both(input, target, var):
        return module(input, target, var) + module(input, target, 2)

    compiled = torch.compile(both, fullgraph=True, backend="aot_eager", dynamic=True)
    for rows in (4, 7):
        tensors = operands((rows, 3), (rows, 3), (rows,), device=device)
        close(loss_and_gradients(compiled, tensors, (0, 2)), loss_and_gradients(both, tensors, (0, 2)))
    with pytest.raises(ValueError, match="var holds -"):
        compiled(*(each * sign for each, sign in zip(tensors, (1, 1, -1), strict=True)))
        cn.check()


def test_autocast_and_a_scaler_that_skips_a_bad_step(device):
    layer, (x, target, _) = torch.nn.Linear(3, 2, device=device), operands((8, 3), (8,), (), device=device)
    optimizer, scaler = torch.optim.SGD(layer.parameters(), lr=0.01), torch.amp.GradScaler(device, init_scale=8.0)
    for rows, steps in ((x * torch.nan, False), (x, True)):
        before = layer.weight.clone()
        with torch.autocast(device, torch.bfloat16):
            mean, log_var = layer(rows).unbind(-1)
            loss = gaussian_nll_loss(mean, target, log_var.exp())
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        assert loss.dtype == torch.float32 and torch.equal(layer.weight, before) != steps


@needs_cuda
@pytest.mark.parametrize("count", [300, 20001])
def test_a_side_stream_and_a_graph_never_wait(count):
    tensors, stream, graph = operands((count,), device="cuda"), torch.cuda.Stream(), torch.cuda.CUDAGraph()

    def step():
        with_number = gaussian_nll_loss(*tensors[:2], 2.0)
        return *(each.detach() for each in loss_and_gradients(gaussian_nll_loss, tensors)), with_number

    expected = step()
    stream.wait_stream(torch.cuda.current_stream())
    torch.cuda.set_sync_debug_mode("error")
    try:
        with torch.cuda.stream(stream):
            aside = step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    torch.cuda.synchronize()
    assert all(map(torch.equal, aside, expected))
    with torch.cuda.graph(graph):
        captured = step()
    tensors[0].add_(1)
    graph.replay()
    assert all(map(torch.equal, captured, step())) and not torch.equal(captured[0], expected[0])
