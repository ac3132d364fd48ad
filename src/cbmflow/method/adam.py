"""The concept layer as the paper trains it, for comparisons."""

import torch

from cbmflow.method.algebra import read
from cbmflow.method.layer import Lessons, cubed_direction

_STEPS = 1000
_CHECK_EVERY = 50
_BATCH = 50_000


def fit(lessons: Lessons, seed: int, device: torch.device) -> torch.Tensor:
    """Weights (d, M): Adam at 1e-3 from a random start, until a check finds that held-out agreement has not risen."""
    count, width = lessons.features.shape
    generator = torch.Generator().manual_seed(seed)
    start = (2 * torch.rand(width, len(lessons.texts), generator=generator) - 1) / width**0.5
    weight = start.to(device).requires_grad_()
    optimiser, judge = torch.optim.Adam([weight], lr=1e-3), lessons.judge(device)
    texts = read(lessons.texts, slice(None), device)
    best, best_score = start.to(device), -1.0
    for step in range(_STEPS):
        if step == 0 or count > _BATCH:
            rows = torch.randperm(count, generator=generator)[:_BATCH].sort().values.numpy()
            x = read(lessons.features, rows, device)
            target = cubed_direction(read(lessons.teacher, rows, device) @ texts.T)
        optimiser.zero_grad()
        (-(cubed_direction(x @ weight) * target).sum(0).mean()).backward()
        optimiser.step()
        if step % _CHECK_EVERY == 0 or step == _STEPS - 1:
            if (score := float(judge(weight.detach()).mean())) <= best_score:
                break
            best, best_score = weight.detach().clone(), score
    return best
