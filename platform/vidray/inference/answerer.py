"""Question answering and captioning for local video files, without a cluster."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from vidray.errors import DecodeError, VidrayError
from vidray.inference.answering import answer_prompts, build_question_prompt
from vidray.inference.cached_video import CLIP_ID, load_cached_video
from vidray.models.encoders import DualEncoder, load_encoder
from vidray.models.export import ModelSpec, read_spec
from vidray.models.registry import load_model
from vidray.models.video_batch import VideoBatch
from vidray.schema import CAPTION_PROMPT, Answer, FrameSettings, Prompt
from vidray.visualization.evidence_image import IMAGE_SUFFIXES, save_evidence_image

if TYPE_CHECKING:
    from vidray.models.base import VideoModel

PathLike = str | Path


class Answerer:
    """Keeps `model` in memory for many questions. The weights load on first use.

    `selector`, `k` (the frame count) and `fusion` override the model's defaults.
    """

    def __init__(
        self,
        model: PathLike | ModelSpec | None = None,
        *,
        selector: str | None = None,
        k: int | None = None,
        fusion: str | None = None,
    ) -> None:
        model_spec = model if isinstance(model, ModelSpec) else read_spec(model)
        self.config = model_spec.config.apply_request_options(selector=selector, k=k, fusion=fusion)
        self.frame_settings = model_spec.frame_settings or FrameSettings()

    def ask(
        self,
        video: PathLike,
        question: str,
        *,
        options: Sequence[str] = (),
        evidence_image: PathLike | None = None,
    ) -> Answer:
        """Answer `question` about `video`, or select one of `options`.

        `evidence_image` is an output path.
        """
        return self._answer_prompt(video, build_question_prompt(question, options), evidence_image)

    def caption(self, video: PathLike, *, evidence_image: PathLike | None = None) -> Answer:
        """Describe `video` in one sentence. `evidence_image` is an output path."""
        return self._answer_prompt(video, CAPTION_PROMPT, evidence_image)

    def _answer_prompt(
        self, video_path: PathLike, prompt: Prompt, image_path: PathLike | None
    ) -> Answer:
        video_path = Path(video_path).expanduser()
        if not video_path.is_file():
            raise DecodeError(f"There is no video file at {video_path}.")
        if image_path is not None and Path(image_path).suffix.lower() not in IMAGE_SUFFIXES:
            raise VidrayError(f"The evidence image must end in one of {', '.join(IMAGE_SUFFIXES)}.")
        cached_video = load_cached_video(
            video_path, self.frame_settings, self.config, lambda: self._model
        )
        frame_index = cached_video.load_index(self._encoder) if self._encoder else None
        video_batch = VideoBatch([CLIP_ID], frame_index, cached_video)
        [answer] = answer_prompts(self._model, [prompt], video_batch, self.config)
        if image_path is not None:
            jpegs = cached_video.find_jpegs([frame.seconds for frame in answer.evidence])
            save_evidence_image(prompt, answer, jpegs, Path(image_path))
        return answer

    @cached_property
    def _model(self) -> "VideoModel":
        return load_model(self.config)

    @cached_property
    def _encoder(self) -> DualEncoder | None:
        return load_encoder(self.config.retriever) if self.config.retriever else None


def ask(
    video: PathLike,
    question: str,
    *,
    model: PathLike | None = None,
    selector: str | None = None,
    k: int | None = None,
    fusion: str | None = None,
    options: Sequence[str] = (),
    evidence_image: PathLike | None = None,
) -> Answer:
    """Answer `question` about the file `video`. See `Answerer` for the other parameters."""
    answerer = Answerer(model, selector=selector, k=k, fusion=fusion)
    return answerer.ask(video, question, options=options, evidence_image=evidence_image)


def caption(
    video: PathLike,
    *,
    model: PathLike | None = None,
    selector: str | None = None,
    k: int | None = None,
    fusion: str | None = None,
    evidence_image: PathLike | None = None,
) -> Answer:
    """Describe the file `video` in one sentence. See `Answerer` for the other parameters."""
    answerer = Answerer(read_spec(model, is_caption=True), selector=selector, k=k, fusion=fusion)
    return answerer.caption(video, evidence_image=evidence_image)
