import json
import shutil
import sqlite3
import tarfile
from contextlib import closing
from pathlib import Path

import pytest

DATA_DIRECTORY = Path(__file__).parent / "data"
MLFLOW_PATH_COLUMNS = [
    ("experiments", "artifact_location"),
    ("runs", "artifact_uri"),
    ("model_versions", "source"),
    ("model_versions", "storage_location"),
]


@pytest.fixture(scope="session")
def expected():
    """The values that release 0.2.0 read from the archived data."""
    return json.loads((DATA_DIRECTORY / "0.2.0.json").read_text())


@pytest.fixture(scope="session")
def extracted_archive(tmp_path_factory):
    directory = tmp_path_factory.mktemp("release")
    with tarfile.open(DATA_DIRECTORY / "0.2.0.tar.xz") as archive:
        archive.extractall(directory, filter="data")
    return directory


@pytest.fixture
def moved_root(extracted_archive, tmp_path, monkeypatch):
    """A copy of the 0.2.0 data at a new path, with `VIDRAY_HOME` set to its `home` directory."""
    root = shutil.copytree(extracted_archive, tmp_path / "release")
    monkeypatch.setenv("VIDRAY_HOME", str(root / "home"))
    return root


@pytest.fixture
def root(moved_root, expected):
    """`moved_root`, with the absolute paths in its MLflow database and exports rewritten."""
    recorded_root, current_root = expected["root"], str(moved_root)
    with closing(sqlite3.connect(moved_root / "home/mlflow/mlflow.db")) as database, database:
        for table, column in MLFLOW_PATH_COLUMNS:
            statement = f"UPDATE {table} SET {column} = replace({column}, ?, ?)"
            database.execute(statement, (recorded_root, current_root))
    # A VIOLETv2 export names its shortlist encoder, which here is a directory and not a hub model.
    for path in moved_root.rglob("vidray.json"):
        path.write_text(path.read_text().replace(recorded_root, current_root))
    return moved_root
