"""Mapping a free-text reply to one of a multiple-choice question's options."""

import re
import string
import unicodedata
from collections.abc import Sequence

ARTICLES = {"a", "an", "the"}
NEGATIONS = {"not", "no", "none", "neither", "nor", "never", "cannot", "t"}
LABEL_REGEX = re.compile(
    r"(?:the )?(?:correct )?(?:answer |option |choice |is )*([a-z]|[0-9]{1,3})"
)


def match_option(reply: str, options: Sequence[str]) -> str:
    """Return the unique item of `options` that matches `reply`, or `reply` itself if there is none.

    The criteria, in order: equal text, an option label, a contained option, a partial option.
    """
    if reply in options:
        return reply
    reply_text = _normalize_text(reply)
    option_texts = {
        option: option_text for option in options if (option_text := _normalize_text(option))
    }
    matching_options = (
        [option for option, option_text in option_texts.items() if option_text == reply_text]
        or _match_label(reply_text, options)
        or _find_contained_options(reply_text, option_texts)
        or [
            option
            for option, option_text in option_texts.items()
            if _is_excerpt(reply_text, option_text)
        ]
    )
    return matching_options[0] if len(matching_options) == 1 else reply


def _match_label(reply_text: str, options: Sequence[str]) -> list[str]:
    """Return the item of `options` indexed by a label in `reply_text`, as in "Answer: (B)"."""
    if not (match := LABEL_REGEX.fullmatch(reply_text)):
        return []
    labels = [str(index + 1) for index in range(len(options))]
    if match[1].isalpha():
        labels = list(string.ascii_lowercase)
    # With options such as "2" and "5", the reply "1" is an incorrect answer and not an index.
    option_texts = map(_normalize_text, options)
    if any(text.isdigit() if match[1].isdigit() else text in labels for text in option_texts):
        return []
    return [option for label, option in zip(labels, options, strict=False) if label == match[1]]


def _find_contained_options(reply_text: str, option_texts: dict[str, str]) -> list[str]:
    contained_options = []
    # Match the longest option first, so that "dark red" does not also match "red".
    for option, option_text in sorted(
        option_texts.items(), key=lambda option_item: -len(option_item[1])
    ):
        if f" {option_text} " in f" {reply_text} ":
            contained_options.append(option)
            reply_text = f" {reply_text} ".replace(f" {option_text} ", " | ")
    return [] if NEGATIONS & set(reply_text.split()) else contained_options


def _is_excerpt(reply_text: str, option_text: str) -> bool:
    """Return whether `reply_text` is a contiguous part of `option_text`.

    `reply_text` must contain at least half of the words of `option_text`, excluding `ARTICLES`,
    and all of its `NEGATIONS`.
    """
    reply_words = [word for word in reply_text.split() if word not in ARTICLES]
    option_words = [word for word in option_text.split() if word not in ARTICLES]
    is_long_enough = bool(reply_words) and 2 * len(reply_words) >= len(option_words)
    is_contiguous = f" {' '.join(reply_words)} " in f" {' '.join(option_words)} "
    omitted_words = set(option_words) - set(reply_words)
    return is_long_enough and is_contiguous and not NEGATIONS & omitted_words


def _normalize_text(text: str) -> str:
    return " ".join(re.findall(r"\w+", unicodedata.normalize("NFKC", text).casefold()))
