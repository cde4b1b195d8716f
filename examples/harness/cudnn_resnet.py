"""A ResNet as one would tune it by hand without us: batch norm folded, and cuDNN's own fused convolutions."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn import Conv2d
from torch.nn.utils import fuse_conv_bn_eval

from .workload import Workload

_STEM_CHANNELS = 4, 8  # cuDNN is slow on 3 channels, so the image is padded to each of these


@torch.library.custom_op("benchmarks::cudnn_conv_relu", mutates_args=())
def _conv_relu(
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    residual: Tensor | None,
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    groups: int,
) -> Tensor:
    """An op of its own, since torch cannot trace the two that it calls."""
    if residual is None:
        return torch.cudnn_convolution_relu(x, weight, bias, stride, padding, dilation, groups)
    return torch.cudnn_convolution_add_relu(x, weight, residual, 1, bias, stride, padding, dilation, groups)


@_conv_relu.register_fake
def _(x: Tensor, weight: Tensor, bias: Tensor, residual: Tensor | None, *geometry: Any) -> Tensor:
    return F.conv2d(x, weight, bias, *geometry).contiguous(memory_format=torch.channels_last)


def _fused(conv: Conv2d, x: Tensor, residual: Tensor | None = None) -> Tensor:
    geometry = conv.stride, conv.padding, conv.dilation, conv.groups
    return _conv_relu(x, conv.weight, conv.bias, residual, *geometry)


def _padded(image: Tensor, channels: int) -> Tensor:
    extra = channels - image.shape[1]
    return F.pad(image, (0, 0, 0, 0, 0, extra)).contiguous(memory_format=torch.channels_last)


def _block(block: Any) -> Callable[[Tensor], Tensor]:
    pairs = [(f"conv{number}", f"bn{number}") for number in (1, 2, 3) if hasattr(block, f"conv{number}")]
    *first, last = (fuse_conv_bn_eval(getattr(block, conv), getattr(block, norm)) for conv, norm in pairs)
    shortcut: Any = torch.nn.Identity()
    if block.downsample:
        shortcut = fuse_conv_bn_eval(*block.downsample)
        last.bias += shortcut.bias  # which saves a kernel
        shortcut.bias = None

    def run(x: Tensor) -> Tensor:
        y = x
        for conv in first:
            y = _fused(conv, y)
        return _fused(last, y, shortcut(x))

    return run


@torch.no_grad()
def folded(model: Any, stem_channels: int) -> Callable[[Tensor], Tensor]:
    """The function that a channels-last ResNet of torchvision's computes in inference."""
    stem = fuse_conv_bn_eval(model.conv1, model.bn1)
    stem.weight = torch.nn.Parameter(_padded(stem.weight, stem_channels))
    blocks = [
        _block(it) for stage in (model.layer1, model.layer2, model.layer3, model.layer4) for it in stage
    ]

    def run(x: Tensor) -> Tensor:
        x = model.maxpool(_fused(stem, _padded(x, stem_channels)))
        for block in blocks:
            x = block(x)
        return model.fc(model.avgpool(x).flatten(1))

    return run


def with_rivals(make: Callable[[], Workload]) -> Workload:
    """The workload, with the folded forms as further sides if it is inference on torchvision's ResNet."""
    work = make()
    if type(work.fn).__module__ != "torchvision.models.resnet" or work.autocast:
        return work
    rivals = {f"cudnn_pad{channels}": folded(work.fn, channels) for channels in _STEM_CHANNELS}
    # The trial call has the GPU to itself, so that cuDNN's search is not disturbed.
    return dataclasses.replace(work, rivals=rivals, can_run=lambda call, *args: call(*args) is not None)
