"""The directory of local state: MLflow's database, runs and caches."""

import os
from pathlib import Path


def get_home_directory(*parts: str) -> Path:
    """Create and return the directory `parts` under `VIDRAY_HOME` (default `~/.vidray`)."""
    home_directory = Path(os.environ.get("VIDRAY_HOME") or "~/.vidray").expanduser().resolve()
    directory = home_directory.joinpath(*parts)
    directory.mkdir(parents=True, exist_ok=True)
    return directory
