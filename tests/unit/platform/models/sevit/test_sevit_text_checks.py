"""Token limits and text length checks, for each generator type."""

import json
import shutil
from dataclasses import replace
from functools import cache
from pathlib import Path

import open_clip
import pytest
import torch
from torch.nn.functional import normalize
from transformers import BertTokenizer

from support.generators import create_request, create_tiny_chat_model, get_tiny_model
from support.reference_sevit import load_reference_clip
from vidray.errors import ModelError
from vidray.models.config import TextReport
from vidray.models.encoders import load_encoder
from vidray.models.generators import get_generator_class, load_generator
from vidray.models.sevit.config import SevitConfig
from vidray.schema import CAPTION_PROMPT, Prompt
from vidray_jobs.recipe_files import load_recipe

GENERATOR_TYPES = ["blip", "florence", "llava"]
CHAT_CONTEXT_LENGTH = 400


@pytest.fixture(scope="module")
def generator_directories(blip_directory, tmp_path_factory):
    root_directory = tmp_path_factory.mktemp("generators")
    llava_directory = create_tiny_chat_model(
        root_directory / "llava", "llava", max_position_embeddings=CHAT_CONTEXT_LENGTH
    )
    return {
        "blip": blip_directory,
        "florence": get_tiny_model("florence"),
        "llava": llava_directory,
    }


@pytest.fixture(scope="module")
def generator_loader(generator_directories):
    """A cached loader of a generator and its config, which sets no token limit."""

    @cache
    def load_generator_and_config(generator_type):
        config = SevitConfig(generator=generator_directories[generator_type], train_k=2, test_k=2)
        return load_generator(config.generator), config

    return load_generator_and_config


def build_request(config, question, options=()):
    return replace(create_request(question, 2, options=options), config=config.generation_config)


def compute_loss(generator, config, question, target, options=()):
    return generator.compute_loss([build_request(config, question, options)], [target]).item()


@pytest.mark.parametrize("recipe_name", ["sevit-mar", "sevit-fid", "sevit-laptop"])
def test_general_recipe_sets_no_token_limit(recipe_name):
    config = load_recipe(recipe_name, ["store=s"]).model
    assert (config.max_input_tokens, config.max_output_tokens) == (None, None)


@pytest.mark.parametrize("generator_type", GENERATOR_TYPES)
def test_default_loss_depends_on_end_of_long_text(generator_loader, generator_type):
    generator, config = generator_loader(generator_type)
    prefix = "x " * 40
    losses = {
        compute_loss(generator, config, prefix + question_end, prefix + target_end)
        for question_end, target_end in ("aa", "ab", "ba")
    }
    assert len(losses) == 3


@pytest.mark.parametrize("generator_type", GENERATOR_TYPES)
def test_explicit_limits_never_truncate_options(generator_loader, generator_type):
    generator, config = generator_loader(generator_type)
    options = ["x " * 10 + "a", "x " * 10 + "b"]
    limited_config = config.with_overrides(max_input_tokens=8, max_output_tokens=2)
    sample = "which?", options[1], options
    assert compute_loss(generator, limited_config, *sample) == compute_loss(
        generator, config, *sample
    )


@pytest.mark.parametrize("generator_type", GENERATOR_TYPES)
def test_reported_truncation_matches_loss(generator_loader, generator_type):
    generator, config = generator_loader(generator_type)
    limited_config = config.with_overrides(max_input_tokens=6, max_output_tokens=5)
    prompts, targets, changed_prompt_count, changed_target_count = [], [], 0, 0
    for length in range(3, 9):
        prompts += [Prompt("x" * length), Prompt("x")]
        targets += ["x", "x" * length]
        is_changed = [
            compute_loss(generator, limited_config, *sample)
            != compute_loss(generator, config, *sample)
            for sample in (("x" * length, "x"), ("x", "x" * length))
        ]
        changed_prompt_count += is_changed[0]
        changed_target_count += is_changed[1]
    assert 0 < changed_prompt_count < 6
    assert 0 < changed_target_count < 6
    longest_target_tokens = len(generator.text_tokenizer.encode_answer("x" * 8)) + 1
    expected = TextReport({}, changed_prompt_count, changed_target_count, longest_target_tokens)
    assert limited_config.check_texts(prompts, targets) == expected
    assert config.check_texts(prompts, targets) == TextReport(
        longest_target_tokens=longest_target_tokens
    )
    assert limited_config.check_texts(prompts) == TextReport()


@pytest.mark.parametrize("generator_type", GENERATOR_TYPES)
@pytest.mark.parametrize("long_field", ["question", "target"])
def test_check_texts_rejects_only_texts_above_context_length(
    generator_loader, generator_type, long_field
):
    generator, config = generator_loader(generator_type)
    texts = ["?" * length for length in range(1, 520)]
    samples = [(text, "x") if long_field == "question" else ("x", text) for text in texts]
    report = config.check_texts(
        [Prompt(question) for question, _ in samples], [target for _, target in samples]
    )
    first_error_index = min(report.errors)
    assert list(report.errors) == list(range(first_error_index, len(samples)))
    assert compute_loss(generator, config, *samples[first_error_index - 1]) > 0
    with pytest.raises(ModelError) as error_info:
        compute_loss(generator, config, *samples[first_error_index])
    assert str(error_info.value) == report.errors[first_error_index]


def test_chat_loss_batches_long_prompt_with_long_target(generator_loader):
    generator, config = generator_loader("llava")
    long_text = "x" * (CHAT_CONTEXT_LENGTH // 2 - 20)
    requests = [build_request(config, long_text), build_request(config, "x")]
    expected = [compute_loss(generator, config, *s) for s in ((long_text, "x"), ("x", long_text))]
    loss = generator.compute_loss(requests, ["x", long_text]).item()
    assert loss == pytest.approx(sum(expected) / 2, abs=1e-4)


def test_check_texts_needs_no_weights_and_counts_reference_tokens(blip_directory, tmp_path):
    directory = shutil.copytree(
        blip_directory, tmp_path / "blip", ignore=shutil.ignore_patterns("*.safetensors")
    )
    config, target = SevitConfig(generator=str(directory)), "a red video shown on screen " * 9
    report = config.check_texts([CAPTION_PROMPT] * 2, ["red", target])
    expected = len(BertTokenizer.from_pretrained(directory)(target).input_ids) - 1
    assert config.fit_output_limit(report.longest_target_tokens).max_output_tokens == expected == 55


def test_fit_output_limit_keeps_explicit_limit_and_minimum():
    assert SevitConfig(max_output_tokens=10).fit_output_limit(50).max_output_tokens == 10
    assert SevitConfig().fit_output_limit(3).max_output_tokens == 32


def test_check_texts_skips_endpoint():
    config = SevitConfig(generator="http://127.0.0.1:1/v1#model")
    assert config.check_texts([Prompt("x " * 9000)]) == TextReport()


@torch.inference_mode()
def test_long_query_is_mean_of_open_clip_vectors_of_its_windows(clip_directory):
    texts = ["a red dog " * 20, "the blue car " * 20, "who sings?"]
    vectors = load_reference_clip(clip_directory)[0].encode_text(
        open_clip.tokenize(texts), normalize=True
    )
    expected = torch.stack([normalize(vectors[0] + vectors[1], dim=0), vectors[2]])
    query_vectors = torch.from_numpy(
        load_encoder(clip_directory).embed_texts([texts[0] + texts[1], texts[2]])
    )
    torch.testing.assert_close(query_vectors, expected, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize(
    "overrides",
    [
        {"do_normalize": False},
        {"resample": 2},
        {"rescale_factor": 1.0},
        {"size": {"height": 64, "width": 64}},
    ],
)
def test_blip_rejects_unsupported_preprocessing(blip_directory, tmp_path, overrides):
    path = Path(shutil.copytree(blip_directory, tmp_path / "blip")) / "processor_config.json"
    processor_config = json.loads(path.read_text())
    processor_config["image_processor"] |= overrides
    path.write_text(json.dumps(processor_config))
    with pytest.raises(ModelError, match=f"has {next(iter(overrides))}="):
        load_generator(str(path.parent))


@pytest.mark.parametrize("config_text", ["{", "[]", "[" * 100_000], ids=["cut", "list", "nested"])
def test_generator_class_rejects_invalid_config(tmp_path, config_text):
    (tmp_path / "config.json").write_text(config_text)
    with pytest.raises(ModelError, match="not a JSON object"):
        get_generator_class(str(tmp_path))
