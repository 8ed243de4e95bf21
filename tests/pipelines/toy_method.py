"""A third method in one module: logistic regression on the mean colour."""

import torch
from torch import nn

from melaflow.dataset.partition import Partition
from melaflow.settings import SeedSettings
from melaflow.specs import MethodSpec, ResourceRequirements, StepSpec
from melaflow.training.member import Member, MemberOutput


class ToySettings(SeedSettings):
    toy_iterations: int = 5
    """Gradient descent steps of the toy method."""


class ToyMember(Member):
    method = "toy"

    def __init__(self, iterations):
        super().__init__()
        self.config = {"iterations": iterations}
        self.linear = nn.Linear(3, 1)

    def compute_output(self, pixels):
        return MemberOutput({"toy": self.linear(pixels.float().mean((1, 2)) / 255)[:, 0]})


def train_toy(train, settings, output_directory):
    data = Partition.open(train)
    pixels, labels = torch.tensor(data.pixels), torch.tensor(data.table["label"].tolist())
    torch.manual_seed(settings.seed)
    member = ToyMember(settings.toy_iterations)
    optimizer = torch.optim.SGD(member.parameters(), lr=1)
    for _ in range(settings.toy_iterations):
        optimizer.zero_grad()
        nn.functional.binary_cross_entropy(member(pixels), labels.float()).backward()
        optimizer.step()
    member.save(output_directory, {})


SPEC = MethodSpec(
    name="toy",
    member=f"{__name__}:ToyMember",
    steps=(
        StepSpec(
            name="toy",
            title="Train the toy method",
            function=f"{__name__}:train_toy",
            inputs=("train",),
            settings=ToySettings,
            resources=ResourceRequirements(1, 3, 7),
            uses_gpu=False,
        ),
    ),
)
