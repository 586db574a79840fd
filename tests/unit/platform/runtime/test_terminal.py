import io
import os
import pickle
import subprocess
import sys
import unicodedata

import pytest

from support.command import run_command
from support.sources import build_tar_shard
from vidray.errors import DatasetError
from vidray.retrieval.frame_index import Hit
from vidray.runtime import progress
from vidray.runtime.terminal import EscapingConsole, escape_control_characters
from vidray_jobs.commands.index import print_hits
from vidray_jobs.output import print_result, stdout
from vidray_pipelines.predict.sample_failures import describe_failures

UNSAFE_TEXT = "a\x1b]0;title\x07\x9b2J\r\u202eb"
ESCAPED_TEXT = r"a\x1b]0;title\x07\x9b2J\r\u202eb"
BIDI_CONTROL_CLASSES = {"LRE", "RLE", "LRO", "RLO", "PDF", "LRI", "RLI", "FSI", "PDI"}


def is_control_character(character):
    return (
        unicodedata.category(character) in ("Cc", "Cs", "Zl", "Zp")
        or unicodedata.bidirectional(character) in BIDI_CONTROL_CLASSES
    )


def find_control_characters(text):
    return {character for character in text if is_control_character(character)} - {"\n"}


def test_escape_changes_exactly_the_unicode_control_characters():
    characters = list(map(chr, range(0x20000)))
    text = "".join(character for character in characters if not is_control_character(character))
    assert escape_control_characters(text) == text
    for character in filter(is_control_character, characters):
        escaped_text = escape_control_characters(character)
        assert escaped_text.isprintable()
        assert escaped_text.encode("ascii").decode("unicode_escape") == character


def test_console_escapes_text_and_keeps_styles():
    console = EscapingConsole(file=io.StringIO(), force_terminal=True, color_system="standard")
    console.print(f"[red]{UNSAFE_TEXT}", style="bold")
    assert console.file.getvalue() == f"\x1b[1m[red]{ESCAPED_TEXT}\x1b[0m\n"


def test_console_escapes_unencodable_characters():
    output = io.BytesIO()
    console = EscapingConsole(file=io.TextIOWrapper(output, encoding="ascii"))
    console.print("café")
    assert output.getvalue() == b"caf\\xe9\n"


@pytest.mark.parametrize("as_json", [False, True])
def test_report_escapes_control_characters(capsys, as_json):
    print_result(UNSAFE_TEXT + "\x7f\udc9b", as_json, stdout.print)
    output = capsys.readouterr().out
    assert "title" in output
    assert not find_control_characters(output)


def test_print_hits_escapes_newline_in_clip_id(capsys):
    print_hits({"hits": [Hit(clip=f"{UNSAFE_TEXT}\n.mp4", seconds=1.0, score=0.5)]})
    [line] = capsys.readouterr().out.splitlines()
    assert line.endswith(rf"{ESCAPED_TEXT}\n.mp4")


@pytest.mark.parametrize("is_terminal", [False, True])
def test_progress_escapes_title_and_note(monkeypatch, is_terminal):
    console = EscapingConsole(file=io.StringIO(), force_terminal=is_terminal, width=200)
    monkeypatch.setattr(progress, "console", console)
    monkeypatch.setattr(progress, "LOG_INTERVAL_SECONDS", -1)
    with progress.show_progress(f"title {UNSAFE_TEXT}", 2) as progress_callback:
        progress_callback(note=f"note {UNSAFE_TEXT}")
    assert f"title {ESCAPED_TEXT}" in console.file.getvalue()
    assert f"note {ESCAPED_TEXT}" in console.file.getvalue()


def test_error_escapes_file_name(tmp_path):
    assert ESCAPED_TEXT in run_command("ingest", tmp_path / UNSAFE_TEXT, tmp_path / "store")[0]


def test_error_message_escapes_newline_in_file_name(tmp_path):
    [line] = run_command("ingest", tmp_path / "a\nerror: b", tmp_path / "store")[0].splitlines()
    assert r"a\nerror: b does not exist" in line


def test_error_message_preserves_line_separators(tmp_path):
    (directory := tmp_path / "a\nb").mkdir()
    message, _ = run_command("ingest", directory, tmp_path / "store", "--dataset", "msvd")
    first_line, *remaining_lines = message.splitlines()
    assert r"a\nb has none of the annotation files" in first_line
    assert remaining_lines and all(line.startswith("  msvd") for line in remaining_lines)


def test_error_pickling_preserves_lines():
    error = pickle.loads(pickle.dumps(DatasetError("a\nb", "c")))
    assert (error.lines, str(error)) == (["a\nb", "c"], "a\nb\nc")


def test_failure_report_escapes_newline_in_sample_id(capsys):
    stdout.print_lines(*describe_failures({"a\nb.csv:1": "c\nd.mp4 is missing"}))
    assert capsys.readouterr().out.splitlines()[1:] == [r"  a\nb.csv:1: c\nd.mp4 is missing"]


def test_ingest_and_inspect_escape_rejected_names(tmp_path):
    (tmp_path / "0.tar").write_bytes(build_tar_shard({f"{UNSAFE_TEXT}.txt": b"x", "b.jpg": b"x"}))
    for command in (("ingest", tmp_path / "0.tar"), ("inspect", "--rejects")):
        exit_code, output = run_command(*command, tmp_path / "store")
        assert ESCAPED_TEXT in output
        assert not find_control_characters(f"{exit_code}{output}")


@pytest.mark.parametrize(
    "arguments",
    [
        ["datasets", UNSAFE_TEXT],
        ["datasets", f"--{UNSAFE_TEXT}"],
        ["datasets", f"-{UNSAFE_TEXT[1:]}"],
        [UNSAFE_TEXT],
        [f"--{UNSAFE_TEXT}"],
        ["search", "store", "text", "--top", UNSAFE_TEXT],
    ],
)
def test_usage_error_escapes_arguments(capsys, arguments):
    assert run_command(*arguments)[0] == 2
    assert not find_control_characters(capsys.readouterr().err)


def test_cli_escapes_tracebacks_warnings_and_logs():
    program = """
import logging, warnings
from vidray_jobs.cli import app, main

@app.command()
def fail(name: str):
    warnings.warn("warning " + name)
    logging.error("log %s", name, exc_info=OSError("logged " + name))
    raise OSError("uncaught " + name)

main()
"""
    environment = os.environ | {"PYTHONWARNINGS": "default"}
    command = [sys.executable, "-c", program, "fail", UNSAFE_TEXT]
    result = subprocess.run(command, capture_output=True, env=environment)
    for channel in ("warning", "log", "logged", "uncaught"):
        assert f"{channel} {ESCAPED_TEXT}" in result.stderr.decode()
    assert not find_control_characters(result.stderr.decode())
