from collections import OrderedDict

import pytest
import torch

from capsnet.ops.convolution import reference, tiling, transform
from capsnet.ops.jit import runtime
from tests.ops.convolution.cases import SMALL, assert_close, results


@pytest.fixture(autouse=True)
def recycle_everything(monkeypatch):
    monkeypatch.setattr(runtime, "_RECYCLED_BYTES", range(1, 2**28))
    monkeypatch.setattr(runtime, "_idle", [])


def test_a_dropped_result_is_used_again():
    address = reference.empty_like(torch.ones(100)).data_ptr()
    assert [block.data_ptr() for block in runtime._idle] == [address]
    assert reference.empty_like(torch.ones(4, 25)).data_ptr() == address


@pytest.mark.parametrize(
    "hold",
    [
        lambda y: y[1:],
        lambda y: y.detach().numpy(),
        lambda y: y.untyped_storage(),
        lambda y: y.__dlpack__(),
        lambda y: y.requires_grad_().detach() * torch.ones((), requires_grad=True),
    ],
    ids=["view", "array", "storage", "dlpack", "graph"],
)
def test_memory_that_can_be_reached_is_never_lent_again(hold):
    held = hold(reference.empty_like(torch.ones(100)))
    assert not runtime._idle
    del held
    assert len(runtime._idle) == 1


@pytest.mark.parametrize("backend", ["transform", "patches"])
def test_recycled_results_are_ordinary_tensors(backend):
    operands = SMALL.operands()
    with torch.inference_mode():
        SMALL.function(backend)(*operands).fill_(torch.nan)
    found = results(lambda *x: SMALL.function(backend)(*x).mul_(1), operands)
    assert_close([x.share_memory_() for x in found], SMALL.exact(operands))


def test_the_oldest_idle_memory_is_given_up(monkeypatch):
    monkeypatch.setattr(runtime, "_MOST_IDLE_BYTES", 800)
    for count in (64, 80, 96, 112):
        runtime.recycled((count,), torch.float32)
    assert [block.nbytes // 4 for block in runtime._idle] == [80, 96, 112]


def test_a_block_serves_any_size_a_little_below_its_own():
    address = runtime.recycled((112,), torch.float32).data_ptr()
    again = runtime.recycled((10, 10), torch.float32)
    assert (again.data_ptr(), again.untyped_storage().nbytes()) == (address, 400)


def test_kept_spectra_follow_every_change_to_the_weight(monkeypatch):
    monkeypatch.setattr("capsnet.ops.convolution.transform.KEPT_NUMBERS", range(1, 2**26))
    monkeypatch.setattr(transform, "_kept", OrderedDict())
    operands = x, weight, bias = [operand.detach() for operand in SMALL.operands()]

    def spectra():
        assert_close([SMALL.function("transform")(x, weight, bias)], SMALL.exact(operands)[:1])
        return [found for _, found in transform._kept.values()]

    (first,) = spectra()
    assert spectra()[0] is first
    for place in (5, weight.numel() // 2, -1):
        weight.numpy().flat[place] += 1
        assert len(spectra()) == 1
    monkeypatch.setattr(transform, "KEPT_NUMBERS", range(1, first.numel() * 3 // 2))
    weight.mul_(2)
    assert len(spectra()) == 1


@pytest.mark.parametrize("saves", [False, True])
def test_the_backward_pass_with_and_without_saved_spectra(saves, monkeypatch):
    monkeypatch.setattr(tiling, "KEPT_NUMBERS", range(1, 2**26 if saves else 1))
    tiling.plan.cache_clear()
    operands, sizes = SMALL.operands(), []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: sizes.append(x.numel()) or x.clone(), lambda x: x):
        found = results(SMALL.function("transform"), operands)
    tiling.plan.cache_clear()
    assert (sizes[2] > 0) == saves
    assert_close(found, SMALL.exact(operands))
