"""The git repository that a workspace lies in."""

import getpass
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

from cbmflow.errors import CbmflowError, UserError
from cbmflow.files import PARTIAL

_IDENTITY = {"user.name": "cbmflow", "user.email": "cbmflow@localhost"}


def _run(root: Path, *arguments: str, check: bool = True) -> subprocess.CompletedProcess[str]:
    if not shutil.which("git"):
        raise UserError("git is not installed, and DVC needs it to keep versions. Install git and run again.")
    command = ["git", *arguments]
    done = subprocess.run(command, cwd=root, capture_output=True, errors="replace", stdin=subprocess.DEVNULL)
    if check and done.returncode:
        raise CbmflowError(f"git failed in {root}: {(done.stderr or done.stdout).strip()}")
    return done


def _git(root: Path, *arguments: str, check: bool = True) -> bool:
    return _run(root, *arguments, check=check).returncode == 0


def person(root: Path) -> str:
    """The user's name and address, as far as git knows them, or else their login name."""
    known = (_run(root, "config", key, check=False).stdout.strip() for key in _IDENTITY)
    return " ".join(filter(None, known)) or getpass.getuser()


def past_changes(root: Path, *patterns: str) -> str:
    """Every line that any commit has added to or removed from these files, anywhere in the repository."""
    options = (
        "--all",
        "--reflog",
        "--full-history",
        "-m",
        "--patch",
        "--format=",
        "--no-ext-diff",
        "--no-textconv",
        "--text",
    )
    return _run(root, "log", *options, "--", *(f":(top){pattern}" for pattern in patterns)).stdout


def covers(root: Path) -> bool:
    """Whether a repository would track files in `root`."""
    return _git(root, "rev-parse", "--show-toplevel", check=False) and not ignores(root, "dvc.yaml")


def ignores(root: Path, path: str) -> bool:
    return _git(root, "check-ignore", "--quiet", path, check=False)


def init(root: Path) -> None:
    """All or nothing: git would pass over half a repository, and use one further up."""
    with tempfile.TemporaryDirectory(PARTIAL, ".", root) as scratch:
        _git(Path(scratch), "init", "--quiet")
        Path(scratch, ".git").rename(root / ".git")


def unlock(root: Path) -> None:
    """Remove the locks of a commit that was killed."""
    for pattern in ("*.lock", "refs/heads/**/*.lock"):
        for lock in (root / ".git").glob(pattern):
            lock.unlink(missing_ok=True)


def commit(root: Path, paths: Sequence[str], message: str) -> None:
    """Commit changes to `paths`, if there are any, and leave whatever else is staged."""
    paths = [path for path in paths if (root / path).exists()]
    _git(root, "add", "--force", "--", *paths)
    if _git(root, "diff", "--cached", "--quiet", "--", *paths, check=False):
        return
    missing = {key: value for key, value in _IDENTITY.items() if not _git(root, "config", key, check=False)}
    identity = [word for key, value in missing.items() for word in ("-c", f"{key}={value}")]
    # An unattended run cannot answer a passphrase prompt.
    _git(root, *identity, "commit", "--quiet", "--no-gpg-sign", "--message", message, "--only", "--", *paths)
