"""Make a person's corrections, and record what came of every edit."""

import numpy as np

from cbmflow.editing import effects
from cbmflow.edits import Edit
from cbmflow.files import json_bytes
from cbmflow.model_folder import EDIT_STATUSES, folder_files
from cbmflow.runtime.artifacts import TrainingRows
from cbmflow.runtime.cache import step
from cbmflow.runtime.context import RunContext
from cbmflow.tasks.bans import BanRecord, training_sample
from cbmflow.tasks.head import TrainedHead


def _validation(run: RunContext, rows: TrainingRows, swapped: TrainingRows) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    own = run.labelled(rows, rows.val)
    other = run.labelled(swapped, swapped.val)
    return {"its own": (own[0][:], own[1]), "random": (other[0][:], other[1])}


@step("edits", "Applying the edits")
def apply_edits(
    run: RunContext, head: TrainedHead, rows: TrainingRows, edits: list[Edit], bans: BanRecord | None, absent: list[str]
) -> TrainedHead:
    """`head` already obeys the bans. `absent` are the corrections' images that have no embedding."""
    folder, evidence = run.open_model(head.model), None
    model, hashes = folder.bottleneck, {edit.sha256 for edit in edits if edit.sha256} - set(absent)
    images = {sha256: run.database.embeddings(rows.backbone.fingerprint, [sha256]) for sha256 in hashes}
    if bans:
        evidence = effects.BanEvidence(
            barred=bans.names.barred,
            removed=bans.names.removed,
            weights=run.arrays(bans.names.weights),
            nuisances=[(each.read(run), each in bans.erased) for each in bans.nuisances],
            before_erasing=run.open_model(bans.before_erasing).bottleneck,
            features=training_sample(run, rows),
            validation=_validation(run, rows, bans.swapped) if bans.swapped else {},
        )
    statuses = effects.apply(edits, model, folder.fates, images, evidence)
    contents = folder.contents | folder_files(rows.backbone, model) | {EDIT_STATUSES: json_bytes(statuses)}
    train, val = run.labelled(rows, rows.train), run.labelled(rows, rows.val)
    diagnostics = head.diagnostics | {
        "train_accuracy": model.accuracy(*train),
        "val_accuracy": model.accuracy(*val),
    }
    return head.model_copy(update={"model": run.save_model(contents), "diagnostics": diagnostics})
