import os
import sys
import threading
from contextlib import closing

import psutil
import pytest

from support import faulty_decoder
from support.stores import write_color_video
from vidray.errors import DecodeError
from vidray.frames.decode import read_jpegs
from vidray.frames.isolated_decoder import IsolatedDecoder
from vidray.schema import FrameSettings


@pytest.fixture(scope="module")
def decoder():
    with closing(IsolatedDecoder(faulty_decoder.read_clip_with_fault)) as isolated_decoder:
        yield isolated_decoder


def assert_decodes_video(decoder, path, timeout_seconds=30):
    decoded_clip = decoder.decode_clip(
        str(write_color_video(path, "rg")), FrameSettings(), timeout_seconds
    )
    expected_clip = read_jpegs(path, FrameSettings())
    assert (decoded_clip.jpegs.to_pylist(), decoded_clip.views) == (
        expected_clip.jpegs,
        expected_clip.views,
    )


@pytest.mark.parametrize(
    ("fault_name", "timeout_seconds", "expected_message"),
    [
        ("segfault", 30, "decoder crashed: Segmentation fault"),
        ("exit", 30, "decoder crashed: exit status 3"),
        ("raise", 30, "decoder failed: MemoryError"),
        ("hang", 0.6, "decoder hung"),
        ("loop", 0.1, "decoder hung"),
    ],
)
def test_decoder_recovers_after_fault(
    decoder, tmp_path, fault_name, timeout_seconds, expected_message
):
    path = write_color_video(tmp_path / f"{fault_name}.mp4", "r")
    with pytest.raises(DecodeError, match=expected_message):
        decoder.decode_clip(str(path), FrameSettings(), timeout_seconds)
    assert_decodes_video(decoder, tmp_path / "good.mp4")


def test_decoder_retries_once_after_crash(decoder, tmp_path):
    assert_decodes_video(decoder, tmp_path / "once.mp4")


@pytest.mark.parametrize("fault_name", ["slow", "progress"])
def test_decoder_resets_timeout_on_read_or_decoded_frame(decoder, tmp_path, fault_name):
    assert_decodes_video(decoder, tmp_path / f"{fault_name}.mp4", timeout_seconds=0.6)


def test_decoder_aborts_on_cancel_event(decoder, tmp_path):
    assert_decodes_video(decoder, tmp_path / "good.mp4")
    path = write_color_video(tmp_path / "progress.mp4", "r")
    threading.Timer(0.5, decoder.cancel_event.set).start()
    with pytest.raises(InterruptedError):
        decoder.decode_clip(str(path), FrameSettings(), 30)
    decoder.cancel_event.clear()


def test_decoder_reports_progress_and_returns_views_as_bytes(decoder, tmp_path):
    path, progress_reports = write_color_video(tmp_path / "a.mp4", "rg"), []
    decoded_clip = decoder.decode_clip(
        str(path), FrameSettings(), views=["fps"], on_progress=lambda *x: progress_reports.append(x)
    )
    assert progress_reports == [(1, 2), (2, 2)]
    assert decoded_clip.get_view("fps") == read_jpegs(path, FrameSettings()).get_view("fps")


@pytest.mark.skipif(sys.platform != "linux", reason="it measures glibc's heap")
def test_decoder_process_frees_jpegs_while_sending(decoder, tmp_path, monkeypatch):
    decoder.close()
    existing_children, rss_samples = set(psutil.Process().children()), []
    assert_decodes_video(decoder, tmp_path / "good.mp4")
    [decoder_process] = set(psutil.Process().children()) - existing_children

    def record_rss(*args, readv=os.readv):
        rss_samples.append(decoder_process.memory_info().rss)
        return readv(*args)

    monkeypatch.setattr(os, "readv", record_rss)
    decoded_clip = decoder.decode_clip(
        str(write_color_video(tmp_path / "huge.mp4", "r")), FrameSettings()
    )
    assert rss_samples[len(rss_samples) // 2] < rss_samples[0] - decoded_clip.jpegs.nbytes / 8
