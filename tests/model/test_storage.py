"""Loading skips the random initialisation of the weights."""

import pytest
import torch

from melaflow.model.storage import _ZeroInitialization
from melaflow.training.backbones import create_backbone


@pytest.mark.parametrize("name", ["test_resnet", "test_vit", "test_convnext", "test_efficientnet"])
def test_a_backbone_built_without_random_weights_gives_the_same_output_once_loaded(name):
    original = create_backbone(name, 32).eval()
    with _ZeroInitialization():
        loaded = create_backbone(name, 32).eval()
    loaded.load_state_dict(original.state_dict())
    images = torch.rand(2, 3, 32, 32)
    assert torch.equal(loaded(images), original(images))


def test_no_random_number_is_drawn_for_a_resnet_convolution():
    state = torch.get_rng_state()
    with _ZeroInitialization():
        torch.nn.init.kaiming_normal_(torch.nn.Conv2d(3, 8, 3, bias=False).weight)
    assert torch.equal(torch.get_rng_state(), state)
