"""The samplers under torch's transforms, compiler, streams and graphs."""

import functools

import pytest
import torch

import cobnut as cn
from cobnut._operators import strided
from tests.devices import needs_cuda
from tests.random.samplers import call_of, every_sampler


def draw_and_gradients(name, sampler, parameters):
    if name in ("poisson", "binomial"):
        return [sampler(*parameters)]
    leaves = [each.clone().requires_grad_() for each in parameters]
    draws = sampler(*leaves)
    return [draws.detach(), *torch.autograd.grad(draws.exp().sum(), leaves)]


@pytest.mark.slow_except("gamma")
@every_sampler
def test_vmap(name, device):
    sampler, parameters = call_of(name, (30, 4, 5), device)
    keys, places = torch.arange(4, device=device), (1,) * len(parameters)
    rows = [[each[:, key] for each in parameters] for key in range(4)]
    mapped = torch.vmap(lambda key, *parameters: sampler(*parameters, key=key), (0, *places))
    expected = [draw_and_gradients(name, functools.partial(sampler, key=key), rows[key]) for key in range(4)]
    got = draw_and_gradients(name, functools.partial(mapped, keys), parameters)
    torch.testing.assert_close(got[0], torch.stack([each[0] for each in expected]))
    torch.testing.assert_close(got[1:], [torch.stack(each, 1) for each in list(zip(*expected, strict=True))[1:]])

    torch.manual_seed(1)
    for randomness in ("same", "different"):
        first, second = torch.vmap(lambda _: sampler(*rows[0]), randomness=randomness)(keys[:2])
        assert torch.equal(first, second) == (randomness == "same")
    with pytest.raises(RuntimeError, match="randomness"):
        torch.vmap(sampler)(*parameters)


@pytest.mark.slow_except("gamma")
@every_sampler
def test_compile_with_changing_sizes(name, device):
    torch.compiler.reset()
    sampler, _ = call_of(name, ())
    keyed = functools.partial(sampler, key=7)
    compiled = torch.compile(lambda *args: keyed(*args), fullgraph=True, backend="aot_eager", dynamic=True)
    for rows in (4, 9):
        parameters = call_of(name, (rows, 3), device)[1]
        torch.testing.assert_close(*(draw_and_gradients(name, each, parameters) for each in (compiled, keyed)))


@pytest.mark.slow
def test_inductor_keeps_identical_calls_apart(device):
    torch.compiler.reset()
    torch.manual_seed(1)
    compiled = torch.compile(lambda a: (cn.random.gamma(a), cn.random.gamma(a)), fullgraph=True)
    a = torch.ones(100, device=device, requires_grad=True)
    draws = [*compiled(a), *compiled(a)]
    assert len(torch.cat(draws).unique()) == 400
    torch.testing.assert_close(torch.autograd.grad(draws[0].sum(), a)[0], cn.random.gamma_grad(1, draws[0].detach()))


@every_sampler
def test_the_meta_device(name):
    sampler, parameters = call_of(name, (4, 3), "meta")
    assert sampler(*parameters).shape == sampler(*call_of(name, (4, 3))[1], key=1).shape


def test_a_device_with_no_kernel_draws_on_the_host(monkeypatch, device):
    a = torch.ones(5, device=device)
    monkeypatch.setattr(strided, "has_kernels", lambda device: False)
    assert torch.equal(cn.random.gamma(a, key=1), cn.random.gamma(a.cpu(), key=1).to(device))


@needs_cuda
@every_sampler
def test_a_side_stream_and_a_graph_never_wait(name):
    sampler, parameters = call_of(name, (300, 5), "cuda", torch.float32)
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()

    def step():
        keyed = draw_and_gradients(name, functools.partial(sampler, key=1), parameters)
        return keyed, sampler(*parameters[:1], *[0.5] * (len(parameters) - 1))

    expected = step()[0]
    stream.wait_stream(torch.cuda.current_stream())
    torch.cuda.set_sync_debug_mode("error")
    try:
        with torch.cuda.stream(stream):
            aside = step()[0]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    torch.cuda.synchronize()
    with torch.cuda.graph(graph):
        captured, fresh = step()
    graph.replay()
    first = fresh.clone()
    graph.replay()
    assert not torch.equal(first, fresh)
    torch.testing.assert_close([aside, captured], [expected, expected], rtol=0, atol=0)
