"""The code of a registered model. MLflow stores this file with each version and runs it on loading.

A stored copy meets later releases of cbmflow, so it uses only names that those keep.
"""

import base64
import binascii
import re
import sys
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from mlflow.exceptions import MlflowException
from mlflow.models import set_model
from mlflow.protos.databricks_pb2 import BAD_REQUEST
from mlflow.pyfunc import PythonModel

_PLAIN_PPM = re.compile(rb"P[1-3]\s")  # the one format whose files can pass for base64


class BadRequest(MlflowException):
    def __init__(self, message: str) -> None:
        super().__init__(message, BAD_REQUEST)

    def serialize_as_json(self) -> str:
        self.message = str(self)  # MLflow's server has put every image of the request in front of it
        return super().serialize_as_json()


def _file_contents(number: int, cell: Any) -> bytes:
    """MLflow decodes base64 in a dataframe's JSON, but leaves it as bytes under `inputs` and as text in CSV."""
    if isinstance(cell, np.ndarray) and cell.ndim == 0:
        cell = cell.item()
    try:
        data = cell.encode() if isinstance(cell, str) else bytes(memoryview(cell))
    except (TypeError, ValueError):
        raise BadRequest(f"Image {number} is neither the contents of a file nor base64.") from None
    if not _PLAIN_PPM.match(data):
        with suppress(binascii.Error):
            return base64.b64decode(b"".join(data.split()), validate=True)
    if isinstance(cell, str):
        raise BadRequest(f"Image {number} is not base64. Send the contents of the file, in base64.")
    return data


class ImageClassifier(PythonModel):
    """Takes image files, as bytes or base64, in a list or a one-column table, and returns one row an image."""

    def load_context(self, context: Any) -> None:
        # An installed cbmflow comes first. The copy stored with the model serves where there is none.
        sys.path.append(context.artifacts["source"])
        try:
            import cbmflow
        finally:
            sys.path.pop()
        from cbmflow.encoders import factories

        factories.allow_in(Path(context.artifacts["model"]), Path.cwd())
        self.model = cbmflow.load(context.artifacts["model"])

    def predict(self, context: Any, model_input: pd.DataFrame, params: Any = None) -> pd.DataFrame:
        from cbmflow.errors import UserError

        images = [_file_contents(number, cell) for number, cell in enumerate(pd.DataFrame(model_input).iloc[:, 0], 1)]
        top = (params or {}).get("top", 0)
        if top < 0:
            raise BadRequest('top is how many contributions to list, as in "params": {"top": 3}.')
        try:
            decisions = self.model.decide(images, top=top)
        except UserError:
            for number, image in enumerate(images, 1):  # a batch does not say which image was at fault
                try:
                    self.model.preprocess([image])
                except UserError as error:
                    raise BadRequest(f"Image {number}: {error}") from None
            raise
        table = pd.DataFrame(
            {
                "label": pd.Series([d.label for d in decisions], dtype=object),  # or None would become NaN
                "probability": [d.probability for d in decisions],
                "unknown": [d.unknown for d in decisions],
                "nearest": [d.nearest for d in decisions],
            }
        )
        if top:
            table["contributions"] = [[asdict(entry) for entry in d.contributions] for d in decisions]
        return table


set_model(ImageClassifier())
