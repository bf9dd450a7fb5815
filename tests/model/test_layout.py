import pytest
import torch

import cobnut as cn

SHAPES = {"scalar": (), "vectors": (5, 3), "nothing": (0,), "matrices": (2, 3, 3), "count": 7}


@pytest.mark.parametrize("batch", [(), (4,), (2, 3), (0,)])
@pytest.mark.parametrize("dtype, align", [(torch.float64, 8), (torch.float64, 512), (torch.float32, 4096)])
def test_blocks_are_aligned_views_and_come_back(batch, dtype, align, device):
    layout = cn.Layout(SHAPES, dtype, align)
    flat = torch.arange(1.0, 1 + 41 * torch.Size(batch).numel(), dtype=dtype, device=device).reshape(*batch, 41)
    buffer = layout.pack(flat)
    views = layout.views(buffer)
    assert buffer.count_nonzero() == flat.numel()
    assert torch.equal(views["matrices"], flat[..., 16:34].reshape(*batch, 2, 3, 3))
    assert torch.equal(layout.unpack(buffer), flat)
    for name, view in views.items():
        if view.numel():
            assert view.data_ptr() == buffer.data_ptr() + layout.offsets[name]
            assert view.data_ptr() % align == 0
            assert all(stride * dtype.itemsize % align == 0 for stride in view.stride()[: len(batch)])
    views["scalar"].fill_(-1)
    assert (layout.unpack(buffer)[..., 0] == -1).all()


def test_offsets_are_bytes():
    offsets = cn.Layout(SHAPES, torch.float64, 128).offsets
    assert offsets == {"scalar": 0, "vectors": 128, "nothing": 256, "matrices": 256, "count": 512}


def test_gradients_pass_through():
    layout = cn.Layout(SHAPES, torch.float64, 64)
    flat = torch.zeros(41, dtype=torch.float64, requires_grad=True)
    layout.views(layout.pack(flat))["count"].sum().backward()
    assert flat.grad.tolist() == [0] * 34 + [1] * 7


def test_bad_arguments():
    with pytest.raises(ValueError, match="align=12"):
        cn.Layout(SHAPES, torch.float64, 12)
    with pytest.raises(ValueError, match="negative"):
        cn.Layout({"x": (-1,)}, torch.float64, 64)
    with pytest.raises(ValueError, match=r"flat has shape \(40,\).*\(\.\.\., 41\)"):
        cn.Layout(SHAPES, torch.float64, 64).pack(torch.zeros(40, dtype=torch.float64))
