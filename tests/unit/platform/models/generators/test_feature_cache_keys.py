"""The feature cache's dependence on the vision tower's weights."""

import torch
from torch import nn

from vidray.models.generators.feature_cache import FeatureCache


def get_cached_value(vision_tower, feature_value):
    """Return the feature of a fixed frame, which is `feature_value` on a cache miss."""
    cache = FeatureCache(
        lambda jpegs: [torch.tensor([feature_value])], lambda: [vision_tower], dict
    )
    return cache.get_features([[b"jpeg"]])[0][0].item()


def test_feature_key_covers_every_weight():
    vision_tower = nn.Linear(256, 256).requires_grad_(False)
    assert (get_cached_value(vision_tower, 1), get_cached_value(vision_tower, 2)) == (1, 1)
    vision_tower.weight[0, 1] += 1e-6
    assert get_cached_value(vision_tower, 3) == 3


def test_feature_cache_is_disabled_for_partitioned_weights():
    vision_tower = nn.Linear(2, 2).requires_grad_(False)
    vision_tower.weight.data = torch.empty(0)
    assert (get_cached_value(vision_tower, 1), get_cached_value(vision_tower, 2)) == (1, 2)
