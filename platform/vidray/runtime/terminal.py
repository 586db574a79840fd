"""Escaping of control characters in file names, labels and answers for terminal output."""

import logging
import re
import sys
import traceback
import warnings
from functools import cache
from typing import Any

from rich.console import Console
from rich.text import Text

# C0, DEL and C1; line separators and bidirectional embeddings, overrides and isolates; and lone
# surrogates, which represent the bytes of a file name that are not UTF-8.
_CONTROL_CHARACTER = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def escape_control_characters(text: str, *, keep_layout: bool = False) -> str:
    r"""Return `text` with each control character written as an escape sequence, such as `\x1b`.

    With `keep_layout`, newlines and tabs are not escaped.
    """
    preserved_characters = "\n\t" if keep_layout else ""
    return _CONTROL_CHARACTER.sub(
        lambda match: match[0] if match[0] in preserved_characters else ascii(match[0])[1:-1], text
    )


class EscapingConsole(Console):
    """Prints each string literally, on one line, without markup or raw control characters."""

    def __init__(self, **options: Any) -> None:
        super().__init__(markup=False, highlight=False, emoji=False, soft_wrap=True, **options)

    def print_lines(self, *lines: str, style: str | None = None) -> None:
        """Print each of `lines` on its own line, in the rich `style`."""
        for line in lines:
            self.print(line, style=style)

    def render_str(self, text: str, **options: Any) -> Text:
        text = escape_control_characters(text)
        # In a locale other than UTF-8, the stream cannot encode every character.
        encodable_text = text.encode(self.encoding, "backslashreplace").decode(self.encoding)
        return super().render_str(encodable_text, **options)


@cache
def install_diagnostic_escaping() -> None:
    """Escape control characters in this process's tracebacks, warnings and log records."""
    sys.excepthook = _print_traceback
    format_warning = warnings.formatwarning
    warnings.formatwarning = lambda *args, **kwargs: escape_control_characters(
        format_warning(*args, **kwargs), keep_layout=True
    )
    logging.setLogRecordFactory(_EscapingLogRecord)


def _print_traceback(*exception_info: Any) -> None:
    print(_format_traceback(exception_info), file=sys.stderr)


def _format_traceback(exception_info: Any) -> str:
    text = "".join(traceback.format_exception(*exception_info))
    return escape_control_characters(text.rstrip("\n"), keep_layout=True)


class _EscapingLogRecord(logging.LogRecord):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if self.exc_info:
            self.exc_text = _format_traceback(self.exc_info)

    def getMessage(self) -> str:
        return escape_control_characters(super().getMessage(), keep_layout=True)
