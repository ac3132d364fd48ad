"""Explainers for any model: each takes a callable from a batch of images to one score an image."""

from cbmflow.explain.lime import LimeResult, lime_image
from cbmflow.explain.occlusion import OcclusionResult, occlude_image

__all__ = ["LimeResult", "OcclusionResult", "lime_image", "occlude_image"]
