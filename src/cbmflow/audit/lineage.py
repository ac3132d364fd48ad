"""Where a model and its audit come from."""

from typing import Any

from pydantic import BaseModel

from cbmflow.encoders.spec import EncoderSpec


class Lineage(BaseModel):
    registered: str | None = None
    """The name and version, if the model had them when it was audited."""
    versions: dict[str, str] = {}
    """Of the data, the concepts and the code that made the model."""
    backbone: EncoderSpec
    teacher: EncoderSpec
    concept_source: str | None = None
    params: dict[str, Any] = {}
    """That the model was trained with."""
    intended_use: str | None = None
    new_data: str | None = None
    """A digest of the new images' contents, paths and labels."""
    audit_seed: int
    audited_with: dict[str, str]
