"""Pin a model's name to its weights. Cached, because importing the model libraries takes seconds."""

from pydantic import BaseModel

from cbmflow.encoders.spec import EncoderSpec, resolve
from cbmflow.stores.workspace import Workspace
from cbmflow.tasks.cache import step


class Pinned(BaseModel):
    spec: EncoderSpec


@step("encoder", holds=lambda _, pinned: pinned.spec.is_current())
def pin_encoder(workspace: Workspace, name: str, setting: str) -> Pinned:
    return Pinned(spec=resolve(name, setting))
