"""The open-ended and multiple-choice question tasks."""

from collections.abc import Sequence
from statistics import mode

from vidray.metrics.answers import convert_to_benchmark_format, score_answers
from vidray.schema import Prompt, Sample
from vidray.tasks.base import Batch, Prediction, TaskModel
from vidray.tasks.generative import GenerativeTask


class QuestionTask(GenerativeTask):
    """A question task. Predictions are scored independently, as `compare`'s pairing requires."""

    primary_metric = "accuracy"

    def build_prompt(self, sample: Sample) -> Prompt:
        return Prompt(sample.text, sample.options)

    def get_target(self, sample: Sample) -> str:
        return mode(sample.answers)

    def compute_metrics(
        self, samples: Sequence[Sample], predictions: Sequence[Prediction]
    ) -> dict[str, float]:
        answers = [prediction["prediction"] for prediction in predictions]
        return score_answers(samples, answers, self.store.durations())


class MultipleChoiceTask(QuestionTask):
    """Selects one of each sample's `options`."""

    name = "choice"
    kind = "choice"


class OpenQuestionTask(QuestionTask):
    """Generates an answer. If `benchmark` is set, `convert_to_benchmark_format` is applied."""

    name = "qa"
    kind = "qa"

    def predict_batch(self, model: TaskModel, batch: Batch) -> list[Prediction]:
        predictions = super().predict_batch(model, batch)
        if self.benchmark:
            for prediction in predictions:
                prediction["prediction"] = convert_to_benchmark_format(prediction["prediction"])
        return predictions

    def count_unlearnable_samples(self) -> int:
        answer_lists = self.load_samples()["answers"]
        return self.config.count_unlearnable_answers(
            mode(answers.as_py()) for answers in answer_lists
        )

    def compute_metrics(
        self, samples: Sequence[Sample], predictions: Sequence[Prediction]
    ) -> dict[str, float]:
        metrics = super().compute_metrics(samples, predictions)
        training_answers = self.store.samples(self.kind, "train", self.benchmark)["answers"]
        if answers := training_answers.combine_chunks().flatten().to_pylist():
            baseline_metrics = score_answers(samples, [mode(answers)] * len(samples))
            metrics["baseline/commonest_training_answer"] = baseline_metrics["accuracy"]
        return metrics
