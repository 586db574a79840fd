"""Copies of a CLIP directory with other settings or weights."""

import json
import shutil
from pathlib import Path

from safetensors.torch import load_file, save_file


def copy_clip_model(source_directory, output_directory, **settings):
    """Copy a CLIP. `settings` maps `model_cfg`, `vision_cfg` or `preprocess_cfg` to new values."""
    shutil.copytree(source_directory, output_directory, dirs_exist_ok=True)
    path = Path(output_directory) / "open_clip_config.json"
    config = json.loads(path.read_text())
    sections = config | {"vision_cfg": config["model_cfg"]["vision_cfg"]}
    for section, values in settings.items():
        sections[section].update(values)
    path.write_text(json.dumps(config))
    return str(output_directory)


def edit_clip_weights(directory, edit_weights):
    path = Path(directory) / "open_clip_model.safetensors"
    weights = {name: value.clone() for name, value in load_file(path).items()}
    edit_weights(weights)
    save_file(weights, path)


def change_unsampled_weight(weights):
    """Change a value in `weights` that the fingerprint, which samples every sixth value, skips."""
    weights["visual.conv1.weight"].view(-1)[1] = 50.0
