"""The captioning task."""

from collections.abc import Sequence

import pyarrow as pa

from vidray.datasets.columns import SAMPLE_SCHEMA
from vidray.metrics import score_captions
from vidray.models.export import ModelSpec, read_spec
from vidray.schema import CAPTION_PROMPT, Prompt, Sample
from vidray.tasks.base import Prediction
from vidray.tasks.generative import GenerativeTask


class CaptionTask(GenerativeTask):
    """Generates a caption for each clip from the constant `CAPTION_PROMPT`."""

    name = "caption"
    kind = "caption"
    primary_metric = "cider"
    batch_size = 4

    @classmethod
    def read_model_spec(cls, model: str | None) -> ModelSpec:
        return read_spec(model, is_caption=True)

    def build_prompt(self, sample: Sample) -> Prompt:
        return CAPTION_PROMPT

    def get_target(self, sample: Sample) -> str:
        return sample.text

    def compute_metrics(
        self, samples: Sequence[Sample], predictions: Sequence[Prediction]
    ) -> dict[str, float]:
        references = [sample.answers for sample in samples]
        return score_captions(references, [prediction["prediction"] for prediction in predictions])

    def _get_evaluation_rows(self) -> pa.Table:
        """Return one row per clip, with all its captions as `answers`."""
        samples = self.load_samples()
        captions_by_clip = samples.group_by("clip", use_threads=False).aggregate([("text", "list")])
        rows = [
            vars(Sample(clip_id, clip_id, self.kind, self.split, CAPTION_PROMPT.text, captions))
            for clip_id, captions in zip(*captions_by_clip.to_pydict().values(), strict=True)
        ]
        return pa.Table.from_pylist(rows, SAMPLE_SCHEMA)
