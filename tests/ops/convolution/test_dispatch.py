"""Which path a call takes, and what it refuses."""

import subprocess
import sys

import pytest
import torch

from capsnet import CapsnetError
from capsnet.ops.convolution import convolution, dispatch
from capsnet.ops.convolution.dispatch import DIRECT, choose
from capsnet.ops.convolution.reference import Shape
from tests.ops.convolution.cases import SMALL


def square(batch, in_channels, out_channels, size, kernel, stride, rank=2):
    return Shape(batch, in_channels, out_channels, *((value,) * rank for value in (size, kernel, stride, 0)))


@pytest.mark.skipif(sys.platform == "darwin", reason="PyTorch's convolution has matrix units there")
@pytest.mark.parametrize("threads", [1, 2, 8])
def test_the_2017_model_takes_the_fast_paths(threads):
    assert set(choose(square(128, 256, 256, 20, 9, 2), "auto", threads)) == {"transform"}
    assert choose(square(1, 256, 256, 20, 9, 2), "auto", threads).forward == "patches"
    assert choose(square(128, 1, 256, 28, 9, 1), "auto", threads).weight_grad == "patches"


@pytest.mark.parametrize(
    "shape", [square(1, 16, 16, 8, 3, 1), square(128, 256, 256, 16, 1, 1), square(128, 64, 64, 32, 2, 2)]
)
def test_pytorch_keeps_what_has_nothing_to_gain(shape):
    assert choose(shape, "auto", 2) == DIRECT


@pytest.mark.skipif(sys.platform == "darwin", reason="PyTorch's convolution has matrix units there")
def test_small_kernels_take_the_winograd_path_until_their_channels_are_many():
    assert set(choose(square(64, 32, 64, 34, 3, 1), "auto", 2)) == {"winograd"}
    assert set(choose(square(64, 256, 256, 10, 3, 1), "auto", 2)) == {"transform"}
    assert "winograd" not in choose(square(64, 36, 64, 34, 3, 1), "auto", 2)


def test_auto_does_not_transform_a_kernel_too_long_for_it():
    assert "transform" not in choose(square(64, 64, 64, 4000, 101, 1, rank=1), "auto", 2)


def uses_kernels(y):
    return "capsnet" in y.grad_fn.name()


def test_auto_leaves_other_dtypes_devices_and_subclasses_to_pytorch(monkeypatch):
    class Tagged(torch.Tensor):
        pass

    monkeypatch.setattr(dispatch, "choose", lambda *_: DIRECT._replace(forward="transform"))
    function, operands = SMALL.function("auto"), SMALL.operands()
    assert uses_kernels(function(*operands))
    assert not uses_kernels(function(*(x.double() for x in operands)))
    assert not uses_kernels(function(*(x.to("meta") for x in operands)))
    assert not uses_kernels(function(operands[0].as_subclass(Tagged), *operands[1:]))


def test_a_quicker_gradient_alone_is_taken_only_where_it_costs_no_copy(monkeypatch):
    monkeypatch.setattr(dispatch, "choose", lambda *_: DIRECT._replace(weight_grad="patches"))
    x, weight, _ = SMALL.operands()
    assert uses_kernels(convolution(x.contiguous(memory_format=torch.channels_last), weight))
    assert not uses_kernels(convolution(x, weight))


@pytest.mark.slow
def test_compilers_wait_until_a_kernel_is_needed():
    program = (
        "import sys, torch, capsnet.nn\n"
        "capsnet.nn.Convolution(2, 3, 8, 3)(torch.ones(2, 3, 8, 8)).sum().backward()\n"
        "assert not {'llvmlite', 'triton', 'torch._dynamo'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", program], check=True)


X, WEIGHT, BIAS = (x.detach() for x in SMALL.operands())


@pytest.mark.parametrize(
    ("operands", "options", "message"),
    [
        ((X, WEIGHT[0, 0]), {}, "3, 4 or 5 axes.*3×5"),
        ((X, WEIGHT[:0]), {}, "none of them empty"),
        ((X[0], WEIGHT), {}, "2-dimensional maps with 18 channels.*18×9×10"),
        ((X[:, :4], WEIGHT), {}, "18 channels.*5×4×9×10"),
        ((X[..., :4], WEIGHT), {}, "3×5 kernel does not fit a 9×4 map"),
        ((X[..., :0], WEIGHT), {"padding": 3}, "does not fit a 9×0 map"),
        ((X, WEIGHT, BIAS[:3]), {}, "each of 20 output channels"),
        ((X.double(), WEIGHT), {}, "weight is torch.float32 and its input is torch.float64"),
        ((X, WEIGHT, BIAS.double()), {}, "bias is torch.float64"),
        ((X, WEIGHT.to("meta")), {}, "weight is on meta"),
        ((X, WEIGHT), {"stride": 0}, "stride must be"),
        ((X, WEIGHT), {"stride": (1, 1, 1)}, "or 2 of them"),
        ((X, WEIGHT), {"padding": "same"}, "padding must be"),
        ((X, WEIGHT), {"backend": "fft"}, "fft"),
        ((X.half(), WEIGHT.half()), {"backend": "patches"}, "float32 or float64"),
        ((X.to("meta"), WEIGHT.to("meta")), {"backend": "transform"}, "on the CPU"),
        ((X, WEIGHT), {"backend": "winograd"}, "3×3 kernels with a stride of 1"),
        ((torch.ones(1, 1, 50), torch.ones(1, 1, 33)), {"backend": "transform"}, "up to 32 times the stride"),
    ],
)
def test_bad_arguments_are_named(operands, options, message):
    with pytest.raises(CapsnetError, match=message):
        convolution(*operands, **options)
