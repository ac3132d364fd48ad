"""Measure how many of a trained model's decisions its backbone's reduced precision decides."""

from dataclasses import replace

from pydantic import BaseModel

from cbmflow.audit.fidelity import ROWS_TRIED, same_decisions
from cbmflow.model import read_folder
from cbmflow.stores.database import Database
from cbmflow.stores.workspace import Workspace
from cbmflow.tasks.cache import File, step
from cbmflow.tasks.head import Stored


class Compared(BaseModel):
    same_decisions: float


@step("fidelity")
def compare_precisions(workspace: Workspace, model: Stored, val: File, both: list[str]) -> Compared:
    """`both` are images that are embedded in fp32 too."""
    backbone, bottleneck = read_folder(workspace.root / model.folder)
    database = Database(workspace)
    exact, reduced = (
        bottleneck.logits(database.embeddings(spec.fingerprint, both))
        for spec in (replace(backbone, precision="fp32"), backbone)
    )
    logits = bottleneck.logits(database.embeddings(backbone.fingerprint, val.read(workspace, list[str])[:ROWS_TRIED]))
    return Compared(same_decisions=same_decisions(logits, exact - reduced))
