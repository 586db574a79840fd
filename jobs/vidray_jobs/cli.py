"""The `vidray` command."""

import os
import signal
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from vidray import __version__
from vidray.errors import VidrayError
from vidray.runtime.garbage_collection import raise_gc_threshold
from vidray.runtime.logs import VERBOSE_VARIABLE, configure_logging, is_verbose
from vidray.runtime.terminal import escape_control_characters, install_diagnostic_escaping
from vidray_jobs.commands import (
    answers,
    datasets,
    demo,
    evaluation,
    index,
    maintenance,
    serve,
    store,
    training,
)


@contextmanager
def _escape_usage_errors() -> Iterator[None]:
    try:
        yield
    except typer.TyperException as error:
        error.message = escape_control_characters(error.message, keep_layout=True)
        raise


class _EscapingGroup(TyperGroup):
    """Escapes usage errors, in which Typer quotes arguments with their bidirectional overrides."""

    def make_context(self, *args: Any, **kwargs: Any) -> Any:
        with _escape_usage_errors():
            return super().make_context(*args, **kwargs)

    def invoke(self, ctx: Any) -> Any:
        with _escape_usage_errors():
            return super().invoke(ctx)


app = typer.Typer(
    cls=_EscapingGroup,
    help="From raw videos to a model that answers questions about them and shows its evidence.",
    no_args_is_help=True,
    add_completion=False,
)
for module in (demo, answers, store, maintenance, index, training, evaluation, serve, datasets):
    app.add_typer(module.app)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(f"vidray {__version__}")
        raise typer.Exit


def _enable_verbose_logging(is_requested: bool) -> None:
    if is_requested:
        os.environ[VERBOSE_VARIABLE] = "1"
        configure_logging()


def _create_global_flag(name: str, callback: Callable[[bool], None], help_text: str) -> Any:
    return typer.Option(name, help=help_text, callback=callback, is_eager=True, expose_value=False)


@app.callback()
def _declare_global_flags(
    verbose: Annotated[
        bool,
        _create_global_flag("--verbose", _enable_verbose_logging, "Print logs and worker output."),
    ] = False,
    version: Annotated[
        bool, _create_global_flag("--version", _print_version, "Print the version and exit.")
    ] = False,
) -> None:
    pass


def build_command() -> Any:
    """Return `app`'s command group, which accepts `--verbose` before or after a command name."""
    command_group: Any = typer.main.get_command(app)
    for command in command_group.commands.values():
        command.params.append(command_group.params[0])
    for command in (command_group, *command_group.commands.values()):
        for parameter in command.get_params(typer.Context(command)):
            # Typer would display a flag's type as `<bool>`, although a flag takes no value.
            if getattr(parameter, "is_flag", False):
                parameter.metavar = ""
    return command_group


def _exit_on_first_signal(signal_number: int, _frame: object) -> None:
    """Exit, and ignore repeats of `signal_number`, since the `timeout` command sends it twice."""
    signal.signal(signal_number, signal.SIG_IGN)
    sys.exit(128 + signal_number)


def main() -> None:
    """Run the command in `sys.argv`. A `VidrayError` prints a traceback only with `--verbose`."""
    raise_gc_threshold()
    install_diagnostic_escaping()
    configure_logging()
    # SystemExit ends the MLflow run, releases a store's lease and deletes temporary files.
    signal.signal(signal.SIGTERM, _exit_on_first_signal)
    # Ray's native handler prints a stack trace for SIGTERM, as it does for a crash.
    os.environ.setdefault("RAY_DISABLE_FAILURE_SIGNAL_HANDLER", "1")
    try:
        # Calling `app` itself would replace `sys.excepthook`.
        build_command()(prog_name="vidray")
    except VidrayError as error:
        from vidray.storage.locations import redact_credentials

        if is_verbose():
            print(f"Traceback of {type(error).__name__} (most recent call last):", file=sys.stderr)
            traceback.print_tb(error.__traceback__)
        message = "\n".join(
            escape_control_characters(redact_credentials(line)) for line in error.lines
        )
        sys.exit(f"error: {message}")
