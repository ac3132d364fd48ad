"""Time image LIME beside the `lime` package, at an equal distance from the converged explanation.

    python benchmarks/lime_speed.py DATA

Both explain the same model, a linear probe on ViT-B/32, on the same superpixels with the same kernel and
fill. Ours runs as the audit runs it. The package gets as many samples as it needs to come as close, and is timed twice:
with the model in plain PyTorch, as its users run it, and with the model in our runtime.
"""

import os
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
from common import flower_photos, sixteen_bits, timed
from lime.lime_image import LimeImageExplainer
from sklearn.linear_model import LogisticRegression

from cbmflow.audit.measures import log_odds
from cbmflow.encoders.image import Encoder
from cbmflow.encoders.spec import resolve
from cbmflow.explain import lime_image, superpixels
from cbmflow.explain.settling import overlap
from cbmflow.params import CLIP

CONVERGED, POOL, SEEDS, SUBSETS = 2048, 1024, 6, 30
TRIED = (96, 128, 192, 256, 384, 512)
Score = Callable[[np.ndarray], np.ndarray]


def explainer(width: float, seed: int) -> LimeImageExplainer:
    def kernel(distances: np.ndarray, kernel_width: float) -> np.ndarray:
        """Ours, from the package's cosine distance."""
        return np.exp(-(1 - (1 - distances) ** 2) / kernel_width**2)

    return LimeImageExplainer(width, kernel, feature_selection="none", random_state=seed)


def theirs(score: Score, view: np.ndarray, segments: np.ndarray, width: float, samples: int) -> None:
    fill = view.mean(axis=(0, 1)).round()
    explainer(width, 0).explain_instance(
        view, lambda x: score(x)[:, None], (0,), fill, None, 1000, samples, 32, lambda _: segments
    )


def their_errors(score: Score, view: np.ndarray, segments: np.ndarray, width: float, truth: np.ndarray) -> list[float]:
    """For each of TRIED: the package's own fit, on subsets of one large draw of its own samples."""
    peer, rng = explainer(width, 1), np.random.default_rng(0)
    filled = np.broadcast_to(view.mean(axis=(0, 1)).round().astype(np.uint8), view.shape)
    shown, scores = peer.data_labels(view, filled, segments, lambda x: score(x)[:, None], POOL, 32)

    def error(count: int) -> float:
        # With replacement, as subsets of one pool would otherwise be too much alike.
        rows = np.r_[0, rng.integers(1, POOL, count - 1)]
        distances = 1 - np.sqrt(shown[rows].mean(axis=1))
        pairs = peer.base.explain_instance_with_data(shown[rows], scores[rows], distances, 0, 1000, "none")[1]
        return distance(np.array([weight for _, weight in sorted(pairs)]), truth)

    # Resampling adds the pool's own error, which is taken out again.
    return [float(np.mean([error(count) ** 2 for _ in range(SUBSETS)]) / (1 + count / POOL)) ** 0.5 for count in TRIED]


def distance(weights: np.ndarray, truth: np.ndarray) -> float:
    return float(np.linalg.norm(weights - truth) / np.linalg.norm(truth))


def compare(view: np.ndarray, head: LogisticRegression, fast: Encoder, exact: Encoder) -> np.ndarray:
    k = int(head.decision_function(exact.embed([view])).argmax())

    def through(embed: Callable[[list[np.ndarray]], np.ndarray]) -> Score:
        return lambda views: log_odds(head.decision_function(embed(list(views))), k)

    plain = through(torch.inference_mode()(lambda views: exact(exact.normalise(views)).numpy()))
    segments = superpixels(view)
    truth = lime_image(through(exact.embed), view, CONVERGED, segments, SEEDS, stop_early=False)
    runs = [timed(lime_image, through(fast.embed), view, segments=segments, seed=seed) for seed in range(SEEDS)]
    seconds, ours = np.mean([took for took, _ in runs]), [result for _, result in runs]
    error = np.sqrt(np.mean([distance(result.weights, truth.weights) ** 2 for result in ours]))
    errors = their_errors(through(exact.embed), view, segments, truth.kernel_width, truth.weights)
    needed = round(np.exp(np.interp(-np.log(error), -np.log(errors), np.log(TRIED))))
    usual, _ = timed(theirs, plain, view, segments, truth.kernel_width, needed)
    helped, _ = timed(theirs, through(fast.embed), view, segments, truth.kernel_width, needed)
    covered = np.mean([(result.low < truth.weights) & (truth.weights < result.high) for result in ours])
    agreed = min(overlap(result.weights, truth.weights, 5) for result in ours if result.settled)
    samples = np.mean([result.samples for result in ours])
    print(
        f"  {len(truth.weights)} superpixels, distance {error:.3f}: ours {samples:.0f} samples, {seconds:.1f} s; lime "
        f"{needed} samples, {usual:.1f} s, or {helped:.1f} s in our runtime. Our intervals cover {covered:.0%}; "
        f"{sum(result.settled for result in ours)} of {SEEDS} settled, with an overlap of at least {agreed:.2f}",
        flush=True,
    )
    return np.array([error, covered, samples, needed, seconds, usual, helped])


def main() -> None:
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    photos, spec = flower_photos(), resolve(CLIP, "backbone.model")
    exact, fast = Encoder(spec), Encoder(replace(spec, precision=sixteen_bits()))
    features = np.concatenate(list(fast.embed_all(photo for files in photos.values() for photo in files[1:61])))
    head = LogisticRegression(max_iter=1000).fit(features, np.repeat(list(photos), 60))
    print(f"One photo of each class, with our runtime in {fast.runtime().precision}")
    rows = [compare(exact.view(files[0]), head, fast, exact) for files in photos.values()]
    error, covered, samples, needed, seconds, usual, helped = np.mean(rows, axis=0)
    print(f"Means: distance {error:.3f}, coverage {covered:.0%}, samples {samples:.0f} against {needed:.0f}")
    print(f"  {seconds:.1f} s against {usual:.1f} s: ratio {usual / seconds:.1f}")
    print(f"  against {helped:.1f} s with lime in our runtime: ratio {helped / seconds:.1f}")


if __name__ == "__main__":
    main()
