"""What became of each concept."""

from cbmflow.app.models import opened_model
from cbmflow.concepts.filters import Fate, FilteredConcepts
from cbmflow.errors import UserError
from cbmflow.stores.layout import FILTERED_CONCEPTS
from cbmflow.stores.workspace import Workspace


def fates_of(workspace: Workspace, model: str | None) -> list[Fate]:
    """In that model, or else in the latest run."""
    if model:
        with opened_model(workspace, model) as (folder, _):
            return folder.fates
    try:
        return FilteredConcepts.model_validate_json(
            (workspace.require().root / FILTERED_CONCEPTS).read_bytes()
        ).concepts
    except FileNotFoundError:
        raise UserError(f"{workspace.root} has no concepts yet. Make them with: cbmflow run") from None
    except ValueError:
        raise UserError(f"{workspace.root / FILTERED_CONCEPTS} is damaged. Rebuild it with: cbmflow run") from None
