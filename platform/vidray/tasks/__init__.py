"""The registry of tasks. Each task implements its collation, loss, prediction and scoring.

The command line's help imports this module, so it imports the `Task` subclasses lazily.
"""

from dataclasses import dataclass
from pkgutil import resolve_name
from typing import TYPE_CHECKING

import lazy_loader

from vidray.errors import VidrayError

if TYPE_CHECKING:
    from vidray.models.registry import AnyConfig
    from vidray.tasks.base import Batch, Prediction, Task

__all__ = [
    "TASKS",
    "Batch",
    "Prediction",
    "Task",
    "TaskEntry",
    "get_task_class",
    "validate_training_task",
]

__getattr__, _, _ = lazy_loader.attach(
    __name__, submod_attrs={"base": ["Batch", "Prediction", "Task"]}
)


@dataclass(frozen=True)
class TaskEntry:
    """A task's `module:Class` path in this package."""

    class_path: str
    evaluation_task: str | None = None
    """For a training-only task, the name of the task that evaluates its model."""


TASKS = {
    "qa": TaskEntry("questions:OpenQuestionTask"),
    "choice": TaskEntry("questions:MultipleChoiceTask"),
    "caption": TaskEntry("caption:CaptionTask"),
    "retrieval": TaskEntry("retrieval:RetrievalTask"),
    "pretrain": TaskEntry("pretraining:PretrainingTask", evaluation_task="retrieval"),
}


def get_task_class(name: str) -> type["Task"]:
    """Import and return the class of the task `name`."""
    if name not in TASKS:
        raise VidrayError(f"Unknown task {name!r}. Choose from {', '.join(TASKS)}.")
    return resolve_name(f"{__name__}.{TASKS[name].class_path}")


def validate_training_task(name: str, config: "AnyConfig") -> None:
    """Raise `ValueError` unless `name` is a task that can train `config`'s model."""
    if name not in TASKS or not get_task_class(name).is_trainable_with(config):
        task_names = [key for key in TASKS if get_task_class(key).is_trainable_with(config)]
        raise ValueError(f"the task {name!r} is not one of {', '.join(task_names)}")
