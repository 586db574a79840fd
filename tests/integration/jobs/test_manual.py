"""Runs the commands and Python examples of the manual."""

import csv
import json
import os
import pkgutil
import re
import shlex
import shutil
from functools import partial
from pathlib import Path

import pytest
import typer
import yaml

from support.colours import COLOURS, QUESTIONS
from support.command import run_command
from support.generators import create_tiny_chat_model
from support.training_workers import train_in_process
from support.videos import write_video
from vidray.models.encoders import CLIP
from vidray.models.generators import BLIP_VQA, SMOL_VLM
from vidray_jobs.cli import app
from vidray_jobs.recipe_files import load_recipe
from vidray_pipelines.ingest import ingest
from vidray_pipelines.tracking import get_tracking_uri
from vidray_pipelines.train.run import train

ROOT = Path(__file__).parents[3]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
NON_PYTHON_NAMES = {"vidray.json", "vidray.env", "vidray.identity", "vidray.source_digest"}
SKIPPED_ARGUMENTS = ("serve", "s3://", "--dataset")
"""Commands with `SKIPPED_ARGUMENTS` run until stopped, or need a bucket or a benchmark's files."""


def extract_code_blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


def extract_commands(page):
    script = "\n".join(extract_code_blocks(page, "sh")).replace("\\\n", "")
    lines = re.findall(r"(?:^|-- +)(?:vidray|python -m vidray_jobs) (.*)", script, re.MULTILINE)
    return [shlex.split(line, comments=True) for line in lines]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page_has_valid_commands_and_links(page):
    commands = typer.main.get_command(app).commands
    for command_name, *arguments in extract_commands(page):
        parameters = commands[command_name].make_context(command_name, arguments).params
        if "recipe" in parameters:
            load_recipe(parameters["recipe"], parameters["overrides"])
    for link_target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        linked_page = page.parent / link_target if link_target else page
        assert linked_page.exists(), link_target
        headings = re.findall(r"^#+ (.*)", linked_page.read_text() if anchor else "", re.MULTILINE)
        anchors = [
            re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings
        ]
        assert not anchor or anchor in anchors, f"{link_target}#{anchor}"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page_names_existing_python_objects(page):
    dotted_names = set(re.findall(r"`(vidray\w*(?:\.\w+)+)[`(]", page.read_text()))
    for dotted_name in dotted_names - NON_PYTHON_NAMES:
        assert pkgutil.resolve_name(dotted_name), dotted_name


@pytest.mark.parametrize("page", ["training.md", "cluster.md"])
def test_page_recipe_loads(page, tmp_path):
    [recipe_text] = extract_code_blocks(ROOT / "docs" / page, "yaml")
    (tmp_path / "mine.yaml").write_text(recipe_text)
    assert load_recipe(tmp_path / "mine.yaml").store == yaml.safe_load(recipe_text)["store"]


def write_example_files():
    """Write the videos and manifests that the manual's examples name."""
    rows = [("video", "question", "answer", "split")]
    # Vary the brightness by split, since identical videos in two splits are rejected.
    for split, brightness_offset in (("train", 0), ("test", 8)):
        for name, color in COLOURS.items():
            frame_colors = [[channel + brightness_offset for channel in color]] * 6
            video_path = write_video(Path(f"{split}-{name}.mp4"), frame_colors, fps=2)
            rows.append((video_path, QUESTIONS[0], name, split))
    with Path("questions.csv").open("w") as file:
        csv.writer(file).writerows(rows)
    shutil.copy(video_path, "clip.mp4")
    write_video(Path("videos/dog.mp4"), [COLOURS["red"]] * 13, fps=2)
    for name in ("captions.csv", "urls.csv"):
        Path(name).write_text("video,caption\nclip.mp4,a blue screen\n")


@pytest.fixture(scope="module")
def docs_working_directory(cluster, blip_directory, clip_directory, tmp_path_factory):
    """Changes to an empty directory, and caches tiny models under the default hub ids."""
    directory = tmp_path_factory.mktemp("newcomer")
    chat_model_directory = create_tiny_chat_model(directory / "chat", "smolvlm")
    for hub_id, model_directory in {
        BLIP_VQA: blip_directory,
        CLIP: clip_directory,
        SMOL_VLM: chat_model_directory,
    }.items():
        cache_directory = Path(os.environ["HF_HUB_CACHE"], f"models--{hub_id.replace('/', '--')}")
        shutil.copytree(model_directory, cache_directory / "snapshots" / ("0" * 40))
        (cache_directory / "refs").mkdir()
        (cache_directory / "refs" / "main").write_text("0" * 40)
    with pytest.MonkeyPatch.context() as monkeypatch, train_in_process():
        monkeypatch.chdir(directory)
        monkeypatch.setattr("vidray_pipelines.cluster.connection.is_ray_available", lambda: False)
        # Several pages train the same model.
        monkeypatch.setattr("vidray_pipelines.train.run.train", partial(train, reuse=True))
        write_example_files()
        yield


def run_page_commands(page):
    """Run the commands of `page`, and return the last JSON result of each command name."""
    results = {}
    for command_name, *arguments in extract_commands(ROOT / page):
        if not any(
            skipped_argument in " ".join([command_name, *arguments])
            for skipped_argument in SKIPPED_ARGUMENTS
        ):
            resolved_arguments = [
                "my-store" if argument == "STORE" else argument for argument in arguments
            ]
            exit_status, output = run_command(command_name, *resolved_arguments, "--json")
            assert exit_status == 0, (command_name, exit_status)
            results[command_name] = json.loads(output)
    return results


def run_page_example(page):
    """Run the Python block of `page`, and return its global variables."""
    [code] = extract_code_blocks(ROOT / "docs" / page, "python")
    namespace = {}
    exec(code.replace(', "max_steps=50"', "").replace("sevit-mar", "sevit-laptop"), namespace)
    return namespace


@pytest.fixture(scope="module")
def readme_results(docs_working_directory):
    return run_page_commands("README.md")


def test_readme_commands_succeed(readme_results):
    assert (readme_results["ingest"]["clips"], readme_results["evaluate"]["count"]) == (6, 3)
    assert Path("answer.png").is_file()


def test_asking_page_commands_succeed(readme_results):
    results = run_page_commands("docs/asking.md")
    assert len(results["search"]["hits"]) == 5
    assert results["ask"]["answer"] in ("in a city", "in a forest")


def test_training_and_metrics_pages_give_same_scores(readme_results):
    results = run_page_commands("docs/training.md")
    assert results["evaluate"]["metrics"] == readme_results["evaluate"]["metrics"]
    assert results["compare"]["count"] == 3
    shutil.copy(results["evaluate"]["predictions"], "predictions.jsonl")
    score_result = run_page_commands("docs/metrics.md")["score"]
    assert score_result["metrics"]["accuracy"] == results["evaluate"]["metrics"]["accuracy"]


def test_run_skips_completed_stages(readme_results):
    arguments = "run", "sevit-laptop", "store=my-store", "ingest.source=questions.csv", "--json"
    stages = json.loads(run_command(*arguments)[1])["stages"]
    assert stages == dict.fromkeys(["ingest", "index", "train"], "skipped") | {"evaluate": "ran"}


def test_python_examples_run(readme_results, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", get_tracking_uri())
    answer = run_page_example("python.md")["answer"]
    pyfunc_result = run_page_example("cluster.md")["model"].predict({"video": "clip.mp4"})
    assert (len(answer.evidence), len(pyfunc_result["evidence"][0])) == (5, 5)
    assert run_page_example("decoding.md")["frames"].pixels.shape == (6, 48, 64, 3)
    assert len(run_page_example("store.md")["frames"].jpegs) == 2
    assert run_page_example("your-data.md")["rows"] == 1


def test_ingest_page_commands_succeed(docs_working_directory, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_example_files()
    assert run_page_commands("docs/ingest.md")["inspect"]["clips"] == 7
    assert run_page_example("ingest.md")["report"].samples == {"train": 1}
    assert run_page_commands("docs/datasets.md")["datasets"]["datasets"]
    Path("own.csv").write_text(extract_code_blocks(ROOT / "docs" / "your-data.md", "csv")[0])
    assert ingest("own.csv", "own").samples == {"train": 1, "test": 1}
