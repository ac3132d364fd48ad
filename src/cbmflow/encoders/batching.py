"""Let concurrent requests share the network's batches."""

from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from cbmflow.encoders.embedder import Embedder


class _Job(NamedTuple):
    encoder: Embedder
    views: Sequence[np.ndarray]
    features: Future[np.ndarray]


class SharedBatches:
    """Nothing waits for company: a batch is whatever has arrived while the network worked on the last one."""

    def __init__(self) -> None:
        self._waiting, self._worker = deque[_Job](), ThreadPoolExecutor(1)

    def embed(self, encoder: Embedder, views: Sequence[np.ndarray]) -> np.ndarray:
        self._waiting.append(job := _Job(encoder, views, Future()))
        self._worker.submit(self._run_a_batch)
        return job.features.result()

    def _run_a_batch(self) -> None:
        if not self._waiting:
            return
        jobs = [self._waiting.popleft()]
        try:
            encoder, views = jobs[0].encoder, list(jobs[0].views)
            runtime, arrived = encoder.runtime(), len(views) + sum(len(job.views) for job in self._waiting.copy())
            # Those beyond a full load wait for the next batch, which more will have joined.
            room = min(runtime.batch_size, arrived - arrived % runtime.full_load or arrived)
            while self._waiting and self._waiting[0].encoder is encoder:
                if len(views) + len(self._waiting[0].views) > room:
                    break
                jobs.append(self._waiting.popleft())
                views += jobs[-1].views
            parts = np.split(encoder.embed(views), np.cumsum([len(job.views) for job in jobs]))
        except Exception as error:  # or those requests would wait for ever
            for job in jobs:
                job.features.set_exception(error)
            return
        for job, features in zip(jobs, parts, strict=False):
            job.features.set_result(features)
