"""`matrix_exp`, `eigh` and `sort` fuse at small sizes, and give torch's values and gradients."""

import pytest
import torch

import cobnut as cn


def spectral(x):
    values, vectors = torch.linalg.eigh(x + x.mT, UPLO="U")
    return vectors * values.sin().unsqueeze(-2) @ vectors.mT + torch.linalg.eigvalsh(x).unsqueeze(-1)


def ordered(x):
    values, places = x.round().sort(dim=0, descending=True, stable=True)
    return values + x.gather(0, places) + x.sort().values


CASES = {
    "exponential": (lambda x: torch.linalg.matrix_exp(3 * x), (3, 3)),
    "exponentials": (
        lambda x: torch.linalg.matrix_exp((x - x.mT) * torch.tensor([2.0**-10, 30.0]).view(2, 1, 1)),
        (2, 6, 6),
    ),
    "eigh_odd": (spectral, (2, 3, 3)),
    "eigh_even": (spectral, (10, 10)),
    "repeated_eigenvalues": (lambda x: torch.linalg.eigvalsh(torch.eye(4) + x[:, None] * x).exp().sum(), (4,)),
    "sort": (ordered, (5, 9)),
}


@pytest.mark.slow_except("exponential", "eigh_odd", "sort")
@pytest.mark.parametrize("case", CASES)
def test_it_fuses_and_matches_torch(case, device):
    function, shape = CASES[case]

    def total(x):
        result = function(x).flatten()
        return result @ torch.arange(len(result), dtype=torch.float64).cos()

    def model(m):
        m.add(total(m.param("x", shape=shape)))

    density = cn.compile(model, device=device, engine="fused")
    for q in torch.randn(3, density.dim, dtype=torch.float64, generator=torch.Generator().manual_seed(1)):
        value, gradient = density.log_density_and_gradient(q.to(device))
        expected = total(q.requires_grad_().view(shape))
        torch.testing.assert_close(value.cpu(), expected, rtol=1e-9, atol=1e-9)
        torch.testing.assert_close(gradient.cpu(), torch.autograd.grad(expected, q)[0], rtol=1e-9, atol=1e-9)
