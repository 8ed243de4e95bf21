"""All that is fitted on held-out logits: blend weights, calibration and thresholds."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from scipy.special import expit

from melaflow.model.calibration import compute_blend_shares, fit_blend, fit_logistic
from melaflow.model.description import OperatingPoint, SensitivityGuarantee
from melaflow.model.network import FINAL, Blend
from melaflow.model.predictions import build_predictions
from melaflow.model.threshold import choose_threshold
from melaflow.settings import BlendSettings

_OTHER_SENSITIVITIES = (0.7, 0.8, 0.85, 0.9, 0.95, 0.98)


@dataclass(frozen=True)
class Calibration:
    """The parameters of `Blend.calibration`, and each member's share of the final logit."""

    names: list[str]
    weight: np.ndarray
    bias: np.ndarray
    shares: dict[str, float]

    @classmethod
    def fit(cls, network: Blend, logits: np.ndarray, labels: np.ndarray, calibrate: bool) -> Self:
        blended = [network.names.index(names[-1]) for names in network.names_by_member]
        inputs = [[column] for column in range(logits.shape[1])] + [blended]
        weight = np.zeros((len(inputs), logits.shape[1]), np.float32)
        bias = np.zeros(len(inputs), np.float32)
        for row, columns in enumerate(inputs):
            slopes = np.full(len(columns), 1 / len(columns))
            if calibrate:
                slopes, bias[row] = fit_blend(logits[:, columns], labels)
            weight[row, columns] = slopes
        shares = compute_blend_shares(logits[:, blended], slopes) if calibrate else slopes
        by_name = {network.names[c]: float(s) for c, s in zip(blended, shares, strict=True)}
        return cls(network.names, weight, bias, by_name)

    @classmethod
    def read_from(cls, network: Blend, shares: dict[str, float]) -> Self:
        weight, bias = (each.detach().numpy().copy() for each in network.calibration.parameters())
        return cls(network.names, weight, bias, shares)

    def rescale(self, logits: np.ndarray, labels: np.ndarray) -> Self:
        """Platt scaling of each model, which keeps its ranking."""
        fits = [fit_logistic(column[:, None], labels) for column in self.compute_logits(logits).T]
        slopes = np.array([slope[0] for slope, _ in fits], np.float32)
        intercepts = np.array([intercept for _, intercept in fits], np.float32)
        bias = slopes * self.bias + intercepts
        return replace(self, weight=slopes[:, None] * self.weight, bias=bias)

    def write_to(self, network: Blend) -> None:
        state = {"weight": torch.from_numpy(self.weight), "bias": torch.from_numpy(self.bias)}
        network.calibration.load_state_dict(state)

    def compute_logits(self, logits: np.ndarray) -> np.ndarray:
        """(N, names) calibrated log odds."""
        return logits.astype(float) @ self.weight.T + self.bias

    def compute_probabilities(self, logits: np.ndarray) -> dict[str, np.ndarray]:
        """Rounded to float32, in which the network computes them."""
        columns = expit(self.compute_logits(logits)).astype(np.float32).astype(float).T
        return dict(zip(self.names, columns, strict=True))


@dataclass(frozen=True)
class DecisionRule:
    """From the members' logits to each model's probability and flag."""

    calibration: Calibration
    settings: BlendSettings
    thresholds: dict[str, float]
    guarantees: list[SensitivityGuarantee]
    operating_points: list[OperatingPoint]

    @classmethod
    def fit(
        cls,
        calibration: Calibration,
        logits: np.ndarray,
        table: pd.DataFrame,
        settings: BlendSettings,
    ) -> Self:
        """Choose the thresholds on the rows of `table`, whose members' `logits` are given."""
        if not settings.calibrate:
            return cls(calibration, settings, dict.fromkeys(calibration.names, 0.5), [], [])
        probabilities = calibration.compute_probabilities(logits)
        chosen = {name: choose_threshold(p, table, settings) for name, p in probabilities.items()}
        points = []
        for target in sorted({*_OTHER_SENSITIVITIES, settings.target_sensitivity}):
            other = settings.model_copy(update={"target_sensitivity": target})
            threshold, _ = choose_threshold(probabilities[FINAL], table, other)
            points.append(OperatingPoint(target_sensitivity=target, threshold=threshold))
        thresholds = {name: threshold for name, (threshold, _) in chosen.items()}
        return cls(calibration, settings, thresholds, chosen[FINAL][1], points)

    def predict_rows(self, logits: np.ndarray, table: pd.DataFrame) -> pd.DataFrame:
        return build_predictions(
            table, self.calibration.compute_probabilities(logits), self.thresholds
        )

    def get_description_fields(self) -> dict[str, Any]:
        """This rule's part of a ModelDescription."""
        return {
            "target_sensitivity": self.settings.target_sensitivity,
            "sensitivity_confidence": self.settings.sensitivity_confidence,
            "deciding_source": self.settings.deciding_source,
            "calibrated": self.settings.calibrate,
            "thresholds": self.thresholds,
            "promises": self.guarantees,
            "operating_points": self.operating_points,
            "blend_weights": self.calibration.shares,
        }
