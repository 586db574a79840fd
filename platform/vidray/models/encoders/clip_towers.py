"""The forward passes of CLIP's image and text towers, using open_clip's modules."""

import math
import shutil
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path

import numpy as np
import open_clip
import torch
from open_clip.transformer import ResidualAttentionBlock
from safetensors.torch import save_file
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence

from vidray.models.encoders.clip_config import (
    CONFIG_FILE,
    IMAGE_PREFIX,
    WEIGHTS_FILE,
    ClipConfig,
    read_tower_weights,
)
from vidray.models.encoders.trainable import TrainableTextEncoder
from vidray.models.inputs.transforms import SquareImageTransform
from vidray.models.layers.attention import compute_attention, split_heads
from vidray.models.layers.int8 import create_frozen_linear
from vidray.models.weights import resolve_model_file
from vidray.runtime.devices import (
    get_default_device,
    get_image_batch_size,
    resolve_dtype,
    to_device,
)
from vidray.runtime.gpu_memory import (
    FREE_MEMORY_HINT,
    map_batches_with_halving,
    translate_out_of_memory,
)

QUICK_GELU_SCALE = 1.702


class ClipImageTower:
    """The frozen image tower. It is not an `nn.Module`, so optimizers never collect its weights."""

    @translate_out_of_memory("loading the model", FREE_MEMORY_HINT)
    def __init__(self, name: str, config: ClipConfig) -> None:
        weights = read_tower_weights(resolve_model_file(name, WEIGHTS_FILE), "image")
        self.visual = _create_empty_clip(config).visual
        weights = {key.removeprefix(IMAGE_PREFIX): weight for key, weight in weights.items()}
        self.visual.load_state_dict(weights, assign=True)
        self.visual.requires_grad_(False).eval()
        if config.model_cfg.quick_gelu:
            for block in self.visual.transformer.resblocks:
                _fold_quick_gelu(block)
        self.device = get_default_device()
        self.visual.to(self.device, resolve_dtype(self.device))
        self.linear = create_frozen_linear(self.visual.proj)
        preprocess_config = config.preprocess_cfg
        image_size = self.visual.image_size[0]
        should_crop = preprocess_config.resize_mode == "shortest"
        self.transform = SquareImageTransform(
            image_size, preprocess_config.mean, preprocess_config.std, should_crop
        )

    @translate_out_of_memory("embedding one frame", FREE_MEMORY_HINT)
    @torch.inference_mode()
    def embed_images(
        self, jpegs: Sequence[bytes], progress_callback: Callable[[int], None]
    ) -> np.ndarray:
        unique_jpegs, batch_size = list(dict.fromkeys(jpegs)), get_image_batch_size(self.device)
        embedding_batches = []
        for batch_embeddings in map_batches_with_halving(
            self._encode_batch, unique_jpegs, batch_size
        ):
            embedding_batches.append(batch_embeddings)
            progress_callback(len(batch_embeddings))
        progress_callback(len(jpegs) - len(unique_jpegs))
        vectors = (
            functional.normalize(torch.cat(embedding_batches).float(), dim=-1).half().cpu().numpy()
        )
        row_by_jpeg = {jpeg: row_index for row_index, jpeg in enumerate(unique_jpegs)}
        return vectors[[row_by_jpeg[jpeg] for jpeg in jpegs]]

    def _encode_batch(self, jpegs: Sequence[bytes]) -> Tensor:
        vision_model = self.visual
        patch_embeddings = (
            vision_model.conv1(self.transform(jpegs, vision_model.proj)).flatten(2).transpose(1, 2)
        )
        class_tokens = vision_model.class_embedding.expand(len(patch_embeddings), 1, -1)
        hidden_states = vision_model.ln_pre(
            torch.cat([class_tokens, patch_embeddings], 1) + vision_model.positional_embedding
        )
        *blocks, last_block = vision_model.transformer.resblocks
        for block in blocks:
            hidden_states = self._run_block(block, hidden_states, hidden_states.shape[1])
        # Only the class token is an output, so `last_block` skips the other tokens.
        return (
            vision_model.ln_post(self._run_block(last_block, hidden_states, 1)[:, 0])
            @ vision_model.proj
        )

    def _run_block(self, block: ResidualAttentionBlock, states: Tensor, token_count: int) -> Tensor:
        """Run `block` on `states` [frames, tokens, width], for the first `token_count` tokens."""
        attention, mlp, linear = block.attn, block.mlp, self.linear
        qkv = linear(block.ln_1(states), attention.in_proj_weight, attention.in_proj_bias)
        query, key, value = (split_heads(x, attention.num_heads) for x in qkv.chunk(3, dim=-1))
        output = compute_attention(query[:, :, :token_count], key, value)
        output = linear(output, attention.out_proj.weight, attention.out_proj.bias)
        states = states[:, :token_count] + output
        activations = mlp.gelu(linear(block.ln_2(states), mlp.c_fc.weight, mlp.c_fc.bias))
        return states + linear(activations, mlp.c_proj.weight, mlp.c_proj.bias)


class ClipTextTower(TrainableTextEncoder):
    def __init__(self, name: str, config: ClipConfig) -> None:
        super().__init__()
        self.name = name
        self.clip = _create_empty_clip(config)
        del self.clip.visual, self.clip.attn_mask
        weights = read_tower_weights(resolve_model_file(name, WEIGHTS_FILE), "text")
        self.clip.load_state_dict(weights, assign=True)
        # Frame scores are unscaled cosines, so `logit_scale` gets no gradient.
        self.clip.logit_scale.requires_grad_(False)

    def forward(self, texts: Sequence[str]) -> Tensor:
        """Embed `texts` as float32 unit vectors [texts, width], averaged over token windows."""
        clip_model = self.clip
        tokens, window_weights = tokenize_windows(
            _load_tokenizer(), texts, clip_model.context_length
        )
        end_indices, token_count = tokens.argmax(dim=1), tokens.shape[1]
        device = clip_model.positional_embedding.device
        hidden_states = clip_model.token_embedding(to_device(tokens, device))
        hidden_states = hidden_states + clip_model.positional_embedding[:token_count]
        causal_mask = torch.full(
            (token_count, token_count), -torch.inf, dtype=hidden_states.dtype, device=device
        ).triu(1)
        hidden_states = clip_model.transformer(hidden_states, attn_mask=causal_mask)
        hidden_states = hidden_states[
            torch.arange(len(tokens), device=device), to_device(end_indices, device)
        ]
        projections = clip_model.ln_final(hidden_states) @ clip_model.text_projection
        vectors = functional.normalize(projections.float(), dim=-1)
        if len(vectors) == len(texts):
            return vectors
        return functional.normalize(to_device(window_weights, device) @ vectors, dim=-1)

    @translate_out_of_memory("loading the model", FREE_MEMORY_HINT)
    def prepare_inference(self, precision: str) -> None:
        device = get_default_device()
        self.to(device, resolve_dtype(device, precision)).requires_grad_(False).eval()

    def save_pretrained(self, directory: Path) -> None:
        directory.mkdir(parents=True)
        shutil.copyfile(resolve_model_file(self.name, CONFIG_FILE), directory / CONFIG_FILE)
        weights = read_tower_weights(resolve_model_file(self.name, WEIGHTS_FILE), "image")
        weights |= {key: weight.cpu().clone() for key, weight in self.clip.state_dict().items()}
        save_file(weights, directory / WEIGHTS_FILE)


def tokenize_windows(
    tokenizer: open_clip.SimpleTokenizer, queries: Sequence[str], context_length: int
) -> tuple[Tensor, Tensor]:
    """Split each of `queries` into the fewest windows of at most `context_length` tokens.

    Return the right-padded tokens [windows, length], and the weights [queries, windows] that
    average each query's windows. A query within `context_length` is one window, as in open_clip.
    """
    start_token, end_token = torch.tensor([[tokenizer.sot_token_id], [tokenizer.eot_token_id]])
    windows, window_weights = [], []
    for query in queries:
        tokens = torch.tensor(tokenizer.encode(query), dtype=torch.long)
        window_count = max(1, math.ceil(len(tokens) / (context_length - 2)))
        token_chunks = tokens.tensor_split(window_count)
        windows += [
            torch.cat([start_token, token_chunk, end_token]) for token_chunk in token_chunks
        ]
        window_weights.append(torch.full((1, window_count), 1 / window_count))
    return pad_sequence(windows, batch_first=True), torch.block_diag(*window_weights)


def _create_empty_clip(config: ClipConfig) -> open_clip.CLIP:
    """Build a CLIP from `config` on the meta device, since random initialization takes seconds."""
    with torch.device("meta"):
        return open_clip.CLIP(**config.model_cfg.model_dump())


def _fold_quick_gelu(block: ResidualAttentionBlock) -> None:
    """Replace x·sigmoid(ax) in `block` by silu(ax)/a, which runs 1 kernel instead of 3.

    The factor a, `QUICK_GELU_SCALE`, is folded into the weights of `block.mlp`.
    """
    mlp = block.mlp
    mlp.c_fc.weight.data = mlp.c_fc.weight * QUICK_GELU_SCALE
    mlp.c_fc.bias.data = mlp.c_fc.bias * QUICK_GELU_SCALE
    mlp.c_proj.weight.data = mlp.c_proj.weight / QUICK_GELU_SCALE
    mlp.gelu = nn.SiLU(inplace=True)


_load_tokenizer = cache(open_clip.SimpleTokenizer)
