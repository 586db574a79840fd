"""Joins real clips into long videos, and asks each clip's questions about the joined video.

    python tests/benchmarks/long_videos.py STORE CLIPS_DIRECTORY WORK_DIRECTORY --minutes 3

STORE holds the clips' questions, and its clip ids are paths in CLIPS_DIRECTORY. The clips of the
most common frame size are joined by `ffmpeg` without re-encoding. The script reports how often the
top-ranked frame lies in the question's clip, and then runs `vidray compare`.
"""

import argparse
import json
import math
import subprocess
from pathlib import Path
from statistics import mode
from typing import NamedTuple

import numpy as np
from clip_groups import MIN_WORDS, group_clips

from vidray import Store
from vidray.metrics import answer_credit
from vidray.metrics.intervals import estimate_mean, estimate_mean_and_gain
from vidray.models.encoders import CLIP, GENERIC_QUESTIONS, load_encoder
from vidray.models.export import resolve_encoder_name
from vidray.models.sevit.config import SevitConfig
from vidray.retrieval.frame_index import FaissIndex
from vidray.retrieval.selectors import SelectionConfig
from vidray.schema import Sample, convert_table_to_samples
from vidray.store.vectors import ClipVectors, StoredVectors
from vidray_pipelines.compare.report import format_markdown_table
from vidray_pipelines.compare.run import compare
from vidray_pipelines.index.build import ensure_index
from vidray_pipelines.ingest import ingest
from vidray_pipelines.tracking import resolve_model


class Question(NamedTuple):
    joined_sample: Sample
    original_sample: Sample
    start_seconds: int
    end_seconds: int


def join_clips(clips, directory, video_path):
    """Concatenate `clips`, each starting on a whole second, and return their spans by clip id."""
    clip_spans, concat_entries, start_seconds = {}, [], 0
    for clip in clips:
        duration_seconds = math.ceil(clip["duration"])
        clip_spans[clip["id"]] = start_seconds, start_seconds + duration_seconds
        concat_entries.append(
            f"file '{(directory / clip['id']).resolve()}'\nduration {duration_seconds}\n"
        )
        start_seconds += duration_seconds
    if not video_path.exists():
        video_path.with_suffix(".txt").write_text("".join(concat_entries))
        input_arguments = ["-f", "concat", "-safe", "0", "-i", video_path.with_suffix(".txt")]
        subprocess.run(
            ["ffmpeg", "-v", "error", *input_arguments, "-an", "-c", "copy", video_path], check=True
        )
    return clip_spans


def copy_source_vectors(store, source_store):
    """Index `store`, reusing the vectors of identical frames in `source_store`."""
    vectors_by_jpeg = {}
    for entry in ensure_index(source_store, CLIP).read_vectors():
        vectors_by_jpeg.update(
            zip(source_store.frames(entry.clip, "fps").jpegs, entry.vectors, strict=True)
        )
    stored_vectors, encoder = (
        StoredVectors(store, load_encoder(CLIP).encoder_id),
        load_encoder(CLIP),
    )
    stored_vectors.write_description()
    for shard in stored_vectors.find_missing_shards():
        shard_vectors = []
        for clip_id, frames in store.read_shard(shard, "fps"):
            if missing_jpegs := [jpeg for jpeg in frames.jpegs if jpeg not in vectors_by_jpeg]:
                vectors_by_jpeg.update(
                    zip(missing_jpegs, encoder.embed_images(missing_jpegs), strict=True)
                )
            frame_vectors = np.array([vectors_by_jpeg[jpeg] for jpeg in frames.jpegs])
            shard_vectors.append(ClipVectors(clip_id, np.array(frames.seconds), frame_vectors))
        stored_vectors.write_shard(shard, shard_vectors)


def build_long_videos(args):
    """Join the clips of `args.store`; return the new store and each question's clip and span."""
    source_store = Store.open(args.store)
    clips = source_store.clips().to_pylist()
    frame_size = mode((clip["width"], clip["height"]) for clip in clips)
    clips = [clip for clip in clips if (clip["width"], clip["height"]) == frame_size]
    output_directory = args.work / f"{args.minutes:g}-minutes"
    output_directory.mkdir(parents=True, exist_ok=True)
    clip_spans = {}
    for video_index, clip_group in enumerate(group_clips(clips, 60 * args.minutes)):
        video_path = output_directory / f"{video_index}.ts"
        clip_spans |= {
            clip: (video_path.name, span)
            for clip, span in join_clips(clip_group, args.clips, video_path).items()
        }

    questions = [
        sample
        for sample in convert_table_to_samples(source_store.samples("qa"))
        if sample.clip in clip_spans and len(sample.text.split()) >= MIN_WORDS
    ]
    manifest_rows = [
        {
            "video": clip_spans[question_sample.clip][0],
            "question": question_sample.text,
            "answer": question_sample.answers[0],
            "split": "test",
        }
        for question_sample in questions
    ]
    (output_directory / "questions.jsonl").write_text(
        "".join(f"{json.dumps(row)}\n" for row in manifest_rows)
    )
    ingest(output_directory / "questions.jsonl", output_directory / "store")
    store = Store.open(output_directory / "store")
    copy_source_vectors(store, source_store)
    stored_samples = convert_table_to_samples(store.samples())
    return store, {
        sample.id: Question(sample, question, *clip_spans[question.clip][1])
        for sample, question in zip(stored_samples, questions, strict=True)
    }


def compute_hit_rates(store, questions, retriever):
    """Yield the hit rate on `questions` with the default `generic_discount`, and with 0."""
    frame_index = FaissIndex(ensure_index(store, retriever).read_vectors())
    encoder = load_encoder(retriever)
    question_texts = [question.joined_sample.text for question in questions]
    query_vectors = np.concatenate(
        [encoder.embed_texts(question_texts[i : i + 64]) for i in range(0, len(question_texts), 64)]
    )
    generic_vector = encoder.embed_texts(GENERIC_QUESTIONS).mean(axis=0)
    video_ids = [question.joined_sample.clip for question in questions]
    for discount in (SevitConfig().generic_discount, 0):
        selection_configs = [SelectionConfig("topk", 1)] * len(video_ids)
        retrieved_frames = frame_index.retrieve_frames(
            video_ids, query_vectors - discount * generic_vector, selection_configs
        )
        hits = [
            question.start_seconds <= round(frame.seconds[0], 3) < question.end_seconds
            for question, frame in zip(questions, retrieved_frames, strict=True)
        ]
        yield (
            discount,
            estimate_mean(hits, [question.original_sample.clip for question in questions]),
        )


def report_accuracy(store, questions, args):
    result = compare(store.location, limit=args.limit, workers=args.workers)
    print(f"\n{result.count} questions\n\n{format_markdown_table(result.results)}")
    print("\nWith intervals over the original clips, since the joined videos are few:")
    scores_by_selector = {}
    for row in result.results:
        prediction_rows = list(map(json.loads, Path(row.predictions).read_text().splitlines()))
        asked_questions = [
            questions[prediction_row["id"]].original_sample for prediction_row in prediction_rows
        ]
        scores_by_selector[row.selector] = list(
            map(
                answer_credit,
                asked_questions,
                (prediction_row["prediction"] for prediction_row in prediction_rows),
            )
        )
    for selector_name, selector_scores in scores_by_selector.items():
        accuracy, gain = estimate_mean_and_gain(
            selector_scores,
            scores_by_selector["uniform"],
            [question_sample.clip for question_sample in asked_questions],
        )
        accuracy_ratio = np.mean(selector_scores) / np.mean(scores_by_selector["uniform"])
        print(
            f"{selector_name}: accuracy {accuracy:.1f}, gain {gain:+.1f}, "
            f"{accuracy_ratio:.2f}x uniform"
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("store")
    parser.add_argument("clips", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("--minutes", type=float, default=3)
    parser.add_argument("--limit", type=int, help="questions to answer; 0 for hit rates only")
    parser.add_argument("--tuned", help="a fine-tuned model, whose retriever is scored too")
    parser.add_argument("--workers", type=int)
    args = parser.parse_args()

    store, questions = build_long_videos(args)
    durations = store.clips()["duration"].to_numpy()
    print(f"{len(durations)} videos of {durations.mean() / 60:.1f} minutes on average")
    asked_questions = list(questions.values())
    test_questions = [
        question for question in asked_questions if question.original_sample.split == "test"
    ]
    retrieval_trials = [("pretrained", CLIP, asked_questions)]
    if args.tuned:
        tuned_retriever = resolve_encoder_name(resolve_model(args.tuned))
        retrieval_trials += [
            ("pretrained, test split", CLIP, test_questions),
            ("tuned, test split", tuned_retriever, test_questions),
        ]
    for title, retriever, trial_questions in retrieval_trials:
        for discount, hit_rate in compute_hit_rates(store, trial_questions, retriever):
            print(
                f"Hit rate, {title}, {len(trial_questions)} questions, "
                f"discount {discount}: {hit_rate:.1f}"
            )
    if args.limit != 0:
        report_accuracy(store, questions, args)


if __name__ == "__main__":
    main()
