"""What went less than well in training: edits that no longer apply, a reduced precision, and the solver."""

from cbmflow.audit.checks.base import Check, CheckResult
from cbmflow.audit.evidence import Evidence
from cbmflow.audit.fidelity import LEAST_SAME_DECISIONS


class TrainingCheck(Check):
    def run(self, evidence: Evidence) -> CheckResult:
        training, precision = evidence.training, evidence.model.backbone.precision
        result = CheckResult(
            data={"precision": precision, "same_decisions": training.same_decisions, "curve": training.curve}
        )
        for edit in evidence.model.edit_statuses:
            if edit.status == "stale":
                step = f"Every run tries it again. To end that, use: cbmflow edit --undo {edit.id}"
                result.report(
                    "stale_edit", "warning", f"Edit {edit.id} ({edit.what}) no longer applies. {edit.detail}", step
                )
        if training.same_decisions is not None and training.same_decisions < LEAST_SAME_DECISIONS:
            message = (
                f"On a machine without {precision}, about {1 - training.same_decisions:.1%} of decisions would change."
            )
            step = "If the model is to run on one, retrain with --set backbone.precision=fp32."
            result.report("reduced_precision", "warning", message, step)
        if not training.converged:
            message = "The solver stopped short of the best head; the metric head_gap says by how much at most."
            result.report("not_converged", "warning", message, "Train it again with shorter rules.")
        return result
