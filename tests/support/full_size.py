"""Random models of the real sizes, saved as model directories without any download."""

import open_clip
import transformers

from support.models import VOCABULARY_WORDS, create_random_clip_model

SPECIAL_TOKENS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
IMAGENET_STATISTICS = {"image_mean": [0.485, 0.456, 0.406], "image_std": [0.229, 0.224, 0.225]}


def create_full_size_clip(directory):
    return create_random_clip_model(directory, open_clip.get_model_config("ViT-B-16-quickgelu"))


def create_full_size_blip(directory):
    text_config = {
        "num_attention_heads": 12,
        "bos_token_id": 4,
        "sep_token_id": 3,
        "pad_token_id": 0,
    }
    # The default `initializer_range` is 1e-10, and a GPU multiplies zeros faster than other values.
    vision_config = {"image_size": 384, "initializer_range": 0.02}
    config = transformers.BlipConfig(text_config=text_config, vision_config=vision_config)
    transformers.BlipForQuestionAnswering(config).save_pretrained(directory)
    image_processor = transformers.BlipImageProcessor(size={"height": 384, "width": 384})
    tokenizer = _create_tokenizer(config.text_config.vocab_size)
    transformers.BlipProcessor(image_processor, tokenizer).save_pretrained(directory)
    return str(directory)


def create_full_size_bert(directory):
    config = transformers.BertConfig()
    transformers.BertForMaskedLM(config).save_pretrained(directory)
    _create_tokenizer(config.vocab_size).save_pretrained(directory)
    return str(directory)


def create_full_size_swin(directory):
    config = transformers.SwinConfig(embed_dim=128, depths=[2, 2, 18, 2], num_heads=[4, 8, 16, 32])
    transformers.SwinModel(config).save_pretrained(directory)
    transformers.ViTImageProcessor(**IMAGENET_STATISTICS).save_pretrained(directory)
    return str(directory)


def _create_tokenizer(vocabulary_size):
    tokens = [*SPECIAL_TOKENS, *VOCABULARY_WORDS.split()]
    tokens += [f"word{token_id}" for token_id in range(len(tokens), vocabulary_size)]
    return transformers.BertTokenizer(
        vocab={token: token_id for token_id, token in enumerate(tokens)}
    )
