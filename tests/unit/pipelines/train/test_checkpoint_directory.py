import json

import pytest

from vidray.errors import RecipeError, StoreError
from vidray_pipelines.train.checkpoint_directory import FORMAT_VERSION, CheckpointDirectory


def test_read_error_describes_checkpoint_directory(tmp_path):
    with pytest.raises(StoreError, match=r"the checkpoint directory .* resume=false"):
        CheckpointDirectory.from_location(str(tmp_path)).read_mutable_file("progress.json")


def test_read_metadata_rejects_newer_format(tmp_path):
    (tmp_path / "progress.json").write_text(json.dumps({"format": FORMAT_VERSION + 1}))
    with pytest.raises(RecipeError, match="newer vidray"):
        CheckpointDirectory.from_location(str(tmp_path)).read_metadata()
