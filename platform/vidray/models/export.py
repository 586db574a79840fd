"""Exported models: directories of safetensors and JSON files, independent of training state."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from vidray.errors import ModelError, RecipeError, StoreError
from vidray.models.encoders import ENCODER_HINT, load_encoder
from vidray.models.export_checksums import (
    DESCRIPTION_FILE,
    is_export,
    translate_description_errors,
    verify_export,
    write_description,
)
from vidray.models.generators import Endpoint, is_endpoint
from vidray.models.registry import (
    DEFAULT_CAPTION_CONFIG,
    DEFAULT_CONFIG,
    AnyConfig,
    get_config_class,
)
from vidray.models.weights import resolve_model_file
from vidray.schema import FrameSettings

if TYPE_CHECKING:
    from vidray.models.base import VideoModel
    from vidray.store import Store

MLFLOW_SCHEMES = ("models:/", "runs:/")


@dataclass(frozen=True)
class ModelSpec:
    """A model's `config`, and its training `frame_settings` (None for a pretrained model)."""

    config: AnyConfig
    frame_settings: FrameSettings | None = None

    def check_store(self, store: "Store", model_name: str) -> None:
        """Raise `StoreError` unless `store.settings` matches `frame_settings` for `config.view`."""
        frame_settings = self.frame_settings
        if frame_settings and not frame_settings.is_equivalent_to(store.settings, self.config.view):
            raise StoreError(
                f"{model_name} was trained on {frame_settings}, but {store.location} has "
                f"{store.settings}. Ingest the videos again with the model's settings."
            )


def export_model(model: "VideoModel", frame_settings: FrameSettings, directory: Path) -> None:
    """Write a trainable `model` and its training `frame_settings` to `directory`."""
    write_description(model.save_weights(directory), frame_settings, directory)


def read_spec(model: str | Path | None, *, is_caption: bool = False) -> ModelSpec:
    """Return the spec of `model`: an export, a pretrained generator, an endpoint or None.

    The default config is `DEFAULT_CAPTION_CONFIG` if `is_caption`, else `DEFAULT_CONFIG`. An
    export's files are verified, but no weights are loaded.
    """
    default_config = DEFAULT_CAPTION_CONFIG if is_caption else DEFAULT_CONFIG
    if model is None:
        return ModelSpec(default_config)
    model_name = str(model)
    if model_name.startswith(MLFLOW_SCHEMES):
        raise ModelError(
            f"Pass {model_name} through vidray_pipelines.tracking.resolve_model first."
        )
    if is_endpoint(model_name):
        Endpoint.from_name(model_name)
        return ModelSpec(default_config.with_overrides(generator=model_name))
    directory = Path(model_name).expanduser().resolve()
    if is_export(directory):
        description = verify_export(directory)
        with translate_description_errors(directory):
            config_values = description["model"]
            frame_settings = FrameSettings(**description["frames"])
            config = get_config_class(config_values).from_dict(config_values, ModelError)
            return ModelSpec(config.resolve_export_paths(directory), frame_settings)
    if directory.is_dir():
        model_name = str(directory)
        if not (directory / "config.json").is_file():
            raise ModelError(
                f"The model directory {directory} has no {DESCRIPTION_FILE} (of an export) and no "
                "config.json (of a pretrained generator)."
            )
    resolve_model_file(model_name, "config.json")
    return ModelSpec(default_config.with_overrides(generator=model_name))


def read_search_spec(model: str | Path | None) -> ModelSpec:
    """Return the search spec of `model`: an export, a dual encoder or None (`DEFAULT_CONFIG`)."""
    if model is None:
        return ModelSpec(DEFAULT_CONFIG)
    if is_endpoint(str(model)):
        raise ModelError(f"An endpoint has no frame encoder. {ENCODER_HINT}")
    directory = Path(model).expanduser().resolve()
    if is_export(directory) or str(model).startswith(MLFLOW_SCHEMES):
        spec = read_spec(model)
        # A dual encoder accepts frames that were stored with any `FrameSettings`.
        return spec if spec.config.is_reranker else ModelSpec(spec.config)
    encoder = load_encoder(str(directory) if directory.is_dir() else str(model))
    return ModelSpec(DEFAULT_CONFIG.with_overrides(retriever=encoder.name))


def resolve_encoder_name(model: str | Path | None) -> str:
    """Return the name of the dual encoder whose index `model` searches."""
    return read_search_spec(model).config.search_encoder


def resolve_model_sources(config: AnyConfig, resolve_uri: Callable[[str], str | None]) -> AnyConfig:
    """Apply `config.resolve_sources`. `resolve_uri` maps MLflow URIs to local directories."""
    return config.resolve_sources(_SourceResolver(resolve_uri))


@dataclass
class _SourceResolver:
    resolve_uri: Callable[[str], str | None]

    def resolve_path(self, source: str) -> str:
        path = Path(self.resolve_uri(source) or source).expanduser()
        return str(path.resolve()) if path.exists() else source

    def resolve_encoder(self, key: str, source: str) -> str:
        config = read_search_spec(self.resolve_uri(source)).config
        if config.is_reranker:
            raise RecipeError(
                f"{key} cannot be {source}, which is a VIOLETv2. Name a CLIP or a SeViT."
            )
        return config.search_encoder

    def read_config(self, source: str) -> AnyConfig:
        return read_spec(self.resolve_uri(source)).config
