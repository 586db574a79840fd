import pytest

from support.serving import run_local_service
from support.serving_inputs import create_indexed_store, write_textured_video
from vidray.schema import EncoderId
from vidray_serving import ServeSettings
from vidray_serving.library import Library
from vidray_serving.releases.release import Release, ServedModel


@pytest.fixture(scope="session")
def video_paths(tmp_path_factory):
    directory = tmp_path_factory.mktemp("videos")
    return [write_textured_video(directory / f"{seed}.mp4", seed=seed) for seed in range(3)]


@pytest.fixture(scope="session")
def store_location(tmp_path_factory, video_paths, clip_directory):
    """An indexed store of `video_paths[1:]`. The first clip's id needs URL encoding."""
    clip_paths = {"directory/a clip?": video_paths[1], "other": video_paths[2]}
    return create_indexed_store(
        tmp_path_factory.mktemp("store") / "store", clip_paths, clip_directory
    )


@pytest.fixture(scope="module")
def client(tmp_path_factory, sevit_export, store_location):
    """A client of a service with `store_location` and an empty library.

    `max_upload_mb` and `max_pending` are low.
    """
    options = {"max_upload_mb": 1, "max_pending": 3, "refresh_seconds": 30}
    library_directory = tmp_path_factory.mktemp("library")
    with run_local_service(
        model=sevit_export, store=store_location, library=library_directory, **options
    ) as client:
        yield client


@pytest.fixture(scope="module")
def video_id(client, video_paths):
    """The id of the upload of `video_paths[0]`."""
    return client.add_video(video_paths[0])


@pytest.fixture
def release(sevit_export, tmp_path):
    served_model = ServedModel.from_settings(ServeSettings(model=sevit_export))
    return Release(
        served_model, EncoderId("clip", "0"), Library.open(tmp_path / "library"), None, 1
    )
