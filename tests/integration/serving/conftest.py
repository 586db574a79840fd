import pytest

from support.serving_inputs import replace_symlink


@pytest.fixture
def library(tmp_path):
    return tmp_path / "library"


@pytest.fixture
def model_link(sevit_export, tmp_path):
    """A symbolic link to `sevit_export`. Retargeting it rolls out another version."""
    replace_symlink(link_path := tmp_path / "current", sevit_export)
    return link_path
