"""Checking every training and validation sample before the first step."""

import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.compute as pc

from vidray.errors import RecipeError, StoreError
from vidray.models.config import TextReport
from vidray.schema import convert_table_to_samples
from vidray.storage.locations import redact_credentials
from vidray.store.verification import find_unreadable_clips
from vidray.tasks import Task
from vidray_pipelines.predict.leakage import require_disjoint_splits
from vidray_pipelines.predict.sample_failures import list_sample_errors
from vidray_pipelines.train.recipe import Recipe

CHUNK_SIZE = 32_768
"""The number of samples that are converted to Python objects and tokenized together."""


@dataclass(frozen=True)
class SampleReport:
    training_count: int
    validation_count: int
    unlearnable_count: int
    truncated_prompt_count: int
    truncated_target_count: int
    longest_target_tokens: int

    def get_counts(self) -> dict[str, int]:
        """Return the counts that `--dry-run` prints and MLflow records."""
        return {
            "unlearnable_samples": self.unlearnable_count,
            "truncated_prompts": self.truncated_prompt_count,
            "truncated_targets": self.truncated_target_count,
        }

    def list_warnings(self, recipe: Recipe) -> Iterator[str]:
        if not self.validation_count:
            yield f"There is no {recipe.val_split!r} split, so the last model will be registered."
        if self.unlearnable_count:
            yield (
                f"{self.unlearnable_count:,} of {self.training_count:,} training answers are not "
                "one word of the vocabulary, so VIOLETv2 cannot learn them."
            )
        for truncated_count, text_kind, key in (
            (self.truncated_prompt_count, "prompts", "max_input_tokens"),
            (self.truncated_target_count, "targets", "max_output_tokens"),
        ):
            if truncated_count:
                yield (
                    f"model.{key}={getattr(recipe.model, key)} truncates {truncated_count:,} of "
                    f"{self.training_count:,} training {text_kind}. "
                    f"To disable truncation, set model.{key}=null."
                )


def check_samples(
    training_tasks: Sequence[Task], validation_task: Task, val_limit: int | None
) -> SampleReport:
    """Check the samples of `training_tasks`, and up to `val_limit` of `validation_task`.

    Raise an error that lists the samples that would fail the run or bias its scores.
    """
    training_count = sum(
        len(stream.samples) for task in training_tasks for stream in task.build_streams()
    )
    if not training_count:
        raise RecipeError("There is no video in the training split.")
    require_disjoint_splits(training_tasks, validation_task)
    unlearnable_count = sum(task.count_unlearnable_samples() for task in training_tasks)
    if unlearnable_count == training_count:
        raise RecipeError(
            "VIOLETv2 answers with one word of its vocabulary, and no training answer is one. "
            "Train SeViT on these questions, or add options to them."
        )
    examples = validation_task.select_validation_examples(val_limit)
    _require_readable_clips(training_tasks, examples)
    errors: list[tuple[str, str]] = []
    text_reports = [
        report
        for task in training_tasks
        for report in _check_texts(task, task.load_samples(), errors, is_training=True)
    ]
    _check_texts(validation_task, examples, errors, is_training=False)
    if errors:
        raise RecipeError(
            f"{len(errors):,} of {training_count + len(examples):,} training and validation "
            "samples are unusable, so nothing was trained:",
            *list_sample_errors(errors),
            "Correct or remove them in their source, and ingest it again.",
        )
    return SampleReport(
        training_count,
        len(examples),
        unlearnable_count,
        sum(report.truncated_prompt_count for report in text_reports),
        sum(report.truncated_target_count for report in text_reports),
        max(report.longest_target_tokens for report in text_reports),
    )


def _require_readable_clips(training_tasks: Sequence[Task], examples: pa.Table) -> None:
    """Raise if a clip of `training_tasks` or `examples` is unreadable.

    Check only the shards' footers, because reading all frames would take as long as an epoch.
    """
    for task_index, task in enumerate(training_tasks):
        unreadable_clip_ids = find_unreadable_clips(task.store)["id"]
        errors = [
            (sample.id, f"its clip is {sample.clip}")
            for samples in (
                [task.load_samples()] if task_index else [task.load_samples(), examples]
            )
            for sample in convert_table_to_samples(
                samples.filter(pc.is_in(samples["clip"], unreadable_clip_ids))
            )
        ]
        if errors:
            location = redact_credentials(task.store.location)
            raise StoreError(
                f"The frames of {len(errors):,} training and validation samples are missing or "
                "corrupt, so nothing was trained:",
                *list_sample_errors(errors),
                f"Run: vidray verify {shlex.quote(str(location))} --repair",
            )


def _check_texts(
    task: Task, samples: pa.Table, errors: list[tuple[str, str]], *, is_training: bool
) -> list[TextReport]:
    """Return a report per `CHUNK_SIZE` samples.

    Append each unusable sample's name and error to `errors`.
    """
    text_reports = []
    for start_row in range(0, len(samples), CHUNK_SIZE):
        chunk_samples = convert_table_to_samples(samples.slice(start_row, CHUNK_SIZE))
        text_reports.append(task.check_texts(chunk_samples, is_training=is_training))
        errors += [
            (f"{chunk_samples[sample_index].id} ({task.split})", message)
            for sample_index, message in sorted(text_reports[-1].errors.items())
        ]
    return text_reports
