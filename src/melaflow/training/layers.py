"""Layers that compute what timm's and torch's do, from the same weights, but faster."""

from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from timm.layers import Attention, SplitAttn
from timm.models.convnext import ConvNeXtBlock
from timm.models.resnest import ResNestBottleneck
from timm.models.resnet import BasicBlock, Bottleneck, ResNet
from torch import Tensor, nn

_MAX_UNFUSED_TOKENS = 300
# On one thread, torch keeps 1x1 convolutions of small batches from oneDNN unless they are dilated.
# Dilating a single tap changes nothing else.
_ONE_TAP_DILATION = (2, 2)
_FOLDABLE_BLOCKS = (BasicBlock, Bottleneck, ResNestBottleneck)


def replace_slow_layers(model: nn.Module) -> None:
    """Swap in the faster layers, in place. The state_dict keys are unchanged."""
    for module in model.modules():
        if type(module) is SplitAttn and module.radix == 2:
            module.__class__ = ChannelsLastSplitAttn
        elif isinstance(module, ConvNeXtBlock) and _is_plain_depthwise(module.conv_dw):
            module.conv_dw.__class__ = WideDepthwise
        elif type(module) is Attention:
            module.__class__ = ShortAttention


class ChannelsLastSplitAttn(SplitAttn):
    """timm's split attention for radix 2, whose own forward leaves channels-last in each block."""

    def forward(self, x: Tensor) -> Tensor:
        x = self.act0(self.drop(self.bn0(self.conv(x))))
        count, channels, height, width = x.shape
        # (N, H·W, radix, C): a view of channels-last memory.
        splits = x.permute(0, 2, 3, 1).reshape(count, height * width, 2, channels // 2)
        pooled = splits.sum(1).sum(1)[:, :, None, None] / (height * width)
        attention = self.rsoftmax(self.fc2(self.act1(self.bn1(self.fc1(pooled)))))
        first, second = splits.unbind(2)
        weights = attention.to(x.dtype).reshape(count, 1, 2, channels // 2)
        mixed = torch.addcmul(first * weights[:, :, 0], second, weights[:, :, 1])
        return mixed.reshape(count, height, width, channels // 2).permute(0, 3, 1, 2)


def _is_plain_depthwise(conv: nn.Module) -> bool:
    return (
        type(conv) is nn.Conv2d
        and conv.groups == conv.in_channels == conv.out_channels
        and conv.stride == conv.dilation == (1, 1)
        and conv.bias is not None
    )


class WideDepthwise(nn.Conv2d):
    """ConvNeXt's 7x7 depthwise convolution, for whose weight gradient oneDNN has no fast kernel."""

    def forward(self, x: Tensor) -> Tensor:
        if not (self.training and x.is_cpu):
            return super().forward(x)
        y = self._conv_forward(x, self.weight.detach(), None)
        y = _WeightGradient.apply(y, x.detach(), self.weight, self.padding)
        assert self.bias is not None
        # Added separately, since oneDNN computes a bias's gradient only with the weight's.
        return y + self.bias.to(y.dtype)[:, None, None]


class _WeightGradient(torch.autograd.Function):
    """Passes y = x ∗ weight through, and gives the weight its gradient.

    That gradient is itself a depthwise convolution: of each image's channel of x with the same of
    y's gradient, summed over the images.
    """

    @staticmethod
    def forward(context: Any, y: Tensor, x: Tensor, weight: Tensor, padding: Any) -> Tensor:
        context.save_for_backward(x)
        context.padding, context.dtype = padding, weight.dtype
        return y

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, Tensor, None]:
        (x,) = context.saved_tensors
        planes = x.to(gradient.dtype).permute(2, 3, 0, 1).flatten(2)[None].permute(0, 3, 1, 2)
        kernels = gradient.flatten(0, 1)[:, None]
        per_image = F.conv2d(planes, kernels, padding=context.padding, groups=len(kernels))[0]
        total = per_image.unflatten(0, x.shape[:2]).sum(0, dtype=context.dtype)
        return gradient, None, total[:, None], None


class ShortAttention(Attention):
    """On a CPU in bf16, plain products train twice as fast as the fused kernel.

    They keep each head's matrix for the backward pass, so long sequences use the fused kernel.
    """

    def forward(self, x: Tensor, *masks: Any, **options: Any) -> Tensor:
        is_unfused = self.training and x.is_cpu and x.shape[1] <= _MAX_UNFUSED_TOKENS
        self.fused_attn = not is_unfused  # type: ignore[misc]
        return super().forward(x, *masks, **options)


class LinearByConvolution(nn.Linear):
    """In float32, torch dispatches Linear to MKL, which runs at 40% of oneDNN's speed on AMD."""

    def forward(self, x: Tensor) -> Tensor:
        if x.ndim < 3:
            return super().forward(x)
        rows = x.reshape(1, -1, 1, self.in_features).permute(0, 3, 1, 2)
        y = F.conv2d(rows, self.weight[:, :, None, None], self.bias, dilation=_ONE_TAP_DILATION)
        return y.permute(0, 2, 3, 1).reshape(*x.shape[:-1], self.out_features)


def prefer_onednn(network: nn.Module) -> None:
    for module in network.modules():
        if type(module) is nn.Linear:
            module.__class__ = LinearByConvolution
        elif isinstance(module, nn.Conv2d) and module.kernel_size == module.stride == (1, 1):
            module.dilation = _ONE_TAP_DILATION


def fold_batch_norms(network: nn.Module) -> None:
    """Merge each BatchNorm into the convolution before it. For a network in eval mode only.

    Limited to timm's ResNets and ResNeSts, whose layers are registered in the order in which they
    run. That doesn't hold for all related families, such as Res2Net.
    """
    for resnet in [module for module in network.modules() if isinstance(module, ResNet)]:
        if type(resnet.get_submodule("layer1.0")) not in _FOLDABLE_BLOCKS:
            continue
        leaves = [item for item in resnet.named_modules() if not list(item[1].children())]
        for (conv_name, conv), (norm_name, norm) in pairwise(leaves):
            if type(conv) is nn.Conv2d and type(norm) is nn.BatchNorm2d:
                resnet.set_submodule(conv_name, nn.utils.fuse_conv_bn_eval(conv, norm))
                resnet.set_submodule(norm_name, nn.Identity())
