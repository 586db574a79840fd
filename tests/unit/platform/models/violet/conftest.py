from functools import partial

import pytest

from support.violet import create_tiny_violet, save_tiny_swin


@pytest.fixture
def model_factory(bert_directory):
    return partial(create_tiny_violet, bert_directory, max_output_tokens=8)


@pytest.fixture(scope="session")
def swin_directory(tmp_path_factory):
    return save_tiny_swin(tmp_path_factory.mktemp("swin"))
