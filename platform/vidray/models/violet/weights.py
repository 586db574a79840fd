"""Loading and saving the weights of a `VioletNetwork` and of its Video Swin backbone."""

import pickle
import re
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor
from torchvision.models import video

from vidray.errors import ModelError
from vidray.models.loading import load_pretrained, load_weights
from vidray.models.violet.backbone import KERNEL_SIZE, VideoSwin, create_meta_backbone
from vidray.models.violet.config import SwinShape, VioletConfig
from vidray.models.violet.losses import MATCHING_TEMPERATURE
from vidray.models.violet.network import HEAD_NAMES, VioletNetwork
from vidray.models.violet.tokenization import TaskTokenizer
from vidray.models.violet.window_attention import WINDOW_SHAPE
from vidray.models.weights import assign_weights

StateDict = dict[str, Tensor]

WEIGHTS_FILE = "violet.safetensors"
KINETICS_WEIGHTS = {
    SwinShape.from_dict("tiny"): video.Swin3D_T_Weights.KINETICS400_V1,
    SwinShape.from_dict("small"): video.Swin3D_S_Weights.KINETICS400_V1,
    SwinShape.from_dict("base"): video.Swin3D_B_Weights.KINETICS400_IMAGENET22K_V1,
}
TRANSFORMERS_KEY_MAP = {
    "embeddings.patch_embeddings.projection": "patch_embed.proj",
    "embeddings.norm": "patch_embed.norm",
    "encoder.layers": "layers",
    "layernorm_before": "norm1",
    "layernorm_after": "norm2",
    "layernorm": "norm",
    "attention.relative_position_bias": "attn",
    "attention.o_proj": "attn.proj",
    "attention.q_proj": "attn.qkv",
}
PRETRAINING_PREFIX = "pretraining.heads."
"""The key prefix of the heads that only pre-training uses."""


def load_backbone(shape: SwinShape, source: str, drop_path: float = 0.0) -> VideoSwin:
    """Create a Video Swin. `source` is `random`, or a source of `load_backbone_weights`."""
    if source == "random":
        return VideoSwin(shape, drop_path)
    weights = load_backbone_weights(source, shape)
    if (actual_shape := infer_swin_shape(weights, source)) != shape:
        raise ModelError(f"{source} has the shape {actual_shape}, but model.backbone is {shape}.")
    return assign_weights(create_meta_backbone(shape, drop_path), weights, source)


def load_backbone_weights(source: str, shape: SwinShape) -> StateDict:
    """Load `source`: `kinetics` (for `shape`), a Video Swin checkpoint, an export or a 2D Swin."""
    path = Path(source).expanduser()
    if source == "kinetics":
        if shape not in KINETICS_WEIGHTS:
            raise ModelError("torchvision has Kinetics weights only for tiny, small, base.")
        weights = download_torchvision_weights(KINETICS_WEIGHTS[shape])
    elif path.is_file():
        weights = read_checkpoint(path)
    elif (path / WEIGHTS_FILE).is_file():
        weights = read_exported_weights(str(path))
    else:
        weights = _inflate_2d_swin(source)
    # Both exports and the Video Swin authors' classifiers use the key prefix `backbone.`.
    weights = select_by_prefix(weights, "backbone.") or weights
    return convert_to_torchvision_keys(
        {k: v for k, v in weights.items() if not k.startswith("head.")}
    )


def read_checkpoint(path: Path) -> StateDict:
    """Read the state dict at `path`.

    Only tensors are unpickled, so the file cannot execute code.
    """
    try:
        weights = torch.load(path, map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, RuntimeError, OSError, EOFError, KeyError, IndexError) as error:
        error_summary = str(error).partition("\n")[0].partition(". ")[0]
        raise ModelError(
            f"{path} is not a PyTorch file of weights only: {error_summary}."
        ) from error
    if isinstance(weights, dict):
        weights = weights.get("state_dict", weights)
    if not isinstance(weights, dict) or not all(map(torch.is_tensor, weights.values())):
        raise ModelError(f"{path} is not a flat dictionary of tensors.")
    return {name.removeprefix("module."): value for name, value in weights.items()}


def select_by_prefix(weights: StateDict, prefix: str) -> StateDict:
    """Return the entries of `weights` whose key starts with `prefix`, with `prefix` removed."""
    return {k.removeprefix(prefix): v for k, v in weights.items() if k.startswith(prefix)}


def convert_to_torchvision_keys(weights: StateDict) -> StateDict:
    """Rename the Swin authors' keys in `weights`, and drop the shape-determined index buffers."""
    renamed_weights = {}
    for key, value in weights.items():
        if match := re.match(r"layers\.(\d)\.(blocks|downsample)(.*)", key):
            key = f"features.{2 * int(match[1]) + (match[2] == 'downsample')}{match[3]}"
        if not key.endswith("relative_position_index"):
            renamed_weights[key.replace("mlp.fc1", "mlp.0").replace("mlp.fc2", "mlp.3")] = value
    return renamed_weights


def infer_swin_shape(weights: StateDict, source: str) -> SwinShape:
    bias_table = weights.get("features.0.0.attn.relative_position_bias_table")
    if bias_table is None or "patch_embed.proj.weight" not in weights:
        raise ModelError(f"{source} contains no Swin transformer weights.")
    width = len(weights["patch_embed.proj.weight"])
    depths = [
        sum(bool(re.fullmatch(rf"features\.{2 * stage}\.\d+\.norm1\.weight", k)) for k in weights)
        for stage in range(4)
    ]
    shape_fields = {"width": width, "depths": depths, "head_width": width // bias_table.shape[1]}
    return SwinShape.from_dict(shape_fields, ModelError)


def download_torchvision_weights(weights_enum: Any) -> StateDict:
    try:
        return weights_enum.get_state_dict(progress=False, check_hash=True)
    except (OSError, RuntimeError) as error:
        raise ModelError(
            f"Cannot download torchvision's {weights_enum}: {error}. Specify a local file instead."
        ) from error


def _inflate_2d_swin(source: str) -> StateDict:
    """Inflate the 2D Swin `source` to 3D, so that a static video yields the 2D model's features."""
    weights_2d = load_weights(transformers.SwinModel, source, torch.float32).state_dict()
    weights = {}
    for key, tensor in weights_2d.items():
        if "k_proj" in key or "v_proj" in key:
            continue
        if "q_proj" in key:
            tensor = torch.cat([weights_2d[key.replace("q_proj", f"{x}_proj")] for x in "qkv"])
        elif key.endswith("bias_table"):
            tensor = tensor.repeat(2 * WINDOW_SHAPE[0] - 1, 1)
        elif key.endswith("projection.weight"):
            tensor = tensor[:, :, None].repeat(1, 1, KERNEL_SIZE[0], 1, 1) / KERNEL_SIZE[0]
        for source_key, target_key in TRANSFORMERS_KEY_MAP.items():
            key = key.replace(f"{source_key}.", f"{target_key}.")
        weights[key] = tensor
    return weights


def initialize_network(config: VioletConfig) -> VioletNetwork:
    """Create a network from `config.backbone_init` and `config.text_init`."""
    bert_config = _read_bert_config(config.text_init, config.fusion_layers)
    backbone = load_backbone(config.backbone, config.backbone_init, config.drop_path)
    network = VioletNetwork(backbone, bert_config, HEAD_NAMES)
    load_options = {"config": bert_config, "dtype": torch.float32, "output_loading_info": True}
    bert_model, loading_info = load_pretrained(
        transformers.BertForMaskedLM, config.text_init, **load_options
    )
    missing_keys = loading_info["missing_keys"]
    # A sentence encoder has no `cls.` head, so transformers initializes one from its embeddings.
    if required_keys := [key for key in missing_keys if not key.startswith("cls.")]:
        raise ModelError(f"{config.text_init} lacks weights of a BERT, such as {required_keys[0]}.")
    head_weights = bert_model.cls.predictions.state_dict()
    del head_weights["bias"]
    if "cls.predictions.transform.dense.weight" in missing_keys:
        # Use the identity transform, since the decoder weights are a copy of the word embeddings.
        head_weights["transform.dense.weight"] = torch.eye(bert_config.hidden_size)
    network.text.load_state_dict(bert_model.bert.embeddings.state_dict())
    network.fusion.load_state_dict(bert_model.bert.encoder.state_dict())
    network.heads["words"].load_state_dict(head_weights)
    if config.balanced_init:
        network.video.norm.weight.data.fill_(network.text.LayerNorm.weight.data.median())
        *_, output_weight, _ = network.heads["matching"].parameters()
        output_weight.data *= MATCHING_TEMPERATURE
    if config.uniform_attention_gain:
        attention: Any = network.fusion.layer[-1].attention
        attention.self.query.weight.data.zero_()
        attention.self.query.bias.data.zero_()
        attention.output.dense.weight.data *= config.uniform_attention_gain
    network.untrained_heads = set(HEAD_NAMES) if missing_keys else {"matching"}
    return network


def read_exported_weights(directory: str) -> StateDict:
    try:
        return load_file(Path(directory) / WEIGHTS_FILE)
    except (OSError, SafetensorError) as error:
        raise ModelError(f"Cannot read {Path(directory) / WEIGHTS_FILE}: {error}") from error


def restore_network(weights: StateDict, config: VioletConfig, source: str) -> VioletNetwork:
    """Create a network with the heads that `weights` contains. Errors name `source`."""
    bert_config = _read_bert_config(config.text_source, None)
    head_names = [name for name in HEAD_NAMES if select_by_prefix(weights, f"heads.{name}.")]
    backbone = create_meta_backbone(config.backbone, config.drop_path)
    with torch.device("meta"):
        network = VioletNetwork(backbone, bert_config, head_names)
    weights = {k: v for k, v in weights.items() if not k.startswith(PRETRAINING_PREFIX)}
    return assign_weights(network, weights, source)


def save_network(
    network: VioletNetwork,
    pretraining_weights: StateDict,
    tokenizer: TaskTokenizer,
    config: VioletConfig,
    directory: Path,
) -> VioletConfig:
    """Write `network`, `pretraining_weights` and `tokenizer` to `directory`.

    Return `config` with paths relative to `directory`.
    """
    config = config.model_copy(update={"weights": ".", "pretraining": None})
    network.bert_config.save_pretrained(directory / config.text_source)
    tokenizer.bert_tokenizer.save_pretrained(directory / config.text_source)
    untrained_prefixes = tuple(f"heads.{name}." for name in network.untrained_heads)
    weights = {
        name: value.cpu().contiguous().clone()
        for name, value in (network.state_dict() | pretraining_weights).items()
        if not name.startswith(untrained_prefixes)
    }
    save_file(weights, directory / WEIGHTS_FILE)
    return config


def _read_bert_config(source: str, layer_count: int | None) -> Any:
    config = load_pretrained(transformers.AutoConfig, source)
    if config.model_type != "bert":
        raise ModelError(f"The text model must be a BERT, but {source} is a {config.model_type}.")
    if layer_count and layer_count > (max_layers := config.num_hidden_layers):
        raise ModelError(f"fusion_layers is {layer_count}, but {source} has {max_layers} layers.")
    config.num_hidden_layers = layer_count or config.num_hidden_layers
    return config
