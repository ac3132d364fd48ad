"""Self-contained HTML pages."""

from collections.abc import Sequence

from jinja2 import Environment, PackageLoader, StrictUndefined

from cbmflow.audit.cases import Case
from cbmflow.audit.summary import Audit
from cbmflow.concepts.filters import FILTERS
from cbmflow.report.pictures import case_pictures

_templates = Environment(
    loader=PackageLoader("cbmflow.report"), autoescape=True, undefined=StrictUndefined, trim_blocks=True
)
_templates.filters["percent"] = lambda share: f"{share:.1%}"
_templates.filters["signed"] = lambda value: f"{value:+.2f}".replace("-", "\N{MINUS SIGN}")
_templates.filters["probability"] = lambda p: "over 99.9%" if p > 0.999 else f"{p:.1%}"


def audit_page(audit: Audit, cases: Sequence[Case], photos: bool = True) -> bytes:
    shown = [(case, case_pictures(case, photos)) for case in cases]
    return _templates.get_template("audit.html").render(audit=audit, cases=shown, reasons=FILTERS).encode()


def case_page(case: Case, model: str) -> bytes:
    return (
        _templates.get_template("case.html").render(case=case, pictures=case_pictures(case, True), model=model).encode()
    )
