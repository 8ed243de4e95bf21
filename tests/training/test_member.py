"""A member that implements only the required part of the contract."""

import torch
from torch import nn

from melaflow.training.member import Member, MemberOutput, read_description


class MeanColorMember(Member):
    method = "mean_colour"

    def __init__(self, scale):
        super().__init__(scale=scale)
        self.head = nn.Linear(3, 1)

    def compute_output(self, pixels):
        colors = pixels.float().mean((1, 2)) * self.config["scale"]
        return MemberOutput({self.method: self.head(colors)[:, 0]})


PIXELS = torch.arange(2 * 8 * 8 * 3).reshape(2, 8, 8, 3).byte()


def test_a_member_is_rebuilt_from_its_config_and_weights(tmp_path):
    member = MeanColorMember(0.01)
    member.save(tmp_path)
    expected = {"method": "mean_colour", "config": {"scale": 0.01}, "history": {}}
    assert read_description(tmp_path) == expected
    assert torch.equal(MeanColorMember.load(tmp_path)[0](PIXELS), member(PIXELS))


def test_the_optional_parts_have_defaults():
    member = MeanColorMember(0.01)
    assert member.names == ("mean_colour",)
    assert member.extract_early_features(PIXELS).shape == (2, 3)
    assert torch.equal(member.compute_heat_maps(PIXELS), torch.zeros(2, 1, 8, 8))
    assert member.compute_gabor_responses(PIXELS) is None
