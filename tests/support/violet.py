"""Tiny VIOLETv2 models and teachers, built from the production classes."""

import string
from functools import cache

import torch
import transformers
from torchvision.models.optical_flow import raft_large

from support.frames import create_random_jpegs
from support.models import VOCABULARY_WORDS
from vidray.models.interfaces import AnswerRequest
from vidray.models.violet.backbone import VideoSwin
from vidray.models.violet.config import SwinShape, VioletConfig
from vidray.models.violet.model import Violet
from vidray.schema import JpegFrames

TINY_SWIN_SHAPE = {"width": 8, "depths": (2, 1, 2, 1), "head_width": 4}
IMAGE_STATISTICS = {"image_mean": [0.5, 0.4, 0.3], "image_std": [0.2, 0.3, 0.4]}
PRETRAINING_CAPTIONS = [
    "a red screen in this video",
    "the clip is green",
    "blue is shown",
    "a yellow clip",
]


def save_tiny_bert(directory, dropout=0.0):
    torch.manual_seed(0)
    characters = [*string.ascii_lowercase, *string.digits]
    words = [
        "[PAD]",
        "[UNK]",
        "[CLS]",
        "[SEP]",
        "[MASK]",
        *VOCABULARY_WORDS.split(),
        "answer",
        "option",
    ]
    tokens = dict.fromkeys(
        [*words, *"?:[]", *characters, *(f"##{character}" for character in characters)]
    )
    config = transformers.BertConfig(
        vocab_size=len(tokens),
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=2,
        num_attention_heads=2,
        hidden_dropout_prob=dropout,
        attention_probs_dropout_prob=dropout,
        initializer_range=0.1,
    )
    transformers.BertForMaskedLM(config).save_pretrained(directory)
    vocabulary = {token: token_id for token_id, token in enumerate(tokens)}
    transformers.BertTokenizer(vocab=vocabulary).save_pretrained(directory)
    return str(directory)


def create_tiny_violet_config(bert_directory, **overrides):
    settings = {"backbone": TINY_SWIN_SHAPE, "backbone_init": "random", "text_init": bert_directory}
    return VioletConfig.from_dict(settings | {"drop_path": 0, "side": 64, "frames": 2} | overrides)


def create_tiny_violet(bert_directory, **overrides):
    """Return a seeded, trainable model in eval mode, with `overrides` applied to its config."""
    torch.manual_seed(0)
    return Violet(create_tiny_violet_config(bert_directory, **overrides), trainable=True).eval()


def create_pretraining_model(bert_directory, teacher_paths, side=64, frames=2, **settings):
    pretraining = {"teachers": teacher_paths, "text_ratio": 0.4} | settings
    return create_tiny_violet(bert_directory, side=side, frames=frames, pretraining=pretraining)


def save_tiny_swin(directory):
    torch.manual_seed(1)
    config = transformers.SwinConfig(
        embed_dim=TINY_SWIN_SHAPE["width"],
        depths=TINY_SWIN_SHAPE["depths"],
        num_heads=[2, 4, 8, 16],
    )
    model = transformers.SwinModel(config)
    for weight in model.parameters():
        torch.nn.init.normal_(weight, std=0.2)
    model.save_pretrained(directory)
    transformers.ViTImageProcessor(**IMAGE_STATISTICS).save_pretrained(directory)
    return str(directory)


def save_tiny_teachers(directory, clip_directory):
    """Save one teacher per target in `directory`, and return their paths by target name."""
    torch.manual_seed(2)
    depth_config = transformers.DPTConfig(
        hidden_size=16,
        intermediate_size=16,
        num_hidden_layers=4,
        num_attention_heads=2,
        image_size=96,
        backbone_out_indices=[0, 1, 2, 3],
        neck_hidden_sizes=[8, 8, 8, 8],
        fusion_hidden_size=8,
        initializer_range=0.1,
    )
    depth_model = transformers.DPTForDepthEstimation(depth_config)
    depth_model.head.head[4].weight.data.abs_()
    depth_model.save_pretrained(directory / "depth")
    transformers.DPTImageProcessor(**IMAGE_STATISTICS).save_pretrained(directory / "depth")
    codebook_config = transformers.FlavaImageCodebookConfig(hidden_size=8, vocab_size=16)
    transformers.FlavaImageCodebook(codebook_config).save_pretrained(directory / "vq")
    torch.save(raft_large().state_dict(), directory / "flow")
    torch.save(VideoSwin(SwinShape(**TINY_SWIN_SHAPE)).state_dict(), directory / "tvf")
    teacher_paths = {name: str(directory / name) for name in ("depth", "vq", "flow", "tvf")}
    return teacher_paths | {"sif": save_tiny_swin(directory / "sif"), "clip": clip_directory}


@cache
def _create_random_clip(seed):
    return JpegFrames(create_random_jpegs(32, seed=seed, size=(80, 64)), [i / 4 for i in range(32)])


class RandomFrameSource:
    """Clips of 32 random frames. A clip's id is its integer seed."""

    fingerprint = "random"

    def frames(self, clip, view, positions=None):
        return _create_random_clip(int(clip)).select_frames(positions)

    def frame_count(self, clip, view):
        return 32


def create_random_videos(config, *clip_seeds):
    return config.prefetch_videos(RandomFrameSource(), list(map(str, clip_seeds)), None)


def generate_answers(model, prompts, clip_seeds, config=None):
    """Answer each of `prompts` about the random clip whose seed is at its index in `clip_seeds`."""
    requests = [
        AnswerRequest(prompt, str(seed), config or model.config)
        for prompt, seed in zip(prompts, clip_seeds, strict=True)
    ]
    return model.generate_answers(requests, RandomFrameSource())


def create_masked_batch(model, clip_count=4, is_image_batch=False):
    videos = create_random_videos(model.config, *range(clip_count))
    return model.create_masked_batch(PRETRAINING_CAPTIONS[:clip_count], videos, is_image_batch)


def compute_batch_losses(model, batch):
    return model.pretraining.compute_losses(model.network, batch)
