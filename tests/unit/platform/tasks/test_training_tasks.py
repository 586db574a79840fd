"""Validation of the tasks that can train each model family."""

import pytest

from vidray.models.sevit.config import SevitConfig
from vidray.models.violet.config import VioletConfig
from vidray.tasks import TASKS, validate_training_task


@pytest.mark.parametrize("task_name", ["retrieval", "pretrain", "unknown"])
def test_validate_training_task_rejects_unsupported_task(task_name):
    with pytest.raises(ValueError, match=rf"'{task_name}' is not one of qa, choice, caption$"):
        validate_training_task(task_name, SevitConfig())


def test_validate_training_task_lists_all_tasks_for_violet():
    with pytest.raises(ValueError, match=rf"is not one of {', '.join(TASKS)}$"):
        validate_training_task("unknown", VioletConfig())
