"""Logging setup for vidray's own processes. Applications configure the loggers themselves."""

import logging
import os
import time
import traceback

from vidray.runtime.progress import console

VERBOSE_VARIABLE = "VIDRAY_VERBOSE"
ROOT_LOGGER_NAMES = ("vidray", "vidray_pipelines", "vidray_serving", "vidray_jobs")


def is_verbose() -> bool:
    """Return whether `VIDRAY_VERBOSE` is 1. `--verbose` sets it, and workers inherit it."""
    return os.environ.get(VERBOSE_VARIABLE) == "1"


def configure_logging() -> None:
    """Log `ROOT_LOGGER_NAMES` to standard error from WARNING, or from DEBUG if `is_verbose()`."""
    handler = _ConsoleHandler()
    for logger in map(logging.getLogger, ROOT_LOGGER_NAMES):
        logger.setLevel(logging.DEBUG if is_verbose() else logging.WARNING)
        logger.handlers = [handler]
        logger.propagate = False


class _ConsoleHandler(logging.Handler):
    """Prints above the progress bar, one line per message, with control characters escaped."""

    def emit(self, record: logging.LogRecord) -> None:
        prefix = f"{time.strftime('%H:%M:%S')} {record.levelname} {record.name}: " * is_verbose()
        console.print(prefix + record.getMessage())
        if record.exc_info:
            console.print_lines(*"".join(traceback.format_exception(*record.exc_info)).splitlines())
