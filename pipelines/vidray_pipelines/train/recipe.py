"""A training run's settings."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, PrivateAttr, field_validator, model_validator

from vidray.models.registry import DEFAULT_CONFIG, AnyConfig, get_config_class
from vidray.runtime import limits
from vidray.runtime.dotted_keys import flatten_settings, is_within_section
from vidray.runtime.settings import Settings
from vidray.storage.locations import redact_credentials
from vidray.tasks import validate_training_task

OPERATIONAL_KEYS: dict[str, Any] = {
    **dict.fromkeys(("alias", "store", "more_stores", "workers", "resume"), True),
    **dict.fromkeys(("checkpoint_folder", "checkpoint_minutes", "checkpoint_steps"), True),
    "engine": {"activation_checkpointing", "offload"},
}
"""The keys that may change when a run is resumed. Stores are identified by their content."""

Beta = Annotated[float, Field(ge=0, lt=1)]
StringTuple = Annotated[
    tuple[str, ...], BeforeValidator(lambda value: (value,) if isinstance(value, str) else value)
]
"""A list of strings. A single string is converted to a list."""


class OptimizerSettings(Settings):
    """AdamW, with linear warm-up and linear decay of the learning rate."""

    learning_rate: float = Field(default=3e-5, gt=0, le=1e30)
    warmup: float = Field(default=0.01, ge=0, le=1)
    """The fraction of all steps over which the learning rate increases."""
    least_rate: float = Field(default=0.0, ge=0, le=1e6)
    weight_decay: float = Field(default=0.01, ge=0, le=1e6)
    betas: tuple[Beta, Beta] = (0.9, 0.999)
    clip_norm: float = Field(default=1.0, ge=0, le=1e9)


class EngineSettings(Settings):
    zero_stage: int = Field(default=1, ge=1, le=3)
    precision: Literal["auto", "bf16", "fp16", "fp32"] = "auto"
    activation_checkpointing: bool = False
    offload: bool = False
    """Keep the optimizer state, and with `zero_stage=3` the weights, in host memory."""


class IngestSettings(Settings):
    """The `vidray ingest` options of the same names."""

    source: str
    dataset: str | None = None
    annotations: str | None = None
    count: int | None = Field(default=None, ge=1, le=limits.MAX_FRAME_COUNT)
    fps: float | None = Field(default=None, gt=0, le=limits.MAX_FPS)
    short_side: int | None = Field(default=None, ge=1, le=limits.MAX_SHORT_SIDE)
    quality: int | None = Field(default=None, ge=1, le=100)
    allow_private: bool = False
    split: str | None = None
    replace: StringTuple = ()
    add: bool = False
    prune: bool = False


class EvaluateSettings(Settings):
    task: str | None = None
    """The task to evaluate. None selects `Recipe.task` or, after pre-training, retrieval."""
    benchmark: str | None = None
    """None selects `Recipe.benchmark`, if `task` and `Recipe.task` read the same kind of label."""
    split: str = "test"
    limit: int | None = Field(default=None, ge=1, le=limits.MAX_SAMPLE_COUNT)


@dataclass(frozen=True, eq=False)
class RecipeOrigin:
    """The part of a recipe that vidray supplied, and that a later release may change."""

    shipped_recipe: str | None
    default_settings: Mapping[str, Any]
    """By dotted key, the values that came from `shipped_recipe` or from a field's default."""


class Recipe(Settings):
    """The validated settings of `train` and `run`. docs/training.md lists the keys."""

    name: str = Field(pattern=r"^[\w.-]+$")
    """The name of the MLflow run and of the registered model."""
    alias: str | None = Field(default=None, pattern=r"^[A-Za-z0-9_-]+$")
    store: str
    more_stores: StringTuple = ()
    """Stores whose training splits are added. Validation reads only `store`."""
    task: str = "qa"
    benchmark: str | None = None
    train_split: str = "train"
    val_split: str = "val"
    val_limit: int | None = Field(default=None, ge=1, le=limits.MAX_SAMPLE_COUNT)

    epochs: int = Field(default=5, ge=1, le=limits.MAX_EPOCHS)
    max_steps: int | None = Field(default=None, ge=1, le=limits.MAX_STEPS)
    batch_size: int = Field(default=16, ge=1, le=limits.MAX_BATCH_SIZE)
    """Samples per optimizer step, over all workers."""
    micro_batch_size: int | None = Field(default=None, ge=1, le=limits.MAX_BATCH_SIZE)
    """The maximum number of samples per forward pass. None selects half of `batch_size`."""
    workers: int | None = Field(default=None, ge=1, le=limits.MAX_WORKERS)
    seed: int = Field(default=0, ge=0, le=limits.MAX_SEED)
    checkpoint_folder: str | None = None
    """The root of the checkpoint directories. A multi-node cluster must share it."""
    checkpoint_minutes: float = Field(default=10, gt=0, le=1e9)
    checkpoint_steps: int | None = Field(default=None, ge=1, le=limits.MAX_STEPS)
    resume: bool = True

    model: AnyConfig = DEFAULT_CONFIG
    optimizer: OptimizerSettings = OptimizerSettings()
    engine: EngineSettings = EngineSettings()
    ingest: IngestSettings | None = None
    evaluate: EvaluateSettings | None = None

    _origin: RecipeOrigin | None = PrivateAttr(None)

    def __eq__(self, other: object) -> bool:
        """Compare the settings with those of `other`, and ignore their origin."""
        return isinstance(other, Recipe) and dict(self) == dict(other)

    def attach_origin(self, shipped_recipe: str | None, user_settings: Mapping[str, Any]) -> Self:
        """Return a copy that records `shipped_recipe`, and the defaults not in `user_settings`."""
        user_keys = flatten_settings(user_settings)
        default_settings = {
            key: value
            for key, value in flatten_settings(self.model_dump(mode="json")).items()
            if not any(is_within_section(key, user_key) for user_key in user_keys)
        }
        recipe = self.model_copy()
        recipe._origin = RecipeOrigin(shipped_recipe, default_settings)
        return recipe

    def get_origin(self) -> RecipeOrigin:
        """Return the origin. For a recipe built in code, all non-default values are the user's."""
        if self._origin:
            return self._origin
        return self.attach_origin(None, self.model_dump(exclude_defaults=True)).get_origin()

    def get_user_settings(self) -> dict[str, Any]:
        """Return, by dotted key, the values that `default_settings` lacks or differs from."""
        defaults = self.get_origin().default_settings
        return {
            key: value
            for key, value in flatten_settings(self.model_dump(mode="json")).items()
            if key not in defaults or defaults[key] != value
        }

    def with_overrides(self, **values: Any) -> Self:
        recipe = super().with_overrides(**values)
        recipe._origin = self._origin
        return recipe

    def to_redacted_dict(self) -> dict[str, Any]:
        """Return the settings as JSON values, with credentials removed from URIs."""
        return json.loads(redact_credentials(self.model_dump_json(indent=1)))

    @field_validator("model", mode="before")
    @classmethod
    def _parse_model_config(cls, values: Any) -> Any:
        # Validating against the union `AnyConfig` would report each error once per model family.
        if isinstance(values, AnyConfig):
            return values
        return get_config_class(values if isinstance(values, dict) else {}).model_validate(values)

    @model_validator(mode="after")
    def _validate_task(self) -> Self:
        validate_training_task(self.task, self.model)
        return self

    @field_validator("alias")
    @classmethod
    def _validate_alias(cls, alias: str | None) -> str | None:
        if alias and re.fullmatch(r"latest|v\d+", alias, re.IGNORECASE):
            raise ValueError(f"MLflow reserves {alias!r}")
        return alias
