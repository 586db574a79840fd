"""The indexer worker, which decodes an upload in a subprocess, embeds it and updates the index."""

import logging
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa

from vidray.errors import DecodeError
from vidray.frames.isolated_decoder import IsolatedDecoder
from vidray.models.encoders import DualEncoder, load_encoder
from vidray.storage.atomic_writes import write_file_atomically
from vidray_serving.errors import CorruptUploadError
from vidray_serving.library import IndexingOutcome, Upload
from vidray_serving.library.frames_file import serialize_frames
from vidray_serving.releases.release import LiveIndexOpener, Release, ServedModel
from vidray_serving.workers.base import ModelWorker, release_freed_memory, set_torch_threads

if TYPE_CHECKING:
    from vidray.frames.decode import DecodedClip

POLL_INTERVAL_SECONDS = 0.25
"""The interval between progress writes, and between checks for an upload's deletion."""

logger = logging.getLogger(__name__)


class IndexerWorker(ModelWorker[DualEncoder]):
    """Indexes uploads with the image tower. Thread-safe, so videos are indexed concurrently."""

    def __init__(self, open_index: LiveIndexOpener, core_count: int = 1) -> None:
        super().__init__()
        self._open_index = open_index
        self._core_count = core_count
        self._idle_decoders: list[IsolatedDecoder] = []
        self._embedding_thread_ids: set[int] = set()

    def index_upload(self, release: Release, upload: Upload) -> None:
        """Write the frames file and outcome of `upload`. Idempotent, also across processes."""
        try:
            with upload.lock_for_indexing(release.library_key) as should_index:
                if should_index:
                    outcome = self._build_frames_file(release, upload)
                    upload.write_outcome(release.library_key, outcome)
                    logger.info("Indexed upload %s: %s", upload.id, outcome)
        except CorruptUploadError as error:
            # No outcome is written, so that the video is indexed once its file is restored.
            logger.warning("%s", error)
        except (FileNotFoundError, InterruptedError):
            if upload.exists():
                raise
        finally:
            release_freed_memory()

    def close(self) -> None:
        for decoder in self._idle_decoders:
            decoder.close()

    def _build_frames_file(self, release: Release, upload: Upload) -> IndexingOutcome:
        # Load the model first, so that a loading failure does not discard decoded frames.
        self.load_model(release.model)
        if upload.is_persistent:
            upload.source_file.verify_content()
        source_path = str(upload.source_file.path)
        try:
            with self._acquire_decoder(upload) as decoder:
                decoded_clip = decoder.decode_clip(source_path, release.frame_settings)
        except DecodeError as error:
            return IndexingOutcome(reason=str(error).replace(source_path, "the upload"))
        vectors = self._embed_frames(release, upload, decoded_clip)
        frames_path = upload.get_frames_path(release.library_key)
        write_file_atomically(frames_path, serialize_frames(decoded_clip, vectors))
        if upload.is_persistent:
            self._open_index(release).sync_clip(upload.id)
        return IndexingOutcome(duration=decoded_clip.duration, frames=len(vectors))

    @contextmanager
    def _acquire_decoder(self, upload: Upload) -> Iterator[IsolatedDecoder]:
        """Yield a pooled decoder whose subprocess is killed if `upload` is deleted."""
        try:
            decoder = self._idle_decoders.pop()
        except IndexError:
            decoder = IsolatedDecoder()
        stop_event = threading.Event()

        def cancel_decoder_on_deletion() -> None:
            while not stop_event.wait(POLL_INTERVAL_SECONDS):
                if not upload.exists():
                    decoder.cancel_event.set()

        monitor_thread = threading.Thread(target=cancel_decoder_on_deletion)
        monitor_thread.start()
        try:
            yield decoder
        finally:
            stop_event.set()
            monitor_thread.join()
            decoder.cancel_event.clear()
            self._idle_decoders.append(decoder)

    def _embed_frames(
        self, release: Release, upload: Upload, decoded_clip: "DecodedClip"
    ) -> np.ndarray:
        jpegs = (
            pa.array(decoded_clip.jpegs, pa.large_binary())
            .take(decoded_clip.views["fps"])
            .to_pylist()
        )
        embedded_count, last_report_time = 0, 0.0

        def report_progress(frame_count: int) -> None:
            nonlocal embedded_count, last_report_time
            embedded_count += frame_count
            # Divide `_core_count` among concurrent uploads to avoid thread oversubscription.
            set_torch_threads(max(1, self._core_count // len(self._embedding_thread_ids)))
            if time.monotonic() - last_report_time > POLL_INTERVAL_SECONDS:
                last_report_time = time.monotonic()
                # If `upload` is deleted, this raises `FileNotFoundError` and stops `embed_images`.
                upload.write_progress(release.library_key, embedded_count / len(jpegs))

        self._embedding_thread_ids.add(threading.get_ident())
        try:
            report_progress(0)
            return self.get_model(release.model).embed_images(jpegs, report_progress)
        finally:
            self._embedding_thread_ids.remove(threading.get_ident())

    def _create_model(self, served_model: ServedModel, is_captioner: bool) -> DualEncoder:
        encoder = load_encoder(served_model.encoder_name)
        encoder.preload_image_tower()
        return encoder
