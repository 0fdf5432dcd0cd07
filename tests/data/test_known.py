"""Known data sets, from directories, archives and a server on loopback."""

import io
import shutil
import threading
import zipfile
from dataclasses import replace
from hashlib import sha256
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace

import pytest

from reticent.core.errors import InputError
from reticent.data.known import KNOWN_SETS, Archive
from reticent.scenarios.data import DATA_SETS

# Invented rows in the formats of MovieLens 100K.
MINIATURE = {
    "ml-100k/u.data": b"1\t1\t4\t900000000\n2\t1\t3\t900000001\n",
    "ml-100k/u.item": ('1|"Café" Noir|01-Jan-1990||x|0|1|1' + "|0" * 16 + "\n").encode("latin-1"),
    "ml-100k/u.user": b"1|30|F|poet|00000\n2|41|M|none|A1A1A\n",
}


def build_zip(files):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for name, content in files.items():
            archive.writestr(zipfile.ZipInfo(name), content)
    return buffer.getvalue()


ARCHIVE = build_zip(MINIATURE)
CHECKSUM = sha256(ARCHIVE).hexdigest()


def test_every_name_of_the_schema_is_known():
    assert {"synthetic", *KNOWN_SETS} == set(DATA_SETS)


@pytest.mark.parametrize(
    ("directory", "size", "scale", "genres", "trust"),
    [
        ("ml-100k", (943, 1682, 100_000), (1, 5), 18, None),
        ("ml-1m", (6040, 3706, None), (1, 5), 18, None),
        ("ml-latest-small", (610, 9724, 100_836), (0.5, 5), 19, None),
        ("hetrec2011-part", (38, 3260, 10_102), (0.5, 5), 19, None),
        ("filmtrust", (1508, 2071, 35_494), (0.5, 4), None, 1853),
        ("epinions", (40_163, 139_738, 664_824), (1, 5), None, 487_183),
    ],
)
@pytest.mark.slow
def test_real_directories(directory, size, scale, genres, trust, real_data, read_data):
    source = read_data(real_data / directory)
    assert (len(source.users), len(source.items)) == size[:2]
    assert size[2] in (None, len(source.ratings))  # Copies of MovieLens 1M differ by a few rows.
    assert source.scale == scale
    assert genres == (None if source.genres is None else source.genres.shape[1])
    assert trust == (source.trust and len(source.trust.trusters))


@pytest.mark.parametrize(("directory", "female_count"), [("ml-100k", 273), ("ml-1m", 1709)])
@pytest.mark.slow
def test_real_attributes(directory, female_count, real_data, read_data):
    attributes = read_data(real_data / directory).attributes
    assert list(attributes) == ["age", "gender", "occupation"]
    assert (attributes["gender"] == "F").sum() == female_count
    assert attributes["age"].between(7, 73).all()
    assert "programmer" in set(attributes["occupation"])


@pytest.mark.parametrize("name", ["ml-100k", "ml-latest-small", "filmtrust"])
@pytest.mark.slow
def test_real_archive_equals_its_directory(name, real_data, read_data, tmp_path):
    archive = shutil.make_archive(tmp_path / name, "zip", real_data, name)
    assert read_data(archive).digest == read_data(real_data / name).digest


@pytest.mark.slow
def test_whole_set_and_training_fold_give_the_same_split(real_data, read_data):
    directory = real_data / "ml-100k"
    fold = read_data(directory / "u1.base", test=directory / "u1.test")
    assert fold.held_out.sum() == 20_000
    assert read_data(directory / "u.data", test=directory / "u1.test").digest == fold.digest


def test_directory_archive_and_single_files_agree(read_data, write_file, tmp_path):
    ratings, genres, attributes = (write_file(content, name) for name, content in MINIATURE.items())
    source = read_data(ratings.parent)
    assert source.scale == (1, 5)
    assert source.genres.tolist() == [[True, True]]
    assert source.attributes.loc["2"].tolist() == [41, "M", "none"]
    assert read_data(tmp_path).digest == source.digest
    assert read_data(ratings, genres=genres, attributes=attributes).digest == source.digest
    assert read_data(write_file(ARCHIVE, "any.zip")).digest == source.digest


def test_known_file_name_with_other_content(read_data, write_file, to_dict):
    directory = write_file("item;user;rating\nZoë;1;9,5\nb;1;2\n", "own/ratings.csv").parent
    assert to_dict(read_data(directory)) == {("1", "Zoë"): 9.5, ("1", "b"): 2}
    genres = write_file("Zoë,War\n", "movies.dat")
    assert read_data(directory, genres=genres).genres.tolist() == [[True], [False]]
    with pytest.raises(InputError, match=r"off the scale of 1 to 5.*data\.scale"):
        read_data(write_file("1,1,9\n", "u.data"))


def test_directory_must_hold_exactly_one_set(read_data, write_file, tmp_path):
    with pytest.raises(InputError, match="holds no known data set"):
        read_data(tmp_path)
    write_file("1,1,1\n", "a/u.data")
    write_file("1,1,1\n", "b/ratings.csv")
    with pytest.raises(InputError, match=r"Both .* hold ratings"):
        read_data(tmp_path)


@pytest.fixture
def server(monkeypatch):
    state = SimpleNamespace(bodies={}, status=200, length=None, requests=0)

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            state.requests += 1
            body = state.bodies[self.path]
            self.send_response(state.status)
            self.send_header("Content-Length", str(state.length or len(body)))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_):
            pass

    def serve_set(name, *responses):
        """Serve a known set on loopback, from pairs of a body and its `Archive` fields."""
        archives = []
        for number, (body, *fields) in enumerate(responses):
            state.bodies[f"/{number}.zip"] = body
            archives.append(Archive(f"http://127.0.0.1:{http.server_port}/{number}.zip", *fields))
        monkeypatch.setitem(KNOWN_SETS, name, replace(KNOWN_SETS[name], archives=tuple(archives)))

    state.serve_set = serve_set
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with HTTPServer(("127.0.0.1", 0), Handler) as http:
        threading.Thread(target=http.serve_forever, args=(0.01,), daemon=True).start()
        yield state
        http.shutdown()


def test_download_is_cached_until_the_cache_is_corrupt(server, read_data, write_file, tmp_path):
    server.serve_set("ml-100k", (ARCHIVE, "u.data", CHECKSUM))
    expected = read_data(write_file(ARCHIVE)).digest
    assert read_data("ml-100k").digest == read_data("ml-100k").digest == expected
    assert server.requests == 1
    (tmp_path / "cache" / "0.zip").write_bytes(ARCHIVE[:100])
    assert read_data("ml-100k").digest == expected
    assert server.requests == 2


def test_a_set_may_come_in_two_archives(server, read_data):
    files = {"ratings_data.txt": b"1 1 4\n2 1 2\n", "trust_data.txt": b" 2 1 1\n"}
    responses = [
        (build_zip({name: body}), name, None, sha256(body).hexdigest())
        for name, body in files.items()
    ]
    server.serve_set("epinions", *responses)
    assert [list(array) for array in read_data("epinions").trust] == [[1], [0], []]


@pytest.mark.parametrize(
    ("body", "checksums", "response", "cause"),
    [
        (ARCHIVE[:200], [CHECKSUM], {"length": len(ARCHIVE)}, "IncompleteRead"),
        (ARCHIVE[:200], [], {}, "truncated"),
        (ARCHIVE.replace(b"900000001", b"900000002"), [], {}, "damaged"),
        (ARCHIVE, ["0" * 64], {}, "checksum"),
        (ARCHIVE, [None, "0" * 64], {}, "checksum"),
        (b"<html>Please sign in</html>", [], {}, "not a zip archive"),
        (b"<html>Gone</html>", [CHECKSUM], {"status": 404}, "404"),
    ],
    ids=["dropped", "short", "altered", "checksum", "inner checksum", "page", "error page"],
)
def test_a_bad_download_leaves_the_cache_clean(
    body, checksums, response, cause, server, read_data, tmp_path
):
    server.serve_set("ml-100k", (body, "u.data", *checksums))
    vars(server).update(response)
    with pytest.raises(InputError, match=f"{cause}.*0.zip manually.*--data"):
        read_data("ml-100k")
    assert not list((tmp_path / "cache").iterdir())


def test_archive_is_never_extracted(server, read_data, tmp_path):
    escapes = {"../escaped.txt": b"x", str(tmp_path / "absolute.txt"): b"x"}
    server.serve_set("ml-100k", (build_zip(MINIATURE | escapes), "u.data"))
    assert len(read_data("ml-100k").ratings) == 2
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["0.zip", "cache"]


def test_unreadable_cache_is_a_permission_error_and_is_kept(
    server, read_data, tmp_path, monkeypatch
):
    server.serve_set("ml-100k", (ARCHIVE, "u.data", CHECKSUM))
    read_data("ml-100k")
    (reference := tmp_path / "reference").touch()
    cached = tmp_path / "cache/0.zip"
    assert cached.stat().st_mode == reference.stat().st_mode

    def raise_permission_error(path, *_):
        raise PermissionError(13, "Permission denied", str(path))

    with monkeypatch.context() as patch, pytest.raises(InputError, match="permission is denied"):
        patch.setattr(type(cached), "open", raise_permission_error)
        read_data("ml-100k")
    assert (cached.read_bytes(), server.requests) == (ARCHIVE, 1)
