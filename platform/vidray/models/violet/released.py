"""Importing the checkpoints that VIOLETv2's authors released."""

import re
from pathlib import Path

from vidray.errors import ModelError
from vidray.models.export_checksums import write_description
from vidray.models.violet import weights
from vidray.models.violet.config import VioletConfig
from vidray.models.violet.tokenization import TaskTokenizer
from vidray.models.violet.weights import PRETRAINING_PREFIX, StateDict, select_by_prefix
from vidray.schema import FrameSettings

BACKBONE_PREFIX = "enc_img.swin."
IGNORED_KEY_PATTERN = (
    r"(feature_model|raft|dpt|dalle)\..*|emb_task|enc_txt\.emb_txt\.(position|token_type)_ids"
)
KEY_REPLACEMENTS = {
    r"enc_img\.fc\.": "video.projection.",
    r"enc_img\.norm\.": "video.norm.",
    r"enc_img\.emb_cls$": "video.summary",
    r"enc_img\.emb_odr$": "video.displaced",
    r"enc_img\.emb_pos$": "video.spatial",
    r"enc_img\.emb_len$": "video.temporal",
    r"enc_txt\.emb_txt\.": "text.",
    r"trsfr\.": "fusion.",
    r"fc\.": "heads.matching.",
    r"fc_mtm\.predictions\.(decoder\.)?bias$": "heads.words.decoder.bias",
    r"fc_mtm\.predictions\.": "heads.words.",
    r"decoder_(pixel|hog|depth|flow)\.0\.(?=(weight|bias)$)": rf"{PRETRAINING_PREFIX}\1.",
    r"decoder_vq\.0\.(?=(weight|bias)$)": f"{PRETRAINING_PREFIX}vq.spread.",
}
MVM_HEAD_PATTERN = r"fc_mvm\.(?=[13]\.(weight|bias)$)"


def import_violet(
    checkpoint: str | Path,
    folder: str | Path,
    *,
    text_model: str | None = None,
    choice: str | None = None,
) -> Path:
    """Convert `checkpoint` to an export in `folder`. An unknown or missing key is an error.

    `text_model` names the checkpoint's BERT tokenizer, and `choice` its multiple-choice format.
    """
    path, directory = Path(checkpoint).expanduser(), Path(folder).expanduser().resolve()
    if directory.exists() and (directory.is_file() or any(directory.iterdir())):
        raise ModelError(f"{directory} exists already. Specify a new directory for the model.")
    state_dict = weights.read_checkpoint(path)
    swin_weights = weights.convert_to_torchvision_keys(
        select_by_prefix(state_dict, BACKBONE_PREFIX)
    )
    swin_shape = weights.infer_swin_shape(swin_weights, str(path))
    config = VioletConfig().with_overrides(backbone=swin_shape, text_init=text_model, choice=choice)
    state_dict = {f"backbone.{k}": v for k, v in swin_weights.items()} | _convert_keys(state_dict)
    network = weights.restore_network(state_dict, config, str(path))
    head_weights = {k: v for k, v in state_dict.items() if k.startswith(PRETRAINING_PREFIX)}
    tokenizer = TaskTokenizer(config.text_init)
    config = weights.save_network(network, head_weights, tokenizer, config, directory)
    write_description(config, FrameSettings(), directory)
    return directory


def _convert_keys(released_weights: StateDict) -> StateDict:
    """Rename non-backbone keys of `released_weights`. `restore_network` rejects unmatched keys."""
    # The released code uses the key `fc_mvm` for both the feature head and the visual token head.
    head_prefix = "vq.classify." if "decoder_vq.0.weight" in released_weights else "sif."
    replacements = KEY_REPLACEMENTS | {MVM_HEAD_PATTERN: PRETRAINING_PREFIX + head_prefix}
    state_dict = {}
    for key, value in released_weights.items():
        if key.startswith(BACKBONE_PREFIX) or re.fullmatch(IGNORED_KEY_PATTERN, key):
            continue
        if pattern := next((pattern for pattern in replacements if re.match(pattern, key)), None):
            key = re.sub(pattern, replacements[pattern], key, count=1)
        # Embeddings have extra axes for broadcasting, and dense heads are 1x1 convolutions.
        state_dict[key] = value.squeeze() if value.ndim == 4 else value
    return state_dict
