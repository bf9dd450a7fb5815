"""Reading operands of any layout and dtype, and storing half types."""

import pytest
import torch

import cobnut as cn
from cobnut._operators.checks import require
from cobnut._operators.strided import StridedKernel


class Copy(StridedKernel):
    def source(self, *args):
        return super().source(*args) + (
            "KERNEL(run, FLAG_PARAMETERS, i64 count, GLOBAL RESULT *out, OPERAND_PARAMETERS) {"
            "    for (i64 i = WORKER * LANES + LANE; i < count; i += WORKERS * LANES) out[i] = TO(RESULT, READ(0, i));"
            "}"
        )


def copied(tensor, dtype):
    out = tensor.new_empty(tensor.shape, dtype=dtype)
    Copy(()).launch(torch.float32, dtype, [tensor], 3, tensor.numel(), out)
    return out


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_types_convert_as_in_torch(dtype, device):
    every = torch.arange(-(2**15), 2**15, dtype=torch.int16, device=device).view(dtype)
    torch.testing.assert_close(copied(every, torch.float32), every.float(), rtol=0, atol=0, equal_nan=True)
    ties = ((every[1:].double() + every[:-1].double()) / 2).float()
    hard = torch.cat([every.float(), ties, ties.nextafter(2 * ties), ties.nextafter(0 * ties), 1.0003 * every.float()])
    torch.testing.assert_close(copied(hard, dtype), hard.to(dtype), rtol=0, atol=0, equal_nan=True)


def test_every_layout(device):
    block = torch.arange(2 * 3 * 4 * 5 * 6.0, device=device).view(2, 3, 4, 5, 6)
    views = [block[0, 0, 0, 0, 1], block[..., 1], block[:, 1, :, 2, 3], block[:, :1].expand(2, 7, 4, 5, 6)]
    views += [block[1].permute(3, 2, 1, 0), block.permute(4, 3, 2, 1, 0), (1j * block).conj().imag, block.short()]
    for view in views:
        assert torch.equal(copied(view, torch.float32), view.float())


def test_require_names_a_value_even_when_compiled(device):
    def checked(x):
        require(x > 0, x, "x holds {}.")
        return x + 1

    torch.compiler.reset()
    x = torch.ones(3, 700, device=device)
    for function in (checked, torch.vmap(checked), torch.compile(checked, fullgraph=True, backend="aot_eager")):
        function(x)
        cn.check()
        with pytest.raises(ValueError, match=r"x holds -0\.1\."):
            function(x.index_fill(1, torch.tensor(699, device=device), -0.1))
            cn.check()
