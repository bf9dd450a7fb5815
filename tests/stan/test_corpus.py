"""The programs that COBNUT_STAN_PROGRAMS lists, against stanli and against their reference draws."""

import pytest

import cobnut as cn
from benchmarks.stan import corpus, measures
from tests.stan.reference import disagreement

pytestmark = pytest.mark.slow

# Where Stan's own figure is good to fewer digits.
INEXACT = {
    "it approximates the normal's tails": "gaussian_truncated normal_censored nnmf probit-multi-good cumulative_disc",
    "a covariance is ill-conditioned": "gp-fit-pois gp-predict gp-sim-multi-output kronecker_gp",
    "an ODE has its tolerance": "lotka_volterra sir soil_incubation one_comp_mm_elim_abs",
}
PROGRAMS = corpus.programs()


@pytest.mark.parametrize("program", PROGRAMS, ids=lambda each: each.name)
def test_the_density_and_its_gradient_are_stans(program, tmp_path):
    path, data = program.files(tmp_path)
    if "qr_thin" in (text := path.read_text()):
        pytest.skip("stanli has no QR decomposition")
    if program.name == "sir":  # It takes the logarithm of values that are near the solver's absolute tolerance.
        text = text.replace("theta, x_r, x_i)", "theta, x_r, x_i, 1e-10, 1e-10, 1e5)")
    is_inexact = program.name.endswith(tuple(" ".join(INEXACT.values()).split()))
    assert disagreement(text, data, compiled={"device": "cpu"}) < (1e-3 if is_inexact else 1e-8)


@pytest.mark.parametrize("program", [each for each in PROGRAMS if each.reference], ids=lambda each: each.name)
def test_a_default_fit_matches_the_reference_draws(program, device, tmp_path):
    fit = cn.sample(*program.files(tmp_path), seed=1, device=device, progress=False)
    assert measures.errors(fit, program.reference_draws())["z"] < 4.5
