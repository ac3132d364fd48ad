"""Label-free concept bottleneck models: classifiers whose every decision is a short sum of named concepts."""

from __future__ import annotations

import importlib
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from cbmflow.estimators.bottleneck import ConceptBottleneck
    from cbmflow.estimators.head import SparseHead
    from cbmflow.model import ConceptModel

__all__ = ["ConceptBottleneck", "SparseHead", "load"]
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


def load(model: str | Path, workspace: str | Path = ".") -> ConceptModel:
    """Open a model folder, or a registered model such as ``models:/cbmflow@champion`` or ``models:/cbmflow/3``.

    A ``models:/`` address is looked up in `workspace`'s registry, or at ``MLFLOW_TRACKING_URI`` when that is set.
    """
    from cbmflow.model import ConceptModel

    if not str(model).startswith("models:/"):
        return ConceptModel.load(Path(model))

    from cbmflow.stores.registry import load_uri

    return load_uri(str(model), Path(workspace))


def __getattr__(name: str) -> Any:
    if name == "explain":
        return importlib.import_module("cbmflow.explain")
    if name in _ESTIMATORS:
        return getattr(importlib.import_module(_ESTIMATORS[name]), name)
    raise AttributeError(f"module 'cbmflow' has no attribute {name!r}")
