"""The retriever anchor's loss, on a tiny CLIP."""

import pytest
from torch.nn.functional import cosine_similarity

from support.frames import InMemoryFrameSource, create_random_jpegs
from vidray.models.encoders import load_encoder
from vidray.models.sevit import anchor
from vidray.models.sevit.config import SevitConfig
from vidray.models.sevit.model import Sevit
from vidray.schema import Prompt
from vidray_jobs.recipe_files import list_shipped_recipes, load_recipe


@pytest.fixture(scope="module")
def sevit_config(blip_directory, clip_directory):
    return SevitConfig(
        generator=blip_directory, retriever=clip_directory, selector="topk", generic_discount=0
    )


@pytest.fixture(scope="module")
def frame_source(clip_directory):
    return InMemoryFrameSource(load_encoder(clip_directory), {"clip": create_random_jpegs(12)})


def test_anchor_loss_is_weighted_cosine_distance(
    sevit_config, frame_source, clip_directory, monkeypatch
):
    monkeypatch.setattr(anchor, "REFERENCE_TEXTS", ["a dog", "a street"])
    questions, targets = ["what is red?", "who sings?"], ["a car", "man"]
    loss_by_weight = {}
    for anchor_weight in (0, 0.3):
        model = Sevit(
            sevit_config.with_overrides(retriever_anchor=anchor_weight), trainable=True
        ).eval()
        model.query_encoder.clip.text_projection.data[:8] = 0
        prompts, videos = list(map(Prompt, questions)), frame_source.create_batch("clip", "clip")
        loss_by_weight[anchor_weight] = model.compute_loss(prompts, videos, targets, 0).item()
    pretrained_encoder = load_encoder(clip_directory).load_trainable_text_encoder()
    expected = sum(
        1 - cosine_similarity(model.query_encoder(texts), pretrained_encoder(texts)).mean().item()
        for texts in (questions, [*targets, "a dog", "a street"])
    )
    assert expected > 0.05
    assert loss_by_weight[0.3] - loss_by_weight[0] == pytest.approx(0.3 * expected, abs=1e-5)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_anchor_loss_is_zero_for_pretrained_weights(sevit_config, precision):
    model = Sevit(sevit_config, trainable=True, precision=precision)
    for discount in (0, 0.7):
        query_vectors = model.query_encoder.embed_questions(["who sings?"], discount)
        assert (
            model.anchor.compute_loss(["who sings?"], query_vectors, discount, ["man"]).item()
            < 1e-9
        )


def test_anchor_adds_no_parameter_or_state(sevit_config):
    anchored_model, unanchored_model = (
        Sevit(sevit_config.with_overrides(retriever_anchor=weight), trainable=True)
        for weight in (1, 0)
    )
    assert list(anchored_model.state_dict()) == list(unanchored_model.state_dict())
    assert len(list(anchored_model.parameters())) == len(list(unanchored_model.parameters()))


def test_anchor_exists_only_while_retriever_is_trained(sevit_config):
    assert Sevit(sevit_config).anchor is None
    assert Sevit(sevit_config.with_overrides(train_retriever=False), trainable=True).anchor is None
    assert Sevit(sevit_config.with_overrides(fusion="fid"), trainable=True).anchor is None


@pytest.mark.parametrize(
    "recipe_name", [name for name in list_shipped_recipes() if name.startswith("sevit")]
)
def test_shipped_recipe_anchors_retriever(recipe_name):
    sevit_config = load_recipe(recipe_name, ["store=s"]).model
    assert (
        (sevit_config.get_warm_up_config() or sevit_config).retriever_anchor
        == SevitConfig().retriever_anchor
        > 0
    )
