"""Resolving and checking a recipe's models and stores, before any worker starts."""

from collections.abc import Sequence

import pyarrow.compute as pc

from vidray.errors import StoreError
from vidray.models.export import resolve_model_sources
from vidray.store import Store
from vidray.tasks import Task, get_task_class
from vidray_pipelines.tracking import resolve_model
from vidray_pipelines.train.recipe import Recipe


def open_tasks(recipe: Recipe) -> tuple[list[Task], Task]:
    """Return a training task per store in `recipe`, and the validation task of `recipe.store`."""
    return create_tasks(recipe, list(map(Store.open, (recipe.store, *recipe.more_stores))))


def create_tasks(recipe: Recipe, stores: Sequence[Store]) -> tuple[list[Task], Task]:
    """Return the result of `open_tasks` for `stores` that are already open."""
    task_class = get_task_class(recipe.task)
    main_store, *extra_stores = stores
    tasks = [task_class(main_store, recipe.train_split, recipe.model, recipe.benchmark)]
    for store in extra_stores:
        benchmarks = pc.unique(store.samples()["benchmark"]).to_pylist()
        benchmark = recipe.benchmark if recipe.benchmark in benchmarks else None
        tasks.append(task_class(store, recipe.train_split, recipe.model, benchmark))
    for task in tasks:
        task.require_samples()
        if not task.store.settings.is_equivalent_to(main_store.settings, recipe.model.view):
            raise StoreError(
                f"{task.store.location} has {task.store.settings}, but {main_store.location} has "
                f"{main_store.settings}. Ingest all training stores with the same frame settings."
            )
    return tasks, task_class(main_store, recipe.val_split, recipe.model, recipe.benchmark)


def resolve_model_paths(recipe: Recipe) -> Recipe:
    """Return `recipe` with its MLflow URIs and relative paths resolved to absolute paths."""
    config = get_task_class(recipe.task).build_training_config(recipe.model)
    return recipe.with_overrides(model=resolve_model_sources(config, resolve_model))
