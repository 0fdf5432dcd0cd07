"""Transactional writes: fill a staging directory, then commit all of its files or none."""

import filecmp
import logging
import os
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from itertools import count
from pathlib import Path

from reticent.core.errors import InputError
from reticent.core.files import STAGING_SUFFIX, is_present, make_staging_name
from reticent.scenarios.loading import SUMMARY_FILE
from reticent.storage.manifest import FileState, get_results_kind, mark_as_user_file, read_manifest

log = logging.getLogger(__name__)


class OutputDirectoryError(InputError):
    """Results cannot be saved in a directory. `reason` and `remedy` are sentences."""

    def __init__(self, reason: str, remedy: str = "Choose another output directory.") -> None:
        super().__init__(reason, remedy)
        self.reason = reason
        self.remedy = remedy

    def __str__(self) -> str:
        return f"{self.reason} {self.remedy}"


def check_destination(directory: Path, overwrite: bool) -> None:
    """Raise `OutputDirectoryError` if results cannot be saved in the resolved path `directory`."""
    ancestor = next(path for path in (directory, *directory.parents) if is_present(path))
    if not ancestor.is_dir():
        raise OutputDirectoryError(f"Cannot save in {directory}: {ancestor} is a file.")
    if not os.access(ancestor, os.W_OK):
        raise OutputDirectoryError(f"Cannot save in {directory}: {ancestor} is read-only.")
    # The parent would load the new run beside its old tables, and delete it when overwritten.
    parent = directory.parent
    if get_results_kind(parent) and directory.name in read_manifest(parent)["parts"]:
        raise OutputDirectoryError(f"{directory} belongs to the results in {parent}.")
    if all(path.suffix == STAGING_SUFFIX for path in directory.glob("*")):
        return
    if get_results_kind(directory) is None:
        detail = f": its {SUMMARY_FILE} is invalid" if (directory / SUMMARY_FILE).exists() else ""
        raise OutputDirectoryError(f"{directory} is not empty and holds no results{detail}.")
    if not overwrite:
        remedy = "Choose another output directory, or pass --overwrite."
        raise OutputDirectoryError(f"{directory} holds results already.", remedy)


@contextmanager
def stage_directory(directory: Path) -> Iterator[Path]:
    """Yield a new hidden directory on the file system of `directory`, and remove it afterwards."""
    stage = _get_scratch_directory(directory) / make_staging_name(directory)
    stage.mkdir(parents=True)
    try:
        yield stage
    finally:
        shutil.rmtree(stage, ignore_errors=True)


def commit_staged_files(
    stage: Path, directory: Path, old_files: Mapping[Path, FileState], keep_old: bool = False
) -> None:
    """Replace `old_files` with the files in `stage`, or on any failure change nothing.

    Old files that are not deleted, as their `FileState` and `keep_old` decide, are moved to
    `DIRECTORY-earlier-N`. Any other file at a needed path raises `FileExistsError`.
    """
    if not directory.exists():
        stage.rename(directory)  # Fails, and does not merge, if another process has filled it.
        return
    staged = {
        directory / path.relative_to(stage): path for path in stage.rglob("*") if path.is_file()
    }
    for path in staged.keys() - old_files.keys():
        if path.is_file() and filecmp.cmp(path, staged[path], shallow=False):
            mark_as_user_file(staged.pop(path))  # Such as a custom module that is kept there.
        elif os.path.lexists(path):
            raise FileExistsError(f"{path} is not a file that Reticent may replace")
    # Not hidden, so that the old files can be found if the process is killed between two moves.
    scratch = _get_scratch_directory(directory)
    candidates = (scratch / f"{directory.name}-earlier-{number}" for number in count(1))
    backup_directory = next(path for path in candidates if not os.path.lexists(path))
    backups = {
        path: backup_directory / path.relative_to(directory)
        for path, state in old_files.items()
        if state is not FileState.MODIFIED or path in staged
    }
    # Summaries leave first and arrive last, so that a mix of old and new files never loads.
    moves = [(path, backups[path]) for path in sorted(backups, key=_get_move_priority)]
    moves += [(staged[path], path) for path in sorted(staged, key=_get_move_priority, reverse=True)]
    try:
        with ExitStack() as rollback:
            for source, target in moves:
                target.parent.mkdir(parents=True, exist_ok=True)
                source.rename(target)
                rollback.callback(target.rename, source)
            rollback.pop_all()
        for path, backup in backups.items():
            if old_files[path] is FileState.UNCHANGED and not keep_old:
                with suppress(OSError):  # The commit has succeeded, so the backup merely remains.
                    backup.unlink()
    finally:
        _remove_empty_parents([*backups, *staged], directory)
        _remove_empty_parents(backups.values(), scratch)
        if backup_directory.exists():
            log.warning("Replaced files are kept in %s", backup_directory)


def _get_move_priority(path: Path) -> tuple[bool, int]:
    """Sort key that puts summaries first, the outermost before those of its parts."""
    return path.name != SUMMARY_FILE, len(path.parts)


def _remove_empty_parents(paths: Iterable[Path], root: Path) -> None:
    parents = {parent for path in paths for parent in path.parents if root in parent.parents}
    for parent in sorted(parents, reverse=True):
        with suppress(OSError):  # It is not empty.
            parent.rmdir()


def _get_scratch_directory(directory: Path) -> Path:
    """Return the parent, or `directory` itself if the parent is read-only or on another device."""
    is_parent_usable = os.access(directory.parent, os.W_OK) and not os.path.ismount(directory)
    return directory if directory.exists() and not is_parent_usable else directory.parent
