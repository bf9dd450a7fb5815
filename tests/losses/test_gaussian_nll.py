"""The loss and its gradients, against the formula in float64 and against torch's own."""

import math

import pytest
import torch
from torch.nn import functional

import cobnut as cn
from cobnut.losses import GaussianNLLLoss, gaussian_nll_loss
from tests.losses.references import REDUCTIONS, formula, loss_and_gradients, operands

AT_ONE_WITH_VARIANCE_TWO = (math.log(2) + 0.5) / 2


def assert_agrees(reference, tensors, wanted=(0, 1, 2), tolerance=2e-5, **options):
    ours = loss_and_gradients(gaussian_nll_loss, tensors, wanted, **options)
    for got, expected in zip(ours, loss_and_gradients(reference, tensors, wanted, **options), strict=True):
        torch.testing.assert_close(got, expected, check_dtype=False, equal_nan=True, rtol=tolerance, atol=tolerance)
    return ours


@pytest.mark.parametrize("reduction", REDUCTIONS)
@pytest.mark.parametrize("count", [0, 1, 3, 255, 256, 257, 2049, 8192, 8193, 20001])
def test_sizes_at_the_edges_of_tiles_and_chunks(count, reduction, device):
    assert_agrees(formula, operands((count,), device=device), reduction=reduction)


@pytest.mark.parametrize("reduction", REDUCTIONS)
@pytest.mark.parametrize("shape", [(3, 3), (3,), (3, 1), (1, 3)])
def test_torchs_results_and_its_gradient_through_the_clamp(shape, reduction, device):
    input, target, var = operands((3, 3), (3, 3), shape, device=device, dtype=torch.float64)
    var.view(-1)[:2] *= torch.tensor([0, 0.01], device=device)
    options = {"full": True, "eps": 0.3, "reduction": reduction}
    loss = assert_agrees(functional.gaussian_nll_loss, (input, target, var), tolerance=1e-13, **options)[0]
    assert torch.equal(GaussianNLLLoss(**options)(input, target, var), loss)


@pytest.mark.parametrize(
    "shapes",
    [
        [(2, 3, 4, 5), (2, 3, 4, 5), (2, 1, 4, 5)],
        [(2, 3, 4, 5), (2, 3, 4, 5), (2, 3, 1, 1)],
        [(200, 3), (200, 3), ()],
        [(200, 3), (200, 3), (3,)],
        [(40, 1), (1, 30), (40, 30)],
        [(2, 3, 2, 3, 2), (2, 1, 2, 1, 2), (3, 1, 3, 1)],
        [(0, 3), (0, 3), (3,)],
        [(), (), ()],
    ],
)
def test_broadcasting(shapes, device):
    assert_agrees(formula, operands(*shapes, device=device))


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x.flatten()[1:],  # Not aligned.
        lambda x: x.flatten()[::3],
        lambda x: x.permute(2, 0, 1),
        lambda x: x[:, :, 2:7].mT,
    ],
)
def test_views(view, device):
    tensors = [view(each) for each in operands((6, 20, 10), device=device)]
    assert_agrees(formula, tensors, reduction="none")


def test_gradients_have_the_layout_of_the_input(device):
    input, target, var = operands((2, 3, 8, 9), device=device)
    input = input.contiguous(memory_format=torch.channels_last)
    assert assert_agrees(formula, (input, target, var))[1].stride() == input.stride()


@pytest.mark.parametrize("wanted", [(0,), (1,), (0, 2)])
def test_gradients_of_some_arguments(wanted, device):
    assert_agrees(formula, operands((300,), device=device), wanted)


@pytest.mark.parametrize("var", [2, 2.0, torch.tensor(2.0), torch.tensor(2)])
def test_numbers_and_integers(var, device):
    input, expected = torch.zeros(2, 3, device=device), pytest.approx(AT_ONE_WITH_VARIANCE_TWO)
    assert gaussian_nll_loss(input, 1, var).item() == expected
    assert gaussian_nll_loss(input, torch.ones(2, 3, dtype=torch.int64, device=device), var).item() == expected


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_inputs_compute_in_float32(dtype, device):
    tensors = operands((600,), device=device, dtype=dtype)
    tensors[1][0], tensors[2][0] = 300, 1000  # The residual's square is beyond float16.
    loss, *gradients = assert_agrees(formula, tensors, tolerance=torch.finfo(dtype).eps, reduction="sum")
    assert loss.dtype == torch.float32 and loss.item() == pytest.approx(formula(*tensors, "sum").item(), rel=1e-6)
    assert {each.dtype for each in gradients} == {dtype}


def test_a_shared_half_variance_sums_its_gradient_before_rounding(device):
    input, var = torch.zeros(2**16, dtype=torch.float16, device=device), torch.tensor(1024.0, device=device).half()
    gaussian_nll_loss(input, input, var.requires_grad_()).backward()
    assert var.grad.item() == 0.5 / 1024  # Each element's share would round to zero.


def test_dtypes_promote_as_in_torch(device):
    input, target, var = operands((300,), device=device)
    assert assert_agrees(formula, (input, target.double(), var))[0].dtype == torch.float64
    assert gaussian_nll_loss(input, target[0].double(), var).dtype == torch.float32
    precise = gaussian_nll_loss(input.double(), input.double(), 0.1).item()
    assert precise == pytest.approx(math.log(0.1) / 2, rel=1e-14)


def test_extreme_values(device):
    input, target, var = (
        torch.tensor(values, device=device)
        for values in ([1e25, 0, 1, math.nan, 1, 1, math.inf], [0.0] * 7, [1e30, 1e-42, math.inf, 1, math.nan, 0, 1])
    )
    expected = [5e19, math.log(var[1].item()) / 2, math.inf, math.nan, math.nan, math.nan, math.inf]
    losses = gaussian_nll_loss(input, target, var, eps=0, reduction="none")
    assert losses.tolist() == pytest.approx(expected, nan_ok=True)
    assert gaussian_nll_loss(input[4:5], target[4:5], var[4:5]).isnan()
    cn.check()  # NaN is no error.


@pytest.mark.parametrize("reduction", REDUCTIONS)
def test_a_negative_variance_is_an_error(reduction, device):
    input, target, var = operands((9000,), device=device)
    var[5000] = -0.25
    with pytest.raises(ValueError, match=r"gaussian_nll_loss: var holds -0\.25"):
        loss = gaussian_nll_loss(input, target, var, reduction=reduction)
        assert device == "cuda" and loss.isnan().sum() == 1
        cn.check()
    assert gaussian_nll_loss(input, target, var.abs()).isfinite()


@pytest.mark.parametrize(
    "change, error, message",
    [
        ({"var": -1}, ValueError, "var holds -1"),
        ({"var": torch.ones(4, 1)}, ValueError, r"var is of incorrect size, \(4, 1\)"),
        ({"var": torch.ones(3)}, ValueError, "var is of incorrect size"),
        ({"target": torch.ones(3)}, ValueError, "do not broadcast"),
        ({"var": torch.ones(4, device="meta")}, ValueError, "input is on cpu and var on meta"),
        ({"reduction": "max"}, ValueError, "reduction='max'"),
        ({"var": [1.0]}, TypeError, "var is a list"),
        ({"input": 1.0}, TypeError, "input is a float"),
        ({"target": torch.ones(4, dtype=torch.complex64)}, TypeError, "Give real tensors"),
    ],
)
def test_bad_arguments_raise_at_once(change, error, message):
    with pytest.raises(error, match=message):
        gaussian_nll_loss(**{"input": torch.ones(4), "target": torch.ones(4), "var": 1.0, **change})


def test_a_sum_does_not_depend_on_the_threads():
    tensors, before, sums = operands((2**20,)), torch.get_num_threads(), set()
    try:
        for threads in (1, 2, 3):
            torch.set_num_threads(threads)
            sums.add(gaussian_nll_loss(*tensors).item())
    finally:
        torch.set_num_threads(before)
    assert len(sums) == 1 and sums.pop() == pytest.approx(formula(*tensors).item(), rel=3e-7)


@pytest.mark.slow
def test_a_mean_of_more_than_two_billion_elements(device):
    input = torch.zeros((), device=device).expand(2**31 + 5)
    assert gaussian_nll_loss(input, 1.0, 2.0).item() == pytest.approx(AT_ONE_WITH_VARIANCE_TWO, rel=2e-6)


def test_no_value_is_read_and_nothing_is_copied():
    input, target, var = operands((200, 3), (200, 3), (3,))
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        gaussian_nll_loss(input.requires_grad_(), target, var).backward()
    names = {event.name for event in profile.events()}
    assert "cobnut::gaussian_nll_backward" in names
    assert not names & {"aten::item", "aten::_local_scalar_dense", "aten::clone", "aten::copy_"}
