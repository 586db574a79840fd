"""The two stages of answering, retrieval and generation, which may run in different processes."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from vidray.models.config import ModelConfig
from vidray.models.interfaces import AnswerRequest
from vidray.models.video_batch import VideoBatch
from vidray.retrieval.retriever import RetrievalQuery, Retriever
from vidray.runtime.text_validation import validate_options, validate_text
from vidray.schema import Answer, Prompt

if TYPE_CHECKING:
    from vidray.models.base import VideoModel


def build_question_prompt(question: str, options: Sequence[str] = ()) -> Prompt:
    """Validate a user's `question` and multiple-choice `options`, and return their prompt."""
    return Prompt(validate_text(question, "question"), validate_options(options))


def retrieve_evidence(
    retriever: Retriever, requests: Sequence[AnswerRequest]
) -> list[AnswerRequest]:
    """Return `requests` with `retrieval` set for each one that has a `config.retrieval_config`."""
    queries = {
        i: RetrievalQuery(request.prompt.text, request.clip_id, config)
        for i, request in enumerate(requests)
        if (config := request.config.retrieval_config)
    }
    retrievals = dict(
        zip(queries, retriever.retrieve_segments(list(queries.values())), strict=True)
    )
    return [replace(request, retrieval=retrievals.get(i)) for i, request in enumerate(requests)]


def answer_prompts(
    model: "VideoModel", prompts: Sequence[Prompt], videos: VideoBatch, config: ModelConfig
) -> list[Answer]:
    """Run retrieval and generation in this process, for `prompts[i]` on `videos.clip_ids[i]`."""
    requests = [
        AnswerRequest(prompt, clip_id, config)
        for prompt, clip_id in zip(prompts, videos.clip_ids, strict=True)
    ]
    if config.retrieval_config and (retriever := model.create_retriever(videos.index)):
        requests = retrieve_evidence(retriever, requests)
    return model.generate_answers(requests, videos.frame_source, videos.crops)
