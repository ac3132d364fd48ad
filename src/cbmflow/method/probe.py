"""The dense probe: a linear classifier on raw backbone features, which the concept model is measured against."""

import numpy as np
import torch

from cbmflow.matrices import Matrix
from cbmflow.method.algebra import choose_device, covariance
from cbmflow.method.loss import LabelledRows
from cbmflow.method.sampling import Sample

_RIDGES = (1.0, 0.1, 0.03, 0.01, 3e-3, 1e-3, 3e-4, 1e-4)


def fit_dense_probe(
    train: tuple[Matrix, np.ndarray], val: tuple[Matrix, np.ndarray], device: str | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Weights (K, d) and intercepts. The L2 penalty on standardised features falls while the loss on `val` does."""
    where, classes = choose_device(device), int(train[1].max()) + 1
    searched = (sample := Sample(train[1])).of(*train)
    mean, scatter = covariance(searched[0], where)
    centre = mean.float().cpu().numpy()

    def examples(features: Matrix, labels: np.ndarray, weights: np.ndarray) -> LabelledRows:
        return LabelledRows(features, labels, weights, centre, None, where)

    deviation = scatter.diagonal().clamp(min=0).sqrt()
    unit = torch.where(deviation > 1e-6 * mean.abs() + 1e-30, 1 / deviation, 0)
    variances, axes = torch.linalg.eigh(scatter * unit * unit[:, None])
    variances = torch.nn.functional.pad(variances.clamp(min=0), (0, 1), value=1)
    basis = torch.block_diag(axes.T * unit, axes.new_ones(1, 1))
    penalised = torch.nn.functional.pad(torch.ones_like(unit), (0, 1))

    def fit(fitting: LabelledRows, start: torch.Tensor, ridge: float) -> torch.Tensor:
        # Along the features' own axes, scaled by about the curvature there, L-BFGS needs few steps.
        step = (0.25 * variances / classes + ridge * penalised).rsqrt()
        free = start / step
        optimiser = torch.optim.LBFGS(
            [free], 1, 200, tolerance_change=1e-5, history_size=8, line_search_fn="strong_wolfe"
        )

        def objective() -> float:
            w = free * step
            point = fitting.evaluate(w @ basis)
            free.grad = (point.gradient @ basis.T + ridge * penalised * w) * step
            return point.loss + ridge / 2 * float((penalised * w).square().sum())

        optimiser.step(objective)
        return free * step

    fitting, held_out = examples(*searched, sample.weights), examples(*sample.of(*val), sample.weights)
    best, least, chosen = fitting.priors_only(), np.inf, _RIDGES[0]
    for ridge in _RIDGES:
        trial = fit(fitting, best, ridge)
        if (loss := held_out.score(trial @ basis)[0]) > least:
            break
        best, least, chosen = trial, loss, ridge
    if sample.share < 1:  # more rows need less of a penalty
        del fitting, held_out
        best = fit(examples(*train, np.ones(classes)), best, chosen * sample.share)
    theta = (best @ basis).cpu().numpy()
    return np.ascontiguousarray(theta[:, :-1]), theta[:, -1] - theta[:, :-1] @ centre
