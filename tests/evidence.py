"""Audits of made-up models and features, with no pipeline."""

from pathlib import Path

import numpy as np

from cbmflow.audit.backgrounds import Survey
from cbmflow.audit.baselines import Linear
from cbmflow.audit.checks.base import CheckResult
from cbmflow.audit.checks.copies import CopySearch
from cbmflow.audit.checks.shortcuts import ShortcutSearch
from cbmflow.audit.evidence import Evidence, predictions_for
from cbmflow.audit.record import Training
from cbmflow.audit.summary import build_audit
from cbmflow.concepts.filters import FilteredConcepts
from cbmflow.encoders.spec import EncoderSpec
from cbmflow.files import json_bytes
from cbmflow.model_folder import FATES, GROUPS, ModelFolder, folder_files
from cbmflow.params import AuditParams

SPEC = EncoderSpec("backbone", "timm", "net", "repo", "0", "file", "0", {})
NOTHING_FOUND = {
    "shortcuts:ShortcutCheck": CheckResult(data={"shortcuts": ShortcutSearch([], [], [])}),
    "copies:CopyCheck": CheckResult(data={"copies": CopySearch([], [])}),
    "labels:LabelCheck": CheckResult(data={"labels": None}),
}


def audit_of(bottleneck, fates, dataset, features, baselines, done=NOTHING_FOUND, groups=(), curve=(), arrival=None):
    """`features` is by content hash. `done` stands in for the checks that would open images."""

    def embeddings(_, items):
        return np.stack([features[item.sha256] for item in items])

    described = {FATES: json_bytes(FilteredConcepts(concepts=fates)), GROUPS: json_bytes(groups)}
    test = dataset.split("test")
    evidence = Evidence(
        dataset=dataset,
        classes=bottleneck.classes,
        new=bool(arrival),
        settings=AuditParams(),
        exact_copies=False,
        seed=0,
        backbone=SPEC.fingerprint,
        embeddings=embeddings,
        image_file=Path,
        ledger_file=Path(),
        cache=Path(),
        model=ModelFolder(folder_files(SPEC, bottleneck) | described),
        teacher=SPEC,
        training=Training(list(curve)),
        arrival=arrival,
        predictions=list(predictions_for(bottleneck, test, embeddings(None, test))),
        baselines=baselines,
        zero_shot=Linear(bottleneck.coef @ bottleneck.projection, bottleneck.intercept),
        seen_by_teacher=1,
        searched=[],
        found_clean=Path("unused"),
        watermark_scores={},
        own_classifier=None,
        embed_images=None,
        examples=[],
        backgrounds=Survey(),
        background_tests=[],
    )
    return build_audit("0123", evidence, done)
