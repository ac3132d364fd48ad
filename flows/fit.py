"""From images, a pool of concepts and a person's edits to a trained model, and the classifiers it is compared with."""

from collections.abc import Sequence
from dataclasses import dataclass

from cbmflow.audit.summary import Training
from cbmflow.data.dataset import Dataset
from cbmflow.edits import Edit, bare, in_force
from cbmflow.encoders.spec import EncoderSpec
from cbmflow.flows.embedding import Embedder
from cbmflow.flows.examine import Subject, searched
from cbmflow.flows.precision import Precisions
from cbmflow.model import read_folder
from cbmflow.params import FilterParams, Params
from cbmflow.stores.database import Database
from cbmflow.tasks import bans
from cbmflow.tasks.baselines import embed_prompts, embed_words, train_control, train_probe
from cbmflow.tasks.cache import File
from cbmflow.tasks.edits import Bans, apply_edits, with_added
from cbmflow.tasks.fidelity import compare_precisions
from cbmflow.tasks.filter import Standing, embed_phrases, filter_agreement, filter_presence, filter_text
from cbmflow.tasks.head import Trained, train_head
from cbmflow.tasks.ingest import Split
from cbmflow.tasks.layer import Taught, train_layer


@dataclass(frozen=True)
class Basis:
    """All that a model is made from, but for edits."""

    dataset: Dataset
    manifest: File
    splits: dict[str, Split]
    raw: File
    backbone: EncoderSpec
    teacher: EncoderSpec
    """Both before their precisions are chosen."""
    params: Params


@dataclass(frozen=True)
class Fitted:
    filtered: File
    trained: Trained
    backbone: EncoderSpec
    teacher: EncoderSpec
    taught: Taught
    same_decisions: float | None


@dataclass(frozen=True)
class _Layered:
    """A concept layer, ready for a head."""

    embedder: Embedder
    basis: Basis
    backbone: EncoderSpec
    teacher: EncoderSpec
    taught: Taught
    present: Standing
    layer: File

    def head(self, layer: File, filtered: File, barred: dict[str, list[str]]) -> Trained:
        basis, names = self.basis, self.present.names
        data = basis.splits["train"], basis.splits["val"], basis.dataset.classes, self.backbone
        return train_head(self.embedder.workspace, *data, layer, names, filtered, basis.params.head, barred)

    def banned_head(self, filtered: File, edits: list[Edit]) -> tuple[File, Trained, Bans]:
        """Names go first. Directions follow if a person asked for that, or if the model still falls for a nuisance."""
        embedder, workspace, params = self.embedder, self.embedder.workspace, self.basis.params
        train, layers = self.basis.splits["train"].images, [(self.layer, self.present.names.read(workspace, list[str]))]
        if others := sorted({edit.concept for edit in edits} - set(layers[0][1])):
            texts = embed_phrases(workspace, self.teacher.plain, params.teacher.template, others)
            layers.append((train_layer(workspace, train, self.taught, texts, params.layer, params.seed), others))
        banned = bans.ban_concepts(workspace, train, self.backbone.fingerprint, layers, filtered, edits)
        named, planted = self.head(self.layer, banned.filtered, banned.barred), []
        if kinds := sorted({kind for edit in edits for kind in edit.shortcuts}):
            where = searched(embedder, self.basis.dataset, self.backbone, self.teacher)
            found = bans.plant_nuisances(workspace, self.backbone, *where, kinds, params.seed, embedder.images).found
            planted = [each for each in found if any(map(each.is_banned_by, edits))]
        model = read_folder(workspace.root / named.model.folder)[1]
        relied_on = [each for each in planted if not each.copied or each.is_relied_on(workspace, model)]
        done = Bans(banned=banned, planted=planted, erased=relied_on, named_only=named.model)
        if not (keys := [edit.key for edit in edits if edit.erase]) and not relied_on:
            return banned.filtered, named, done
        concepts = self.present.names, self.present.texts
        erased = bans.erase(workspace, train, self.taught, self.layer, concepts, banned, keys, relied_on)
        return erased.filtered, self.head(erased.layer, erased.filtered, banned.barred), done


def fit(embedder: Embedder, basis: Basis, edits: Sequence[Edit] = ()) -> Fitted:
    workspace, dataset, params, edits = embedder.workspace, basis.dataset, basis.params, bare(edits)
    train, val, precisions = basis.splits["train"], basis.splits["val"], Precisions(embedder, dataset)
    hashes = {split: [item.sha256 for item in dataset.split(split)] for split in ("train", "val")}
    raw = with_added(workspace, basis.raw, edits)
    text_filters = FilterParams(**params.filters.model_dump(exclude={"presence", "agreement"}))
    worded = filter_text(workspace, raw, dataset.classes, basis.teacher, params.teacher.template, text_filters)

    corrected = [edit.sha256 for edit in edits if edit.sha256 and embedder.images.file(edit.sha256).exists()]
    backbone, compared = precisions.backbone(
        basis.backbone, params.backbone.precision, basis.teacher, worded.texts, corrected
    )
    embedder.embed(backbone, [item.sha256 for item in dataset.images])
    teacher = precisions.teacher(basis.teacher, params.teacher.precision, backbone, worded.texts)
    taught = embedder.teach(backbone, teacher, hashes["train"], hashes["val"], worded.texts, params)

    present = filter_presence(workspace, raw, worded, taught.train, taught.teacher, params.filters.presence)
    layer = train_layer(workspace, train.images, taught, present.texts, params.layer, params.seed)
    filtered, banned = filter_agreement(workspace, raw, present, layer, params.filters.agreement), None
    layered = _Layered(embedder, basis, backbone, teacher, taught, present, layer)
    if in_force(edits, "ban"):
        filtered, trained, banned = layered.banned_head(filtered, in_force(edits, "ban"))
    else:
        trained = layered.head(layer, filtered, {})
    if edits:
        trained = apply_edits(workspace, trained, train, val, edits, banned, _embedded(embedder, backbone, edits))

    same = compare_precisions(workspace, trained.model, val.images, compared).same_decisions if compared else None
    if same is not None and not precisions.confirm(backbone, same):
        return fit(embedder, basis, edits)
    return Fitted(filtered, trained, backbone, teacher, taught, same)


def _embedded(embedder: Embedder, backbone: EncoderSpec, edits: list[Edit]) -> list[str]:
    """Those of the corrections' images that have an embedding, or can be given one."""
    hashes = sorted({edit.sha256 for edit in edits if edit.sha256})
    embedder.embed(backbone, [sha256 for sha256 in hashes if embedder.images.file(sha256).exists()])
    return sorted(set(hashes) - set(Database(embedder.workspace).missing(backbone.fingerprint, hashes)))


def with_baselines(embedder: Embedder, basis: Basis, fitted: Fitted) -> Subject:
    workspace, params, classes, trained = embedder.workspace, basis.params, basis.dataset.classes, fitted.trained
    data = basis.splits["train"], basis.splits["val"], classes, fitted.backbone.fingerprint
    baselines = {"dense": train_probe(workspace, *data, params.head.class_weight)}
    if params.audit.controls:
        zero_shot = embed_prompts(workspace, fitted.teacher.plain, classes).zero_shot
        words = embed_words(workspace, fitted.teacher.plain, zero_shot, trained.concepts, params.seed)
        worded_layer = train_layer(workspace, data[0].images, fitted.taught, words, params.layer, params.seed)
        # As many weights as the model was trained to have, however it came by them.
        head = params.head.model_copy(update={"lam": None, "nec": max(trained.nec, 1)})
        for name, columns in (("sparse", None), ("random", trained.concepts), ("words", worded_layer)):
            baselines[name] = train_control(workspace, *data, columns, head, params.seed)
    training = Training(trained.curve, trained.converged, fitted.same_decisions)
    return Subject(trained.model, classes, fitted.backbone, fitted.teacher, training, dict(sorted(baselines.items())))
