"""Findings and changes as plain lines, for a terminal, a Prefect artifact or a webhook."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from cbmflow.audit.findings import Finding
from cbmflow.method.standing import shown_as
from cbmflow.prose import counted, quoted

_SHOWN = 5


def finding_lines(findings: Sequence[Finding]) -> list[str]:
    return [f"{finding.severity.capitalize()}: {finding.message} {finding.next_step}" for finding in findings]


def evidence_line(shares: Mapping[str, float]) -> str:
    parts = [f"{share:.0%} {standing}" for standing, share in shares.items() if share or standing != "unsupported"]
    return f"  Evidence  of the decisions, {', '.join(parts)}"


def _moves(changes: Sequence[Mapping[str, Any]], case: Mapping[str, Any], printed: str = "") -> str:
    evidence = {slider["concept"]: slider["evidence"] for slider in case["sliders"]}
    named = (shown_as(f"'{change['concept']}'", evidence[change["concept"]]) for change in changes)
    return ", ".join(
        f"{name} from {change['before']:+.2f} to {printed or format(change['after'], '+.2f')}"
        for name, change in zip(named, changes, strict=True)
    )


def what_if_lines(case: Mapping[str, Any]) -> Iterator[str]:
    if case["unusual"]:
        far = (f"{shown_as(repr(t['concept']), t['evidence'])} at {t['activation']:+.1f}" for t in case["unusual"])
        yield f"For {case['nearest']}, it is unusual in {', '.join(far)}."
    if made := case["intervention"]:
        was = f"{made['label_before']} ({min(made['probability_before'], 0.999):.1%})"
        if made["unknown_before"]:
            was = f"unknown, nearest to {made['label_before']}"
        yield f"That is with {_moves(made['changes'], case)}. The model's own answer is {was}."
    if one := case["flips"]["one_concept"]:
        yield f"One concept makes it {one['label']}: {_moves(one['changes'], case, one['printed'])}."
    if least := case["flips"]["smallest"]:
        yield (
            f"The smallest change makes it {least['label']}: {least['distance']:.2f} standard deviations in all, over "
            f"{counted(len(least['changes']), 'concept', 'concepts')}."
        )


def edit_lines(edits: Sequence[Mapping[str, Any]]) -> list[str]:
    """`edits` are as in audit.json."""
    return [f"  Edit {e['id']:<4} {e['what']}: {e['status']}. {e['detail']}" for e in edits if not e["undone"]]


def _came_and_went(names: Mapping[str, list[str]], came: str, went: str) -> str:
    parts = [f"{verb} {quoted(names[key])}" for verb, key in ((came, "added"), (went, "removed")) if names[key]]
    return "; ".join(parts) or "the same"


def change_lines(changes: Mapping[str, Any], detail: bool = False) -> Iterator[str]:
    """`changes` is as in JSON."""
    if changes["images"] is None:
        yield "  Images    unknown, as DVC's cache lacks one of the data versions"
    else:
        counts = [f"{count} {kind}" for kind, count in changes["images"].items() if count]
        yield f"  Images    {', '.join(counts) or 'the same'}"
    yield f"  Classes   {_came_and_went(changes['classes'], 'added', 'removed')}"
    if settings := changes["settings"]:
        yield "  Settings  " + "; ".join(f"{s['name']} from {s['before']} to {s['after']}" for s in settings)
    doubted = dict.fromkeys(changes.get("unsupported", []), "unsupported")
    concepts = {
        key: [shown_as(name, doubted.get(name, "")) for name in some] for key, some in changes["concepts"].items()
    }
    yield f"  Concepts  {_came_and_went(concepts, 'gained', 'lost')}"
    labels = [rule["label"] for rule in changes["rules"]]
    yield f"  Rules     changed for {quoted(labels)}" if labels else "  Rules     the same"
    shown = _SHOWN if detail else 0
    for rule in changes["rules"][:shown]:
        terms = (
            f"'{shown_as(t['name'], doubted.get(t['name'], ''))}' {t['before']:+.2f} to {t['after']:+.2f}"
            for t in rule["terms"][:3]
        )
        yield f"    {rule['label']}: {', '.join(terms)}"
    if changes["compared"]:
        flipped = ", ".join(f"{count} {effect}" for effect, count in changes["flipped"].items() if count)
        yield f"  Answers   of {changes['compared']} images that both hold out, {flipped or 'none flipped'}"
    for flip in changes["flips"][:shown]:
        yield f"    {flip['image']['path']}: {flip['before']} to {flip['after']} ({flip['effect']})"
    if changes["drift_images"] and not changes["findings"]:
        yield f"  Drift     none of note in {changes['drift_images']} new images"
    yield from finding_lines([Finding(**finding) for finding in changes["findings"]])
