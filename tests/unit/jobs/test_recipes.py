import re
from pathlib import Path

import pytest

from vidray.datasets.catalog import BENCHMARKS
from vidray.errors import RecipeError
from vidray_jobs.recipe_files import list_shipped_recipes, load_recipe

# Values: task, batch_size, train_k, test_k, max_input_tokens, max_output_tokens.
PAPER_SETTINGS = {
    "msvd-qa": ("qa", 16, 5, 10, 32, 10),
    "msrvtt-qa": ("qa", 32, 5, 10, 32, 10),
    "ivqa": ("qa", 16, 5, 10, 32, 10),
    "activitynet-qa": ("qa", 32, 5, 10, 32, 10),
    "nextqa": ("choice", 16, 5, 10, 64, 16),
    "tgif-frame": ("qa", 16, 3, 6, 32, 10),
    "tgif-action": ("choice", 16, 3, 6, 64, 10),
    "tgif-transition": ("choice", 16, 3, 6, 64, 10),
    "msvd-caption": ("caption", 16, 5, 10, 10, 32),
    "msrvtt-caption": ("caption", 32, 5, 10, 10, 32),
}


def load_test_recipe(recipe_name, *overrides):
    return load_recipe(recipe_name, ["store=s", *overrides])


@pytest.mark.parametrize("recipe_name", list_shipped_recipes())
def test_shipped_recipe_is_valid(recipe_name):
    assert load_test_recipe(recipe_name).name == recipe_name


@pytest.mark.parametrize("benchmark", PAPER_SETTINGS)
def test_benchmark_recipe_matches_paper_settings(benchmark):
    recipe = load_test_recipe(f"sevit-{benchmark}")
    model_config = recipe.model
    model_limits = (
        model_config.train_k,
        model_config.test_k,
        model_config.max_input_tokens,
        model_config.max_output_tokens,
    )
    assert (recipe.task, recipe.batch_size, *model_limits) == PAPER_SETTINGS[benchmark]
    assert (recipe.epochs, recipe.optimizer.learning_rate, model_config.beams) == (5, 3e-5, 6)
    [catalog_entry] = [entry for entry in BENCHMARKS if entry.name == recipe.benchmark == benchmark]
    assert recipe.task in catalog_entry.tasks


def test_violet_recipes_cover_thirteen_tasks():
    recipe_names = set(filter(re.compile(r"violet-\w+-").match, list_shipped_recipes()))
    assert len(recipe_names) == 13
    for recipe in map(load_test_recipe, recipe_names):
        [catalog_entry] = [entry for entry in BENCHMARKS if entry.name == recipe.benchmark]
        assert recipe.task in catalog_entry.tasks or recipe.name == "violet-msrvtt-mc"
        assert (recipe.optimizer.learning_rate, recipe.model.frames) == (2e-5, 5)


def test_documented_violet_ablations_are_valid_overrides():
    manual_text = (Path(__file__).parents[3] / "docs" / "violet.md").read_text()
    ablation_table = manual_text.partition("## Ablations")[2].partition("\n## ")[0]
    overrides = re.findall(r"`(model\.\S+=[^`]+)`", ablation_table)
    assert len(overrides) > 20
    has_changed = [
        load_test_recipe("violet-pretrain", override) != load_test_recipe("violet-pretrain")
        for override in overrides
    ]
    assert all(has_changed)


def test_warm_up_requires_trainable_retriever():
    warm_up_config = load_test_recipe("sevit-fid").model.get_warm_up_config()
    assert (warm_up_config.fusion, warm_up_config.anneal) == ("mar", False)
    for override in ("model.train_retriever=false", "model.selector=uniform", "model.fusion=mar"):
        assert load_test_recipe("sevit-fid", override).model.get_warm_up_config() is None


def test_overrides_parse_types_except_for_text_keys():
    recipe = load_test_recipe(
        "sevit-laptop", "optimizer.learning_rate=1e-5", "store=007", "max_steps=null"
    )
    assert (recipe.optimizer.learning_rate, recipe.optimizer.warmup) == (1e-5, 0.01)
    assert (recipe.store, recipe.max_steps) == ("007", None)
    assert load_test_recipe("sevit-mar", "model.lora.rank=4").model.lora.rank == 4


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_recipe_extends_file_in_same_directory(tmp_path, encoding):
    (tmp_path / "base.yaml").write_text("extends: sevit-mar\nmodel:\n  train_k: 2\n")
    text = "extends: base.yaml\r\nstore: vidéos\r\nmodel:\r\n  test_k: 3\r\n"
    (tmp_path / "my run (1).yaml").write_bytes(text.encode(encoding))
    recipe = load_recipe(tmp_path / "my run (1).yaml")
    assert (recipe.store, recipe.model.train_k, recipe.model.test_k) == ("vidéos", 2, 3)
    assert (recipe.name, recipe.model.selector) == ("my-run-1", "topk")


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("model:\n  trian_k: 3", "model: unknown key 'trian_k'; did you mean 'train_k'"),
        ("epochs: many", "epochs: .*not 'many'"),
        ("epochs: 1\nepochs: 2", "'epochs' is given twice"),
        ("task: retrieval", "not one of qa, choice, caption"),
        ("extends: mine.yaml", "extends itself"),
        ("extends: nothing", "neither a file nor a shipped recipe"),
        ("- epochs", "key: value"),
        ("model:\n\ttrain_k: 1", "not valid YAML"),
    ],
)
def test_load_recipe_reports_validation_error(tmp_path, text, expected_message):
    (tmp_path / "mine.yaml").write_text(text)
    with pytest.raises(RecipeError, match=expected_message):
        load_test_recipe(tmp_path / "mine.yaml")


def test_load_recipe_requires_store():
    with pytest.raises(RecipeError, match="store=STORE"):
        load_recipe("sevit-mar")
