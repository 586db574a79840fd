"""Inspecting and corrupting the files of the upload library, and copying models."""

import json
import os
import shutil
from pathlib import Path

from vidray_serving.snapshots import get_snapshot_root

MODEL_FORMATS = ["format 2", "format 1", "pretrained"]


def list_upload_files(client):
    """Return the paths in the library of `client.service` and in the feature cache."""
    cache_paths = Path(os.environ["VIDRAY_HOME"]).glob("cache/*")
    return {*client.service.release.library.directory.rglob("*"), *cache_paths}


def truncate_file(path):
    os.truncate(path, path.stat().st_size // 2)


def flip_bit(path, offset=None):
    """Flip one bit at `offset`, by default in the middle of the file at `path`."""
    content = bytearray(path.read_bytes())
    content[len(content) // 2 if offset is None else offset] ^= 1
    path.write_bytes(content)


def copy_model(export_directory, model_format, destination):
    """Copy `export_directory`. `model_format` can omit checksums or keep only the generator."""
    subdirectory = "generator" if model_format == "pretrained" else ""
    shutil.copytree(Path(export_directory, subdirectory), destination)
    if model_format == "format 1":
        description = json.loads((destination / "vidray.json").read_text())
        del description["files"]
        (destination / "vidray.json").write_text(json.dumps(description | {"format": 1}))
    return destination


def list_snapshots():
    return set(get_snapshot_root().glob("[!.]*"))
