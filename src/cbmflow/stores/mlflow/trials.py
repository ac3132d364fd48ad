"""Small trials of what registering a version will do, which leave nothing behind."""

import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

from mlflow.exceptions import MlflowException
from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository

from cbmflow.errors import UserError
from cbmflow.stores.failures import explained


def check_logged_models(client: Any, experiment: Any) -> None:
    """A version is made from a logged model, which MLflow has had since 3.0."""
    try:
        client.search_logged_models([experiment.experiment_id if experiment else "0"], max_results=1)
    except MlflowException as error:
        if error.error_code == "ENDPOINT_NOT_FOUND":
            raise UserError(
                "The server at MLFLOW_TRACKING_URI lacks the logged models of MLflow 3, as MLflow 2 does. Upgrade the "
                "server, or unset MLFLOW_TRACKING_URI."
            ) from None
        if experiment:  # the default experiment may be gone, or another person's
            raise


def check_not_deleted(experiment: Any) -> None:
    if experiment.lifecycle_stage != "active":
        raise UserError(
            f"The MLflow experiment '{experiment.name}' was deleted. Choose another registry.name, or restore it "
            f"with: mlflow experiments restore --experiment-id {experiment.experiment_id}"
        )


def check_may_write(client: Any, name: str, experiment_id: str, mark: str) -> None:
    """Tag the experiment and the registered model, which takes the same right as adding to them."""
    client.set_experiment_tag(experiment_id, mark, "")
    with suppress(MlflowException):  # registering needs no right to delete
        client.delete_experiment_tag(experiment_id, mark)
    if client.search_registered_models(f"name = '{name}'"):
        client.set_registered_model_tag(name, mark, "")
        with suppress(MlflowException):
            client.delete_registered_model_tag(name, mark)


def check_artifact_store(location: str, tracking_uri: str, mark: str) -> None:
    """Write a file and read it back."""
    advice = "Check that it can be written to and read, and run again."
    with tempfile.TemporaryDirectory() as scratch, explained(f"MLflow cannot keep models at {location}", advice):
        store = get_artifact_repository(location, tracking_uri=tracking_uri)
        (file := Path(scratch, mark)).write_text("cbmflow checks that it can write here.\n")
        store.list_artifacts(mark)  # some servers name a missing bucket only when it is listed
        store.log_artifact(str(file))
        try:
            store.download_artifacts(mark, scratch)
        finally:
            with suppress(Exception):  # where deleting is not allowed, the next check overwrites the file
                store.delete_artifacts(mark)
