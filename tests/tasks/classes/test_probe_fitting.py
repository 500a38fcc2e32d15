"""Fitting the ridge probe to synthetic features."""

import numpy as np
import pytest
import torch

from hilum.inference.model_config import BackboneConfig
from hilum.tasks.classes import probe_fitting
from hilum.tasks.classes.networks.frozen_encoder import FrozenFeatureEncoder, RidgeProbe

TRAIN_COUNT = 300
TEST_COUNT = 100


@pytest.mark.parametrize("max_shard_rows", [TRAIN_COUNT, TRAIN_COUNT // 3])
def test_probe_recovers_a_linear_target_whole_or_in_shards(monkeypatch, max_shard_rows):
    monkeypatch.setattr(probe_fitting, "_MAX_SHARD_ROWS", max_shard_rows)
    torch.manual_seed(0)
    encoder = FrozenFeatureEncoder(BackboneConfig(name="test_resnet"), 64, None)
    signal = torch.randn(TRAIN_COUNT + TEST_COUNT, 1)
    features = torch.randn(len(signal), encoder.feature_count)
    intensity = encoder.split_features(features).intensity
    intensity += signal * torch.randn(intensity.shape[1])
    targets = 5 + signal.double().numpy()

    probe = RidgeProbe(encoder.feature_count, 1)
    indices = np.arange(TRAIN_COUNT)
    held_out_predictions = probe_fitting.fit_ridge_probe(
        probe, encoder, features, indices=indices, targets=targets[indices], patient_groups=indices // 2, penalty=1
    )
    assert np.abs(held_out_predictions - targets[:TRAIN_COUNT]).mean() < 0.25
    assert np.abs(probe(features[TRAIN_COUNT:]).numpy() - targets[TRAIN_COUNT:]).mean() < 0.25
