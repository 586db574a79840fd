"""Tiny random CLIP and BLIP models, saved as model directories."""

import json
import string

import open_clip
import torch
from safetensors.torch import save_file
from transformers import (
    BertTokenizer,
    BlipConfig,
    BlipForQuestionAnswering,
    BlipImageProcessor,
    BlipProcessor,
)

VOCABULARY_WORDS = (
    "what which colour is the video shown on screen in this clip red green blue yellow a an"
)


def create_tiny_clip_model(directory, seed=0):
    torch.manual_seed(seed)
    config = {
        "embed_dim": 16,
        "quick_gelu": True,
        "vision_cfg": {"image_size": 32, "layers": 2, "width": 32, "head_width": 16},
        "text_cfg": {"width": 32, "heads": 2, "layers": 2},
    }
    return create_random_clip_model(directory, config)


def create_random_clip_model(directory, config):
    preprocess_config = {"mean": open_clip.OPENAI_DATASET_MEAN, "std": open_clip.OPENAI_DATASET_STD}
    directory.mkdir(parents=True)
    (directory / "open_clip_config.json").write_text(
        json.dumps({"model_cfg": config, "preprocess_cfg": preprocess_config})
    )
    save_file(open_clip.CLIP(**config).state_dict(), directory / "open_clip_model.safetensors")
    return str(directory)


def create_tiny_blip(directory, seed=0):
    torch.manual_seed(seed)
    characters = [*string.ascii_lowercase, *string.digits]
    special_tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
    tokens = [
        *special_tokens,
        *VOCABULARY_WORDS.split(),
        "?",
        *characters,
        *(f"##{character}" for character in characters),
    ]
    vocabulary = {token: token_id for token_id, token in enumerate(dict.fromkeys(tokens))}
    # A large `initializer_range` makes the output sensitive to every input.
    layer_config = {
        "hidden_size": 32,
        "intermediate_size": 64,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "initializer_range": 0.2,
    }
    text_config = {
        "vocab_size": len(vocabulary),
        "bos_token_id": 4,
        "sep_token_id": 3,
        "pad_token_id": 0,
    }
    config = BlipConfig(
        text_config=layer_config | text_config,
        vision_config=layer_config | {"image_size": 32, "patch_size": 8},
        initializer_range=0.2,
    )
    model = BlipForQuestionAnswering(config)
    for name, weight in model.named_parameters():
        if name.endswith("bias"):
            torch.nn.init.normal_(weight, std=0.1)
    model.save_pretrained(directory)
    image_processor = BlipImageProcessor(size={"height": 32, "width": 32})
    BlipProcessor(image_processor, BertTokenizer(vocab=vocabulary)).save_pretrained(directory)
    return str(directory)
