"""The commands `train`, `run` and `import-violet`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from vidray_jobs.output import (
    JsonFlag,
    print_metrics,
    print_result,
    redirect_stdout_to_stderr,
    stdout,
)

app = typer.Typer()

RecipeName = Annotated[str, typer.Argument(help="A shipped recipe's name, or a YAML file.")]
Overrides = Annotated[
    list[str] | None, typer.Argument(help="Such as store=STORE max_steps=20 model.train_k=3.")
]


@app.command("train")
def run_train(
    recipe: RecipeName,
    overrides: Overrides = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Validate the recipe and print its resources.")
    ] = False,
    as_json: JsonFlag = False,
) -> None:
    """Pre-train or fine-tune a model, and register the best. An interrupted run resumes."""
    from vidray_jobs.recipe_files import load_recipe

    parsed_recipe = load_recipe(recipe, overrides or ())
    from vidray_pipelines.train import run

    with redirect_stdout_to_stderr():
        result = run.dry_run(parsed_recipe) if dry_run else run.train(parsed_recipe)
    print_result(result, as_json, _print_plan if dry_run else _print_training_result)


@app.command("run")
def run_stages(recipe: RecipeName, overrides: Overrides = None, as_json: JsonFlag = False) -> None:
    """Ingest (given ingest.source=), index, train and evaluate, skipping completed stages."""
    from vidray_jobs.recipe_files import load_recipe

    parsed_recipe = load_recipe(recipe, overrides or ())
    from vidray_pipelines.chain import run_chain

    with redirect_stdout_to_stderr():
        result = run_chain(parsed_recipe)
    print_result(result, as_json, _print_chain_result)


@app.command("import-violet")
def run_import_violet(
    checkpoint: Annotated[
        Path, typer.Argument(help="A .pt file that VIOLETv2's authors released.")
    ],
    output_directory: Annotated[Path, typer.Argument(help="Where to write the model.")],
    choice: Annotated[
        str | None, typer.Option(help="matching, or digits for TGIF.", show_default="matching")
    ] = None,
    text_model: Annotated[str | None, typer.Option(show_default="bert-base-uncased")] = None,
    as_json: JsonFlag = False,
) -> None:
    """Convert a released VIOLETv2 checkpoint to an export for --model."""
    from vidray.models.violet.released import import_violet

    model = import_violet(checkpoint, output_directory, text_model=text_model, choice=choice)
    print_result({"model": str(model)}, as_json, lambda _: stdout.print(f"Model: {model}"))


def _print_plan(plan: dict[str, Any]) -> None:
    import yaml

    stdout.print_lines(*yaml.safe_dump(plan, sort_keys=False).splitlines())


def _print_chain_result(result: Any) -> None:
    print_metrics({f"test/{name}": value for name, value in result.test_metrics.items()})
    _print_training_result(result)


def _print_training_result(result: Any) -> None:
    print_metrics(result.metrics)
    stdout.print_lines(
        f"MLflow run: {result.run_id}", f"Model: {result.model}", f"   or: {result.model_uri}"
    )
