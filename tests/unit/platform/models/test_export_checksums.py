"""Checksum verification of an export's files at load time."""

import json
import re
import shutil
from pathlib import Path
from unittest.mock import Mock

import pytest
import xxhash
from hypothesis import given, settings
from hypothesis import strategies as st

import vidray
from vidray.errors import ModelError
from vidray.models import export_checksums
from vidray.models.encoders import load_encoder
from vidray.models.export import export_model, read_spec, resolve_encoder_name
from vidray.models.export_checksums import verify_export, write_description
from vidray.models.registry import load_model
from vidray.models.sevit.config import SevitConfig
from vidray.models.violet.config import VioletConfig
from vidray.schema import FrameSettings
from vidray.storage import checksums as file_checksums

GENERATOR_WEIGHTS = "generator/model.safetensors"
RETRIEVER_WEIGHTS = "retriever/open_clip_model.safetensors"


@pytest.fixture
def export_directory(sevit_export, tmp_path):
    return Path(shutil.copytree(sevit_export, tmp_path / "export"))


def zero_second_half_of_file(path):
    content = path.read_bytes()
    path.write_bytes(content[: len(content) // 2].ljust(len(content), b"\0"))


def truncate_file(path):
    path.write_bytes(path.read_bytes()[:-9])


def edit_description(export_directory, edit_function):
    description_path = export_directory / "vidray.json"
    description = json.loads(description_path.read_text())
    edit_function(description)
    description_path.write_text(json.dumps(description))


def convert_to_format_1(description):
    description["format"] = 1
    del description["files"]


def test_export_records_size_and_checksum_of_every_file(export_directory):
    expected_records = {
        str(path.relative_to(export_directory)): {
            "size": len(path.read_bytes()),
            "xxh3": xxhash.xxh3_64_hexdigest(path.read_bytes()),
        }
        for path in export_directory.glob("*/*")
    }
    assert {GENERATOR_WEIGHTS, RETRIEVER_WEIGHTS} < expected_records.keys()
    assert json.loads((export_directory / "vidray.json").read_text())["files"] == expected_records


@pytest.mark.parametrize(
    ("corrupt_file", "expected_state"),
    [(zero_second_half_of_file, "corrupt"), (truncate_file, "truncated"), (Path.unlink, "missing")],
)
@pytest.mark.parametrize("load_export", [read_spec, resolve_encoder_name, vidray.Answerer])
def test_load_export_error_names_each_corrupt_file(
    export_directory, sevit_export, corrupt_file, expected_state, load_export
):
    for path in list(export_directory.glob("*/*")):
        load_export(export_directory)
        corrupt_file(path)
        with pytest.raises(ModelError, match=re.escape(f"{path} is {expected_state}")):
            load_export(export_directory)
        shutil.copyfile(sevit_export / path.relative_to(export_directory), path)


@pytest.mark.parametrize("load_retriever", [resolve_encoder_name, load_encoder])
def test_load_retriever_verifies_export_subdirectory(export_directory, load_retriever):
    zero_second_half_of_file(export_directory / RETRIEVER_WEIGHTS)
    with pytest.raises(ModelError, match=f"{RETRIEVER_WEIGHTS} is corrupt"):
        load_retriever(str(export_directory / "retriever"))


def test_load_model_verifies_files_corrupt_after_read_spec(export_directory):
    config = read_spec(export_directory).config
    zero_second_half_of_file(export_directory / GENERATOR_WEIGHTS)
    with pytest.raises(ModelError, match=f"{GENERATOR_WEIGHTS} is corrupt"):
        load_model(config)


def test_load_model_verifies_violet_weights_and_backbone(bert_directory, tmp_path):
    backbone_config = {"width": 8, "depths": (1, 1, 1, 1), "head_width": 8}
    config = VioletConfig(
        backbone=backbone_config, backbone_init="random", text_init=bert_directory, side=32
    )
    export_model(load_model(config, trainable=True), FrameSettings(), tmp_path)
    zero_second_half_of_file(tmp_path / "violet.safetensors")
    for field_name in ("weights", "backbone_init"):
        with pytest.raises(ModelError, match=r"violet\.safetensors is corrupt"):
            load_model(config.with_overrides(**{field_name: str(tmp_path)}))


def test_read_spec_rejects_unlisted_file_in_subdirectory(export_directory):
    (export_directory / "generator/adapter_config.json").write_text("{}")
    with pytest.raises(ModelError, match=r"adapter_config\.json is not listed"):
        read_spec(export_directory)


def test_read_spec_accepts_top_level_hidden_and_null_record_files(export_directory):
    expected_spec = read_spec(export_directory)
    (export_directory / "MLmodel").write_text("flavors: {}")
    (export_directory / "generator/.DS_Store").touch()
    relative_path = "generator/config.json"
    with (export_directory / relative_path).open("a") as file:
        file.write("\n")
    edit_description(
        export_directory, lambda description: description["files"].update({relative_path: None})
    )
    assert read_spec(export_directory) == expected_spec


@pytest.mark.parametrize(
    "relative_path", [GENERATOR_WEIGHTS, RETRIEVER_WEIGHTS, "generator/tokenizer.json"]
)
def test_read_spec_accepts_format_1_unless_file_is_truncated(export_directory, relative_path):
    expected_spec = read_spec(export_directory)
    edit_description(export_directory, convert_to_format_1)
    assert "files" not in verify_export(export_directory)
    assert read_spec(export_directory) == expected_spec
    truncate_file(export_directory / relative_path)
    with pytest.raises(ModelError, match=f"{relative_path} is truncated"):
        read_spec(export_directory)


@pytest.mark.parametrize(
    "file_records", [None, [], {"a": 1}, {"a": {"size": 1}}, {"../a": {"size": 1, "xxh3": "0"}}]
)
def test_read_spec_rejects_malformed_file_records(export_directory, file_records):
    edit_description(export_directory, lambda description: description.update(files=file_records))
    with pytest.raises(ModelError, match=r"vidray\.json is corrupt"):
        read_spec(export_directory)


@pytest.mark.parametrize(("section", "key"), [("model", "test_k"), ("frames", "fps")])
def test_read_spec_rejects_changed_setting_unless_checksum_is_null(export_directory, section, key):
    edit_description(export_directory, lambda description: description[section].update({key: 9}))
    with pytest.raises(ModelError, match=r"vidray\.json is corrupt.*settings_checksum"):
        read_spec(export_directory)
    edit_description(
        export_directory, lambda description: description.update(settings_checksum=None)
    )
    spec = read_spec(export_directory)
    assert getattr(spec.config if section == "model" else spec.frame_settings, key) == 9


def test_load_model_accepts_unsupported_preprocessing_only_in_format_1(export_directory):
    relative_path = "generator/processor_config.json"
    processor_config = json.loads((export_directory / relative_path).read_text())
    processor_config["image_processor"]["do_normalize"] = False
    (export_directory / relative_path).write_text(json.dumps(processor_config))
    edit_description(
        export_directory, lambda description: description["files"].update({relative_path: None})
    )
    with pytest.raises(ModelError, match="do_normalize=False"):
        load_model(read_spec(export_directory).config)
    edit_description(export_directory, convert_to_format_1)
    model = load_model(read_spec(export_directory).config)
    assert not model.generator.processor.image_processor.do_normalize


@pytest.mark.parametrize("corrupt_file", [truncate_file, Path.unlink])
def test_read_spec_error_names_corrupt_description_file(export_directory, corrupt_file):
    corrupt_file(export_directory / "vidray.json")
    with pytest.raises(ModelError, match=r"vidray\.json"):
        read_spec(export_directory)


def test_verify_export_hashes_unchanged_files_once_per_process(export_directory, monkeypatch):
    compute_checksum = Mock(wraps=file_checksums.compute_file_checksum)
    monkeypatch.setattr(export_checksums, "compute_file_checksum", compute_checksum)
    monkeypatch.setattr(file_checksums, "MAX_TIMESTAMP_GRANULARITY_NS", 0)
    load_model(read_spec(export_directory).config)
    hashed_paths = [call.args[0] for call in compute_checksum.call_args_list]
    assert sorted(hashed_paths) == sorted(export_directory.glob("*/*"))
    zero_second_half_of_file(export_directory / GENERATOR_WEIGHTS)
    with pytest.raises(ModelError, match="is corrupt"):
        verify_export(export_directory)


@settings(max_examples=30)
@given(content=st.binary(min_size=1), data=st.data())
def test_verify_export_detects_any_flipped_bit(tmp_path_factory, content, data):
    directory = tmp_path_factory.mktemp("export")
    (directory / "weights").write_bytes(content)
    write_description(SevitConfig(), FrameSettings(), directory)
    verify_export(directory)
    corrupt_content = bytearray(content)
    corrupt_content[data.draw(st.integers(0, len(content) - 1))] ^= 1 << data.draw(
        st.integers(0, 7)
    )
    (directory / "weights").write_bytes(corrupt_content)
    with pytest.raises(ModelError, match="weights is corrupt"):
        verify_export(directory)
