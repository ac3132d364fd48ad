"""Embed images in shards, and give the teacher no more of them than it needs."""

from collections.abc import Generator, Sequence
from contextlib import closing
from functools import partial

from cbmflow.concepts.evidence import images_wanted
from cbmflow.data.dataset import Dataset, Item
from cbmflow.encoders.spec import EncoderSpec
from cbmflow.logs import log
from cbmflow.method.layer import HELD_OUT_ROWS
from cbmflow.params import Params
from cbmflow.progress import progress
from cbmflow.runtime.artifacts import File, TrainingRows
from cbmflow.runtime.cluster import Cluster
from cbmflow.runtime.context import RunContext
from cbmflow.runtime.precision import FIRST_TEACHER_IMAGES
from cbmflow.runtime.run_state import subflow
from cbmflow.tasks.baselines import ShortcutScope, embed_prompts
from cbmflow.tasks.embed import Shard, embed_on_cluster, embed_shard
from cbmflow.tasks.encoders import watermark_reader
from cbmflow.tasks.layer import TeacherSample, try_layer

_LEAST_SHARD, _LARGEST_SHARD = 1024, 16384
_WATCHED_A_CLASS = 24
_MOST_WATCHED = 3000
_SENT_IMAGES = 256
_SENT_BYTES = 32 * 2**20


def embed(run: RunContext, spec: EncoderSpec, hashes: Sequence[str], counted: bool = True) -> None:
    """Embed what the database lacks. If it is `counted`, the run's result says how many images that was."""
    run.encoders_used.add(spec.fingerprint)
    if missing := run.database.missing(spec.fingerprint, hashes):
        embed_missing(run, spec, missing)
        run.embedded.update(missing if counted else ())


@subflow("cbmflow-embed")
def embed_missing(run: RunContext, spec: EncoderSpec, hashes: list[str]) -> None:
    log.info("Embedding %d distinct images with %s in %s", len(hashes), spec.name, spec.precision)
    shards = _on_cluster(run, spec, hashes, run.cluster) if run.cluster else _here(run, spec, hashes)
    with closing(shards), progress("embedded", len(hashes), "images") as bar:
        for shard in shards:
            bar.update(shard.images)
    run.database.load_shards_if_worthwhile()


def _here(run: RunContext, spec: EncoderSpec, hashes: list[str]) -> Generator[Shard, None, None]:
    count, offered = 0, _LEAST_SHARD
    while count < len(hashes):
        yield (shard := embed_shard(run, spec, hashes[count : count + offered], len(hashes) - count))
        count, offered = count + shard.images, min(max(_LEAST_SHARD, 2 * shard.images), _LARGEST_SHARD)


def _on_cluster(
    run: RunContext, spec: EncoderSpec, hashes: list[str], cluster: Cluster
) -> Generator[Shard, None, None]:
    at_once = 2 * cluster.threads()  # one on its way, and one being worked on
    most, size = min(_SENT_IMAGES, 8 * -(-len(hashes) // (8 * max(at_once, 1)))), 0
    shards: list[list[str]] = [[]]
    for sha256 in hashes:
        if len(shards[-1]) == most or size >= _SENT_BYTES:
            shards.append([])
            size = 0
        shards[-1].append(sha256)
        size += run.images.file(sha256).stat().st_size
    return cluster.spread(partial(embed_on_cluster, run, spec), shards, at_once)


def worth_doubling(before: float, reached: float, params: Params) -> bool:
    """From the agreement before and after the last doubling. The next one gains about half as much."""
    return (reached - before) / 2 >= params.teacher.min_gain and reached < params.layer.enough_agreement


def sample_for_teacher(
    run: RunContext, rows: TrainingRows, teacher: EncoderSpec, texts: File, params: Params
) -> TeacherSample:
    """Run the teacher on ever more training images, until doubling them again would gain too little agreement.

    A split is in the order of its hashes, so its start is a random sample that an update barely moves.
    """
    train, val = run.strings(rows.train.images), run.strings(rows.val.images)[:HELD_OUT_ROWS]

    def first(count: int) -> TeacherSample:
        embed(run, teacher, [*train[:count], *val])
        lists = {"train": run.save_long("images.json", train[:count]), "val": run.save("images.json", val)}
        return TeacherSample(backbone=rows.backbone.fingerprint, teacher=teacher.fingerprint, **lists)

    is_free = teacher.fingerprint == rows.backbone.fingerprint
    count, before = len(train) if is_free or not params.teacher.min_gain else FIRST_TEACHER_IMAGES, -1.0
    while count < len(train):
        reached = try_layer(run, first(count), texts).agreement
        log.info("  With the teacher on %d images, agreement starts at %.3f", count, reached)
        if not worth_doubling(before, reached, params):
            break
        count, before = 2 * count, reached
    return first(count)


def watch_for_shortcuts(
    run: RunContext,
    items: list[Item],
    watched: list[Item],
    backbone: EncoderSpec,
    teacher: EncoderSpec,
    classes: list[str],
) -> ShortcutScope:
    """Shortcuts are looked for in `items`, and watermarks in the `watched`: in their first, if that takes a pass."""
    watcher = watermark_reader(run, backbone, teacher)
    if watcher.fingerprint != backbone.fingerprint:
        watched = watched[: min(max(images_wanted(len(classes)), _WATCHED_A_CLASS * len(classes)), _MOST_WATCHED)]
    embed(run, watcher, hashes := [item.sha256 for item in watched], counted=False)
    return ShortcutScope(
        items=run.save_long("items.json", items),
        watched=run.save("images.json", hashes),
        teacher=watcher.fingerprint,
        direction=embed_prompts(run, watcher.plain, classes).watermark,
    )


def watch_training_data(
    run: RunContext, dataset: Dataset, backbone: EncoderSpec, teacher: EncoderSpec
) -> ShortcutScope:
    """The images that tested the names are watched first, as they are embedded already."""
    watched = dataset.evenly("train", len(dataset.images)) + dataset.split("val")
    items = sorted(watched, key=lambda item: item.sha256)
    return watch_for_shortcuts(run, items, watched, backbone, teacher, dataset.classes)
