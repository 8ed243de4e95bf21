"""The whole model as one module: members, calibration and the blend."""

from collections import Counter
from collections.abc import Collection, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from melaflow.model import out_of_distribution as ood
from melaflow.model.drift_reference import DriftReference
from melaflow.training.member import Member, MemberOutput

FINAL = "final"


class MemberOutputs(NamedTuple):
    """The members' outputs for a batch, before anything fitted on validation is applied."""

    logits: Tensor
    """(N, models): one column for each name but the final one."""
    mask_logits: Tensor | None


class Blend(nn.Module):
    """Takes (N, S, S, 3) uint8 pixels to (N,) calibrated probabilities of melanoma."""

    def __init__(self, members: Sequence[Member]) -> None:
        super().__init__()
        self.members = nn.ModuleList(members)
        self.member_list = list(members)
        self.area = max(member.area for member in members)
        # Several members of one method are distinguished by their `variant`.
        counts = Counter(member.method for member in members)
        self.names_by_member = [
            [name if counts[m.method] == 1 else f"{name}/{m.variant}" for name in m.names]
            for m in members
        ]
        self.names = [*(name for names in self.names_by_member for name in names), FINAL]
        # A row for each name: its own scaled logit, or for FINAL the blend of the members.
        self.calibration = nn.Linear(len(self.names) - 1, len(self.names))
        with torch.no_grad():
            blank = next(members[0].parameters()).new_zeros(1, 32, 32, 3).byte()
            feature_count = members[0].eval().extract_early_features(blank).shape[1]
        # These two names, like `calibration`, are state_dict keys of stored models.
        self.feature_cloud = ood.MahalanobisDetector(feature_count)
        self.looks_cloud = ood.MahalanobisDetector(ood.compute_color_statistics(blank).shape[1])
        self.drift_reference = DriftReference()

    def list_unweighted_members(self) -> list[Member]:
        """The members on which the final probability doesn't depend."""
        weights = dict(zip(self.names[:-1], self.calibration.weight[-1].tolist(), strict=True))
        pairs = zip(self.member_list, self.names_by_member, strict=True)
        return [member for member, names in pairs if not any(weights[name] for name in names)]

    def run_members(self, pixels: Tensor, skipped: Collection[Member] = ()) -> MemberOutputs:
        """The members in `skipped` don't run, and get logits of 0."""
        outputs = [
            MemberOutput(dict.fromkeys(member.names, torch.zeros_like(pixels[:, 0, 0, 0].float())))
            if member in skipped
            else member.compute_output(pixels)
            for member in self.member_list
        ]
        return MemberOutputs(
            torch.stack([logit for output in outputs for logit in output.logits.values()], 1),
            next((each.mask_logits for each in outputs if each.mask_logits is not None), None),
        )

    def compute_probabilities(self, logits: Tensor) -> Tensor:
        """(N, names)"""
        # By column, or the last bit of one model's probability would depend on how many there are:
        # torch's vectorised sigmoid rounds a tensor's last few values in another way.
        return torch.stack([column.sigmoid() for column in self.calibration(logits).unbind(1)], 1)

    def extract_statistics(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        """The arguments of `detect_out_of_distribution`."""
        features = self.member_list[0].extract_early_features(pixels)
        return features, ood.compute_color_statistics(pixels)

    def detect_out_of_distribution(self, features: Tensor, color_statistics: Tensor) -> Tensor:
        return (self.feature_cloud(features) > 1) | (self.looks_cloud(color_statistics) > 1)

    def forward(self, pixels: Tensor) -> Tensor:
        return self.compute_probabilities(self.run_members(pixels).logits)[:, -1]
