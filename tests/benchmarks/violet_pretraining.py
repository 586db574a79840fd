"""Pre-trains VIOLETv2 in one process, and scores text-to-video retrieval without fine-tuning.

    python tests/benchmarks/violet_pretraining.py train STORE [key=value ...] --seed 0 >> A.jsonl
    python tests/benchmarks/violet_pretraining.py compare A.jsonl B.jsonl

STORE has captions in the splits train, val and test. `train` prints one JSON line with the mean of
each unweighted loss over the first and the last tenth of the steps, and each split's recalls,
overall and per clip. Choose settings on val, and report test. To measure fine-tuning, pass
`--export MODEL`, then train again with `task=retrieval model.weights=MODEL`.

`compare` averages each file's lines (one per seed) by clip, and prints the recalls of both files
and their difference, with 95% intervals over clips.
"""

import argparse
import json
import math
import time
from collections import defaultdict
from pathlib import Path
from statistics import fmean

import torch
from retriever_drift import run_steps

from vidray.metrics.intervals import estimate_mean, estimate_mean_and_gain
from vidray.metrics.retrieval import compute_expected_recall
from vidray.models.export import export_model
from vidray.models.registry import load_model
from vidray.models.violet.config import PretrainingSettings
from vidray.schema import convert_table_to_samples
from vidray.store import Store
from vidray.tasks import get_task_class
from vidray_jobs.recipe_files import load_recipe
from vidray_pipelines.train.schedule import SampleSource, Schedule

RECALL_RANKS = {"r1": 1, "r5": 5, "r10": 10}


def train_model(recipe, store, deadline):
    """Return the model after the recipe's last step, or at `deadline` (monotonic), and a report."""
    task_class = get_task_class(recipe.task)
    config = task_class.build_training_config(recipe.model)
    task = task_class(store, recipe.train_split, config, recipe.benchmark)
    task.require_samples()
    torch.manual_seed(recipe.seed)
    model = load_model(config, trainable=True, precision=recipe.engine.precision)
    pretraining_settings = config.pretraining or PretrainingSettings()
    loss_history, compute_losses = defaultdict(list), task.compute_losses

    def record_losses(*arguments):
        losses = compute_losses(*arguments)
        for loss_name, loss in losses.items():
            loss_history[loss_name].append(
                loss.item() / pretraining_settings.loss_weights.get(loss_name, 1)
            )
        return losses

    task.compute_losses = record_losses
    schedule = Schedule(
        recipe, [SampleSource(len(task.load_samples()))], 1, recipe.micro_batch_size
    )
    completed_steps = 0
    for _ in run_steps(model, task, None, schedule):
        completed_steps += 1
        if time.monotonic() > deadline:
            break
    losses = {}
    for loss_name, loss_values in loss_history.items():
        window_size = math.ceil(len(loss_values) / 10)
        losses[loss_name] = {
            "start": fmean(loss_values[:window_size]),
            "end": fmean(loss_values[-window_size:]),
        }
    return model, {
        "steps": schedule.step_count,
        "completed_steps": completed_steps,
        "losses": losses,
    }


def score_retrieval(model, store, split, limit):
    """Rank the clips of `split` for each of its captions with `model`, like `vidray evaluate`."""
    task = get_task_class("retrieval")(store, split, model.config)
    samples = convert_table_to_samples(task.select_validation_examples(limit))
    predictions = task.predict_batch(model.eval(), task.collate_batch(samples))
    ranks_by_clip = defaultdict(list)
    for prediction in predictions:
        ranks_by_clip[prediction["clip"]].append((prediction["above"], prediction["tied"]))
    clip_recalls = {
        metric_name: {
            clip_id: round(
                float(compute_expected_recall(*zip(*ranks, strict=True), rank).mean()), 4
            )
            for clip_id, ranks in ranks_by_clip.items()
        }
        for metric_name, rank in RECALL_RANKS.items()
    }
    return task.compute_metrics(samples, predictions) | {"by_clip": clip_recalls}


def run_training(args):
    deadline = time.monotonic() + args.timeout
    overrides = [f"store={args.store}", f"seed={args.seed}", *args.overrides]
    recipe = load_recipe(args.recipe, overrides)
    store = Store.open(recipe.store)
    model, report = train_model(recipe, store, deadline)
    if args.export:
        args.export.mkdir(parents=True)
        export_model(model, store.settings, args.export)
    settings = {"overrides": args.overrides, "seed": args.seed, "device": model.device.type}
    scores = {split: score_retrieval(model, store, split, args.limit) for split in args.splits}
    print(json.dumps(settings | report | scores))


def read_clip_recalls(path, split, metric):
    """Return each clip's recall, averaged over the runs in the JSON Lines file at `path`."""
    run_recalls = [
        json.loads(line)[split]["by_clip"][metric] for line in path.read_text().splitlines()
    ]
    return {
        clip_id: fmean(clip_recalls[clip_id] for clip_recalls in run_recalls)
        for clip_id in run_recalls[0]
    }


def compare_runs(args):
    for metric in RECALL_RANKS:
        recalls_by_file = [read_clip_recalls(path, args.split, metric) for path in args.results]
        clip_ids = sorted(recalls_by_file[0].keys() | recalls_by_file[1].keys())
        first_recalls, second_recalls = (
            [recalls[clip_id] for clip_id in clip_ids] for recalls in recalls_by_file
        )
        mean_recall, difference = estimate_mean_and_gain(first_recalls, second_recalls, clip_ids)
        print(
            f"{metric}: {mean_recall:.1f} against "
            f"{estimate_mean(second_recalls, clip_ids):.1f}: {difference:+.1f}"
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    subparsers = parser.add_subparsers(required=True)
    train_parser = subparsers.add_parser("train")
    train_parser.add_argument("store")
    train_parser.add_argument("overrides", nargs="*")
    train_parser.add_argument("--recipe", default="violet-tiny")
    train_parser.add_argument("--seed", type=int, default=0)
    train_parser.add_argument("--export", type=Path, help="a new directory for the trained model")
    train_parser.add_argument("--splits", nargs="+", default=["val", "test"])
    train_parser.add_argument(
        "--limit", type=int, help="score this many captions, among their clips"
    )
    train_parser.add_argument(
        "--timeout",
        type=float,
        default=math.inf,
        help="seconds after which training stops and is scored; see completed_steps",
    )
    train_parser.set_defaults(run=run_training)
    compare_parser = subparsers.add_parser("compare")
    compare_parser.add_argument("results", type=Path, nargs=2)
    compare_parser.add_argument("--split", default="test")
    compare_parser.set_defaults(run=compare_runs)
    args = parser.parse_args()
    args.run(args)


if __name__ == "__main__":
    main()
