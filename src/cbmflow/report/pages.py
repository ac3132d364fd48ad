"""Self-contained HTML pages. They show an audit's JSON, and compute nothing of their own."""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from importlib import resources
from pathlib import Path
from typing import Any

from jinja2 import pass_context
from jinja2.runtime import Context
from markupsafe import Markup

from cbmflow.audit.checks import registry
from cbmflow.audit.checks.controls import CONTROLS
from cbmflow.concepts.filters import FILTERS
from cbmflow.data.depth import FULL_DEPTH
from cbmflow.files import digest
from cbmflow.method.standing import shown_as
from cbmflow.method.truth import Estimate
from cbmflow.params import fields
from cbmflow.report import charts
from cbmflow.report.pictures import Pixels, case_pictures
from cbmflow.report.rendering import environment, render
from cbmflow.report.thumbnails import thumbnail

Locate = Callable[[str], Path | None]
"""Finds an image by its content hash. A page that is given none has no photo."""

_SMALL, _MEDIUM, _LARGE = 128, 200, 360
_LEADING = 40
"""The concepts with the most weight have large pictures."""
_MANY = 200
"""With more concepts, the others have fewer and smaller pictures, so that the page stays small."""
_LISTED = 48
_BASELINES = {
    "dense": ("Dense probe", "uses every backbone feature, and no concept"),
    "sparse": ("Sparse probe", "uses as few features as this model uses concepts"),
    "zero_shot": ("CLIP zero-shot", "is given the class names, and no labelled image"),
    **{name: (words.capitalize(), "take the concepts' place in the same model") for name, words in CONTROLS.items()},
}

_templates = environment()
_templates.filters["percent"] = lambda share: f"{share:.1%}"
_templates.filters["signed"] = lambda value, digits=2: f"{value:+z.{digits}f}".replace("-", "\N{MINUS SIGN}")
_templates.filters["probability"] = lambda p: "over 99.9%" if p > 0.999 else f"{p:.1%}"


@pass_context
def _named(context: Context, concept: str) -> str:
    return shown_as(concept, context.get("evidence_of", {}).get(concept, ""))


def _anchor(name: str, kind: str = "concept") -> str:
    return f"{kind}-{digest(name)[:10]}"


@pass_context
def _linked(context: Context, concept: str) -> str:
    """A link to its card, on a page that has one."""
    if concept not in context.get("cards", {}):
        return _named(context, concept)
    return Markup('<a href="#{}">{}</a>').format(_anchor(concept), _named(context, concept))


_templates.filters |= {"named": _named, "anchor": _anchor, "linked": _linked}
_templates.filters["ranged"] = lambda estimate: str(Estimate(**estimate))
_templates.tests["technical"] = lambda text: "cbmflow " in text or any(key in text for key in fields() if "." in key)


def _pictures(case: Mapping[str, Any], pixels: Pixels, photos: bool) -> dict[str, Any]:
    curves = {kind: charts.curve(case["curves"], kind) for kind in ("deletion", "insertion")}
    return case_pictures(case, pixels, photos) | curves


def _thumbnails(images: Mapping[str, int], locate: Locate | None, bit_depth: int) -> dict[str, str]:
    """From the side of each content hash to its picture, which is in the page once, however often it is shown."""
    paths = {sha256: path for sha256 in images if locate and (path := locate(sha256))}
    with ThreadPoolExecutor(4) as pool:
        drawn = pool.map(lambda sha256: thumbnail(paths[sha256], images[sha256], bit_depth), paths)
        return dict(zip(paths, drawn, strict=True))


def _flipped(changes: Mapping[str, Any] | None) -> dict[str, int]:
    return {flip["image"]["sha256"]: _MEDIUM for flip in (changes["flips"][:_LISTED] if changes else [])}


def _cards(profiles: Sequence[Mapping[str, Any]]) -> dict[str, dict[str, Any]]:
    """By concept, its profile with the pictures that are shown, and their `side`."""
    cards = {}
    for rank, profile in enumerate(profiles):
        is_brief = rank >= _LEADING and len(profiles) > _MANY
        side, (high, low) = _LARGE if rank < _LEADING else _MEDIUM, (2, 1) if is_brief else (4, 2)
        shown = {"highest": profile["highest"][:high], "lowest": profile["lowest"][:low]}
        cards[profile["concept"]] = {**profile, **shown, "side": _SMALL if is_brief else side}
    return cards


def _pictured(audit: Mapping[str, Any], cards: Mapping[str, Any]) -> dict[str, int]:
    large = [image for shortcut in audit["shortcuts"]["found"][:_LISTED] for image in shortcut["examples"]]
    large += [suspect["image"] for suspect in (audit["labels"]["suspects"][:_LISTED] if audit["labels"] else [])]
    large += [declined["image"] for declined in (audit["declined"]["examples"] if audit["declined"] else [])]
    large += [image for group in audit["weak_groups"] for image in group["examples"]]
    swaps = [swap for test in (audit["backgrounds"] or {"tests": []})["tests"] for swap in test["swaps"]]
    large += [image for swap in swaps for image in (swap["image"], {"sha256": swap["picture"]})]
    pairs = audit["copies"]["leaks"][:_LISTED] + audit["copies"]["clashes"][:_LISTED]
    large += [pair[side] for pair in pairs for side in ("image", "other")]
    sides = dict.fromkeys((image["sha256"] for image in large), _MEDIUM) | _flipped(audit["changes"])
    for card in cards.values():
        for sha256 in (image["sha256"] for image in card["highest"] + card["lowest"]):
            sides[sha256] = max(sides.get(sha256, 0), card["side"])
    return sides


def _scripted(template: str, **values: Any) -> bytes:
    folder = resources.files("cbmflow.report.templates")
    script = "".join((folder / name).read_text(encoding="utf-8") for name in ("audit.js", "flow.js", "sliders.js"))
    return render(_templates, template, script, listed=_LISTED, **values)


def _doubted(changes: Mapping[str, Any]) -> dict[str, str]:
    return dict.fromkeys(changes["unsupported"], "unsupported")


def changes_page(changes: Mapping[str, Any], locate: Locate | None, bit_depth: int = FULL_DEPTH) -> bytes:
    thumbnails = _thumbnails(_flipped(changes), locate, bit_depth)
    return _scripted("diff.html", changes=changes, evidence_of=_doubted(changes), thumbnails=thumbnails)


def preview_page(preview: Mapping[str, Any], locate: Locate | None, bit_depth: int = FULL_DEPTH) -> bytes:
    return _scripted(
        "preview.html",
        **preview,
        evidence_of=_doubted(preview["changes"]),
        thumbnails=_thumbnails(_flipped(preview["changes"]), locate, bit_depth),
    )


def _check_templates() -> dict[str, str]:
    """By the name of each check's module, its part of the page, if it has one."""
    named = {name: f"checks/{name}.html" for name in (entry.partition(":")[0] for entry in registry.CHECKS)}
    return {name: template for name, template in named.items() if template in _templates.list_templates()}


def notebook_view(result: Any) -> str:
    return _templates.get_template("notebook.html").render(result=result)


def audit_page(
    audit: Mapping[str, Any], pixels: Sequence[Pixels], locate: Locate | None, outlines: Mapping[str, Any] | None = None
) -> bytes:
    """`pixels` follows the examples. `outlines` are by concept and content hash."""
    audit = {"gate": None, "changes": None, "edits": [], **audit}
    photos, names = locate is not None, {name: title for name, (title, _) in _BASELINES.items()}
    cards, bit_depth = _cards(audit["profiles"]), audit["lineage"]["backbone"].get("bit_depth", FULL_DEPTH)
    with charts.styled(), ThreadPoolExecutor(1) as meanwhile:
        thumbnails = meanwhile.submit(_thumbnails, _pictured(audit, cards), locate, bit_depth)
        drawn = {
            "cases": [_pictures(case, seen, photos) for case, seen in zip(audit["examples"], pixels, strict=True)],
            "sparsity": charts.sparsity(audit, names) if audit["curve"] else None,
            "calibration": charts.calibration(audit["calibration"]["bins"]) if audit["calibration"] else None,
            "dependence": list(map(charts.dependence, audit["dependence"])),
        }
    return _scripted(
        "audit.html",
        audit=audit,
        drawn=drawn,
        cards=cards,
        outlines=outlines or {},
        photos=photos,
        thumbnails=thumbnails.result(),
        baselines=_BASELINES,
        reasons=FILTERS,
        evidence_of={fate["concept"]: fate["evidence"] for fate in audit["concepts"] if fate["kept"]},
        check_templates=_check_templates(),
    )


def case_page(case: Mapping[str, Any], rules: Sequence[Any], pixels: Pixels, model: str, photos: bool) -> bytes:
    with charts.styled():
        pictures = _pictures(case, pixels, photos)
    evidence_of = {
        term["concept"]: term["evidence"] for term in (*case["sliders"], *case["contributions"], *case["unusual"])
    }
    return _scripted(
        "case.html", evidence_of=evidence_of, case=case, rules=rules, pictures=pictures, model=model, thumbnails={}
    )
