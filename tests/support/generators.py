"""Tiny random chat models and Florence-2, saved with their processors, and requests for them."""

from dataclasses import replace
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
import transformers as hf
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

from support.frames import create_random_jpegs
from support.models import create_tiny_blip
from vidray.models.generators import GenerationConfig, GenerationRequest, load_trainable_generator
from vidray.schema import Prompt

# A large `initializer_range` makes the output sensitive to every input.
LAYER_CONFIG = {"hidden_size": 32, "intermediate_size": 48, "initializer_range": 0.2}
TOWER_CONFIG = LAYER_CONFIG | {
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "image_size": 32,
    "patch_size": 8,
}
IMAGE_SIZE = {"height": 32, "width": 32}
CHAT_MODELS = ("smolvlm", "idefics3", "llava", "internvl", "qwen2_vl", "qwen2_5_vl")
_MODELS_DIRECTORY = TemporaryDirectory(prefix="vidray-models-")


def _create_byte_tokenizer(*special_tokens, adds_bos_token=False, **named_tokens):
    """Return a byte-level tokenizer. <s>, <pad> and </s> are ids 0 to 2, then `special_tokens`."""
    special_tokens = ["<s>", "<pad>", "</s>", *special_tokens, *named_tokens.values()]
    tokens = [*special_tokens, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    backend_tokenizer = Tokenizer(
        models.BPE({token: token_id for token_id, token in enumerate(tokens)}, [])
    )
    backend_tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend_tokenizer.decoder = decoders.ByteLevel()
    backend_tokenizer.add_special_tokens(special_tokens)
    if adds_bos_token:
        backend_tokenizer.post_processor = processors.TemplateProcessing(
            "<s> $A", special_tokens=[("<s>", 0)]
        )
    return hf.TokenizersBackend(
        tokenizer_object=backend_tokenizer,
        bos_token="<s>",
        pad_token="<pad>",
        eos_token="</s>",
        extra_special_tokens=named_tokens,
    )


def _build_chat_template(image_markup, role_suffix=":", content_prefix=" "):
    return (
        "{% for message in messages %}{{ message.role }}{{ '"
        + role_suffix
        + content_prefix
        + "' }}"
        "{% for part in message.content %}"
        "{{ part.text if part.type == 'text' else '" + image_markup + "' }}"
        "{% endfor %}<end>{% endfor %}"
        "{% if add_generation_prompt %}{{ 'assistant" + role_suffix + "' }}{% endif %}"
    )


def create_tiny_chat_model(directory, model_type, **text_settings):
    processor, config = _BUILDERS[model_type](model_type, text_settings)
    return _save_model(directory, config, processor)


def create_tiny_florence(directory):
    tokenizer = _create_byte_tokenizer(image_token="<image>")
    image_processor = hf.CLIPImageProcessor(size=IMAGE_SIZE, do_center_crop=False)
    image_processor.image_seq_length = 17
    config = hf.Florence2Config(
        text_config={
            "model_type": "bart",
            "vocab_size": len(tokenizer),
            "d_model": 32,
            "max_position_embeddings": 128,
            "init_std": 0.3,
            "scale_embedding": True,
            **{
                f"{stack_name}_{setting}": value
                for stack_name in ("encoder", "decoder")
                for setting, value in {"layers": 2, "attention_heads": 2, "ffn_dim": 48}.items()
            },
        },
        vision_config={
            "depths": [1, 1],
            "patch_size": [7, 3],
            "patch_stride": [4, 2],
            "patch_padding": [3, 1],
            "patch_prenorm": [False, True],
            "embed_dim": [16, 32],
            "num_heads": [2, 2],
            "num_groups": [2, 2],
            "window_size": 4,
            "projection_dim": 32,
            "initializer_range": 0.2,
        },
        image_token_id=tokenizer.image_token_id,
    )
    return _save_model(directory, config, hf.Florence2Processor(image_processor, tokenizer))


def _save_model(directory, config, processor):
    torch.manual_seed(0)
    hf.AutoModelForImageTextToText.from_config(config).save_pretrained(directory)
    processor.save_pretrained(directory)
    return str(directory)


def _build_text_config(tokenizer, text_settings, **defaults):
    layer_counts = {"num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 1}
    token_ids = {
        "vocab_size": len(tokenizer),
        "bos_token_id": 0,
        "pad_token_id": 1,
        "eos_token_id": 2,
    }
    return LAYER_CONFIG | layer_counts | token_ids | {"head_dim": 16} | defaults | text_settings


def _build_smolvlm(model_type, text_settings):
    tokenizer = _create_byte_tokenizer(
        "<end>", "<fake_token_around_image>", "<global-img>", "<video>", image_token="<image>"
    )
    image_sizes = {"size": {"longest_edge": 64}, "max_image_size": {"longest_edge": 32}}
    processor_options = {
        "image_seq_len": 4,
        "chat_template": "<s>" + _build_chat_template("<image>"),
    }
    if model_type == "smolvlm":
        image_processor, video_processor = (
            hf.SmolVLMImageProcessor(**image_sizes),
            hf.SmolVLMVideoProcessor(),
        )
        processor = hf.SmolVLMProcessor(
            image_processor, tokenizer, video_processor, **processor_options
        )
    else:
        processor = hf.Idefics3Processor(
            hf.Idefics3ImageProcessor(**image_sizes), tokenizer, **processor_options
        )
    return processor, hf.AutoConfig.for_model(
        model_type,
        text_config=_build_text_config(tokenizer, text_settings, model_type="llama"),
        vision_config=dict(TOWER_CONFIG),
        scale_factor=2,
        image_token_id=tokenizer.image_token_id,
        pad_token_id=1,
    )


def _build_llava(model_type, text_settings):
    tokenizer = _create_byte_tokenizer("<end>", adds_bos_token=True, image_token="<image>")
    processor = hf.LlavaProcessor(
        hf.CLIPImageProcessor(size={"shortest_edge": 32}, crop_size=IMAGE_SIZE),
        tokenizer,
        patch_size=8,
        vision_feature_select_strategy="default",
        num_additional_image_tokens=1,
        chat_template=_build_chat_template("<image>"),
    )
    return processor, hf.LlavaConfig(
        text_config=_build_text_config(tokenizer, text_settings, model_type="mistral"),
        vision_config=TOWER_CONFIG | {"model_type": "clip_vision_model"},
        image_token_index=tokenizer.image_token_id,
    )


def _build_internvl(model_type, text_settings):
    tokenizer = _create_byte_tokenizer(
        "<end>",
        start_image_token="<img>",
        end_image_token="</img>",
        context_image_token="<IMG_CONTEXT>",
        video_token="<video>",
    )
    processor = hf.InternVLProcessor(
        hf.GotOcr2ImageProcessor(size=IMAGE_SIZE),
        tokenizer,
        hf.InternVLVideoProcessor(),
        image_seq_length=4,
        chat_template=_build_chat_template("<IMG_CONTEXT>", "\\n", ""),
    )
    return processor, hf.InternVLConfig(
        text_config=_build_text_config(tokenizer, text_settings, model_type="qwen3"),
        vision_config=dict(TOWER_CONFIG),
        image_token_id=tokenizer.context_image_token_id,
    )


def _build_qwen(model_type, text_settings):
    tokenizer = _create_byte_tokenizer(
        "<end>", "<|vision_start|>", "<|vision_end|>", "<|video_pad|>", image_token="<|image_pad|>"
    )
    image_processor = hf.Qwen2VLImageProcessor(
        patch_size=4, size={"shortest_edge": 64, "longest_edge": 1600}
    )
    chat_template = _build_chat_template("<|vision_start|><|image_pad|><|vision_end|>", "\\n", "")
    tower_config = {"depth": 2, "num_heads": 2, "patch_size": 4, "hidden_size": 32}
    if model_type == "qwen2_vl":
        processor_class = hf.Qwen2VLProcessor
        tower_config |= {"embed_dim": 32}
    else:
        processor_class = hf.Qwen2_5_VLProcessor
        tower_config |= LAYER_CONFIG | {
            "out_hidden_size": 32,
            "window_size": 16,
            "fullatt_block_indexes": [1],
        }
    rope_parameters = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 3, 3]}
    processor = processor_class(
        image_processor, tokenizer, hf.Qwen2VLVideoProcessor(), chat_template=chat_template
    )
    return processor, hf.AutoConfig.for_model(
        model_type,
        text_config=_build_text_config(tokenizer, text_settings, rope_parameters=rope_parameters),
        vision_config=tower_config,
        image_token_id=tokenizer.image_token_id,
    )


_BUILDERS = {
    "smolvlm": _build_smolvlm,
    "idefics3": _build_smolvlm,
    "llava": _build_llava,
    "internvl": _build_internvl,
    "qwen2_vl": _build_qwen,
    "qwen2_5_vl": _build_qwen,
}


@cache
def get_tiny_model(model_type):
    """Return the cached directory of a tiny `model_type`: "blip", "florence" or a chat model."""
    directory = Path(_MODELS_DIRECTORY.name) / model_type
    if model_type == "blip":
        return create_tiny_blip(directory)
    if model_type == "florence":
        return create_tiny_florence(directory)
    return create_tiny_chat_model(directory, model_type)


@cache
def get_shared_generator(model_type):
    """Return a differentiable fp32 `model_type` generator in eval mode. Do not modify it."""
    with torch.inference_mode(False):
        return load_trainable_generator(get_tiny_model(model_type), "fp32").eval()


def create_request(text, frame_count, seed=0, options=(), is_caption=False):
    """Return a request for `text` with `frame_count` random frames and random frame weights."""
    scores = torch.randn(frame_count, generator=torch.Generator().manual_seed(seed))
    prompt, jpegs = Prompt(text, options, is_caption), create_random_jpegs(frame_count, seed)
    seconds = [float(second) for second in range(frame_count)]
    return GenerationRequest(prompt, jpegs, seconds, scores.log_softmax(0))


def configure_requests(requests, max_output_tokens=6, **options):
    """Copy `requests` with a `GenerationConfig` of `max_output_tokens` and `options`."""
    config = GenerationConfig(max_output_tokens=max_output_tokens, **options)
    return [replace(request, config=config) for request in requests]


def generate_texts(generator, requests):
    return [result.text for result in generator.generate_answers(requests)]
