"""Retriever drift during training with a random generator loss, and its benchmark."""

import json
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from support.frames import InMemoryFrameSource, create_random_jpegs
from support.noise_generator import compute_noise_loss
from support.stores import make_store, write_color_video
from vidray.models.encoders import load_encoder
from vidray.models.sevit.config import SevitConfig
from vidray.models.sevit.model import Sevit
from vidray.retrieval.frame_index import FaissIndex
from vidray.retrieval.selectors import SelectionConfig
from vidray.schema import CAPTION_PROMPT, Prompt, Sample
from vidray.store.vectors import ClipVectors
from vidray_pipelines.index.build import ensure_index

BENCHMARK_DIRECTORY = Path(__file__).parents[2] / "benchmarks"
WORDS = ["man", "woman", "dog", "car", "red", "sings", "drives", "cooks", "street", "stage", "ball"]


@pytest.fixture(scope="module")
def config(blip_directory, clip_directory):
    return SevitConfig(
        generator=blip_directory, retriever=clip_directory, selector="topk", generic_discount=0
    )


@pytest.fixture(scope="module")
def frame_source(clip_directory):
    return InMemoryFrameSource(load_encoder(clip_directory), {"clip": create_random_jpegs(12)})


def sample_random_sentences(rng, sentence_count):
    return [" ".join(rng.choice(WORDS, 7)) for _ in range(sentence_count)]


def measure_held_out_drift(config, frame_source, prompt_type, step_count=40):
    """Return the mean cosine distance that held-out sentence vectors move in `step_count` steps."""
    torch.manual_seed(0)
    rng = np.random.default_rng(0)
    model = Sevit(config, trainable=True)
    model.generator.compute_loss = compute_noise_loss
    # The embedding table would dominate the optimizer's run time.
    encoder = model.query_encoder
    encoder.clip.token_embedding.requires_grad_(False)
    held_out_texts = sample_random_sentences(rng, 50)
    initial_vectors = encoder.embed_texts(held_out_texts)
    optimizer = torch.optim.AdamW(encoder.parameters(), lr=5e-4)
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, step_count)
    for _ in range(step_count):
        questions = list(map(Prompt, sample_random_sentences(rng, 8)))
        prompts = questions if prompt_type == "questions" else [CAPTION_PROMPT] * 8
        targets = (
            sample_random_sentences(rng, 8) if prompt_type == "captions" else ["yes", "no"] * 4
        )
        model.compute_loss(prompts, frame_source.create_batch(*["clip"] * 8), targets, 0).backward()
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
    return 1 - (initial_vectors * encoder.embed_texts(held_out_texts)).sum(axis=1).mean()


@pytest.mark.parametrize(
    ("prompt_type", "max_drift"), [("questions", 0.02), ("captions", 0.02), ("one question", 0.08)]
)
def test_anchor_prevents_drift_under_noise_generator(config, frame_source, prompt_type, max_drift):
    assert (
        measure_held_out_drift(config.with_overrides(retriever_anchor=0), frame_source, prompt_type)
        > 0.2
    )
    assert measure_held_out_drift(config, frame_source, prompt_type) < max_drift


@pytest.fixture(scope="module")
def store(tmp_path_factory, clip_directory):
    directory, rng = tmp_path_factory.mktemp("drift"), np.random.default_rng(0)
    video_paths, samples = {}, []
    for split in ("train", "val", "test"):
        for color_codes in ("rg", "gb", "bb", "rr", "gg"):
            clip_id = f"{split}-{color_codes}"
            video_paths[clip_id] = write_color_video(directory / f"{clip_id}.mp4", color_codes)
            for question_index, question_text in enumerate(sample_random_sentences(rng, 3)):
                samples.append(
                    Sample(
                        f"{clip_id}-{question_index}", clip_id, "qa", split, question_text, ["red"]
                    )
                )
    store = make_store(directory / "store", video_paths, samples)
    ensure_index(store, clip_directory)
    return store


@pytest.fixture
def benchmark_globals(monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARK_DIRECTORY)
    return runpy.run_path(str(BENCHMARK_DIRECTORY / "retriever_drift.py"))


def test_benchmark_hits_match_search_of_concatenated_vectors(benchmark_globals, store):
    rng = np.random.default_rng(0)
    vectors_by_clip = {
        clip_id: rng.normal(size=(2, 8)) for clip_id in store.clips()["id"].to_pylist()
    }
    frame_index = FaissIndex(
        ClipVectors(clip_id, np.arange(2.0), frame_vectors)
        for clip_id, frame_vectors in vectors_by_clip.items()
    )
    long_videos = benchmark_globals["LongVideos"](store, frame_index, "test", seconds=4)
    query_vectors = rng.normal(size=(len(long_videos.questions), 8)).astype(np.float32)
    clip_rows = [clip for clip in store.clips().to_pylist() if clip["id"].startswith("test")]
    hits_by_query = [[] for _ in query_vectors]
    for seed in range(benchmark_globals["SHUFFLE_COUNT"]):
        for clip_group in benchmark_globals["group_clips"](clip_rows, 4, seed):
            clip_ids = [clip["id"] for clip in clip_group]
            frame_vectors = np.concatenate([vectors_by_clip[clip_id] for clip_id in clip_ids])
            concatenated_index = FaissIndex(
                [ClipVectors("joined", np.arange(len(frame_vectors)), frame_vectors)]
            )
            for sample, query_vector, sample_hits in zip(
                long_videos.questions, query_vectors, hits_by_query, strict=True
            ):
                if sample.clip in clip_ids:
                    [retrieved_frames] = concatenated_index.retrieve_frames(
                        ["joined"], query_vector[None], [SelectionConfig("topk", 1)]
                    )
                    sample_hits.append(
                        clip_ids[retrieved_frames.frame_indices[0] // 2] == sample.clip
                    )
    assert long_videos.compute_hits(query_vectors) == pytest.approx(
        list(map(np.mean, hits_by_query))
    )


@pytest.mark.parametrize(
    ("recipe_name", "precision"), [("sevit-laptop", "fp32"), ("sevit-fid", "bf16")]
)
def test_benchmark_trains_retriever(
    benchmark_globals, store, config, recipe_name, precision, monkeypatch, capsys
):
    overrides = [f"model.generator={config.generator}", f"model.retriever={config.retriever}"]
    overrides += ["optimizer.learning_rate=1e-2", "model.retriever_anchor=0", "batch_size=8"]
    overrides.append(f"engine.precision={precision}")
    cli_options = ["--steps", "3", "--minutes", "0.06"]
    monkeypatch.setattr(sys, "argv", ["", store.location, recipe_name, *overrides, *cli_options])
    benchmark_globals["main"]()
    benchmark_report = json.loads(capsys.readouterr().out)
    assert benchmark_report["completed_steps"] == 3
    for question_set_name in ("training", "tuning", "scoring"):
        assert benchmark_report[question_set_name]["questions"] == 15
        assert benchmark_report[question_set_name]["mean_cosine"] < 0.999
