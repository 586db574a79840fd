"""VIOLETv2 end to end: pre-training on two stores, fine-tuning, evaluation and inference."""

import json
from collections import Counter
from pathlib import Path

import pytest
from mlflow import MlflowClient
from PIL import Image
from safetensors.torch import load_file

import vidray
from support.colours import COLOURS, QUESTIONS
from support.stores import make_store
from support.training_workers import train_in_process
from support.violet import TINY_SWIN_SHAPE
from vidray.errors import RecipeError
from vidray.models.export import read_spec
from vidray.retrieval.frame_index import FaissIndex
from vidray.schema import Sample, convert_table_to_samples
from vidray.tasks import get_task_class
from vidray_jobs.recipe_files import load_recipe
from vidray_pipelines.evaluate import evaluate
from vidray_pipelines.index.build import ensure_index
from vidray_pipelines.tracking import get_tracking_uri
from vidray_pipelines.train.run import train


@pytest.fixture(scope="module")
def image_store(tmp_path_factory):
    directory, image_paths, samples = tmp_path_factory.mktemp("images"), {}, []
    for color_name, rgb_color in COLOURS.items():
        image_paths[color_name] = directory / f"{color_name}.png"
        Image.new("RGB", (64, 48), rgb_color).save(image_paths[color_name])
        samples += [
            Sample(f"{color_name}{i}", color_name, "caption", "train", f"a {color_name} screen")
            for i in range(3)
        ]
        samples.append(
            Sample(f"{color_name}?", color_name, "qa", "train", "what?", [f"a {color_name} screen"])
        )
    return make_store(directory / "store", image_paths, samples)


@pytest.fixture(scope="module")
def recipe_factory(cluster, solid_color_store, bert_directory, clip_directory):
    def load_tiny_recipe(*overrides):
        model_overrides = [
            f"model.backbone={json.dumps(TINY_SWIN_SHAPE)}",
            "model.backbone_init=random",
            "model.side=64",
        ]
        model_overrides += [
            f"model.text_init={bert_directory}",
            f"model.shortlist_encoder={clip_directory}",
        ]
        training_overrides = [
            "optimizer.learning_rate=3e-3",
            "model.backbone_rate=0.1",
            "model.fusion_layers=2",
        ]
        return load_recipe(
            "violet-tiny",
            [
                f"store={solid_color_store.location}",
                *model_overrides,
                *training_overrides,
                *overrides,
            ],
        )

    return load_tiny_recipe


@pytest.fixture(scope="module")
def pretraining_result(recipe_factory, image_store, teacher_directories):
    batch_overrides = [
        f"more_stores={image_store.location}",
        "workers=2",
        "batch_size=8",
        "micro_batch_size=2",
        "engine.zero_stage=2",
    ]
    target_overrides = [
        "model.pretraining.targets=[pixel, sif]",
        "model.pretraining.masking=attended",
    ]
    teacher_override = f"model.pretraining.teachers.sif={teacher_directories['sif']}"
    return train(
        recipe_factory(
            *batch_overrides,
            *target_overrides,
            teacher_override,
            "epochs=2",
            "engine.precision=bf16",
        )
    )


@pytest.fixture(scope="module")
def fine_tuning_result(recipe_factory, pretraining_result):
    model_overrides = [
        f"model.weights={pretraining_result.model_uri}",
        "model.side=128",
        "val_split=none",
    ]
    data_overrides = [
        "more_stores=" + json.dumps([recipe_factory().store] * 14),
        "epochs=1",
        "batch_size=6",
    ]
    with train_in_process():
        return train(recipe_factory("name=violet-qa", "task=qa", *model_overrides, *data_overrides))


def test_pretraining_masks_videos_but_not_images(pretraining_result):
    client = MlflowClient(get_tracking_uri())
    point_counts = {
        name: len(client.get_metric_history(pretraining_result.run_id, f"loss/{name}"))
        for name in ("vtm", "mlm", "pixel", "sif")
    }
    # Each epoch has two steps of videos and one of images.
    assert point_counts == {"vtm": 6, "mlm": 6, "pixel": 4, "sif": 4}
    losses = [
        point.value for point in client.get_metric_history(pretraining_result.run_id, "val/loss")
    ]
    assert pretraining_result.metrics["val/loss"] == min(losses)
    preview_paths = [
        file.path for file in client.list_artifacts(pretraining_result.run_id, "masking")
    ]
    assert preview_paths == ["masking/step-000003.png", "masking/step-000006.png"]
    weights = load_file(Path(pretraining_result.model) / "violet.safetensors")
    key_prefixes = {name.partition(".")[0] for name in weights}
    assert key_prefixes == {"backbone", "video", "text", "fusion", "heads", "pretraining"}
    assert not any("teacher" in name for name in weights)


def test_ask_reproduces_evaluation_of_fine_tuned_model(
    fine_tuning_result, solid_color_store, tmp_path, local_execution
):
    assert read_spec(fine_tuning_result.model).config.side == 64
    result = evaluate(solid_color_store.location, "qa", model=fine_tuning_result.model_uri)
    assert (result.count, result.metrics["accuracy"]) == (18, 100)
    predictions = map(json.loads, Path(result.predictions).read_text().splitlines())
    expected_prediction = next(
        prediction for prediction in predictions if prediction["id"] == "test-blue-2-qa0"
    )
    video_path = Path(solid_color_store.location).parent / "test-blue-2.mp4"
    answer = vidray.ask(
        video_path, QUESTIONS[0], model=fine_tuning_result.model, evidence_image=tmp_path / "a.png"
    )
    assert answer.text == expected_prediction["prediction"] == "blue"
    for frame, expected_frame in zip(answer.evidence, expected_prediction["evidence"], strict=True):
        assert vars(frame) == pytest.approx(expected_frame, abs=1e-4)
    assert Image.open(tmp_path / "a.png").width > 500
    assert len(vidray.caption(video_path, model=fine_tuning_result.model, k=3).evidence) == 3


def test_question_batches_do_not_split_clips(fine_tuning_result, solid_color_store):
    task = get_task_class("qa")(
        solid_color_store, "test", read_spec(fine_tuning_result.model).config
    )
    task.batch_size = 3
    examples = task.select_examples()
    clip_id_batches = [
        examples.take(row_indices)["clip"].to_pylist()
        for row_indices in task.compute_batch_indices(examples)
    ]
    assert list(map(len, clip_id_batches)) == [4, 4, 4, 4, 2]
    assert set(
        Counter(clip_id for batch in clip_id_batches for clip_id in set(batch)).values()
    ) == {1}


def test_retrieval_and_search_rerank_clip_shortlist(
    pretraining_result, solid_color_store, clip_directory
):
    result = evaluate(
        solid_color_store.location, "retrieval", model=pretraining_result.model, shortlist=3
    )
    assert result.protocol == "matching head, CLIP's best 3 of 9 clips, even frames"
    config = read_spec(pretraining_result.model).config
    faiss_index = FaissIndex(ensure_index(solid_color_store, clip_directory).read_vectors())

    def compute_ranks(config):
        task = get_task_class("retrieval")(solid_color_store, "test", config)
        batch = task.collate_batch(convert_table_to_samples(task.select_examples()))
        predictions = task.predict_batch(
            task.load_model(), batch.attach_index(task.retriever and faiss_index)
        )
        return [prediction["above"] for prediction in predictions]

    assert compute_ranks(config.with_overrides(shortlist=9)) == compute_ranks(config)
    clip_ranks = compute_ranks(get_task_class("retrieval").read_model_spec(clip_directory).config)
    predictions = map(json.loads, Path(result.predictions).read_text().splitlines())
    assert [max(prediction["above"], 2) for prediction in predictions] == [
        max(rank, 2) for rank in clip_ranks
    ]

    clip_hits = vidray.search(
        solid_color_store.location, "a red screen", top=6, model=clip_directory
    )
    hits = vidray.search(
        solid_color_store.location,
        "a red screen",
        top=6,
        model=pretraining_result.model,
        shortlist=6,
    )
    assert {(h.clip, h.seconds) for h in hits} == {(h.clip, h.seconds) for h in clip_hits}
    assert [hit.score for hit in hits] == sorted((hit.score for hit in hits), reverse=True)
    assert {hit.score for hit in hits}.isdisjoint(hit.score for hit in clip_hits)


def test_training_rejects_multi_token_answers(recipe_factory, image_store):
    with pytest.raises(RecipeError, match="one word of its vocabulary"):
        train(recipe_factory("task=qa", f"store={image_store.location}"))


def test_pretraining_rejects_micro_batch_without_negatives(recipe_factory):
    with pytest.raises(RecipeError, match="must be at least 2"):
        train(recipe_factory("micro_batch_size=1"))


def test_pretraining_without_text_has_one_sample_per_video(
    recipe_factory, solid_color_store, image_store
):
    config = recipe_factory("model.pretraining.use_text=false").model
    video_task, image_task = (
        get_task_class("pretrain")(s, "train", config) for s in (solid_color_store, image_store)
    )
    clip_ids = [sample.clip for sample in convert_table_to_samples(video_task.load_samples())]
    assert clip_ids == sorted(set(solid_color_store.samples(split="train")["clip"].to_pylist()))
    assert len(image_task.load_samples()) == 0
