"""SeViT's answers, gradients and export, on a tiny BLIP and CLIP."""

import pytest
import torch

from support.frames import InMemoryFrameSource, create_random_jpegs
from vidray.errors import ModelError
from vidray.inference.answering import answer_prompts
from vidray.models.encoders import GENERIC_QUESTIONS, load_encoder
from vidray.models.export import export_model, read_spec
from vidray.models.sevit.config import SevitConfig
from vidray.models.sevit.model import Sevit
from vidray.schema import FrameSettings, Prompt

QUESTIONS = ["what colour is the video?", "which?", "what is shown on the screen in this clip?"]


@pytest.fixture(scope="module")
def sevit_config(blip_directory, clip_directory):
    return SevitConfig(
        generator=blip_directory, retriever=clip_directory, selector="topk", max_output_tokens=6
    )


@pytest.fixture(scope="module")
def sevit(sevit_config):
    return Sevit(sevit_config)


@pytest.fixture(scope="module")
def clip_encoder(clip_directory):
    return load_encoder(clip_directory)


@pytest.fixture(scope="module")
def frame_source(clip_encoder):
    return InMemoryFrameSource(
        clip_encoder,
        {"long": create_random_jpegs(12, seed=1), "short": create_random_jpegs(2, seed=2)},
    )


def ask_question(sevit, frame_source, clip_id="long", question=QUESTIONS[0], **overrides):
    sevit_config = sevit.config.with_overrides(**overrides)
    return answer_prompts(
        sevit, [Prompt(question)], frame_source.create_batch(clip_id), sevit_config
    )[0]


@pytest.mark.parametrize("fusion", ["mar", "fid"])
def test_answer_is_independent_of_batch(sevit, sevit_config, frame_source, fusion):
    questions, clip_ids = QUESTIONS * 2, ["long"] * 3 + ["short"] * 3
    prompts, videos = list(map(Prompt, questions)), frame_source.create_batch(*clip_ids)
    answers = answer_prompts(sevit, prompts, videos, sevit_config.with_overrides(fusion=fusion))
    assert len({answer.text for answer in answers}) > 1
    for question, clip_id, answer in zip(questions, clip_ids, answers, strict=True):
        expected = ask_question(sevit, frame_source, clip_id, question, fusion=fusion)
        assert answer.text == expected.text
        for frame, expected_frame in zip(answer.evidence, expected.evidence, strict=True):
            assert vars(frame) == pytest.approx(vars(expected_frame), abs=1e-4)


@pytest.mark.parametrize("discount", [0.0, 0.7])
def test_evidence_is_top_k_by_descending_score(sevit, frame_source, clip_encoder, discount):
    query_vector, *generic_vectors = clip_encoder.embed_texts([QUESTIONS[0], *GENERIC_QUESTIONS])
    query_vector = query_vector - discount * sum(generic_vectors) / len(generic_vectors)
    similarities = (
        clip_encoder.embed_images(create_random_jpegs(12, seed=1)).astype("float32") @ query_vector
    )
    answer = ask_question(sevit, frame_source, test_k=4, generic_discount=discount)
    assert [frame.seconds for frame in answer.evidence] == (-similarities).argsort()[:4].tolist()
    assert [frame.score for frame in answer.evidence] == pytest.approx(
        sorted(similarities, reverse=True)[:4], abs=1e-5
    )


def test_evidence_has_all_frames_of_short_clip(sevit, frame_source):
    answer = ask_question(sevit, frame_source, "short")
    assert sorted(frame.seconds for frame in answer.evidence) == [0, 1]
    assert sum(frame.share for frame in answer.evidence) == pytest.approx(1)


def find_parameters_with_gradient(sevit_config, frame_source):
    sevit, prompts = Sevit(sevit_config, trainable=True), list(map(Prompt, QUESTIONS[:2]))
    sevit.compute_loss(
        prompts, frame_source.create_batch("long", "short"), ["red", "blue"], 0
    ).backward()
    weights = {name: weight for name, weight in sevit.named_parameters() if weight.requires_grad}
    return {name for name, weight in weights.items() if weight.grad.any()}


@pytest.fixture(scope="module")
def trained_parameter_names(sevit_config, frame_source):
    return find_parameters_with_gradient(sevit_config, frame_source)


def test_loss_trains_query_encoder_but_not_frame_encoder(trained_parameter_names):
    assert "query_encoder.clip.text_projection" in trained_parameter_names
    assert "query_encoder.clip.transformer.resblocks.0.mlp.c_fc.weight" in trained_parameter_names
    assert not any("visual" in name for name in trained_parameter_names)


@pytest.mark.parametrize(
    ("overrides", "frozen_module"),
    [
        ({"fusion": "fid"}, "query_encoder"),
        ({"selector": "uniform"}, "query_encoder"),
        ({"selector": "none"}, "query_encoder"),
        ({"train_retriever": False}, "query_encoder"),
        ({"train_vision": False}, "vision_model"),
        ({"train_encoder": False}, "text_encoder"),
        ({"train_embeddings": False}, "word_embeddings"),
    ],
)
def test_frozen_module_has_no_gradient(
    sevit_config, frame_source, trained_parameter_names, overrides, frozen_module
):
    assert any(frozen_module in name for name in trained_parameter_names)
    parameter_names = find_parameters_with_gradient(
        sevit_config.with_overrides(**overrides), frame_source
    )
    assert not any(frozen_module in name for name in parameter_names)


def test_feature_cache_is_shared_by_models_and_preserves_answer(sevit, sevit_config, frame_source):
    ask_question(sevit, frame_source)
    second_sevit = Sevit(sevit_config)
    answer = ask_question(second_sevit, frame_source)
    assert second_sevit.pop_cache_statistics() == (sevit_config.test_k, 0)
    second_sevit.disable_cache()
    expected = ask_question(second_sevit, frame_source)
    assert second_sevit.pop_cache_statistics().hit_count == 0
    assert answer.text == expected.text
    assert [frame.share for frame in answer.evidence] == pytest.approx(
        [frame.share for frame in expected.evidence], abs=1e-4
    )


def test_feature_cache_is_not_shared_with_modified_vision_tower(sevit, sevit_config, frame_source):
    original_answer, modified_sevit = ask_question(sevit, frame_source), Sevit(sevit_config)
    modified_sevit.generator.model.vision_model.post_layernorm.weight.neg_()
    assert ask_question(modified_sevit, frame_source) != original_answer


def test_moved_export_reproduces_answer(sevit, sevit_config, frame_source, tmp_path):
    modified_sevit = Sevit(sevit_config, trainable=True).requires_grad_(False).eval()
    with torch.no_grad():
        modified_sevit.query_encoder.clip.text_projection.neg_()
        modified_sevit.generator.model.text_decoder.cls.predictions.transform.dense.weight.neg_()
    export_model(modified_sevit, FrameSettings(fps=0.5), tmp_path / "model")
    spec = read_spec((tmp_path / "model").rename(tmp_path / "moved"))
    expected = ask_question(modified_sevit, frame_source)
    assert (
        ask_question(Sevit(spec.config), frame_source)
        == expected
        != ask_question(sevit, frame_source)
    )
    assert spec.frame_settings.fps == 0.5


def test_answering_does_not_truncate_long_question(sevit, frame_source):
    prefix = "what is shown in this clip " * 10
    red_answer, blue_answer = (
        ask_question(sevit, frame_source, "short", prefix + suffix, selector="uniform")
        for suffix in ("red", "blue")
    )
    assert {frame.share for frame in red_answer.evidence} != {
        frame.share for frame in blue_answer.evidence
    }
    with pytest.raises(ModelError, match="Shorten"):
        ask_question(sevit, frame_source, "short", prefix * 10)


def test_sevit_rejects_unsupported_fusion(sevit_config):
    with pytest.raises(ModelError, match="mar or fid"):
        Sevit(sevit_config.with_overrides(fusion="early"))
