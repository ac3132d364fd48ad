"""Label-free concept bottleneck models: classifiers whose every decision is a short sum of named concepts."""

from __future__ import annotations

import importlib
import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from cbmflow.estimators.bottleneck import ConceptBottleneck
    from cbmflow.estimators.head import SparseHead
    from cbmflow.model import ConceptModel
    from cbmflow.results import AuditResult, RunResult

__all__ = ["ConceptBottleneck", "SparseHead", "audit_model", "load", "run"]
_ESTIMATORS = {"ConceptBottleneck": "cbmflow.estimators.bottleneck", "SparseHead": "cbmflow.estimators.head"}

# The tools read these when they are imported, so they are set before anything imports a tool.
for _name, _value in {
    "DO_NOT_TRACK": "1",
    "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
    "PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY": "false",
    "DVC_NO_ANALYTICS": "1",
    "ITERATIVE_DO_NOT_TRACK": "1",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_MODEL_CATALOG_URI": "",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "OPENVINO_TELEMETRY_OPTOUT": "1",
    "ORT_DISABLE_TELEMETRY": "1",
}.items():
    os.environ.setdefault(_name, _value)


def run(
    data: str | Path | None = None,
    workspace: str | Path = ".",
    settings: Mapping[str, Any] | None = None,
    snapshot: bool = False,
) -> RunResult:
    """Train, audit and register a model, as ``cbmflow run`` does. A step whose inputs are unchanged is not run again.

    Args:
        data: a folder, a table, Parquet, or an archive or its URL. None means the last run's, or else the sample.
        workspace: a folder, which is made if need be.
        settings: values by dotted key, as with ``--set``. They are saved.
        snapshot: use the images and concepts that DVC has checked out.

    Returns:
        A result with the keys of ``run --json`` as attributes.

    >>> result = cbmflow.run("photos", settings={"head.nec": 3})
    >>> result.version, result.nec
    (1, 3.0)
    """
    from cbmflow.app import launch, run

    assignments = [f"{key}={'null' if value is None else value}" for key, value in (settings or {}).items()]
    with launch.from_python(workspace) as opened:
        return run.run(opened, None if data is None else str(data), assignments, snapshot)


def audit_model(
    data: str | Path | None = None,
    workspace: str | Path = ".",
    model: str | int | Path = "champion",
    photos: bool = True,
) -> AuditResult:
    """Audit a model, as ``cbmflow audit`` does.

    Args:
        data: new images, with or without labels. None means the model's own test split.
        workspace: the folder whose registry has the model.
        model: a version, an alias or a model folder.
        photos: False leaves every photo out of the page.

    Returns:
        A result with the keys of ``audit --json`` as attributes.

    >>> result = cbmflow.audit_model(model=1)
    >>> result.version, result.report.name
    (1, 'audit.html')
    """
    from cbmflow.app import audit, launch

    if isinstance(model, Path):
        model = model.absolute()
    with launch.from_python(workspace) as opened:
        return audit.audit(opened, None if data is None else str(data), str(model), photos)


def load(model: str | Path, workspace: str | Path = ".") -> ConceptModel:
    """Open a trained model.

    Args:
        model: a model folder, or an address such as ``models:/cbmflow@champion`` or ``models:/cbmflow/3``.
        workspace: the folder whose registry has that address, unless ``MLFLOW_TRACKING_URI`` is set.

    Returns:
        A ``torch.nn.Module`` that also predicts and explains.

    >>> cbmflow.load("models:/cbmflow@champion").predict(["stop.jpg"])
    ['stop sign']
    """
    from cbmflow.model import model_in
    from cbmflow.model_folder import ModelFolder

    if not str(model).startswith("models:/"):
        return model_in(ModelFolder.read(Path(model)))
    from cbmflow.stores.mlflow.direct import model_at

    with model_at(str(model), Path(workspace)) as folder:
        return model_in(folder)


def __getattr__(name: str) -> Any:
    if name == "explain":
        return importlib.import_module("cbmflow.explain")
    if name in _ESTIMATORS:
        return getattr(importlib.import_module(_ESTIMATORS[name]), name)
    raise AttributeError(f"module 'cbmflow' has no attribute {name!r}")
