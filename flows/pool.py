"""The pool of concepts: from its sources, and then from a second round on what the first model confuses."""

from dataclasses import replace

from cbmflow.concepts.sources import choose_llm, merged
from cbmflow.errors import UserError
from cbmflow.flows.embedding import Embedder
from cbmflow.flows.fit import Basis, fit
from cbmflow.flows.inputs import Inputs
from cbmflow.logs import log
from cbmflow.params import ConceptParams
from cbmflow.stores.workspace import Workspace
from cbmflow.tasks import contrast
from cbmflow.tasks.cache import File
from cbmflow.tasks.concepts import from_conceptnet, generate_concepts, listed_concepts, recorded_concepts


def _asking(params: ConceptParams) -> ConceptParams:
    return ConceptParams(domain=params.domain, samples=params.samples)


def first_round(workspace: Workspace, inputs: Inputs) -> File:
    if inputs.recorded_pool:
        return recorded_concepts(workspace)
    params, classes, generated = inputs.params, inputs.classes, None
    if inputs.asks_llm:
        llm = choose_llm(params.llm)
        generated = generate_concepts(workspace, classes, llm, llm.former_models, _asking(params.concepts), params.seed)
    sources = {"file": inputs.concepts} if inputs.concepts else {}
    if dump := params.concepts.conceptnet:
        sources["ConceptNet"] = from_conceptnet(workspace, workspace.path_of(dump), classes)
    if generated and not sources:
        return generated
    if not (listed := merged((concept for some in sources.values() for concept in some), classes)) and not generated:
        raise UserError(
            f"ConceptNet has nothing on any class, such as '{classes[0]}'. Name the classes in plain English, or add "
            "concepts.file or concepts.with_llm."
        )
    return listed_concepts(workspace, listed, ", ".join(sources), generated)


def second_round(embedder: Embedder, basis: Basis) -> File:
    """Edits play no part, so that the pool is the same with them and without."""
    workspace, params, val = embedder.workspace, basis.params, basis.splits["val"]
    before = fit(embedder, basis).trained.model
    confused = contrast.confused_pairs(workspace, before, val, basis.dataset.classes, params.concepts.second_round)
    if not confused.pairs:
        log.info("No two classes are confused more than once in validation, so there is no second round.")
        return basis.raw
    llm = choose_llm(params.llm)
    raw = contrast.ask_contrasts(
        workspace, basis.raw, confused, llm, llm.former_models, _asking(params.concepts), params.seed
    )
    raw = contrast.keep_helpful(
        workspace, raw, before, fit(embedder, replace(basis, raw=raw)).trained.model, val, confused
    )
    return contrast.confirm_helpful(workspace, raw, before, fit(embedder, replace(basis, raw=raw)).trained.model, val)
