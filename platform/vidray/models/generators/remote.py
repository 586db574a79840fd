"""A generator that sends the selected frames to an OpenAI-compatible endpoint."""

import math
import os
from base64 import b64encode
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import Any

import openai

from vidray.errors import ModelError
from vidray.models.generators.base import (
    MAX_PRETRAINED_OUTPUT_TOKENS,
    GenerationRequest,
    GenerationResult,
    Generator,
)
from vidray.models.generators.chat_prompt import build_user_message
from vidray.models.generators.endpoint import KEY_VARIABLE, Endpoint
from vidray.models.generators.option_matching import match_option

TIMEOUT_VARIABLE = "VIDRAY_ENDPOINT_TIMEOUT"
DEFAULT_TIMEOUT_SECONDS = 120.0
MAX_CONCURRENT_REQUESTS = 8
MAX_RETRIES = 2
MAX_QUOTED_CHARACTERS = 300
HEADER_NAMES = {"accept", "accept-encoding", "content-length", "content-type", "host", "user-agent"}
"""The only request headers that are sent, in addition to `Authorization`."""


class RemoteGenerator(Generator):
    is_remote = True

    def __init__(self, name: str, precision: str = "auto") -> None:
        self.name = name
        endpoint = Endpoint.from_name(name)
        self.url = endpoint.url
        self.timeout_seconds = _read_timeout_seconds()
        self._api_key = os.environ.get(KEY_VARIABLE, "").strip()
        if not (self._api_key.isascii() and self._api_key.isprintable()):
            raise ModelError(f"{KEY_VARIABLE} must be one line of ASCII characters.")
        self.client = openai.OpenAI(
            base_url=self.url,
            api_key="set by _restrict_headers",
            timeout=self.timeout_seconds,
            max_retries=MAX_RETRIES,
            # A redirect could send the frames to a host that the user did not specify.
            http_client=openai.DefaultHttpxClient(
                follow_redirects=False, event_hooks={"request": [self._restrict_headers]}
            ),
        )
        self.served_model = endpoint.model or self._fetch_model_name()

    def generate_answers(self, requests: Sequence[GenerationRequest]) -> list[GenerationResult]:
        for request in requests:
            self.resolve_fusion(self.name, request.config.fusion)
        with ThreadPoolExecutor(MAX_CONCURRENT_REQUESTS) as thread_pool:
            return list(thread_pool.map(self._request_answer, requests))

    def _request_answer(self, request: GenerationRequest) -> GenerationResult:
        image_urls = [
            f"data:image/jpeg;base64,{b64encode(jpeg).decode()}" for jpeg in request.jpegs
        ]
        image_parts = [
            {"type": "image_url", "image_url": {"url": image_url}} for image_url in image_urls
        ]
        message: Any = build_user_message(request.prompt, request.seconds, image_parts)
        options = request.prompt.options
        # `max_tokens` must fit the longest option, whose byte count bounds its token count.
        option_token_count = max((len(option.encode()) for option in options), default=0)
        max_output_tokens = request.config.max_output_tokens or MAX_PRETRAINED_OUTPUT_TOKENS
        with self._translate_client_errors():
            completion = self.client.chat.completions.create(
                model=self.served_model,
                messages=[message],
                max_tokens=max_output_tokens + option_token_count,
                temperature=0,
            )
            choice = completion.choices[0]
            reply_text = (choice.message.content or "").strip()
        if not reply_text:
            finish_reason = self._sanitize_text(choice.finish_reason)
            raise ModelError(f"{self.name} sent an empty reply (finish reason: {finish_reason}).")
        return GenerationResult(match_option(reply_text, options) if options else reply_text)

    def _fetch_model_name(self) -> str:
        with self._translate_client_errors():
            model_names = sorted(model.id for model in self.client.models.list().data)
            model_list = ", ".join(model_names) or "none"
        if len(model_names) != 1:
            raise ModelError(
                f"Name a model, as in {self.url}#MODEL. The server lists: {model_list}."
            )
        return model_names[0]

    def _restrict_headers(self, request: Any) -> None:
        """Remove the headers of `request` that derive from `OPENAI_*` environment variables."""
        for header_name in set(request.headers) - HEADER_NAMES:
            del request.headers[header_name]
        if self._api_key:
            request.headers["Authorization"] = f"Bearer {self._api_key}"

    @contextmanager
    def _translate_client_errors(self) -> Iterator[None]:
        try:
            yield
        except openai.APITimeoutError as error:
            raise ModelError(
                f"{self.url} timed out after {self.timeout_seconds:g} s. "
                f"Raise {TIMEOUT_VARIABLE}, or send fewer frames."
            ) from error
        except openai.APIConnectionError as error:
            raise ModelError(
                f"Cannot connect to {self.url}: {self._sanitize_text(error.__cause__ or error)}. "
                "Check the address, and that the server is running."
            ) from error
        except openai.APIStatusError as error:
            raise ModelError(self._format_status_error(error)) from None
        except (openai.APIError, AttributeError, LookupError, TypeError, ValueError) as error:
            # The client does not validate responses, so a malformed one fails on field access.
            raise ModelError(
                f"{self.url} sent a malformed reply. Check that it implements the OpenAI API."
            ) from error

    def _format_status_error(self, error: openai.APIStatusError) -> str:
        error_body = error.body
        if isinstance(error_body, dict):
            error_body = error_body.get("message") or error_body.get("detail") or error_body
        error_detail = self._sanitize_text(error_body or "no message")
        message = f"{self.url} replied {error.status_code}: {error_detail}"
        if error.status_code in (401, 403):
            return f"{message}. Check {KEY_VARIABLE}."
        if error.status_code == 404 or error.response.is_redirect:
            return f"{message}. Check the address, which usually ends in /v1, and the model's name."
        return message

    def _sanitize_text(self, value: object) -> str:
        """Format `value` as one line of at most `MAX_QUOTED_CHARACTERS`.

        `_api_key` is redacted, because some servers echo it.
        """
        text = str(value).replace(self._api_key, "***") if self._api_key else str(value)
        return " ".join(text.split())[:MAX_QUOTED_CHARACTERS].rstrip(".")


def _read_timeout_seconds() -> float:
    timeout_setting = os.environ.get(TIMEOUT_VARIABLE) or DEFAULT_TIMEOUT_SECONDS
    with suppress(ValueError):
        if 0 < (timeout_seconds := float(timeout_setting)) < math.inf:
            return timeout_seconds
    raise ModelError(
        f"{TIMEOUT_VARIABLE} is {timeout_setting!r}. Give a positive number of seconds."
    )
