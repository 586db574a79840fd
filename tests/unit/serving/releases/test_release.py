"""Model versions and library keys."""

import hashlib
import os
import shutil
from dataclasses import make_dataclass

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support.models import create_tiny_blip
from support.serving_inputs import export_model
from vidray.errors import ModelError
from vidray.schema import FrameSettings
from vidray_serving import ServeSettings
from vidray_serving.releases.release import ServedModel, compute_library_key


@settings(max_examples=30)
@given(st.integers(1, 4096), st.sampled_from([1, 1.0, 0.5, 1e-5, 29.97]), st.integers(1, 100))
def test_library_key_matches_version_0_2_0(frame_count, fps, quality):
    # Version 0.2.0 hashed the `repr` of this class.
    legacy_class = make_dataclass("FrameSettings", ["count", "fps", "short_side", "quality"])
    setting_values, fingerprint = (frame_count, fps, 384, quality), "0123456789abcdef"
    hash_input = ascii((legacy_class(*setting_values), fingerprint))
    expected_key = hashlib.blake2b(hash_input.encode(), digest_size=8).hexdigest()
    assert compute_library_key(FrameSettings(*setting_values), fingerprint) == expected_key


def test_version_depends_on_content_and_not_on_file_times(sevit_export, tmp_path):
    directory = shutil.copytree(sevit_export, tmp_path / "copy")
    serve_settings = ServeSettings(model=str(directory))
    version = ServedModel.from_settings(serve_settings).version
    for path in directory.rglob("*"):
        os.utime(path, (0, 0))
    assert ServedModel.from_settings(serve_settings).version == version
    shutil.rmtree(directory)
    export_model(
        directory, create_tiny_blip(tmp_path / "blip", seed=1), f"{sevit_export}/retriever"
    )
    assert ServedModel.from_settings(serve_settings).version != version


def test_served_model_rejects_retriever_override_for_export(sevit_export, clip_directory):
    with pytest.raises(ModelError, match="has its own retriever"):
        ServedModel.from_settings(ServeSettings(model=sevit_export, retriever=clip_directory))
