"""The code of a registered model. MLflow stores this file with each version and runs it on loading."""

import sys
from pathlib import Path
from typing import Any

import pandas as pd
from mlflow.models import set_model
from mlflow.pyfunc import PythonModel


class ImageClassifier(PythonModel):
    """Takes the contents of image files, as a list or a one-column table, and returns one row an image."""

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
        decisions = self.model.decide([bytes(image) for image in pd.DataFrame(model_input).iloc[:, 0]], top=0)
        return pd.DataFrame([(d.label, d.probability) for d in decisions], columns=["label", "probability"])


set_model(ImageClassifier())
