"""SparseHead beside R's glmnet and 100 epochs of glm-saga, on the first 10,000 CIFAR-100 rows at lambda 0.0007.

glmnet is Debian's r-cran-glmnet. It follows a path of 30 lambdas, as its manual advises. With 10, it diverges.
Its tolerance is loosened from 1e-7, which takes several times as long.

python benchmarks/solver.py DATA [--no-saga]
"""

import shutil
import statistics
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

import numpy as np
import torch
from common import Cifar, timed
from glm_saga.elasticnet import IndexedTensorDataset, train_saga

from cbmflow import ConceptBottleneck, SparseHead

ROWS, LAM, ALPHA, EPOCHS = 10_000, 7e-4, 0.99, 100
GLMNET = """
suppressMessages(library(glmnet))
given <- as.numeric(commandArgs(trailingOnly = TRUE))
y <- factor(readBin("y", "integer", given[1]))
z <- matrix(readBin("z", "double", file.size("z") / 8), given[1], byrow = TRUE)
widest <- max(abs(crossprod(z, scale(model.matrix(~ y - 1), scale = FALSE)))) / given[1] / given[3]
path <- exp(seq(log(widest), log(given[2]), length.out = 30))
took <- system.time(fit <- glmnet(z, y, "multinomial", alpha = given[3], lambda = path, standardize = FALSE,
                                  thresh = 1e-5))
stopifnot(length(fit$lambda) == length(path))
writeBin(unlist(lapply(coef(fit), function(weights) as.vector(weights[, length(path)])), use.names = FALSE), "theta")
cat(took[["elapsed"]])
"""


def glmnet(z: np.ndarray, y: np.ndarray) -> tuple[float, np.ndarray, np.ndarray]:
    """The seconds of the fit alone, the weights and the intercepts."""
    with tempfile.TemporaryDirectory() as folder:
        z.astype(np.float64).tofile(Path(folder, "z"))
        y.astype(np.int32).tofile(Path(folder, "y"))
        Path(folder, "fit.R").write_text(GLMNET)
        command = ["Rscript", "fit.R", *map(str, (len(y), LAM, ALPHA))]
        seconds = float(subprocess.run(command, cwd=folder, check=True, stdout=subprocess.PIPE).stdout)
        theta = np.fromfile(Path(folder, "theta")).reshape(-1, z.shape[1] + 1)
    return seconds, theta[:, 1:], theta[:, 0]


def saga(z: np.ndarray, y: np.ndarray) -> tuple[float, np.ndarray, np.ndarray]:
    """With the paper's batch size and step. Its path function would divide lambda by alpha, so that is not used."""
    torch.manual_seed(0)
    linear = torch.nn.Linear(z.shape[1], y.max() + 1).requires_grad_(False)
    linear.weight.zero_()
    linear.bias.zero_()
    loader = torch.utils.data.DataLoader(IndexedTensorDataset(torch.tensor(z), torch.tensor(y)), 256, shuffle=True)
    options = {"group": False, "n_ex": ROWS, "n_classes": len(linear.bias), "tol": 0, "logger": lambda _: None}
    with warnings.catch_warnings(action="ignore"):
        seconds, _ = timed(train_saga, linear, loader, 0.1, EPOCHS, LAM, ALPHA, **options)
    return seconds, linear.weight.numpy(), linear.bias.numpy()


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
    ours = statistics.median(timed(head.fit, z, y)[0] for _ in range(5))
    print(f"SparseHead {ours:7.2f} s  {describe(head.coef_, head.intercept_)}, gap {head.gap_:.1g}", flush=True)
    for name, peer, is_wanted in (
        ("glmnet", glmnet, shutil.which("Rscript")),
        ("glm-saga", saga, "--no-saga" not in sys.argv),
    ):
        if not is_wanted:
            print(f"{name:10} skipped")
            continue
        seconds, coef, intercept = peer(z, y)
        print(f"{name:10} {seconds:7.2f} s  {describe(coef, intercept)}, ratio {seconds / ours:.0f}", flush=True)


if __name__ == "__main__":
    main()
