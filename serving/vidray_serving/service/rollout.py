"""Polling the model and the store, and switching to a new release once it is ready."""

import asyncio
import logging
import math
from dataclasses import replace

from vidray.errors import VidrayError
from vidray.schema import EncoderId
from vidray.storage.locations import redact_credentials
from vidray.store import Store
from vidray_serving.library import Library
from vidray_serving.releases.last_good import LastGoodRelease, LastGoodStore
from vidray_serving.releases.release import Release, ServedModel, StoreSnapshot
from vidray_serving.service.backend import Backend
from vidray_serving.service.indexing_scheduler import IndexingScheduler
from vidray_serving.settings import ServeSettings

POLL_INTERVAL_SECONDS = 0.5

logger = logging.getLogger(__name__)


class Rollout:
    """Holds the served `release`. `error_message` is the error of the last failed rollout."""

    release: Release

    def __init__(self, settings: ServeSettings, backend: Backend, scheduler: IndexingScheduler):
        self._settings = settings
        self._backend = backend
        self._scheduler = scheduler
        self._library = Library.from_settings(settings)
        self._last_good_store = LastGoodStore(settings, backend.key_value_store)
        self._next_model: ServedModel | None = None
        self._next_key: str | None = None
        self.error_message: str | None = None

    @property
    def models(self) -> list[ServedModel]:
        """The served model, and the one that is being rolled out."""
        return list(filter(None, (self.release.model, self._next_model)))

    @property
    def active_keys(self) -> set[str]:
        return set(filter(None, (self.release.library_key, self._next_key)))

    async def load_initial_release(self) -> None:
        """Serve the release that `settings` specifies or, if it is not ready, the last good one."""
        last_good_release = await asyncio.to_thread(self._last_good_store.load_release)
        try:
            model = await self._resolve_model(
                last_good_release.model if last_good_release else None
            )
            release = await self._prepare_release(model)
        except Exception as error:
            logger.exception("Failed to load the configured release")
            if not (fallback_release := await self._restore_release(last_good_release)):
                raise
            release, self.error_message = fallback_release, redact_credentials(str(error))
        else:
            library_key = release.library_key
            pending_uploads = await asyncio.to_thread(
                self._library.list_pending_uploads, library_key
            )
            if (
                pending_uploads
                and last_good_release
                and last_good_release.library_key != library_key
            ):
                # Serve the last good release until `refresh_release` has reindexed the uploads.
                release = await self._restore_release(last_good_release) or release
        await self._activate_release(release)

    async def refresh_release(self) -> None:
        """Roll out any change. On failure, keep the current release and set `error_message`."""
        try:
            # Save on every refresh, because `key_value_store` is empty after its actor dies.
            await asyncio.to_thread(self._last_good_store.save_to_cluster, self.release)
            await self._roll_out_changes()
            self.error_message = None
        except Exception as error:
            logger.exception("Failed to roll out the new release; keeping the current one")
            self.error_message = redact_credentials(str(error))

    async def _resolve_model(self, previous_model: ServedModel | None) -> ServedModel:
        return await asyncio.to_thread(ServedModel.from_settings, self._settings, previous_model)

    async def _prepare_release(
        self, model: ServedModel, store_snapshot: StoreSnapshot | None = None
    ) -> Release:
        encoder_id = await self._backend.retriever.call_replica("load_model", model)
        await self._backend.generator.call_replica("load_model", model)
        release = await asyncio.to_thread(self._build_release, model, encoder_id, store_snapshot)
        await asyncio.to_thread(self._sync_index, release)
        return release

    async def _restore_release(self, last_good_release: LastGoodRelease | None) -> Release | None:
        """Prepare `last_good_release` with the current store, or else with its `store_snapshot`."""
        if last_good_release is None:
            return None
        for store_snapshot in dict.fromkeys([None, last_good_release.store_snapshot]):
            try:
                return await self._prepare_release(last_good_release.model, store_snapshot)
            except Exception:
                logger.exception("Failed to restore the last good release")
        return None

    async def _roll_out_changes(self) -> None:
        self._next_model = model = await self._resolve_model(self.release.model)
        encoder_id = self.release.encoder_id
        if model != self.release.model:
            encoder_id, *_ = await self._backend.retriever.call_all_replicas("load_model", model)
            await self._backend.generator.call_all_replicas("load_model", model)
        release = await asyncio.to_thread(self._build_release, model, encoder_id)
        self._next_key = release.library_key
        if release == self.release:
            # The model's content is unchanged, but its files may have been rewritten or moved.
            if model.snapshots != self.release.model.snapshots:
                await self._activate_release(release)
            return
        await asyncio.to_thread(self._sync_index, release)
        if self._backend.indexer and release.library_key != self.release.library_key:
            # Index the uploads before switching, so that every ready video stays ready.
            await self._backend.indexer.call_all_replicas("load_model", model)
            while await self._scheduler.index_backlog(release):
                await asyncio.sleep(POLL_INTERVAL_SECONDS)
            await asyncio.to_thread(self._check_no_new_failures, release.library_key)
        await self._activate_release(release)
        await asyncio.to_thread(self._sync_index, release)

    async def _activate_release(self, release: Release) -> None:
        await asyncio.to_thread(self._last_good_store.save_release, release)
        self.release = release
        logger.info("Serving %s, version %s", release.model.name, release.model.version)

    def _check_no_new_failures(self, library_key: str) -> None:
        failure_messages = []
        for upload in self._library.list_uploads():
            old_outcome, new_outcome = map(
                upload.get_outcome, (self.release.library_key, library_key)
            )
            if old_outcome and new_outcome and new_outcome.reason and not old_outcome.reason:
                failure_messages.append(f"{upload.id}: {new_outcome.reason}")
                upload.delete_outcome(library_key)
        if failure_messages:
            raise VidrayError(
                f"{len(failure_messages)} ready videos fail with the new model, "
                f"such as {failure_messages[0]}"
            )

    def _build_release(
        self, model: ServedModel, encoder_id: EncoderId, store_snapshot: StoreSnapshot | None = None
    ) -> Release:
        settings = self._settings
        if settings.store and not store_snapshot:
            store_snapshot = StoreSnapshot.from_store(Store.open(settings.store))
        release = Release(model, encoder_id, self._library, store_snapshot, settings.shards)
        legacy_release = replace(release, uses_legacy_key=True)
        if self._library.claim_legacy_key(legacy_release.library_key, encoder_id.checksum):
            release = legacy_release
        frame_count = self._library.count_frames(release.library_key)
        if store := release.store:
            frame_count += store.count_total_frames("fps")
        shard_count = math.ceil(frame_count / settings.frames_per_shard)
        return replace(release, shard_count=max(settings.shards, shard_count))

    def _sync_index(self, release: Release) -> None:
        if stored_vectors := release.stored_vectors:
            release.model.validate_store(stored_vectors.store)
            stored_vectors.check_completeness()
        self._backend.open_index(release).sync_all_clips()
