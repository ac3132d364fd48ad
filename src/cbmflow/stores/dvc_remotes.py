"""DVC's remotes, made to say why a transfer failed."""

import logging
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from dvc.data_cloud import DataCloud

from cbmflow.stores.failures import explained


class Remotes(DataCloud):
    """Takes the place of a ``Repo``'s ``cloud``."""

    def get_remote_odb(self, name: str | None = None, *arguments: Any, **options: Any) -> Any:
        with _using(f"'{name or self.repo.config['core'].get('remote')}'"):
            odb = super().get_remote_odb(name, *arguments, **options)
            if odb.fs.protocol == "s3":
                # DVC takes a missing bucket for an empty one, and asks in a way that gets no reason for a refusal.
                bucket, _, prefix = odb.path.partition("/")
                odb.fs.fs.call_s3("list_objects_v2", Bucket=bucket, Prefix=f"{prefix}/", MaxKeys=1)
        return odb

    def transfer(self, source: Any, target: Any, *arguments: Any, **options: Any) -> Any:
        remote = target if source is self.repo.cache.local else source
        with _using(f"at {remote.fs.unstrip_protocol(remote.path)}"), _raising_what_is_logged():
            return super().transfer(source, target, *arguments, **options)


def _using(remote: str) -> AbstractContextManager[None]:
    return explained(f"Cannot use the DVC remote {remote}", "Check it and its settings: dvc remote list")


@contextmanager
def _raising_what_is_logged() -> Iterator[None]:
    """DVC logs a traceback for each file that fails, and goes on. Files that are absent are left to the caller."""
    errors: list[BaseException] = []

    def take(record: logging.LogRecord) -> bool:
        if record.exc_info and (error := record.exc_info[1]) and not isinstance(error, FileNotFoundError):
            errors.append(error)
        return False

    logger = logging.getLogger("dvc_data.hashfile.transfer")
    logger.addFilter(take)
    try:
        yield
    finally:
        logger.removeFilter(take)
    if errors:
        raise errors[0]
