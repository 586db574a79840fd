"""Loading registered models through `mlflow.pyfunc.load_model`."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

import yaml

import vidray
from vidray.schema import Answer


def build_mlmodel_yaml(run_id: str) -> str:
    """Return the `MLmodel` file for `run_id`, which names this module as the model's loader."""
    flavor = {"loader_module": __name__}
    return yaml.safe_dump({"flavors": {"python_function": flavor}, "run_id": run_id})


class PyfuncModel:
    def __init__(self, model_directory: str) -> None:
        self.answerer = vidray.Answerer(model_directory)

    def predict(self, model_input: Any, params: Mapping[str, Any] | None = None) -> Any:
        """Answer each row of `model_input`, or caption its video if it has no question.

        The columns are `video`, `question` and `options`.
        """
        import pandas as pd

        is_one_row = isinstance(model_input, Mapping) and isinstance(model_input.get("video"), str)
        table = pd.DataFrame([model_input] if is_one_row else model_input)
        if "video" not in table:
            raise vidray.VidrayError("The input needs a column `video` with the paths of files.")
        rows = table.astype(object).where(table.notna(), None).to_dict("records")
        answers = [
            {"answer": answer.text, "evidence": list(map(asdict, answer.evidence))}
            for answer in map(self._answer_row, rows)
        ]
        return pd.DataFrame(answers, table.index, ["answer", "evidence"])

    def _answer_row(self, row: Mapping[str, Any]) -> Answer:
        if row.get("question") is None:
            return self.answerer.caption(row["video"])
        options = () if row.get("options") is None else list(row["options"])
        return self.answerer.ask(row["video"], row["question"], options=options)


def _load_pyfunc(model_directory: str) -> PyfuncModel:
    """Load the model in `model_directory`. MLflow finds `_load_pyfunc` by name."""
    return PyfuncModel(model_directory)
