"""The frames and vectors of a local video file, cached on disk by the hash of its content.

Frames and vectors are separate cache entries, because computing the vectors' cache key requires
importing torch, and decoding must start before that import.
"""

import hashlib
import logging
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import safetensors.numpy

from vidray import __version__
from vidray.frames.isolated_decoder import IsolatedDecoder
from vidray.models.encoders import DualEncoder
from vidray.models.registry import AnyConfig, import_model_class
from vidray.retrieval.frame_index import FaissIndex
from vidray.runtime.precision import get_requested_precision
from vidray.runtime.progress import show_progress
from vidray.schema import FrameSettings, JpegFrames, View
from vidray.storage.disk_cache import DiskCache
from vidray.store.vectors import ClipVectors

CLIP_ID = "video"
FRAMES_SCHEMA = pa.schema({"jpegs": pa.large_binary(), "seconds": pa.float64()})

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class CachedVideo:
    """A frame source over the cached frames of one view of one video file."""

    cache_key: str
    jpeg_frames: JpegFrames

    def frames(self, clip: str, view: View, positions: Sequence[int] | None = None) -> JpegFrames:
        return self.jpeg_frames.select_frames(positions)

    def frame_count(self, clip: str, view: View) -> int:
        return len(self.jpeg_frames.jpegs)

    def find_jpegs(self, seconds: Sequence[float]) -> list[bytes]:
        """Return the frames with the timestamps `seconds`."""
        frames = self.jpeg_frames
        return [frames.jpegs[i] for i in np.searchsorted(frames.seconds, seconds)]

    def load_index(self, encoder: DualEncoder) -> FaissIndex:
        """Return an index of `encoder`'s frame vectors, which are computed on a cache miss."""
        cache, frames = DiskCache(), self.jpeg_frames
        cache_key = f"{self.cache_key}-{encoder.encoder_id.checksum}-{get_requested_precision()}"
        if cache_entry := cache.read_entry(cache_key):
            vectors = safetensors.numpy.load(cache_entry)["vectors"]
        else:
            with show_progress("Embedding", len(frames.jpegs)) as progress_callback:
                vectors = encoder.embed_images(frames.jpegs, progress_callback)
            cache.write_entry(cache_key, safetensors.numpy.save({"vectors": vectors}))
        return FaissIndex([ClipVectors(CLIP_ID, np.array(frames.seconds), vectors)])


def load_cached_video(
    path: Path, settings: FrameSettings, config: AnyConfig, preload_model: Callable[[], object]
) -> CachedVideo:
    """Read `config.view` of `path` from the cache, or decode it while `preload_model` runs."""
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256")
    digest.update(f"{__version__} {settings} {config.view}".encode())
    cache, cache_key = DiskCache(), f"video-{digest.hexdigest()}"
    if cache_entry := cache.read_entry(cache_key):
        logger.info("Using the cached frames of %s", path)
        record_batch = pa.ipc.read_record_batch(cache_entry, FRAMES_SCHEMA)
        return CachedVideo(cache_key, JpegFrames(**record_batch.to_pydict()))
    frames = _decode_video(path, settings, config, preload_model)
    logger.info("Decoded %d frames of %s", len(frames.jpegs), path)
    cache.write_entry(
        cache_key, pa.record_batch(vars(frames), FRAMES_SCHEMA).serialize().to_pybytes()
    )
    return CachedVideo(cache_key, frames)


def _decode_video(
    path: Path, settings: FrameSettings, config: AnyConfig, preload_model: Callable[[], object]
) -> JpegFrames:
    """Decode `path` in a subprocess while `preload_model` runs, since each uses one core."""
    started_event, reported_count = threading.Event(), 0
    with (
        show_progress("Decoding", None) as progress_callback,
        closing(IsolatedDecoder()) as decoder,
        ThreadPoolExecutor(1) as executor,
    ):

        def report_progress(decoded_count: int, total_count: int) -> None:
            nonlocal reported_count
            started_event.set()
            progress_callback(decoded_count - reported_count, total=total_count)
            reported_count = decoded_count

        decode_clip = partial(decoder.decode_clip, on_progress=report_progress, views=[config.view])
        future = executor.submit(decode_clip, str(path), settings)
        future.add_done_callback(lambda _: started_event.set())
        try:
            # `import_model_class` overlaps the subprocess's startup. `preload_model` waits for the
            # first frame, so that an undecodable file is rejected before any model is downloaded.
            import_model_class(config)
            started_event.wait()
            if not future.done():
                preload_model()
            return future.result().get_view(config.view)
        finally:
            decoder.cancel_event.set()
