"""Public data sets: recognising their files, and downloading them into a verified cache."""

import logging
import os
import re
from dataclasses import dataclass, replace
from hashlib import file_digest
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from reticent.core.errors import InputError
from reticent.core.files import compute_checksum, is_present, iter_numbered_paths, stage_file
from reticent.core.ratings import Scale
from reticent.data.tables.files import (
    DamagedFileError,
    Dialect,
    File,
    unwrap_archive,
    with_encoding,
)
from reticent.scenarios.fields import Table

log = logging.getLogger(__name__)


class Archive(NamedTuple):
    url: str
    member: str
    """The name of a file that the archive must contain."""
    sha256: str | None = None
    member_sha256: str | None = None


@dataclass(frozen=True)
class KnownSet:
    """A public data set, with the file names of its side tables."""

    archives: tuple[Archive, ...]
    scale: Scale
    companions: tuple[str, ...] = ()
    """Files that must accompany the ratings, whose own file name is too common to identify them."""
    genres: str | None = None
    attributes: str | None = None
    trust: str | None = None


class Bundle(NamedTuple):
    """The tables that one `data.source` provides."""

    ratings: Table | File
    scale: Scale | None = None
    genres: File | None = None
    attributes: File | None = None
    trust: File | None = None


_MOVIELENS = "https://files.grouplens.org/datasets/movielens"
_HETREC = "https://files.grouplens.org/datasets/hetrec2011/hetrec2011-movielens-2k-v2.zip"
_FILMTRUST = "https://guoguibing.github.io/librec/datasets/filmtrust.zip"
_EPINIONS = "https://static.preferred.ai/cornac/datasets/epinions"
_SHA256 = {
    "ml-100k": "50d2a982c66986937beb9ffb3aa76efe955bf3d5c6b761f4e3a7cd717c6a3229",
    "ml-1m": "a6898adb50b9ca05aa231689da44c217cb524e7ebd39d264c56e2832f2c54e20",
    "ml-20m": "96f243c338a8665f6bcc89c53edf6ee39162a846940de6b7c8c48aeada765ff3",
    "hetrec2011": "6f03917faa2a2914a4f100a130f4fd40412785b0629950ef72e605406c91f52e",
    "filmtrust": "de4a55cb4ae26f663d88e9ad1ba1fae2d0d6d7a7499e37dc5245bab470c2d13c",
    "ratings_data": "6da14f79369cf882911a271efd5f4575bc4292d0497ccf3190b6421a6d198e42",
    "trust_data": "7562075fdcc27d04cd1d88d592e04f4fa57e5d7043246187789d0ccc3e1985f0",
}
_STARS = Scale(1.0, 5.0)
_HALF_STARS = Scale(0.5, 5.0)
KNOWN_SETS = {
    "ml-100k": KnownSet(
        (Archive(f"{_MOVIELENS}/ml-100k.zip", "u.data", _SHA256["ml-100k"]),),
        _STARS,
        genres="u.item",
        attributes="u.user",
    ),
    "ml-1m": KnownSet(
        (Archive(f"{_MOVIELENS}/ml-1m.zip", "ratings.dat", _SHA256["ml-1m"]),),
        _STARS,
        companions=("users.dat",),
        genres="movies.dat",
        attributes="users.dat",
    ),
    "ml-20m": KnownSet(
        (Archive(f"{_MOVIELENS}/ml-20m.zip", "ratings.csv", _SHA256["ml-20m"]),),
        _HALF_STARS,
        companions=("movies.csv",),
        genres="movies.csv",
    ),
    "ml-latest-small": KnownSet(  # Its checksum changes with each edition.
        (Archive(f"{_MOVIELENS}/ml-latest-small.zip", "ratings.csv"),),
        _HALF_STARS,
        companions=("movies.csv",),
        genres="movies.csv",
    ),
    "hetrec2011": KnownSet(
        (Archive(_HETREC, "user_ratedmovies.dat", _SHA256["hetrec2011"]),),
        _HALF_STARS,
        genres="movie_genres.dat",
    ),
    "filmtrust": KnownSet(
        (Archive(_FILMTRUST, "ratings.txt", _SHA256["filmtrust"]),),
        Scale(0.5, 4.0),
        companions=("trust.txt", "readme.txt"),
        trust="trust.txt",
    ),
    "epinions": KnownSet(
        tuple(
            Archive(f"{_EPINIONS}/{name}.zip", f"{name}.txt", member_sha256=_SHA256[name])
            for name in ("ratings_data", "trust_data")
        ),
        _STARS,
        trust="trust_data.txt",
    ),
}

_FOLD = re.compile(r"u[1-5ab]\.(base|test)")
_ML_100K_GENRES = (
    "unknown Action Adventure Animation Children's Comedy Crime Documentary Drama Fantasy "
    "Film-Noir Horror Musical Mystery Romance Sci-Fi Thriller War Western"
)
_ML_1M_OCCUPATIONS = (
    "other,academic/educator,artist,clerical/admin,college/grad student,customer service,"
    "doctor/health care,executive/managerial,farmer,homemaker,K-12 student,lawyer,programmer,"
    "retired,sales/marketing,scientist,self-employed,technician/engineer,tradesman/craftsman,"
    "unemployed,writer"
)
_ML_1M_LABELS = {
    "age": {"1": "17"},  # Every other band is given by its first year; this one ends at 17.
    "occupation": {str(code): name for code, name in enumerate(_ML_1M_OCCUPATIONS.split(","))},
}
# A dialect applies only if the file's first line matches the pattern beside it.
_DIALECTS = {
    "u.item": (
        rb"\d+(\|[^|]*){4}(\|[01]){19}",
        Dialect("|", ("item", "", "", "", "", *_ML_100K_GENRES.split()), "latin-1"),
    ),
    "u.user": (
        rb"\d+\|\d+\|[MF]\|\w+\|\w+",
        Dialect("|", ("user", "age", "gender", "occupation", "")),
    ),
    "movies.dat": (rb"\d+::.*::[^:]*", Dialect("::", ("item", "title", "genres"), "latin-1")),
    "users.dat": (
        rb"\d+::[MF]::\d+::\d+::[\w-]+",
        Dialect("::", ("user", "gender", "age", "occupation", ""), value_labels=_ML_1M_LABELS),
    ),
}
_SIGNATURES = {"movies.csv": b"movieId,title,genres", "readme.txt": b"trust-value"}


def find_bundle(source: str | Table) -> Bundle:
    """Find the tables of a data set's name, a directory, an archive or a single ratings table."""
    if isinstance(source, str):
        return _fetch_bundle(source)
    if not isinstance(source, Path):
        return Bundle(source)
    if bundle := _match_known_set(_list_files(source)):
        return bundle
    sets = _get_sets_by_ratings_file()
    if source.is_dir():
        raise InputError(
            f"{source} holds no known data set ({', '.join(sets)}). Pass the ratings file itself."
        )
    known = sets.get("u.data" if _FOLD.fullmatch(source.name) else source.name)
    return Bundle(source, known.scale if known and not known.companions else None)


def with_dialect(table: Table | File, encoding: str | None) -> Table | File:
    """Return `table` with its published format if it is a known file, and else with `encoding`."""
    table = with_encoding(table, encoding)
    if isinstance(table, File):
        file = unwrap_archive(table)
        if file.name in _DIALECTS and _has_known_content(file):
            dialect = _DIALECTS[file.name][1]
            return replace(file, dialect=dialect, encoding=dialect.encoding)
    return table


def _get_sets_by_ratings_file() -> dict[str, KnownSet]:
    return {known.archives[0].member: known for known in KNOWN_SETS.values()}


def _has_known_content(file: File) -> bool:
    """Return whether a file starts as the known file of that name does."""
    prefix = file.read_prefix(1024).removeprefix(b"\xef\xbb\xbf")
    if file.name in _DIALECTS:
        return bool(re.fullmatch(_DIALECTS[file.name][0], b"".join(prefix.splitlines()[:1])))
    return _SIGNATURES.get(file.name, b"") in prefix


def _list_files(path: Path) -> list[File]:
    """List a zip archive, or a directory and its subdirectories. Any other file lists nothing."""
    if is_present(path) and path.is_dir():
        paths = sorted(path.glob("[!.]*")) + sorted(path.glob("[!.]*/[!.]*"))
        return [File(inner) for inner in paths if inner.is_file()]
    return File(path).list_members() if File(path).detect_format() == "zip" else []


def _get_directory(file: File) -> tuple[str, ...]:
    return PurePosixPath(file.path.as_posix(), file.member or "").parent.parts


def _match_known_set(files: list[File]) -> Bundle | None:
    """Return the known data set among `files` that is nearest to the top directory, if any."""
    sets = _get_sets_by_ratings_file()
    candidates = [file for file in files if file.name in sets]
    if not candidates:
        return None
    ratings, *others = sorted(candidates, key=lambda file: len(_get_directory(file)))
    directory = _get_directory(ratings)
    if others and len(_get_directory(others[0])) == len(directory):
        raise InputError(
            f"Both {ratings} and {others[0]} hold ratings. Pass one, or its directory."
        )
    known = sets[ratings.name]
    siblings: dict[str | None, File] = {
        file.name: file
        for file in files
        if _get_directory(file) == directory or (file.member and file.path != ratings.path)
    }
    is_genuine = all(
        name in siblings and _has_known_content(siblings[name]) for name in known.companions
    )
    return Bundle(
        ratings,
        known.scale if is_genuine else None,
        siblings.get(known.genres),
        siblings.get(known.attributes) if is_genuine else None,
        siblings.get(known.trust),
    )


def _fetch_bundle(name: str) -> Bundle:
    import pooch  # Slow to import, and needed only for a data set that is given by name.

    known = KNOWN_SETS[name]
    directory = Path(os.environ.get("RETICENT_CACHE") or pooch.os_cache("reticent")).expanduser()
    files = []
    for archive in known.archives:
        path = directory / archive.url.rpartition("/")[2]
        if not is_present(path) or _find_defect(path, archive):
            try:
                _download_archive(archive, path)
            except (OSError, ValueError) as error:
                urls = " and ".join(archive.url for archive in known.archives)
                second = ", and the second's as data.trust" if known.archives[1:] else ""
                raise InputError(
                    f"{name} could not be downloaded to {directory}: {str(error).rstrip('.')}. "
                    f"Try again, or download {urls} manually and pass the archive's path as "
                    f"--data (data.source){second}."
                ) from error
        files += _list_files(path)
    bundle = _match_known_set(files)
    assert bundle is not None, "each archive was checked for its member"
    return bundle._replace(scale=known.scale)


def _download_archive(archive: Archive, path: Path) -> None:
    """Download to `path`, which is replaced only by an archive that passes verification."""
    import pooch

    log.info("Downloading %s to %s. Its makers' terms of use apply.", archive.url, path.parent)
    path.parent.mkdir(parents=True, exist_ok=True)
    with stage_file(path) as staged:
        pooch.HTTPDownloader(timeout=30, chunk_size=1 << 16)(archive.url, str(staged), None)
        if defect := _find_defect(staged, archive):
            raise ValueError(defect)
        if path.exists() and _find_defect(path, archive):
            # It may be the user's own file, since RETICENT_CACHE can name any directory.
            names = iter_numbered_paths(path.with_name(f"{path.name}.failed-check"))
            backup = path.rename(next(name for name in names if not name.exists()))
            log.warning("%s failed verification, and is kept as %s", path, backup.name)


def _find_defect(path: Path, archive: Archive) -> str | None:
    """Return why `path` is not `archive`, or None if it is. A permission error is raised."""
    try:
        members = [file for file in _list_files(path) if file.name == archive.member]
        if not members:
            return f"the response is not a zip archive that holds {archive.member}"
        if archive.sha256:
            actual = compute_checksum(path)
        else:
            with members[0].open_binary() as stream:  # Reading to the end checks the zip's CRC.
                actual = file_digest(stream, "sha256").hexdigest()  # type: ignore[call-overload]
    except DamagedFileError:
        return "the archive is truncated or damaged"
    expected = archive.sha256 or archive.member_sha256 or actual
    return None if actual == expected else f"its checksum is {actual}, not {expected}"
