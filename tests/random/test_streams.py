"""Which random words a draw uses: keys, generators, layouts and devices."""

import pytest
import torch

import cobnut as cn
from tests.devices import needs_cuda
from tests.random.samplers import both_precisions, call_of, every_sampler, repeated


def assert_uncorrelated(rows):
    correlations = torch.corrcoef(rows.double()).triu(1)
    assert correlations.abs().max() * rows.shape[1] ** 0.5 < 5.5, f"correlated: {correlations}"


def assert_no_autocorrelation(draws):
    centred = (draws.double() - draws.double().mean()) / draws.double().std()
    lags = torch.fft.irfft(torch.fft.rfft(centred).abs().square())[1:4097]
    assert lags.abs().max() / len(draws) ** 0.5 < 6.5, "correlated"


@every_sampler
def test_keys_generators_and_the_global_seed(name, device):
    sampler, parameters = call_of(name, (40, 5), device)

    def seeded(seed):
        torch.manual_seed(seed)
        return sampler(*parameters)

    for draw in (
        seeded,
        lambda seed: sampler(*parameters, key=seed),
        lambda seed: sampler(*parameters, key=seed << 62),
        lambda seed: sampler(*parameters, generator=torch.Generator(device).manual_seed(seed)),
    ):
        assert torch.equal(draw(1), draw(1)) and not torch.equal(draw(1), draw(3))
    assert not torch.equal(seeded(1), sampler(*parameters))
    assert torch.equal(sampler(*parameters, key=torch.tensor(5)), sampler(*parameters, key=5))


def test_successive_calls_share_no_words(device):
    torch.manual_seed(1)
    calls = [(cn.random.poisson, 63), (cn.random.gamma, 0.5), (lambda p: cn.random.binomial(1000, p), 0.009)]
    rows = [sampler(repeated(value, 10**6, device, torch.float32)) for sampler, value in calls for _ in range(5)]
    assert_uncorrelated(torch.stack(rows))


def test_elements_are_independent(device):
    ones = repeated(1, 2**20, device, torch.float32)
    for draws in (cn.random.poisson(12 * ones, key=1), cn.random.binomial(40, 0.3 * ones, key=1)):
        assert_no_autocorrelation(draws)
    assert_no_autocorrelation(cn.random.gamma(ones, key=1))


def test_the_checks_reject_shared_words():
    ones = torch.ones(2**16)
    with pytest.raises(AssertionError, match="correlated"):
        assert_uncorrelated(torch.stack([cn.random.gamma(a * ones, key=1) for a in (1, 2)]))
    with pytest.raises(AssertionError, match="correlated"):
        assert_no_autocorrelation(cn.random.gamma(ones[:512], key=1).repeat(128))


@pytest.mark.slow_except("gamma")
@every_sampler
def test_layout_does_not_change_a_draw(name, device):
    sampler, parameters = call_of(name, (3, 4, 5, 6, 7), device)
    for view in (
        lambda x: x[:, ::2, 1, 2, 3],
        lambda x: x[0, 0, :1].expand(90, 6, 7),
        lambda x: x[0].permute(3, 2, 1, 0),
        lambda x: x.permute(4, 3, 2, 1, 0),
        lambda x: x[:0],
        lambda x: x[..., :0],
    ):
        views = [view(each) for each in parameters]
        draws = sampler(*views, key=1)
        assert draws.shape[: views[0].dim()] == views[0].shape
        torch.testing.assert_close(draws, sampler(*(each.contiguous() for each in views), key=1))


@every_sampler
def test_threads_and_length_do_not_change_a_draw(name):
    sampler, parameters = call_of(name, (40_000, 5))
    threads = torch.get_num_threads()
    try:
        torch.set_num_threads(3)
        shared = sampler(*parameters, key=1)
    finally:
        torch.set_num_threads(threads)
    torch.testing.assert_close(shared[:9999], sampler(*(each[:9999] for each in parameters), key=1))
    torch.testing.assert_close(shared, sampler(*parameters, key=1), rtol=0, atol=0)


@pytest.mark.slow
def test_dtypes_follow_torch():
    half, brain, whole = (torch.ones(2, dtype=dtype) for dtype in (torch.float16, torch.bfloat16, torch.int64))
    scalar = torch.tensor(2.0, dtype=torch.float64)
    for a, b in [(half, brain), (half, scalar), (half, 2.5), (whole, scalar), (whole, 2), (2, 2)]:
        assert cn.random.beta(a, b, key=1).dtype == torch.true_divide(a, b).dtype


@needs_cuda
@both_precisions
@every_sampler
def test_a_key_gives_the_same_stream_on_every_device(name, dtype):
    sampler, parameters = call_of(name, (20_000, 5), dtype=dtype)
    here, there = sampler(*parameters, key=1), sampler(*(each.cuda() for each in parameters), key=1).cpu()
    tolerance, share = (1e-4, 2e-4) if dtype == torch.float32 else (1e-11, 0)  # Rounding can turn a rejection.
    assert (~torch.isclose(here, there, rtol=tolerance, atol=tolerance)).double().mean() <= share


@needs_cuda
@pytest.mark.parametrize("name", ["gamma", "beta", "dirichlet", "poisson", "binomial"])
def test_more_elements_than_32_bits_can_count(name):
    if torch.cuda.mem_get_info()[0] < 12 * 2**30:
        pytest.skip("needs 12 GiB of free GPU memory")
    sampler, parameters = call_of(name, (4,), "cuda", torch.float16)
    draws = sampler(*(each.expand(2**30 + 2**16, 4) for each in parameters), key=1)
    first, last = draws[: 2**16].double(), draws[2**30 :].double()
    del draws
    torch.cuda.empty_cache()
    assert_uncorrelated(torch.stack([first[:, 0], last[:, 0]]))
    assert ((first.mean(0) - last.mean(0)).abs() < 8 * first.std(0) / 2**8).all()
