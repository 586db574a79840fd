"""The options of `vidray serve`, which are also the `args` of a Serve config."""

from pathlib import Path
from typing import Self

from pydantic import Field, model_validator

from vidray.models.encoders import CLIP
from vidray.runtime import limits
from vidray.runtime.home import get_home_directory
from vidray.runtime.settings import Settings


class ServeSettings(Settings):
    """The settings of the service; docs/serving.md describes each field."""

    model: str | None = None
    store: str | None = None
    uploads: bool = True
    """If false, only the store is served, and the nodes need no shared directory."""
    library: str | None = None
    """The directory of uploads. By default it is `VIDRAY_HOME/library`."""
    retriever: str | None = None
    """The encoder for models with no retriever: pretrained generators, endpoints and VIOLETv2."""

    max_upload_mb: int = Field(default=1024, ge=1, le=limits.MAX_FILE_MEGABYTES)
    allow_urls: bool = False
    allow_private: bool = False
    max_pending: int = Field(default=64, ge=1, le=limits.MAX_BATCH_SIZE)
    """The pending jobs per stage and API replica, beyond which requests get status 503."""

    shards: int = Field(default=1, ge=1, le=limits.MAX_WORKERS)
    """The minimum number of index actors."""
    frames_per_shard: int = Field(default=1_000_000, ge=1, le=limits.MAX_SAMPLE_COUNT)
    refresh_seconds: float = Field(default=10, gt=0, le=30)
    """The interval at which the model, the store and the library are polled for changes."""
    downscale_seconds: float = Field(default=60, ge=0, le=limits.MAX_TIMEOUT_SECONDS)

    @model_validator(mode="after")
    def _validate_video_sources(self) -> Self:
        if not (self.uploads or self.store):
            raise ValueError("uploads=False leaves nothing to serve. Set `store`.")
        return self

    @property
    def library_directory(self) -> Path:
        if self.library:
            return Path(self.library).expanduser().resolve()
        return get_home_directory("library")

    @property
    def default_retriever(self) -> str:
        directory = Path(self.retriever or CLIP).expanduser()
        return str(directory.resolve()) if directory.is_dir() else self.retriever or CLIP
