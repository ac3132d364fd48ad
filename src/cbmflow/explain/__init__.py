"""Explainers for any model. Each takes a callable from a batch of images, or of rows, to one score for each."""

from cbmflow.explain.deletion import DeletionResult, deletion_curves
from cbmflow.explain.lime import LimeResult, TabularLimeResult, lime_image, lime_tabular
from cbmflow.explain.masking import superpixels
from cbmflow.explain.occlusion import OcclusionResult, TabularOcclusionResult, occlude_image, occlude_tabular
from cbmflow.explain.overall import Dependence, Importance, partial_dependence, permutation_importance
from cbmflow.explain.shap import ShapResult, shap_image, shap_tabular
from cbmflow.explain.tables import correlated_groups

__all__ = [
    "DeletionResult",
    "Dependence",
    "Importance",
    "LimeResult",
    "OcclusionResult",
    "ShapResult",
    "TabularLimeResult",
    "TabularOcclusionResult",
    "correlated_groups",
    "deletion_curves",
    "lime_image",
    "lime_tabular",
    "occlude_image",
    "occlude_tabular",
    "partial_dependence",
    "permutation_importance",
    "shap_image",
    "shap_tabular",
    "superpixels",
]
