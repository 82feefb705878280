"""The fused products, and the choice of their tiling."""

import pytest
import torch
from torch.nn.functional import silu

from tests.gpu.support import DEVICE, assert_close

triton = pytest.importorskip("triton")
dense, tiling = (pytest.importorskip(f"gpu.kernels.{name}") for name in ("dense", "tiling"))


def random(*shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(sum(shape))).to(DEVICE) / 4


@pytest.mark.parametrize("how", tiling.TILINGS, ids=str)
def test_every_tiling_gives_each_fused_product(monkeypatch, how):
    if DEVICE == "cuda" and how.columns == 256 and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("it needs more shared memory than this card has")
    monkeypatch.setattr(dense, "PLAIN", how)
    products, rows, added = dense.KernelProducts(), random(19, 70), random(19, 40)
    first, second, third = random(40, 70), random(35, 70), random(35, 70).flip(0)
    assert_close(products(rows, first, added), rows @ first.T + added)
    assert_close(products.gated(rows, second, third), silu(rows @ second.T) * (rows @ third.T))
    for part, weight in zip(products.side_by_side(rows, [first, second, third]), (first, second, third), strict=True):
        assert_close(part, rows @ weight.T)


def test_the_fastest_tiling_is_chosen_for_each_size_from_those_that_fit_and_agree(monkeypatch):
    _, rounds_otherwise, narrow, _, wide, too_large = tiling.TILINGS
    launched = []

    def launch(rows, how):
        if how == too_large:
            raise triton.OutOfResources(2, 1, "shared memory")
        launched.append((len(rows), how))
        return rows.nextafter(rows + 1) if how == rounds_otherwise else rows

    def milliseconds(work):
        work()
        count, how = launched[-1]
        return {rounds_otherwise: 0, narrow: count, wide: 100}.get(how, 1000)

    monkeypatch.setattr(tiling, "milliseconds", milliseconds)
    tuned = tiling.TunedTilings(launch, random(8, 8))
    assert [tuned.for_rows(count) for count in (1, 64, 65, 10_000)] == [narrow, narrow, wide, wide]


@pytest.mark.cuda
def test_tuned_products_give_a_row_the_same_bits_at_every_size():
    products, rows, weight = dense.KernelProducts(), random(2100, 4096).bfloat16(), random(1024, 4096).bfloat16()
    for product in (lambda x: products(x, weight), lambda x: products.gated(x, weight, weight)):
        whole = product(rows)
        for count in (1, 16, 17, 128, 200, 512):
            assert torch.equal(product(rows[5 : 5 + count]), whole[5 : 5 + count])
