"""From images and filtered concept texts to a trained model, and the classifiers that it is compared with."""

from dataclasses import dataclass

from cbmflow.audit.summary import Training
from cbmflow.data.dataset import Dataset
from cbmflow.encoders.spec import EncoderSpec
from cbmflow.flows.embedding import Embedder
from cbmflow.flows.examine import Subject
from cbmflow.flows.precision import Precisions
from cbmflow.params import Params
from cbmflow.tasks.baselines import embed_prompts, embed_words, train_control, train_probe
from cbmflow.tasks.cache import File
from cbmflow.tasks.fidelity import compare_precisions
from cbmflow.tasks.filter import Standing, filter_agreement, filter_presence
from cbmflow.tasks.head import Trained, train_head
from cbmflow.tasks.ingest import Ingested
from cbmflow.tasks.layer import train_layer


@dataclass(frozen=True)
class Fitted:
    filtered: File
    trained: Trained
    subject: Subject
    teacher_images: int


def fit(
    embedder: Embedder,
    dataset: Dataset,
    ingested: Ingested,
    raw: File,
    worded: Standing,
    encoders: tuple[EncoderSpec, EncoderSpec],
    params: Params,
) -> Fitted:
    """`encoders` are the backbone and the teacher, before their precisions are chosen."""
    workspace, precisions = embedder.workspace, Precisions(embedder, dataset)
    train, val = ingested.splits["train"], ingested.splits["val"]
    hashes = {split: [item.sha256 for item in dataset.split(split)] for split in ("train", "val")}

    backbone, compared = precisions.backbone(encoders[0], params.backbone.precision, encoders[1], worded.texts)
    embedder.embed(backbone, [item.sha256 for item in dataset.images])
    teacher = precisions.teacher(encoders[1], params.teacher.precision, backbone, worded.texts)
    taught = embedder.teach(backbone, teacher, hashes["train"], hashes["val"], worded.texts, params)

    present = filter_presence(workspace, raw, worded, taught.train, taught.teacher, params.filters.presence)
    layer = train_layer(workspace, train.images, taught, present.texts, params.layer, params.seed)
    filtered = filter_agreement(workspace, raw, present, layer, params.filters.agreement)
    trained = train_head(workspace, train, val, dataset.classes, backbone, layer, present.names, filtered, params.head)

    same = compare_precisions(workspace, trained.model, val.images, compared).same_decisions if compared else None
    if same is not None and not precisions.confirm(backbone, same):
        return fit(embedder, dataset, ingested, raw, worded, encoders, params)

    data = train, val, dataset.classes, backbone.fingerprint
    baselines = {"dense": train_probe(workspace, *data)}
    if params.audit.controls:
        zero_shot = embed_prompts(workspace, teacher.plain, dataset.classes).zero_shot
        words = embed_words(workspace, teacher.plain, zero_shot, trained.concepts, params.seed)
        worded_layer = train_layer(workspace, train.images, taught, words, params.layer, params.seed)
        # As many weights as the model has, however it came by them.
        head = params.head.model_copy(update={"lam": None, "nec": max(trained.nec, 1)})
        for name, columns in (("sparse", None), ("random", trained.concepts), ("words", worded_layer)):
            baselines[name] = train_control(workspace, *data, columns, head, params.seed)
    training = Training(trained.curve, trained.converged, same)
    subject = Subject(trained.model, dataset.classes, backbone, teacher, training, dict(sorted(baselines.items())))
    return Fitted(filtered, trained, subject, len(taught.train.read(workspace, list[str])))
