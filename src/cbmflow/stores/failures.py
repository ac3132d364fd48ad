"""One message, with no secret in it, for a failure of a server, a database or a bucket."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from cbmflow.errors import CbmflowError, UserError, describe

_S3_EXTRA = "pip install -c constraints.txt '.[s3]' (in your clone of cbmflow)"
# By the module that could not be imported.
_INSTALL = {
    **dict.fromkeys(("boto3", "botocore", "dvc_s3", "s3fs"), _S3_EXTRA),
    **{f"dvc_{kind}": f"pip install 'dvc[{kind}]'" for kind in ("azure", "gdrive", "gs", "hdfs", "oss", "ssh")},
    "dvc_webdav": "pip install 'dvc[webdav]'",
    "dvc_webhdfs": "pip install 'dvc[webhdfs]'",
    "google": "pip install google-cloud-storage",
    "azure": "pip install azure-storage-blob azure-storage-file-datalake azure-identity",
    **dict.fromkeys(("paramiko", "pysftp"), "pip install pysftp 'paramiko<4'"),
    "psycopg": "pip install 'psycopg[binary]'",
    "psycopg2": "pip install psycopg2-binary",
    "MySQLdb": "pip install mysqlclient",
    **{driver: f"pip install {driver}" for driver in ("pymssql", "pymysql", "pyodbc")},
}

_KEYS = "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY"
_ENDPOINT = "Check the network, and the endpoint's address: AWS_ENDPOINT_URL, or a DVC remote's endpointurl."
# By S3's error code, or the class of botocore's error. Their own messages can quote a key or a token.
_S3_CAUSES = {
    "NoCredentialsError": f"No keys for S3 were found. Set {_KEYS}, or AWS_PROFILE.",
    "PartialCredentialsError": f"Only one of the two keys for S3 is set. Set both {_KEYS}.",
    "ProfileNotFound": "The AWS profile does not exist. Check AWS_PROFILE, or a DVC remote's profile.",
    "InvalidAccessKeyId": "S3 does not know the access key. Check AWS_ACCESS_KEY_ID, or your profile.",
    "SignatureDoesNotMatch": "S3 refused the secret key. Check AWS_SECRET_ACCESS_KEY, or your profile.",
    "ExpiredToken": "The session token for S3 has expired. Sign in again.",
    **dict.fromkeys(("AccessDenied", "403"), "S3 denied access. Use keys that may list, read and write there."),
    "NoSuchBucket": "The bucket does not exist. Create it, or correct its name.",
    "EndpointConnectionError": f"The S3 endpoint cannot be reached. {_ENDPOINT}",
    **dict.fromkeys(("ConnectTimeoutError", "ReadTimeoutError"), f"The S3 endpoint does not answer. {_ENDPOINT}"),
}


def without_secrets(text: str) -> str:
    """Drop the password and the query of each address in a text."""
    return re.sub(r"(?:(?<=://)\S*@)|(?:(?<=\S)\?[^\s'\"]+)", "", text)


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    while error:
        yield error
        error = error.__cause__ or error.__context__


def _missing_library(error: Exception) -> str | None:
    if not isinstance(error, ImportError):
        return None
    module = next((link.name for link in _chain(error) if isinstance(link, ImportError) and link.name), None)
    if not module:
        return None
    command = _INSTALL.get(module.partition(".")[0])
    fix = f"Install it with: {command}" if command else "Install the package that has it."
    return f"That needs the module {module}, which is not installed. {fix}"


def _s3_cause(error: Exception) -> str | None:
    for link in _chain(error):
        # Boto3 and MLflow keep only the text of some errors.
        if answer := re.search(r"An error occurred \((\w+)\) when calling", str(link)):
            code = answer[1]
        elif type(link).__module__ == "botocore.exceptions":
            code = type(link).__name__
        else:
            continue
        return _S3_CAUSES.get(code, f"S3 failed with {code}. Check the keys, the endpoint and the bucket.")
    return None


def _own_words(error: Exception) -> str:
    """Without what libraries append: their retries, a whole page of HTML, or the SQL."""
    text = getattr(error, "message", None) or describe(error)
    text = re.split(r" with exception | Response body: |\n\[SQL: |\n\(Background on ", str(text))[0]
    return " ".join(text.split()).rstrip(".")


@contextmanager
def explained(what_failed: str, advice: str) -> Iterator[None]:
    """Each kind of storage raises errors of its own. `advice` is given where their cause does not suggest better."""
    try:
        yield
    except CbmflowError:
        raise
    except Exception as error:
        if missing := _missing_library(error):
            raise UserError(f"{without_secrets(what_failed)}. {missing}") from None
        cause = _s3_cause(error) or f"{without_secrets(_own_words(error))}. {advice}"
        raise CbmflowError(f"{without_secrets(what_failed)}. {cause}") from None
