"""One table of shapes checks the kernel and the torch path."""

import pytest
import torch

from gpu.model import products
from tests.gpu.support import DEVICE, assert_close


@pytest.fixture(params=["torch", "triton"])
def product(request, uniform_interpreter):
    if request.param == "torch":
        return products.CheckedProducts()
    return pytest.importorskip("gpu.kernels.dense", exc_type=ImportError).KernelProducts()


def operands(count, inputs, outputs, dtype=torch.float32):
    torch.manual_seed(0)
    return torch.randn(count, inputs).to(DEVICE, dtype), (torch.randn(outputs, inputs) / inputs**0.5).to(DEVICE, dtype)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, pytest.param(torch.bfloat16, marks=pytest.mark.cuda)])
@pytest.mark.parametrize(("inputs", "outputs"), [(64, 96), (331, 130), (7, 4)])
def test_a_row_is_right_and_has_the_same_bits_among_any_others(product, inputs, outputs, dtype):
    rows, weight = operands(150, inputs, outputs, dtype)
    whole = product(rows, weight)
    assert_close(whole.double(), rows.double() @ weight.double().T, max(16 * torch.finfo(dtype).eps, 1e-5))
    for start, stop in [(0, 0), (0, 1), (149, 150), (3, 5), (5, 12), (1, 66), (20, 150)]:
        assert torch.equal(product(rows[start:stop], weight), whole[start:stop])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("reverses", "sizes"),
    [
        (lambda count, row: count == 1, [8, 16, 72]),
        (lambda count, row: count > 32, [1, 16, 32]),
        (lambda count, row: count % 16 == 0 and row == count - 1, [1, 16, 72]),
        (lambda count, row: row % 3 == 2, [1, 2, 2]),
    ],
    ids=["a single row", "large calls", "an edge", "a row's place"],
)
def test_only_sizes_that_agree_are_used_whatever_the_library_does(monkeypatch, reverses, sizes, dtype):
    def fickle(rows, weight):
        """Sums some rows backwards."""
        terms = rows.float()[:, None] * weight.float()
        backwards = torch.tensor([reverses(len(rows), row) for row in range(len(rows))], device=DEVICE)
        return sum(torch.where(backwards[:, None, None], terms.flip(-1), terms).unbind(-1)).to(rows.dtype)

    monkeypatch.setattr(products, "linear", fickle)
    monkeypatch.setattr(products, "_onednn", lambda rows, weight: fickle(rows, weight).roll(len(rows), 1))
    rows, weight = operands(70, 64, 5, dtype)
    assert [products._Trials(weight).call_for(count).size for count in (1, 9, 70)] == sizes
    product = products.CheckedProducts()
    assert torch.equal(product(rows, weight), torch.cat([product(part, weight) for part in rows.split([1, 9, 60])]))
