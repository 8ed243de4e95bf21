import pytest
import torch

from melaflow.covd.member import CovdMember
from melaflow.covd.settings import CovdSettings


@pytest.mark.parametrize("views", [1, 2, 4, 8])
def test_every_corner_affects_a_member_smaller_than_the_image(views):
    torch.manual_seed(0)
    member = CovdMember("test_vit", classes=2, size=32, views=views, zooms=[1, 0.7]).eval()
    member.classifier.head.weight.data.normal_()
    pixels = torch.full((5, 56, 56, 3), 200, dtype=torch.uint8)
    ends = (slice(0, 4), slice(-4, None))
    for image, corner in zip(pixels[1:], [(y, x) for y in ends for x in ends], strict=True):
        image[corner] = 0
    logits = member.compute_output(pixels).logits["covd"]
    assert (logits[1:] - logits[0]).abs().min() > 1e-4
    assert member.compute_heat_maps(pixels).shape == (5, 1, 56, 56)


def test_a_stored_member_keeps_its_own_zooms(tmp_path):
    torch.manual_seed(0)
    member = CovdMember("test_vit", classes=2, size=32, views=2, zooms=[0.9, 0.5]).eval()
    member.save(tmp_path, {})
    loaded, pixels = CovdMember.load(tmp_path)[0], torch.randint(256, (2, 48, 48, 3)).byte()
    assert torch.equal(loaded(pixels), member(pixels))
    loaded.config["zooms"] = [1.0]
    assert not torch.equal(loaded(pixels), member(pixels))


@pytest.mark.parametrize(("image_size", "expected"), [(64, 64), (224, 128), (640, 256)])
def test_the_backbone_input_size_neither_upsamples_nor_aliases(image_size, expected):
    assert CovdSettings(covd_max_size=128).get_covd_size(image_size) == expected
