"""The base class of question answering and captioning."""

from abc import abstractmethod
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict
from typing import TYPE_CHECKING, cast

import numpy as np
import pyarrow as pa

from vidray.inference.answering import answer_prompts
from vidray.models.config import TextReport
from vidray.schema import Prompt, Sample
from vidray.tasks.base import Batch, Losses, Prediction, Task, TaskModel, build_prediction

if TYPE_CHECKING:
    from vidray.models.base import VideoModel


class GenerativeTask(Task):
    """A task in which the model generates a text or selects an option."""

    @abstractmethod
    def build_prompt(self, sample: Sample) -> Prompt:
        """Return the model's text input for `sample`."""

    @abstractmethod
    def get_target(self, sample: Sample) -> str:
        """Return the training target of `sample`."""

    def check_texts(self, samples: Sequence[Sample], *, is_training: bool) -> TextReport:
        targets = list(map(self.get_target, samples)) if is_training else None
        return self.config.check_texts(list(map(self.build_prompt, samples)), targets)

    def compute_batch_indices(self, examples: pa.Table) -> list[np.ndarray]:
        if self.retriever:
            return super().compute_batch_indices(examples)
        # Without `retriever`, a clip's questions share their frames, so batch them together.
        batch_ends = [0]
        for end_index in np.cumsum(list(Counter(examples["clip"].to_pylist()).values())):
            if self.batch_size <= end_index - batch_ends[-1] and end_index < len(examples):
                batch_ends.append(end_index)
        return np.split(np.arange(len(examples)), batch_ends[1:])

    def compute_losses(self, model: "VideoModel", batch: Batch, annealing_factor: float) -> Losses:
        prompts = list(map(self.build_prompt, batch.samples))
        targets = list(map(self.get_target, batch.samples))
        return {self.name: model.compute_loss(prompts, batch.videos, targets, annealing_factor)}

    def predict_batch(self, model: TaskModel, batch: Batch) -> list[Prediction]:
        prompts = list(map(self.build_prompt, batch.samples))
        answers = answer_prompts(cast("VideoModel", model), prompts, batch.videos, self.config)
        return [
            build_prediction(sample, answers=sample.answers, prediction=answer.text)
            | {"evidence": list(map(asdict, answer.evidence))}
            for sample, answer in zip(batch.samples, answers, strict=True)
        ]
