"""Commands and request types import only the libraries that they need."""

import subprocess
import sys


def list_imported_modules(*python_arguments):
    command = [sys.executable, "-X", "importtime", *map(str, python_arguments)]
    import_log = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    return {line.rpartition("|")[2].strip() for line in import_log.splitlines()}


def test_help_imports_no_large_library():
    module_names = list_imported_modules("-m", "vidray_jobs", "--help")
    assert not module_names & {"torch", "ray", "mlflow", "pyarrow", "numpy", "av"}


def test_inference_and_tasks_import_torch_lazily():
    statement = "import vidray.inference.answerer, vidray.tasks.caption, vidray.tasks.retrieval"
    assert "torch" not in list_imported_modules("-c", statement)


def test_ask_imports_no_cluster_library(video_file, sevit_export):
    module_names = list_imported_modules(
        "-m", "vidray_jobs", "ask", video_file, "what?", "--model", sevit_export
    )
    assert "torch" in module_names
    assert not module_names & {"ray", "mlflow", "deepspeed"}
