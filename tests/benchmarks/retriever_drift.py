"""Trains a SeViT recipe in one process, and scores its retriever on long videos before and after.

    PYTHONPATH=tests python tests/benchmarks/retriever_drift.py STORE RECIPE [key=value ...]

STORE is indexed and has questions in the splits train, val and test. Each step count is a separate
run with its own learning-rate schedule, and prints one JSON line. A recipe with a warm-up runs only
that stage, since the second stage freezes the retriever.

A long video is a group of one split's clips, represented by their stored vectors. A hit is a
question whose best frame lies in its own clip. Choose settings on `tuning` (the val clips) and
`training` (the train clips), and report `scoring` (the test clips).
"""

import argparse
import json
import math
import sys
import time
from dataclasses import asdict
from functools import cache, partial
from itertools import islice

import numpy as np
import torch
from clip_groups import MIN_WORDS, group_clips

from support.noise_generator import compute_noise_loss
from vidray.metrics.intervals import estimate_mean, estimate_mean_and_gain
from vidray.models.encoders import GENERIC_QUESTIONS, load_encoder
from vidray.models.registry import load_model
from vidray.models.sevit.config import SevitConfig
from vidray.retrieval.frame_index import FaissIndex
from vidray.runtime.devices import get_default_device
from vidray.schema import convert_table_to_samples
from vidray.store import Store
from vidray.store.vectors import StoredVectors
from vidray.tasks import get_task_class
from vidray_jobs.recipe_files import load_recipe
from vidray_pipelines.train.engine import create_optimizer
from vidray_pipelines.train.schedule import SampleSource, Schedule

SPLITS = {"training": "train", "tuning": "val", "scoring": "test"}
DISCOUNTS = {"plain": 0.0, "discounted": SevitConfig().generic_discount}
SHUFFLE_COUNT = 10
QUERY_BATCH_SIZE = 256
LOG_INTERVAL_STEPS = 20


class LongVideos:
    """The questions of `split`, each asked about `SHUFFLE_COUNT` groupings of its clips."""

    def __init__(self, store, index, split, seconds):
        samples = convert_table_to_samples(store.samples("qa", split))
        clip_ids = {sample.clip for sample in samples}
        clips = [clip for clip in store.clips().to_pylist() if clip["id"] in clip_ids]
        self.index, self.clip_ids = index, [clip["id"] for clip in clips]
        # [shuffles, clips]: the index of each clip's long video, or -1 if it is in none.
        self.video_indices = np.full((SHUFFLE_COUNT, len(clips)), -1)
        for seed, row in enumerate(self.video_indices):
            for video_index, group in enumerate(group_clips(clips, seconds, seed)):
                row[[self.clip_ids.index(clip["id"]) for clip in group]] = video_index
        grouped_ids = set(np.compress((self.video_indices >= 0).any(axis=0), self.clip_ids))
        self.questions = [
            sample
            for sample in samples
            if sample.clip in grouped_ids and len(sample.text.split()) >= MIN_WORDS
        ]
        if not self.questions:
            sys.exit(f"The split {split!r} has no long video of {seconds:g} s with questions.")

    def embed_questions(self, encoder):
        """Return the `encoder` vectors of the questions, and the mean for `GENERIC_QUESTIONS`."""
        question_texts = [sample.text for sample in self.questions]
        batch_offsets = range(0, len(question_texts), QUERY_BATCH_SIZE)
        vector_batches = [
            encoder.embed_texts(question_texts[offset : offset + QUERY_BATCH_SIZE])
            for offset in batch_offsets
        ]
        return np.concatenate(vector_batches), encoder.embed_texts(GENERIC_QUESTIONS).mean(axis=0)

    def compute_hits(self, query_vectors):
        """Return, per row of `query_vectors`, the fraction of shuffles that rank its clip first."""
        clip_scores = self.index.compute_clip_scores(self.clip_ids, query_vectors)
        source_clip_indices = np.array(
            [self.clip_ids.index(sample.clip) for sample in self.questions]
        )
        source_video_indices = self.video_indices[:, source_clip_indices]
        same_video_mask = self.video_indices[:, None, :] == source_video_indices[:, :, None]
        hits = np.where(same_video_mask, clip_scores, -np.inf).argmax(axis=2) == source_clip_indices
        return np.average(hits, axis=0, weights=source_video_indices >= 0)

    def compare_embeddings(self, pretrained_embeddings, tuned_embeddings):
        clip_ids = [sample.clip for sample in self.questions]
        result = {
            "questions": len(clip_ids),
            "mean_cosine": round(
                float((pretrained_embeddings[0] * tuned_embeddings[0]).sum(axis=1).mean()), 5
            ),
        }
        for discount_name, discount in DISCOUNTS.items():
            hits_before, hits_after = (
                self.compute_hits(query_vectors - discount * generic_vector)
                for query_vectors, generic_vector in (pretrained_embeddings, tuned_embeddings)
            )
            estimates = (
                estimate_mean(hits_before, clip_ids),
                *estimate_mean_and_gain(hits_after, hits_before, clip_ids),
            )
            result[discount_name] = {
                key: [round(bound, 1) for bound in asdict(value).values()]
                for key, value in zip(("pretrained", "tuned", "change"), estimates, strict=True)
            }
        return result


def cache_frame_inputs(model):
    """Cache frame features if the vision tower of `model` is frozen, else BLIP's resized pixels."""
    generator = model.generator
    vision_tower = torch.nn.ModuleList(generator.get_vision_modules())
    if not any(weight.requires_grad for weight in vision_tower.parameters()):
        compute_features, features_by_jpeg = generator.feature_cache.get_features, {}

        def get_features(jpeg_groups):
            jpegs = dict.fromkeys(jpeg for jpeg_group in jpeg_groups for jpeg in jpeg_group)
            if missing_jpegs := [jpeg for jpeg in jpegs if jpeg not in features_by_jpeg]:
                features_by_jpeg.update(
                    zip(missing_jpegs, compute_features([missing_jpegs])[0], strict=True)
                )
            return [[features_by_jpeg[jpeg] for jpeg in jpeg_group] for jpeg_group in jpeg_groups]

        generator.feature_cache.get_features = get_features
    elif transform := getattr(generator, "transform", None):
        reference_tensor = next(vision_tower.parameters())
        get_pixels = cache(lambda jpeg: transform([jpeg], reference_tensor))
        generator.transform = lambda jpegs, _: torch.cat(list(map(get_pixels, jpegs)))


def create_schedule(recipe, sample_count, step_count):
    """Return the one-worker schedule of `recipe`, with as many epochs as `step_count` needs."""
    epoch_count = math.ceil(step_count / math.ceil(sample_count / recipe.batch_size))
    # Without `micro_batch_size`, a step is one pass, with the same gradient as two micro-batches.
    micro_batch_size = recipe.micro_batch_size or recipe.batch_size
    recipe = recipe.with_overrides(epochs=epoch_count, max_steps=step_count)
    return Schedule(recipe, [SampleSource(sample_count)], 1, micro_batch_size)


def run_steps(model, task, frame_index, schedule):
    """Train `model` and yield each step's loss. As in DeepSpeed, AdamW updates fp32 weights."""
    optimizer = create_optimizer(model, schedule)
    weights = [
        weight for parameter_group in optimizer.param_groups for weight in parameter_group["params"]
    ]
    for parameter_group in optimizer.param_groups:
        parameter_group["params"] = [
            weight.detach().float().clone() for weight in parameter_group["params"]
        ]
        parameter_group["peak_lr"] = parameter_group["lr"]
    master_weights = [
        weight for parameter_group in optimizer.param_groups for weight in parameter_group["params"]
    ]
    for weight in master_weights:
        weight.grad = torch.zeros_like(weight)
    gradients = [weight.grad for weight in master_weights]
    samples, clip_norm = (
        convert_table_to_samples(task.load_samples()),
        schedule.recipe.optimizer.clip_norm,
    )
    micro_batches = (
        (micro_batch, schedule.compute_anneal_factor(epoch))
        for epoch in range(schedule.epoch_count)
        for micro_batch in schedule.iter_micro_batches(epoch, rank=0)
    )
    for step in range(schedule.step_count):
        step_loss = 0.0
        for micro_batch, anneal_factor in islice(micro_batches, schedule.accumulation_steps):
            torch.manual_seed(micro_batch.seed)
            batch = task.collate_batch(
                [samples[row_index] for row_index in micro_batch.row_indices], micro_batch.seed
            )
            losses = task.compute_losses(model, batch.attach_index(frame_index), anneal_factor)
            loss = sum(losses.values()) * micro_batch.weight
            loss.backward()
            step_loss += loss.detach()
        for parameter_group in optimizer.param_groups:
            parameter_group["lr"] = parameter_group["peak_lr"] * schedule.compute_lr_factor(step)
        with torch.no_grad():
            # A weight that the task's loss does not use has a gradient of zero.
            step_gradients = [
                torch.zeros_like(weight) if weight.grad is None else weight.grad
                for weight in weights
            ]
            torch._foreach_copy_(gradients, step_gradients)
            if clip_norm:
                torch.nn.utils.clip_grad_norm_(master_weights, clip_norm)
            optimizer.step()
            torch._foreach_copy_(weights, master_weights)
        model.zero_grad()
        yield step_loss


def measure_drift(recipe, task, frame_index, long_videos, step_count, deadline, noise_std):
    """Train from the pretrained weights until `step_count` steps or `deadline` (monotonic)."""
    torch.manual_seed(recipe.seed)
    model = load_model(task.config, trainable=True, precision=recipe.engine.precision)
    if noise_std:
        model.generator.requires_grad_(False)
        model.generator.compute_loss = partial(compute_noise_loss, standard_deviation=noise_std)
    else:
        cache_frame_inputs(model)
    encoder = model.query_encoder
    pretrained_embeddings = {
        split_name: videos.embed_questions(encoder) for split_name, videos in long_videos.items()
    }
    schedule = create_schedule(recipe, len(task.load_samples()), step_count)
    losses, start_time = [], time.monotonic()
    for loss in run_steps(model, task, frame_index, schedule):
        losses.append(loss)
        if len(losses) % LOG_INTERVAL_STEPS == 0:
            elapsed_seconds = time.monotonic() - start_time
            print(
                f"step {len(losses)}: loss {float(loss):.3f}, {elapsed_seconds:.0f} s",
                file=sys.stderr,
            )
        if time.monotonic() > deadline:
            break
    return {
        "steps": step_count,
        "completed_steps": len(losses),
        "dtype": str(next(encoder.parameters()).dtype),
        "first_loss": round(float(torch.stack(losses[:10]).mean()), 3),
        "last_loss": round(float(torch.stack(losses[-10:]).mean()), 3),
    } | {
        split_name: videos.compare_embeddings(
            pretrained_embeddings[split_name], videos.embed_questions(encoder)
        )
        for split_name, videos in long_videos.items()
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("store")
    parser.add_argument("recipe")
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--steps", type=int, nargs="+", default=[40, 400])
    parser.add_argument("--minutes", type=float, default=3, help="the length of a long video")
    parser.add_argument(
        "--timeout",
        type=float,
        default=math.inf,
        help="seconds after which training stops and is scored; see completed_steps",
    )
    parser.add_argument(
        "--noise",
        type=float,
        help="replace the generator's log-likelihoods with noise of this standard deviation",
    )
    args = parser.parse_intermixed_args()
    deadline = time.monotonic() + args.timeout

    recipe = load_recipe(args.recipe, [f"store={args.store}", *args.overrides])
    config = recipe.model.get_warm_up_config() or recipe.model
    store = Store.open(recipe.store)
    task = get_task_class(recipe.task)(store, recipe.train_split, config, recipe.benchmark)
    task.require_samples()
    stored_vectors = StoredVectors(store, load_encoder(config.retriever).encoder_id)
    stored_vectors.check_completeness()
    frame_index = FaissIndex(stored_vectors.read_vectors())
    long_videos = {
        name: LongVideos(store, frame_index, split, 60 * args.minutes)
        for name, split in SPLITS.items()
    }
    settings = {
        "recipe": args.recipe,
        "task": recipe.task,
        "retriever_anchor": config.retriever_anchor,
        "retriever_rate": config.retriever_rate,
        "batch_size": recipe.batch_size,
        "seed": recipe.seed,
        "noise": args.noise,
        "device": get_default_device().type,
    }
    for step_count in args.steps:
        result = measure_drift(
            recipe, task, frame_index, long_videos, step_count, deadline, args.noise
        )
        print(json.dumps(settings | result), flush=True)


if __name__ == "__main__":
    main()
