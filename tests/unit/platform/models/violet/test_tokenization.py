"""VIOLETv2's token layouts and text limits."""

import random
import shutil

import pytest
import torch

from support.violet import create_random_videos, create_tiny_violet_config, generate_answers
from vidray.errors import ModelError
from vidray.models.violet.model import Violet
from vidray.models.violet.tokenization import TaskTokenizer
from vidray.schema import CAPTION_PROMPT, Prompt
from vidray_jobs.recipe_files import load_recipe


@pytest.fixture(scope="module")
def tokenizer(bert_directory):
    return TaskTokenizer(bert_directory)


def repeat_word(token_count, word="red"):
    """Return a text of `token_count` tokens."""
    return " ".join([word] * token_count)


def test_tokenizer_rejects_model_without_vocabulary(bert_directory, tmp_path):
    shutil.copy(f"{bert_directory}/config.json", tmp_path)
    with pytest.raises(ModelError, match="no vocabulary"):
        TaskTokenizer(str(tmp_path))


@pytest.mark.parametrize(
    ("prompt", "token_limit", "expected"),
    [
        (Prompt("what is this?"), None, "what is this ? answer : [MASK]"),
        (Prompt("what is this?"), 4, "what is answer : [MASK]"),
        (Prompt("a _____ screen"), None, "a [MASK] screen"),
        (Prompt("this is a _____ screen"), 4, "a [MASK]"),
        (Prompt("[MASK]"), None, "[ m ##a ##s ##k ] answer : [MASK]"),
        (Prompt("?", ["a", "b"]), None, "? [SEP] option 0 : a [SEP] option 1 : b [MASK]"),
    ],
)
def test_question_layout_matches_paper(tokenizer, prompt, token_limit, expected):
    token_batch = tokenizer.pad_batch([tokenizer.tokenize_question(prompt, token_limit)])
    tokens = tokenizer.bert_tokenizer.convert_ids_to_tokens(token_batch.ids[0].tolist())
    assert tokens == ["[CLS]", *expected.split(), "[SEP]"]


@pytest.mark.parametrize("recipe_name", ["violet-tiny", "violet-finetune"])
def test_general_recipes_set_no_text_limit(recipe_name):
    config = load_recipe(recipe_name, ["store=store"]).model
    assert (config.max_input_tokens, config.max_output_tokens) == (None, None)


def test_default_config_trains_on_untruncated_texts(bert_directory):
    model = Violet(
        create_tiny_violet_config(bert_directory, side=32, pretraining={"targets": []}),
        trainable=True,
    )
    text_lengths, videos = [], create_random_videos(model.config, 0)
    model.network.text.register_forward_hook(lambda _, x, y: text_lengths.append(y.shape[1]))
    model.compute_pretraining_losses([repeat_word(510)], videos, False)
    model.compute_retrieval_loss([repeat_word(510)], videos)
    model.compute_loss([CAPTION_PROMPT], videos, [repeat_word(510)], 0)
    model.compute_loss([Prompt(repeat_word(507))], videos, ["red"], 0)
    assert text_lengths == [512] * 4


@pytest.mark.parametrize("seed", range(5))
def test_input_limit_truncates_question_but_no_option(tokenizer, seed):
    rng = random.Random(seed)
    token_limit, question_length = rng.randint(3, 40), rng.randint(1, 600)
    option_lengths = {word: rng.randint(1, 100) for word in ("red", "green", "blue")}
    options = [repeat_word(length, word) for word, length in option_lengths.items()]
    prompt = Prompt(repeat_word(question_length, "screen"), options)
    digits_text = tokenizer.decode_tokens(tokenizer.tokenize_question(prompt, token_limit))
    matching_texts = map(
        tokenizer.decode_tokens, tokenizer.tokenize_options(prompt, token_limit, True)
    )
    for matching_text, (word, length) in zip(matching_texts, option_lengths.items(), strict=True):
        for text in (digits_text, matching_text):
            assert text.count(word) == length
            assert text.count("screen") == min(question_length, token_limit - 2)


@pytest.mark.parametrize(("choice", "error_indices"), [("matching", [3]), ("digits", [3, 4, 5])])
def test_check_texts_counts_truncations_and_reports_errors(bert_directory, choice, error_indices):
    config = create_tiny_violet_config(bert_directory, max_input_tokens=10, choice=choice)
    prompts = [
        Prompt(repeat_word(8)),
        Prompt(repeat_word(9), ["red", "blue"]),
        Prompt(repeat_word(600)),
        Prompt("?", [repeat_word(600), "blue"]),
        Prompt("?", [repeat_word(300), repeat_word(300, "blue")]),
        Prompt("?", list("abcdefghijk")),
    ]
    report = config.check_texts(prompts, ["blue"] * len(prompts))
    assert (sorted(report.errors), report.truncated_prompt_count) == (error_indices, 2)
    assert "the limit is 512" in report.errors[3]
    inference_report = config.check_texts(prompts)
    assert sorted(inference_report.errors) == [2, *error_indices]
    assert inference_report.truncated_prompt_count == 0


def test_output_limit_equals_longest_caption_length(bert_directory):
    config = create_tiny_violet_config(bert_directory, side=32)
    prompts, targets = [CAPTION_PROMPT] * 3, list(map(repeat_word, (5, 70, 511)))
    report = config.check_texts(prompts, targets)
    assert (list(report.errors), report.truncated_target_count) == ([2], 0)
    model = Violet(config.fit_output_limit(report.longest_target_tokens))
    assert model.config.max_output_tokens == 72
    with torch.no_grad():
        model.network.heads["words"].decoder.bias[model.tokenizer.get_answer_id("red")] = 1e3
    [answer] = generate_answers(model, [CAPTION_PROMPT], [0])
    assert answer.text.startswith(targets[1])

    limited_config = config.with_overrides(max_output_tokens=7)
    assert limited_config.check_texts(prompts, targets).truncated_target_count == 2
    assert limited_config.fit_output_limit(72).max_output_tokens == 7
