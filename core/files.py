"""File checks that report permission errors, checksums and atomic writes."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from hashlib import file_digest
from itertools import count
from pathlib import Path
from uuid import uuid4

from reticent.core.errors import InputError

STAGING_SUFFIX = ".partial"


def is_present(path: Path) -> bool:
    """Return whether `path` exists. Raise `InputError` if permissions prevent reading it."""
    try:
        path.stat()
    except PermissionError:
        pass
    except OSError, ValueError:
        return False
    else:
        if os.access(path, os.R_OK, effective_ids=os.access in os.supports_effective_ids):
            return True
    raise InputError(f"{path} cannot be read: permission is denied.")


def is_readable_file(path: Path) -> bool:
    """Return whether `path` is a regular file. Raise as `is_present` does."""
    return is_present(path) and path.is_file()


def compute_checksum(path: Path) -> str:
    """Return the SHA-256 of a file, in hexadecimal."""
    with path.open("rb") as file:
        return file_digest(file, "sha256").hexdigest()


def iter_numbered_paths(path: Path) -> Iterator[Path]:
    """Yield `NAME`, `NAME-2`, `NAME-3` and so on."""
    yield path
    yield from (path.with_name(f"{path.name}-{number}") for number in count(2))


@contextmanager
def stage_file(path: Path) -> Iterator[Path]:
    """Yield a hidden path to write, and move it over `path` only if the block succeeds."""
    staged_path = path.with_name(make_staging_name(path))
    try:
        yield staged_path
        staged_path.replace(path)
    finally:
        staged_path.unlink(missing_ok=True)


def make_staging_name(path: Path) -> str:
    """Return a unique hidden name for the incomplete version of `path`."""
    return f".{path.name[:50]}.{uuid4().hex[:8]}{STAGING_SUFFIX}"
