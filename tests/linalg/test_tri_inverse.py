import math
import subprocess
import sys

import pytest
import torch
from scipy.linalg import lapack

import cobnut as cn
from cobnut.linalg import _inverses, _products, cholesky_inverse, tri_inverse
from tests.devices import needs_cuda

dtypes = pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
EDGES = sorted({max(1, 2**power + step) for power in range(9) for step in (-1, 0, 1)} | {95, 96, 97, 161, 300})


def factors(*shape, condition=100.0, seed=0):
    """Lower triangles whose singular values fall evenly, in logarithms, from 1 to 1 / condition."""
    generator, size = torch.Generator().manual_seed(seed), shape[-1]
    rotation = torch.linalg.qr(torch.randn(*shape, size, dtype=torch.float64, generator=generator)).Q
    spectrum = condition ** -torch.linspace(0, 1, size, dtype=torch.float64)
    return torch.linalg.qr(spectrum[:, None] * rotation).R.mT.contiguous()


def poisoned(lower, unit_diagonal=False):
    return torch.where(torch.ones_like(lower, dtype=torch.bool).tril(-unit_diagonal), lower, math.nan)


def residual(lower, inverse):
    """LAPACK's test ratio, on the worse side. Its own suite accepts 30."""
    size, eps = lower.shape[-1], torch.finfo(inverse.dtype).eps
    lower, inverse = lower.double(), inverse.double().to(lower.device)
    identity = torch.eye(size, device=lower.device)
    left, right, *norms = (
        torch.linalg.matrix_norm(each, 1)
        for each in (inverse @ lower - identity, lower @ inverse - identity, lower, inverse)
    )
    return (torch.maximum(left, right) / (size * eps * norms[0] * norms[1])).max().item()


def assert_inverts(lower, inverse):
    assert inverse.shape == lower.shape and not inverse.triu(1).any()
    assert residual(lower, inverse) < 1


@pytest.mark.slow_except("dtype1")
@dtypes
def test_agrees_with_lapack_on_both_sides_of_every_boundary(device, dtype):
    for size in EDGES:
        lower = factors(3, size).to(dtype)
        for given in (poisoned(lower), poisoned(lower).mT.contiguous().mT):
            inverse = tri_inverse(given.to(device)).cpu()
            assert_inverts(lower, inverse)
            expected = torch.from_numpy(lapack.dtrtri(lower[2].double().numpy(), lower=1)[0])
            assert (inverse[2] - expected).norm() < 100 * torch.finfo(dtype).eps * expected.norm(), size


def test_the_residual_rejects_one_wrong_entry():
    lower = factors(65)
    inverse = tri_inverse(lower)
    inverse[64, 0] += 1e-8
    assert residual(lower, inverse) > 1


@pytest.mark.parametrize("shape", [(1, 513), (1, 600), (2, 417), (7, 256), (1, 255)])
def test_every_way_to_batch_and_panel_the_large_products(device, shape, monkeypatch):
    monkeypatch.setitem(_inverses._BLAS_FROM, device, (64, 0))
    monkeypatch.setitem(_products._NARROWEST_PANEL, device, 48)
    lower = factors(*shape)
    given = torch.nn.functional.pad(poisoned(lower), (1, 2, 3, 0)).to(device)[:, 3:, 1:-2]
    for each in (given, given.mT.contiguous().mT):
        assert_inverts(lower, tri_inverse(each))
    for each in (given, given.detach().requires_grad_()):  # On the host, only the second takes the products.
        torch.testing.assert_close(cholesky_inverse(each).cpu(), torch.cholesky_inverse(lower))


@needs_cuda
@dtypes
@pytest.mark.parametrize("shape", [(1, 511), (2, 513), (1, 1023), (3, 1025), (1, 2049), (1, 4500), (70_000, 33)])
def test_large_on_the_gpu(dtype, shape):
    torch.manual_seed(0)
    size = shape[-1]
    lower = (torch.randn(*shape, size, dtype=dtype, device="cuda") / size).tril() + torch.eye(size, device="cuda")
    assert_inverts(lower, tri_inverse(poisoned(lower)))
    assert_inverts(lower, tri_inverse(poisoned(lower).mT.contiguous(), upper=True).mT)
    torch.testing.assert_close(cholesky_inverse(lower[:2]), torch.cholesky_inverse(lower[:2]))


@needs_cuda
def test_more_than_two_billion_entries():
    if torch.cuda.mem_get_info()[0] < 20 * 2**30:
        pytest.skip("needs 20 GiB on the device")
    lower = factors(40).float().cuda()
    inverses = tri_inverse(lower.expand(2**31 // 1600 + 9, 40, 40))
    assert torch.equal(inverses[-1], tri_inverse(lower))


@pytest.mark.parametrize(("dtype", "condition"), [(torch.float32, 1e5), (torch.float64, 1e13)])
def test_ill_conditioned_factors(device, dtype, condition):
    for size in (31, 100, 270):
        lower = factors(size, condition=condition).to(dtype)
        assert_inverts(lower, tri_inverse(lower.to(device)))


def smooth_factors(size, jitters):
    """Of a smooth kernel at sorted points: the hardest kind for a blocked inverse, since its two products cancel."""
    x, jitters = torch.linspace(0, 1, size, dtype=torch.float64), torch.tensor(jitters, dtype=torch.float64)
    return torch.linalg.cholesky((-50 * (x[:, None] - x) ** 2).exp() + jitters[:, None, None] * torch.eye(size))


def error_beside_lapack(lower, inverse):
    """The worst relative difference, in units of eps times the condition number."""
    expected = torch.stack([torch.from_numpy(lapack.dtrtri(each.double().numpy(), lower=1)[0]) for each in lower])
    size = torch.linalg.matrix_norm
    unit = torch.finfo(inverse.dtype).eps * size(lower, 1) * size(expected, 1)
    return (size(inverse.cpu() - expected, 1) / size(expected, 1) / unit).max().item()


@pytest.mark.parametrize(("dtype", "most_digits"), [(torch.float32, 7), (torch.float64, 12)])
def test_products_that_cancel_lose_no_digits(device, dtype, most_digits):
    for size in (50, 300):
        lower = smooth_factors(size, [10.0**-digits for digits in range(most_digits + 1)]).to(dtype)
        for given in (poisoned(lower), poisoned(lower).mT.contiguous().mT):
            assert error_beside_lapack(lower, tri_inverse(given.to(device))) < 3
        unit = lower / lower.diagonal(dim1=1, dim2=2)[..., None]
        assert error_beside_lapack(unit, tri_inverse(poisoned(unit, True).to(device), unit_diagonal=True)) < 3


@pytest.mark.parametrize("count", [1, 3])
def test_growth_is_seen_in_the_large_products(device, count, monkeypatch):
    monkeypatch.setitem(_inverses._BLAS_FROM, device, (32, 0))
    lower = smooth_factors(128, [1.0, 1.0, 1e-12][-count:])
    assert error_beside_lapack(lower, tri_inverse(lower.to(device))) < 3
    monkeypatch.setattr(_inverses.Job, "redo_inaccurate_inverses", lambda job: None)
    assert error_beside_lapack(lower, tri_inverse(lower.to(device))) > 100


@pytest.mark.parametrize("size", [5, 70, 270])
@pytest.mark.parametrize("upper", [False, True])
def test_a_unit_diagonal_is_not_read(device, size, upper):
    lower = factors(2, size).tril(-1) + torch.eye(size)
    given = poisoned(lower, unit_diagonal=True).to(device)
    inverse = tri_inverse(given.mT if upper else given, upper=upper, unit_diagonal=True)
    assert_inverts(lower, inverse.mT if upper else inverse)


@pytest.mark.parametrize("size", [3, 40, 270])
def test_any_strides_and_batch_shape(device, size):
    lower = factors(2, 3, size).to(device)
    spread = lower.new_full((2, 3, 2 * size, 3 * size), math.nan)[..., ::2, 1::3].copy_(lower)
    batch_last = lower.permute(2, 3, 0, 1).contiguous().permute(2, 3, 0, 1)
    ones = lower.new_ones(()).expand(size, size)
    negated = torch.complex(lower, lower).conj().imag
    for given in (spread, batch_last, lower.transpose(0, 1), lower[1, 2], lower[0, 0].expand(4, -1, -1), ones, negated):
        assert_inverts(given.tril(), tri_inverse(given))


@pytest.mark.parametrize("shape", [(0, 0), (3, 0, 0), (0, 4, 4), (2, 0, 40, 40)])
@pytest.mark.parametrize("invert", [tri_inverse, cholesky_inverse])
def test_empty(device, shape, invert):
    empty = torch.ones(shape, device=device, requires_grad=True)
    assert invert(empty).shape == torch.autograd.grad(invert(empty).sum(), empty)[0].shape == shape


@dtypes
@pytest.mark.parametrize("size", [1, 7, 33, 270])
def test_cholesky_inverse(device, dtype, size):
    lower = factors(2, size, condition=10).to(dtype)
    expected = torch.cholesky_inverse(lower.double())
    given = poisoned(lower).to(device)
    followed = cholesky_inverse(given.detach().requires_grad_())
    for inverse in (cholesky_inverse(given), cholesky_inverse(given.mT, upper=True), followed):
        assert inverse.dtype == dtype and torch.equal(inverse, inverse.mT)
        assert (inverse.cpu() - expected).norm() < 20 * torch.finfo(dtype).eps * expected.norm()


def test_reduced_precision_products_are_not_used(device):
    lower = factors(2100 if device == "cuda" else 300, condition=10).float()
    expected = torch.cholesky_inverse(lower.double())
    torch.set_float32_matmul_precision("medium")
    try:
        with torch.autocast(device):
            assert _products.products_are_rounded(lower.to(device))
            inverse = tri_inverse(lower.to(device))
            whole = cholesky_inverse(lower.to(device).requires_grad_())
    finally:
        torch.set_float32_matmul_precision("highest")
    assert (whole.cpu() - expected).norm() < 1e-5 * expected.norm()
    assert (inverse.cpu().double() @ lower.double() - torch.eye(len(lower))).abs().max() < 1e-5


@pytest.mark.parametrize("invert", [tri_inverse, cholesky_inverse])
def test_bad_arguments(invert):
    with pytest.raises(ValueError, match=r"has shape \(2, 3, 4\). Give square"):
        invert(torch.ones(2, 3, 4))
    with pytest.raises(ValueError, match=r"has shape \(3,\)"):
        invert(torch.ones(3))
    for bad in (torch.eye(2).half(), torch.eye(2).long(), torch.eye(2).cfloat(), [[1.0]]):
        with pytest.raises(TypeError, match="Give a float32 or float64 tensor"):
            invert(bad)


@pytest.mark.parametrize("invert", [tri_inverse, cholesky_inverse])
@pytest.mark.parametrize("size", [1, 4, 70])
def test_a_zero_on_the_diagonal_spoils_its_own_member(device, invert, size):
    lower = factors(3, size).to(device)
    expected = invert(lower)
    lower[1, -1, -1] = 0
    with pytest.raises(ValueError, match=f"{invert.__name__}: a matrix has a zero on its diagonal"):
        inverse = invert(lower)
        cn.check()
    if device == "cuda":
        assert torch.equal(inverse[::2], expected[::2]) and inverse[1].isnan().any()
    lower[1, -1, -1] = math.nan
    assert torch.equal(invert(lower)[::2], expected[::2])
    cn.check()


VARIANTS = [
    tri_inverse,
    lambda a: tri_inverse(a.mT, upper=True, unit_diagonal=True),
    cholesky_inverse,
]


@pytest.mark.parametrize("invert", VARIANTS)
def test_derivatives_of_every_kind(device, invert):
    lower = (factors(2, 3, condition=3) + torch.ones(3, 3).triu(1)).to(device).requires_grad_()
    assert torch.autograd.gradcheck(invert, lower, check_forward_ad=True, check_batched_grad=False)
    assert torch.autograd.gradgradcheck(invert, lower, check_fwd_over_rev=True)
    expected = torch.autograd.grad(invert(lower).square().sum(), lower)[0]
    by_member = torch.vmap(torch.func.grad(lambda a: invert(a).square().sum()), in_dims=2)(lower.movedim(0, 2))
    torch.testing.assert_close(by_member, expected)


@pytest.mark.slow
def test_compiles_whole(device):
    def total(a):
        return sum(invert(a).square().sum() for invert in VARIANTS)

    lower = factors(2, 40, condition=3).to(device).requires_grad_()
    compiled = torch.compile(total, fullgraph=True, backend="inductor" if device == "cuda" else "aot_eager")
    torch.testing.assert_close(*([(value := f(lower)), *torch.autograd.grad(value, lower)] for f in (compiled, total)))


def test_a_device_without_kernels(monkeypatch):
    monkeypatch.setattr(_inverses, "has_kernels", lambda device: False)
    assert_inverts(factors(2, 40), tri_inverse(poisoned(factors(2, 40))))
    assert tri_inverse(torch.ones(2, 5, 5, device="meta")).shape == (2, 5, 5)


@needs_cuda
@pytest.mark.parametrize("size", [8, 1100])
def test_never_waits_and_can_be_captured(size):
    lower, second = factors(size).cuda().requires_grad_(), factors(size, seed=1).cuda()

    def both_ways():
        inverse = cholesky_inverse(lower)
        return inverse.detach(), *torch.autograd.grad(inverse.sum(), lower)

    graph, side = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        both_ways()
        torch.cuda.set_sync_debug_mode("error")
        try:
            both_ways()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    with torch.cuda.graph(graph, stream=side):
        captured = both_ways()
    lower.detach().copy_(second)
    graph.replay()
    torch.testing.assert_close(captured, both_ways())


def test_a_result_can_be_changed_in_place():
    lower = factors(2, 5).requires_grad_()
    expected = torch.autograd.grad(2 * cholesky_inverse(lower).sum(), lower)
    torch.testing.assert_close(torch.autograd.grad(cholesky_inverse(lower).mul_(2).sum(), lower), expected)


def test_forward_mode_twice_is_refused():
    """torch would give zeros."""
    with pytest.raises(NotImplementedError, match="Use jacrev"):
        torch.func.jacfwd(torch.func.jacfwd(tri_inverse))(factors(3))


@pytest.mark.slow
@pytest.mark.skipif(not torch.backends.cpu.get_cpu_capability().startswith("AVX"), reason="no AVX2")
def test_masked_stores_under_avx2():
    """GCC 12 can drop them, but not where it has AVX-512's masks."""
    program = (
        "import torch, cobnut; from cobnut._runtime import host; host._NATIVE = ('-march=haswell',);"
        "lower = torch.eye(64); lower[32:, :32] = 200;"
        "assert cobnut.linalg.tri_inverse(lower)[32:, :32].eq(-200).all()"
    )
    subprocess.run([sys.executable, "-c", program], check=True)
