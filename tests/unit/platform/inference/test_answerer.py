"""`ask` and `caption` on local files, through Python and through the command."""

import json
import shutil
import threading

import pytest
from PIL import Image

import vidray
from support.command import run_command
from support.videos import write_video
from vidray.frames.isolated_decoder import IsolatedDecoder
from vidray.inference import cached_video
from vidray.models.encoders import load_encoder

FRAME_COLORS = [(200, 30, 30), (30, 200, 30), (30, 30, 200), (200, 200, 30)]


@pytest.fixture(scope="module")
def video_path(tmp_path_factory):
    return str(write_video(tmp_path_factory.mktemp("video") / "clip.mp4", FRAME_COLORS))


@pytest.fixture(scope="module")
def answerer(sevit_export):
    return vidray.Answerer(sevit_export, k=2)


@pytest.mark.parametrize(
    ("command", "arguments", "json_key"), [("ask", ["what?"], "answer"), ("caption", [], "caption")]
)
def test_command_json_has_text_and_sorted_evidence(
    video_path, sevit_export, command, arguments, json_key
):
    exit_status, output = run_command(
        command, video_path, *arguments, "--model", sevit_export, "-k", 3, "--json"
    )
    result = json.loads(output)
    expected_answer = getattr(vidray, command)(video_path, *arguments, model=sevit_export, k=3)
    assert (exit_status, result[json_key]) == (0, expected_answer.text)
    scores = [frame["score"] for frame in result["evidence"]]
    assert len(scores) == 3
    assert scores == sorted(scores, reverse=True)


def test_evidence_image_shows_only_selected_frames(video_path, answerer, tmp_path):
    image_path = tmp_path / "new" / "evidence.png"
    answer = answerer.ask(video_path, "what colour?", evidence_image=image_path)
    histogram = Image.open(image_path).getcolors(10**6)
    image_colors = [color for pixel_count, color in histogram if pixel_count > 10_000]
    visible_seconds = {
        seconds
        for seconds, color in enumerate(FRAME_COLORS)
        if any(image_color == pytest.approx(color, abs=8) for image_color in image_colors)
    }
    assert visible_seconds == {int(frame.seconds) for frame in answer.evidence}


def test_ask_returns_multiple_choice_option(video_path, answerer):
    assert answerer.ask(video_path, "which?", options=["Red", "Blue"]).text in ("Red", "Blue")


def test_ask_caches_frames_and_vectors_by_content(video_path, answerer, tmp_path, monkeypatch):
    expected_answer = answerer.ask(video_path, "what?")
    copy_path = shutil.copy(video_path, tmp_path / "copy.mp4")
    with monkeypatch.context() as patch:
        patch.setattr(IsolatedDecoder, "decode_clip", None)
        patch.setattr(type(load_encoder(answerer.config.retriever)), "embed_images", None)
        assert answerer.ask(copy_path, "what?") == expected_answer
    write_video(copy_path, FRAME_COLORS[:1])
    assert len(answerer.ask(copy_path, "what?").evidence) == 1


def test_ask_imports_model_while_decoder_starts(video_path, answerer, monkeypatch):
    barrier, decode_clip = threading.Barrier(2, timeout=10), IsolatedDecoder.decode_clip

    def decode_during_import(*arguments, **options):
        barrier.wait()
        return decode_clip(*arguments, **options)

    monkeypatch.setenv("VIDRAY_CACHE_GB", "0")
    monkeypatch.setattr(IsolatedDecoder, "decode_clip", decode_during_import)
    monkeypatch.setattr(cached_video, "import_model_class", lambda config: barrier.wait())
    assert len(answerer.ask(video_path, "what?").evidence) == 2


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        (["ask", "missing.mp4", "what?", "--model", "MODEL"], "no video file at missing.mp4"),
        (["ask", "VIDEO", "  ", "--model", "MODEL"], "question is empty"),
        (["ask", "VIDEO", "why " * 600, "--model", "MODEL"], "the limit is 2000"),
        (["ask", "VIDEO", "what?", "--model", "./absent"], "at ./absent"),
        (["ask", "VIDEO", "what?", "--model", "MODEL", "--selector", "best"], "uniform, topk"),
        (["ask", "VIDEO", "what?", "--model", "MODEL", "-k", "0"], "greater than or equal to 1"),
        (["ask", "VIDEO", "what?", "--model", "MODEL", "--evidence-image", "x"], "must end in"),
        (["ask", __file__, "what?", "--model", "MODEL"], "not a video"),
        (["search", "absent", "a dog"], "no store at"),
        (["evaluate", "absent", "--task", "dance"], "Unknown task 'dance'"),
        (["train", "sevit-mar", "store=s", "epoch=1"], "'epoch'; did you mean 'epochs'?"),
        (["demo", "absent"], "no directory at"),
    ],
)
def test_command_reports_invalid_argument(video_path, sevit_export, arguments, expected_message):
    placeholders = {"VIDEO": video_path, "MODEL": sevit_export}
    error_message, output = run_command(
        *(placeholders.get(argument, argument) for argument in arguments)
    )
    assert expected_message in error_message
    assert output == ""
