"""Files and classes of the data that the figures leave out."""

from cbmflow.audit.checks.base import Check, CheckResult
from cbmflow.audit.evidence import Evidence
from cbmflow.errors import suggest
from cbmflow.prose import counted, quoted


class GapCheck(Check):
    def run(self, evidence: Evidence) -> CheckResult:
        untaught, skipped = evidence.dataset.untaught, evidence.dataset.skipped
        result = CheckResult(data={"skipped": skipped})
        if evidence.arrival and (unknown := evidence.arrival.unknown):
            images = counted(sum(unknown.values()), "image counts", "images count")
            result.report(
                "unknown_classes",
                "warning" if evidence.known.any() else "info",
                f"The model has no class {quoted(list(unknown))}, so {images} as unlabelled."
                + suggest(next(iter(unknown)), evidence.classes),
                "If these are labels, name them as the model's classes are named, or train a model that has them.",
            )
        if untaught:
            result.report(
                "unknown_classes",
                "warning",
                f"Only the test or validation split has {quoted(list(untaught))}, so the model cannot give that "
                f"answer. The accuracy leaves out {counted(sum(untaught.values()), 'such image', 'such images')}."
                + suggest(next(iter(untaught)), evidence.classes),
                "Add training images of each, correct its name, or take it out of the data.",
                list(untaught),
            )
        if skipped:
            message = f"{counted(len(skipped), 'file was', 'files were')} skipped, such as {skipped[0].path}."
            result.report("skipped_files", "warning", message, "Repair or remove them.")
        return result
