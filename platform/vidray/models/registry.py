"""The registry of model families, and the functions that load their models."""

import logging
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any, NamedTuple

from vidray.models.export_checksums import verify_if_exported
from vidray.models.generators import SMOL_VLM
from vidray.models.sevit.config import SevitConfig
from vidray.models.violet.config import VioletConfig

if TYPE_CHECKING:
    from vidray.models.base import VideoModel
    from vidray.models.interfaces import AnswerModel

AnyConfig = SevitConfig | VioletConfig
DEFAULT_CONFIG = SevitConfig()
DEFAULT_CAPTION_CONFIG = SevitConfig(generator=SMOL_VLM, selector="uniform", test_k=5)

logger = logging.getLogger(__name__)


class ModelFamily(NamedTuple):
    """A family's config class, and its model constructors as `module:name` import paths."""

    config_class: type[AnyConfig]
    model_path: str
    answer_model_path: str


FAMILIES = {
    "sevit": ModelFamily(SevitConfig, "sevit.model:Sevit", "sevit.model:load_generation_stage"),
    "violet": ModelFamily(VioletConfig, "violet.model:Violet", "violet.model:Violet"),
}


def get_config_class(values: dict[str, Any]) -> type[AnyConfig]:
    """Return the config class for `values["family"]`, or raise `ValueError`."""
    family = str(values.get("family", DEFAULT_CONFIG.family))
    if family not in FAMILIES:
        raise ValueError(f"the family {family!r} is not one of {', '.join(FAMILIES)}")
    return FAMILIES[family].config_class


def import_model_class(config: AnyConfig) -> type["VideoModel"]:
    """Import the model class of `config.family`, and thereby torch, without loading any weights."""
    return resolve_name(f"vidray.models.{FAMILIES[config.family].model_path}")


def load_model(
    config: AnyConfig, *, trainable: bool = False, precision: str = "auto"
) -> "VideoModel":
    """Load the complete model of `config`. Its loss and export may require `trainable=True`."""
    model_path = FAMILIES[config.family].model_path
    return _construct_model(model_path, config, trainable=trainable, precision=precision)


def load_answer_model(config: AnyConfig) -> "AnswerModel":
    """Load only the generation stage, valid for every config with the source models of `config`."""
    return _construct_model(FAMILIES[config.family].answer_model_path, config)


def _construct_model(import_path: str, config: AnyConfig, **options: object) -> Any:
    from vidray.runtime.gpu_memory import FREE_MEMORY_HINT, translate_out_of_memory

    logger.info("Loading a %s model from %s", config.family, config.get_source_models())
    # A worker may read a different copy of an export than the process that called `read_spec`.
    for source in config.get_source_models().values():
        verify_if_exported(source)
    with translate_out_of_memory("loading the model", FREE_MEMORY_HINT):
        return resolve_name(f"vidray.models.{import_path}")(config, **options)
