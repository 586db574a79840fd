"""A release: one version of the model, the store and the index."""

import hashlib
import pickle
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path

from vidray import __version__
from vidray.errors import ModelError
from vidray.models.export import ModelSpec, read_spec
from vidray.models.generators import BLIP_VQA
from vidray.models.registry import AnyConfig
from vidray.retrieval.live_index import LiveFrameIndex
from vidray.schema import EncoderId, FrameSettings
from vidray.store import Store
from vidray.store.tables import compute_key
from vidray.store.vectors import StoredVectors
from vidray_pipelines.tracking import ModelCopies, resolve_model
from vidray_serving.library import Library
from vidray_serving.settings import ServeSettings
from vidray_serving.snapshots import ModelSnapshot, create_snapshot


@dataclass(frozen=True)
class ServedModel:
    """The model to which the `model` setting resolved at one point in time."""

    name: str
    version: str
    question_config: AnyConfig = field(compare=False)
    caption_config: AnyConfig = field(compare=False)
    encoder_name: str
    frame_settings: FrameSettings | None
    source: str | None = field(compare=False)
    """The target of the MLflow alias or the symbolic link."""
    downloads: ModelCopies = field(compare=False)
    """The MLflow downloads, which may exist only on another node until `fetch_files` runs."""
    snapshots: tuple[ModelSnapshot, ...] = field(compare=False)
    """The copies of local directories, to which `question_config`, `caption_config` and
    `encoder_name` refer."""

    @classmethod
    def from_settings(
        cls, settings: ServeSettings, previous_model: "ServedModel | None" = None
    ) -> "ServedModel":
        """Resolve `settings` now. `previous_model` is the version that the result would replace."""
        previous_snapshots = previous_model.snapshots if previous_model else ()
        snapshots_by_source = {snapshot.source: snapshot for snapshot in previous_snapshots}
        model_source = resolve_model(settings.model)
        return cls.from_source(
            model_source,
            settings,
            lambda path: create_snapshot(path, snapshots_by_source.get(path)),
        )

    @classmethod
    def from_source(
        cls,
        source: str | None,
        settings: ServeSettings,
        get_snapshot: Callable[[Path], ModelSnapshot],
        snapshot_sources: Collection[Path] = (),
    ) -> "ServedModel":
        """Read the model at `source`. Paths in `snapshot_sources` need not exist any more."""
        snapshots: list[ModelSnapshot] = []

        def redirect_to_snapshot(model_name: str) -> str:
            directory = Path(model_name).expanduser().resolve()
            if directory not in snapshot_sources and not directory.is_dir():
                return model_name
            # An MLflow download needs no snapshot: it is immutable, and any node can fetch it.
            if ModelCopies.from_settings(directory).contains_path(directory):
                return str(directory)
            snapshots.append(get_snapshot(directory))
            return str(snapshots[-1].directory)

        model_location = source and redirect_to_snapshot(source)
        source = str(snapshots[0].source) if snapshots else model_location
        try:
            model_spec = read_spec(model_location)
        except ModelError as error:
            raise ModelError(_restore_source_paths(str(error), snapshots)) from error
        config = caption_config = model_spec.config
        if config.retriever is None:
            model_name = settings.default_retriever if settings.retriever else config.search_encoder
            encoder_name = redirect_to_snapshot(model_name)
        elif not model_spec.frame_settings:
            encoder_name = redirect_to_snapshot(settings.default_retriever)
            config = config.with_overrides(retriever=encoder_name)
            caption_spec = read_spec(model_location, is_caption=True)
            caption_config = caption_spec.config.with_overrides(retriever=encoder_name)
        elif settings.retriever:
            raise ModelError(
                f"{settings.model} has its own retriever, so retriever={settings.retriever} "
                "would not be used. Omit --retriever."
            )
        else:
            encoder_name = config.retriever
        downloads = ModelCopies.from_settings(model_location, encoder_name, config)
        # Snapshots and downloads are named by content, so `version_input` omits only their root.
        version_input = downloads.strip_download_root(f"{config.model_dump_json()} {encoder_name}")
        for snapshot in snapshots:
            version_input = version_input.replace(str(snapshot.root), "")
        model_name = settings.model or BLIP_VQA
        directory = Path(model_name).expanduser().absolute()
        model_name = (
            directory.name if directory.is_dir() or Path(model_name).is_absolute() else model_name
        )
        return cls(
            name=model_name,
            version=compute_digest(version_input),
            question_config=config,
            caption_config=caption_config,
            encoder_name=encoder_name,
            frame_settings=model_spec.frame_settings,
            source=source,
            downloads=downloads,
            snapshots=tuple(snapshots),
        )

    def fetch_files(self) -> None:
        """Download or copy the model's files that this node lacks."""
        self.downloads.download_missing_copies()
        for snapshot in self.snapshots:
            snapshot.fetch_files()

    def restore_source_paths(self, text: str) -> str:
        """Return `text` with each snapshot's directory replaced by its source directory."""
        return _restore_source_paths(text, self.snapshots)

    def validate_store(self, store: Store) -> None:
        """Raise `StoreError` if `store` was not ingested with the model's `frame_settings`."""
        ModelSpec(self.question_config, self.frame_settings).check_store(store, self.name)


@dataclass(frozen=True)
class StoreSnapshot:
    """A pickled `Store`. Each process unpickles it once, so the store's files stay open."""

    fingerprint: str
    pickled_store: bytes = field(compare=False, repr=False)

    @classmethod
    def from_store(cls, store: Store) -> "StoreSnapshot":
        return cls(compute_digest(store.location, store.fingerprint), pickle.dumps(store))


@dataclass(frozen=True)
class Release:
    """A model, store and index version. Each job includes it, so all stages use the same one."""

    model: ServedModel
    encoder_id: EncoderId
    library: Library
    store_snapshot: StoreSnapshot | None
    shard_count: int
    uses_legacy_key: bool = False
    """Whether `library_key` omits the encoder checksum, to reuse version 0.2.0's derived files."""

    @property
    def frame_settings(self) -> FrameSettings:
        return self.model.frame_settings or FrameSettings()

    @property
    def library_key(self) -> str:
        """The prefix of the uploads' derived files, which releases with equal keys share."""
        checksum = "" if self.uses_legacy_key else self.encoder_id.checksum
        return compute_library_key(self.frame_settings, self.encoder_id.fingerprint, checksum)

    @property
    def index_name(self) -> str:
        library_directory = self.library.directory
        return compute_digest(__version__, library_directory, self.library_key, self.store_snapshot)

    @property
    def store(self) -> Store | None:
        return _unpickle_store(self.store_snapshot) if self.store_snapshot else None

    @property
    def stored_vectors(self) -> StoredVectors | None:
        return StoredVectors(self.store, self.encoder_id) if self.store else None


LiveIndexOpener = Callable[[Release], LiveFrameIndex]


def _restore_source_paths(text: str, snapshots: Iterable[ModelSnapshot]) -> str:
    for snapshot in snapshots:
        text = text.replace(str(snapshot.directory), str(snapshot.source))
    return text


@lru_cache(2)
def _unpickle_store(snapshot: StoreSnapshot) -> Store:
    return pickle.loads(snapshot.pickled_store)


def compute_library_key(
    settings: FrameSettings, encoder_fingerprint: str, encoder_checksum: str = ""
) -> str:
    """Hash `settings`, `encoder_fingerprint` and `encoder_checksum` into the derived files' prefix.

    `hash_input` is part of the library's format: any change to it reindexes every upload.
    Append a new setting only where it differs from its default.
    """
    hash_input = (
        f"(FrameSettings(count={settings.count}, fps={settings.fps}, "
        f"short_side={settings.short_side}, quality={settings.quality}), '{encoder_fingerprint}')"
        f"{encoder_checksum}"
    )
    return hashlib.blake2b(hash_input.encode(), digest_size=8).hexdigest()


def compute_digest(*parts: object) -> str:
    """Return a 64-bit hash of `parts`, in hexadecimal."""
    return f"{compute_key(*parts):016x}"
