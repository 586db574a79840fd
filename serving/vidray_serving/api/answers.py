"""The routes for questions, captions and search. Function names are stable operation ids."""

from typing import Annotated, Any

import numpy as np
from fastapi import APIRouter
from pydantic import BaseModel, ConfigDict, Field

from vidray.inference.answering import build_question_prompt
from vidray.retrieval.selectors import MAX_SELECTED_FRAMES
from vidray.runtime.text_validation import MAX_CHARACTERS
from vidray.schema import CAPTION_PROMPT, Evidence, Prompt
from vidray_serving.api.dependencies import ServiceDependency
from vidray_serving.releases.catalog import Video
from vidray_serving.releases.release import Release
from vidray_serving.service.service import Service

MAX_HITS = 1000
MAX_OPTIONS = 16
MAX_CURVE_POINTS = 600

Text = Annotated[str, Field(min_length=1, max_length=MAX_CHARACTERS)]
Options = Annotated[
    list[Text], Field(max_length=MAX_OPTIONS, description="If given, the answer is one of these.")
]

router = APIRouter(tags=["answers"])


class StrictBody(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)


class FrameOptions(StrictBody):
    """Each field defaults to the model's setting."""

    k: int | None = Field(None, ge=1, le=MAX_SELECTED_FRAMES, description="The frames to read.")
    selector: str | None = Field(None, max_length=32, examples=["topk", "uniform", "mmr"])
    fusion: str | None = Field(None, max_length=32, examples=["mar", "fid"])


class Relevance(BaseModel):
    seconds: list[float]
    scores: list[float]


class EvidenceResponse(BaseModel):
    evidence: list[Evidence] = Field(description="The frames that were read, best first.")
    relevance: Relevance | None = Field(description="Each frame's similarity to the question.")
    version: str = Field(description="The version of the model that answered.")


class AskBody(FrameOptions):
    question: Text
    options: Options = Field(default_factory=list)


class AskResponse(EvidenceResponse):
    answer: str


class CaptionResponse(EvidenceResponse):
    caption: str


class SearchBody(StrictBody):
    text: Text
    top: int = Field(10, ge=1, le=MAX_HITS)
    shortlist: int | None = Field(None, ge=1, le=MAX_HITS, description="The videos to rerank.")


class NamedHit(BaseModel):
    clip: str = Field(description="The video's id.")
    seconds: float
    score: float
    name: str


class SearchResponse(BaseModel):
    hits: list[NamedHit]


@router.post("/videos/{video:path}/ask")
async def ask(video: str, body: AskBody, service: ServiceDependency) -> AskResponse:
    """Answer a question about a video whose status is `ready`."""
    prompt, release = build_question_prompt(body.question, body.options), service.release
    ready_video = service.catalog.get_ready_video(video)
    answer_text, extra_fields = await generate_answer(service, release, ready_video, prompt, body)
    return AskResponse(answer=answer_text, **extra_fields)


@router.post("/videos/{video:path}/caption")
async def caption(
    video: str, service: ServiceDependency, body: FrameOptions | None = None
) -> CaptionResponse:
    """Describe a video in a sentence."""
    release, ready_video = service.release, service.catalog.get_ready_video(video)
    body = body or FrameOptions.model_construct()
    answer_text, extra_fields = await generate_answer(
        service, release, ready_video, CAPTION_PROMPT, body
    )
    return CaptionResponse(caption=answer_text, **extra_fields)


@router.post("/search")
async def search(body: SearchBody, service: ServiceDependency) -> SearchResponse:
    """Return the best frame of each of the `top` videos that match `text`, best first."""
    hits = await service.search_videos(body.text, body.top, body.shortlist)
    return SearchResponse(hits=[NamedHit(name=video.name, **vars(hit)) for hit, video in hits])


async def generate_answer(
    service: Service, release: Release, video: Video, prompt: Prompt, body: FrameOptions
) -> tuple[str, dict[str, Any]]:
    """Answer `prompt` about `video`; return the text and the fields of an `EvidenceResponse`."""
    frame_options = body.model_dump(include=set(FrameOptions.model_fields))
    answer, curve = await service.answer_prompt(release, video, prompt, **frame_options)
    relevance = None
    if curve:
        frame_count = len(curve.scores)
        # Downsample `curve` to at most `MAX_CURVE_POINTS` bins; their maxima preserve its peaks.
        index_bins = np.array_split(np.arange(frame_count), min(frame_count, MAX_CURVE_POINTS))
        peak_indices = [indices[curve.scores[indices].argmax()] for indices in index_bins]
        peak_seconds, peak_scores = curve.seconds[peak_indices], curve.scores[peak_indices]
        relevance = Relevance(seconds=peak_seconds.tolist(), scores=peak_scores.tolist())
    version = release.model.version
    return answer.text, {"evidence": answer.evidence, "relevance": relevance, "version": version}
