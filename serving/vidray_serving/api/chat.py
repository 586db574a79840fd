"""OpenAI's chat completions protocol, with a `video_url` part and evidence in the response."""

import json
import secrets
import time
from collections.abc import Iterator
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Response
from pydantic import BaseModel, ConfigDict, Field

from vidray.errors import VidrayError
from vidray.inference.answering import build_question_prompt
from vidray.schema import CAPTION_PROMPT
from vidray_serving.api.answers import EvidenceResponse, FrameOptions, Options, generate_answer
from vidray_serving.api.dependencies import ServiceDependency
from vidray_serving.api.video_urls import open_video_url

# Any string constraint makes pydantic reject lone surrogates, which tokenizers cannot encode.
UnicodeText = Annotated[str, Field(min_length=0)]

router = APIRouter(tags=["OpenAI"])


class VideoUrl(BaseModel):
    url: UnicodeText = Field(description="A video's id, a data URL or, if allowed, an http(s) URL.")


class ContentPart(BaseModel):
    type: Literal["text", "video_url"]
    text: UnicodeText = ""
    video_url: VideoUrl | UnicodeText | None = None


class Message(BaseModel):
    role: str
    content: UnicodeText | Annotated[list[ContentPart], Field(fail_fast=True)] | None = None

    def get_parts(self) -> list[ContentPart]:
        if isinstance(self.content, str):
            return [ContentPart(type="text", text=self.content)]
        return self.content or []


class ChatBody(FrameOptions):
    """Decoding is deterministic, so sampling settings are ignored."""

    model_config = ConfigDict(extra="ignore")

    model: str | None = None
    messages: list[Message] = Field(min_length=1, fail_fast=True)
    stream: bool | None = False
    n: Literal[1] | None = None
    options: Options = Field(default_factory=list)

    def get_question(self) -> str:
        """Return the text of the last user message."""
        user_messages = [message for message in self.messages if message.role == "user"]
        content_parts = user_messages[-1].get_parts() if user_messages else []
        return " ".join(part.text for part in content_parts).strip()

    def get_video_url(self) -> str:
        """Return the `video_url` of the last message that has one."""
        for message in reversed(self.messages):
            match [part.video_url for part in message.get_parts() if part.video_url]:
                case [video_url]:
                    return video_url.url if isinstance(video_url, VideoUrl) else video_url
                case [_, _, *_]:
                    raise VidrayError("A message has several videos. Ask about one at a time.")
        raise VidrayError(
            'No message has a video. Add a part {"type": "video_url", "video_url": {"url": ID}}.'
        )


class Choice(BaseModel):
    index: int = 0
    message: dict[str, str]
    finish_reason: str = "stop"


class Completion(EvidenceResponse):
    id: str
    object: str = "chat.completion"
    created: int
    model: str
    choices: list[Choice]


@router.post(
    "/chat/completions",
    response_model=Completion,
    responses={200: {"content": {"text/event-stream": {}}}},
)
async def chat_completions(body: ChatBody, service: ServiceDependency) -> Completion | Response:
    """Answer the last question about the last video. Without a question, caption the video."""
    question, release = body.get_question(), service.release
    if body.options and not question:
        raise VidrayError("options needs a question. Add a text part to the last user message.")
    prompt = build_question_prompt(question, body.options) if question else CAPTION_PROMPT
    async with open_video_url(body.get_video_url(), service, release) as video:
        answer_text, evidence_fields = await generate_answer(service, release, video, prompt, body)
    completion = Completion(
        id=f"chatcmpl-{secrets.token_hex(12)}",
        created=int(time.time()),
        model=release.model.name,
        choices=[Choice(message={"role": "assistant", "content": answer_text})],
        **evidence_fields,
    )
    if body.stream:
        return Response("".join(_format_events(completion)), media_type="text/event-stream")
    return completion


@router.get("/models")
async def list_models(service: ServiceDependency) -> dict[str, Any]:
    model = service.release.model
    model_entry = {"id": model.name, "object": "model", "created": 0, "owned_by": "vidray"}
    return {"object": "list", "data": [model_entry | {"version": model.version}]}


def _format_events(completion: Completion) -> Iterator[str]:
    """Yield `completion` as server-sent events, in one text chunk as beam search cannot stream."""
    evidence_fields = completion.model_dump(include=set(EvidenceResponse.model_fields))
    common_fields = completion.model_dump(include={"id", "created", "model"})
    common_fields["object"] = "chat.completion.chunk"
    text_delta = {"index": 0, "delta": completion.choices[0].message, "finish_reason": None}
    stop_delta = {"index": 0, "delta": {}, "finish_reason": "stop"}
    for chunk_fields in ({"choices": [text_delta]}, {"choices": [stop_delta]} | evidence_fields):
        yield f"data: {json.dumps(common_fields | chunk_fields)}\n\n"
    yield "data: [DONE]\n\n"
