"""Caching a vision tower's features, so that it runs once per frame for any number of prompts."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import chain

import safetensors.torch
from torch import Tensor, nn

from vidray import __version__
from vidray.models.generators.base import CacheStatistics
from vidray.models.generators.feature_keys import build_feature_key
from vidray.models.weights import compute_weights_checksum
from vidray.runtime.devices import get_image_batch_size
from vidray.runtime.gpu_memory import map_batches_with_halving
from vidray.storage.checksums import compute_json_checksum
from vidray.storage.disk_cache import DiskCache


@dataclass
class FeatureCache:
    """Computes frame features, and caches them on disk if the vision tower is frozen on a CPU."""

    encode_images: Callable[[Sequence[bytes]], Sequence[Tensor]]
    get_modules: Callable[[], Sequence[nn.Module]]
    get_settings: Callable[[], object]
    """Returns JSON-like settings, which cache keys include with the weights of `get_modules()`."""
    disk_cache: DiskCache | None = field(default_factory=DiskCache)
    statistics: CacheStatistics = field(default_factory=CacheStatistics)
    _tower_checksum: str = ""

    def get_features(self, jpeg_groups: Sequence[Sequence[bytes]]) -> list[list[Tensor]]:
        """Return the features [image tokens, width] of each JPEG, grouped like `jpeg_groups`."""
        vision_tower = nn.ModuleList(self.get_modules())
        device = next(vision_tower.parameters()).device
        is_frozen = not any(weight.requires_grad for weight in vision_tower.parameters())
        if is_frozen:
            vision_tower.eval()
        # On a GPU, computing features is about as fast as reading them from disk.
        is_cacheable = is_frozen and device.type == "cpu"
        # ZeRO-3 leaves partitioned weights empty, so `_tower_checksum` would collide across towers.
        is_cacheable = is_cacheable and all(weight.numel() for weight in vision_tower.parameters())
        is_cacheable = is_cacheable and self.disk_cache is not None and self.disk_cache.is_enabled
        cache = self.disk_cache if is_cacheable else None

        features_by_jpeg: dict[bytes, Tensor] = {}
        uncached_jpegs = []
        for jpeg in dict.fromkeys(chain.from_iterable(jpeg_groups)):
            if cache and (
                serialized_features := cache.read_entry(self._build_cache_key(vision_tower, jpeg))
            ):
                features_by_jpeg[jpeg] = safetensors.torch.load(serialized_features)["features"]
            else:
                uncached_jpegs.append(jpeg)
        hit_count = self.statistics.hit_count + len(features_by_jpeg)
        miss_count = self.statistics.miss_count + len(uncached_jpegs)
        self.statistics = CacheStatistics(hit_count, miss_count)
        batch_size = get_image_batch_size(device)
        feature_batches = map_batches_with_halving(self.encode_images, uncached_jpegs, batch_size)
        for jpeg, features in zip(
            uncached_jpegs, chain.from_iterable(feature_batches), strict=True
        ):
            features_by_jpeg[jpeg] = features
            if cache:
                serialized_features = safetensors.torch.save({"features": features.contiguous()})
                cache.write_entry(self._build_cache_key(vision_tower, jpeg), serialized_features)
        return [[features_by_jpeg[jpeg] for jpeg in jpegs] for jpegs in jpeg_groups]

    def _build_cache_key(self, vision_tower: nn.Module, jpeg: bytes) -> str:
        if not self._tower_checksum:
            weights_checksum = compute_weights_checksum(
                [*vision_tower.named_parameters(), *vision_tower.named_buffers()]
            )
            settings = self.get_settings()
            self._tower_checksum = compute_json_checksum([__version__, weights_checksum, settings])
        return build_feature_key(self._tower_checksum, jpeg)
