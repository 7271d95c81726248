"""A pretraining objective: regress the features of the masked regions, as LXMERT does."""

from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from finetune import extending as vil


@dataclass
class Settings:
    beta: float = 1.0
    """Where the smooth L1 loss turns from square to linear."""


class FeatureRegression(vil.Objective):
    settings_type = Settings

    def __init__(self, settings, model, extractor):
        super().__init__(settings, model, extractor)
        self.decoder = nn.Linear(model.visual_width, extractor.feature_width)

    @staticmethod
    def targets(settings, pairs):
        features = np.concatenate([image.features for image in pairs.images])[pairs.region_targets]
        return torch.from_numpy(features), len(features)

    def forward(self, encoding, targets):
        guesses = self.decoder(encoding.region_targets).float()
        errors = F.smooth_l1_loss(guesses, targets.float(), reduction="none", beta=self.settings.beta)
        return vil.Term(errors.mean(1).sum())
