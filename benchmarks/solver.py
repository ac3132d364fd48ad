"""SparseHead beside 100 epochs of glm-saga, on the first 10,000 CIFAR-100 rows at lambda 0.0007.

python benchmarks/solver.py DATA
"""

import statistics
import warnings

import numpy as np
import torch
from common import Cifar, timed
from glm_saga.elasticnet import IndexedTensorDataset, train_saga

from cbmflow import ConceptBottleneck, SparseHead

ROWS, LAM, ALPHA, EPOCHS = 10_000, 7e-4, 0.99, 100


def main() -> None:
    cifar = Cifar.load()
    x, y = cifar.features[:ROWS], cifar.labels[:ROWS].astype(np.int64)
    z = ConceptBottleneck().fit_layer(x, cifar.lessons).transform(x)

    def describe(coef: np.ndarray, intercept: np.ndarray) -> str:
        w = coef.astype(np.float64)
        loss = torch.nn.functional.cross_entropy(torch.tensor(z @ w.T + intercept), torch.tensor(y)).item()
        objective = loss + LAM * (ALPHA * abs(w).sum() + (1 - ALPHA) / 2 * (w**2).sum())
        return f"objective {objective:.5f}, NEC {np.count_nonzero(w) / len(w):.1f}"

    head = SparseHead(lam=LAM, alpha=ALPHA, refit=False, device="cpu")
    times = [timed(head.fit, z, y)[0] for _ in range(3)]

    # The paper's batch size and step. The path function would divide lambda by alpha, so its solver is called directly.
    torch.manual_seed(0)
    linear = torch.nn.Linear(z.shape[1], len(cifar.classes)).requires_grad_(False)
    linear.weight.zero_()
    linear.bias.zero_()
    loader = torch.utils.data.DataLoader(IndexedTensorDataset(torch.tensor(z), torch.tensor(y)), 256, shuffle=True)
    options = {"group": False, "n_ex": ROWS, "n_classes": len(cifar.classes), "tol": 0, "logger": lambda _: None}
    with warnings.catch_warnings(action="ignore"):
        peer, _ = timed(train_saga, linear, loader, 0.1, EPOCHS, LAM, ALPHA, **options)

    ours = statistics.median(times + [timed(head.fit, z, y)[0] for _ in range(3)])
    print(
        f"SparseHead {ours:7.2f} s  {describe(head.coef_, head.intercept_)}, gap {head.gap_:.1g}, {head.n_iter_} passes"
    )
    print(f"glm-saga   {peer:7.2f} s  {describe(linear.weight.numpy(), linear.bias.numpy())}")
    print(f"ratio {peer / ours:.0f}")


if __name__ == "__main__":
    main()
