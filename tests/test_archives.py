import io
import stat
import tarfile
import zipfile

import pytest
from conftest import contents, zipped

from cbmflow.data.download import Unreachable
from cbmflow.data.readers.archive import opened
from cbmflow.data.readers.registry import list_data
from cbmflow.data.unpacked import UnpackedArchive
from cbmflow.data.unpacking import unpack
from cbmflow.errors import UserError
from cbmflow.params import DataParams

FILES = {f"{label}/{n}.jpg": f"{label} {n}".encode() * 300 for label in ("café", "thé vert") for n in range(3)}


def tarred(members, mode="w"):
    """A member is a file's content, or a type and a link's target."""
    out = io.BytesIO()
    with tarfile.open(fileobj=out, mode=mode) as archive:
        for name, data in members.items():
            info = tarfile.TarInfo(name)
            if isinstance(data, tuple):
                (info.type, info.linkname), data = data, b""
            info.size = len(data)
            archive.addfile(info, io.BytesIO(data))
    return out.getvalue()


def zip_link(name):
    info = zipfile.ZipInfo(name)
    info.external_attr = stat.S_IFLNK << 16
    return info


def under(prefix):
    return {prefix + name: data for name, data in FILES.items()}


def from_a_mac():
    """Decomposed UTF-8 names, without the flag that says so."""
    data = zipped(
        {name.replace("é", "e??"): data for name, data in under("wrap/").items()} | {"__MACOSX/wrap/._a": b""}
    )
    return data.replace(b"e??", "e\u0301".encode())


@pytest.fixture
def listed(tmp_path):
    def listed(origin):
        if isinstance(origin, bytes):
            (tmp_path / "photos.zip").write_bytes(origin)
            origin = tmp_path / "photos.zip"
        with opened(origin, DataParams(), UnpackedArchive(tmp_path / "home")) as (root, within):
            return {found.path: found.file.read_bytes() for found in list_data(root, within=within).files}

    return listed


@pytest.mark.parametrize(
    "archive",
    [
        zipped(FILES),
        zipped(under("one/two/") | {"README.txt": b"", "one/cover.jpg": b""}, compression=zipfile.ZIP_DEFLATED),
        zipped({name.replace("/", "\\"): data for name, data in under("wrap/").items()}),
        zipped(FILES | {"list.csv": b"not UTF-8: \xe9"}),
        zipped(under("wrap/") | {"credits.csv": b"file,author"}),
        tarred(FILES | {".venv/bin/python": (tarfile.SYMTYPE, "/usr/bin/python")}),
        from_a_mac(),
        tarred(under("./")),
        *(tarred(under("wrap/") | {"wrap/café/pipe": (tarfile.FIFOTYPE, "")}, f"w:{k}") for k in ("gz", "bz2", "xz")),
    ],
    ids=range(11),
)
def test_an_archive_holds_what_the_folder_did(listed, archive):
    assert listed(archive) == FILES


def test_links_within_it_become_files(listed):
    links = {
        "café/hard.jpg": (tarfile.LNKTYPE, "café/0.jpg"),
        "thé vert/soft.jpg": (tarfile.SYMTYPE, "../café/hard.jpg"),
    }
    assert listed(tarred(FILES | links)) == FILES | dict.fromkeys(links, FILES["café/0.jpg"])
    assert listed(zipped(FILES | {zip_link("café/9.jpg"): "0.jpg"}))["café/9.jpg"] == FILES["café/0.jpg"]


def test_its_table_reaches_no_file_outside_it(listed, tmp_path):
    (tmp_path / "private.jpg").touch()
    flat = {f"images/{n}.jpg": b"" for n in range(12)}
    rows = [f"{name},{'ab'[n % 2]}" for n, name in enumerate([*flat, tmp_path / "private.jpg", "../../../private.jpg"])]
    table = {"labels.csv": "\n".join(["path,label", *rows])}
    assert listed(zipped({f"wrap/{name}": data for name, data in (flat | table).items()})) == flat


@pytest.mark.parametrize(("header", "used"), [("path,label,group", True), ("path,label,probability", False)])
def test_a_table_beside_class_folders_is_used_if_it_says_more(listed, header, used):
    rows = [f"{name},{name.partition('/')[0]},{n}" for n, name in enumerate(FILES)]
    archive = zipped(FILES | {"café/unlisted.jpg": b"", "list.csv": "\n".join([header, *rows])})
    assert (listed(archive) == FILES) == used


def test_nothing_is_written_outside_the_folder(tmp_path):
    (tmp_path / "mine").write_bytes(b"mine")
    archives = [
        make({name: b"x"}) for make in (zipped, tarred) for name in ("../mine", "a\\..\\..\\mine", f"{tmp_path}/mine")
    ]
    archives += [
        tarred({"link": (tarfile.SYMTYPE, ".."), "link/mine": b"x"}),
        tarred({"link": (tarfile.SYMTYPE, f"{tmp_path}/mine"), "./link": b"x"}),
        tarred({"link": (tarfile.LNKTYPE, "../mine")}),
        zipped({zip_link("link"): "..", "link/mine": b"x"}),
    ]
    for number, archive in enumerate(archives):
        (tmp_path / "archive").write_bytes(archive)
        (folder := tmp_path / str(number)).mkdir()
        with pytest.raises(UserError, match=r"lies outside it|leads to no file inside it"):
            unpack(tmp_path / "archive", folder, "archive")
        assert (tmp_path / "mine").read_bytes() == b"mine" and b"mine" not in contents(folder).values()
    assert not any(path.is_symlink() for path in tmp_path.rglob("*"))


def test_a_damaged_archive_is_never_taken_for_a_smaller_one(listed):
    plain, gzipped = tarred(FILES), tarred(FILES, "w:gz")
    cut = [plain[:end] for end in range(256, len(plain.rstrip(b"\0")), 256)]
    flipped = [gzipped[:-8] + bytes(8), zipped(FILES).replace("café 1".encode(), "café 2".encode())]
    for archive in [*cut, *flipped, gzipped[:-20], zipped(FILES)[:-30], tarred(FILES, "w:bz2")[:-20], b"", b"<html>"]:
        with pytest.raises(UserError, match=r"photos\.zip is damaged"):
            listed(archive)


def test_a_mistake_inside_names_the_archive(listed, tmp_path):
    with pytest.raises(UserError, match=rf"one class, 'a', in {tmp_path}/photos\.zip;"):
        listed(zipped({"a/1.jpg": b""}))


def test_an_address_is_fetched_again_only_for_a_newer_file(listed, file_server, tmp_path, monkeypatch):
    url, more = f"{file_server.url}/photos.tgz?dl=1", FILES | {"café/new.jpg": b"new"}
    file_server.content, file_server.headers = tarred(FILES), {"ETag": "1"}
    assert listed(url) == FILES
    file_server.content = tarred(more)  # as long, and the server claims that nothing has changed
    assert listed(url) == FILES and len(file_server.requests) == 2
    file_server.headers = {}
    assert listed(url) == more
    (tmp_path / "home" / "files" / "café" / "0.jpg").unlink()
    assert listed(url) == more
    file_server.content, whole = b"<html>", file_server.content
    with pytest.raises(UserError, match="not to a page"):
        listed(url)
    file_server.content, file_server.headers = whole, {"Content-Length": 10**6}  # the connection breaks
    assert listed(url) == more
    with pytest.raises(Unreachable):
        listed(f"{file_server.url}/other.zip")
    for file_server.status, message in ((403, "Give the whole address"), (404, "HTTP 404")):
        with pytest.raises(UserError, match=message):
            listed(url)
    (tmp_path / ".netrc").write_text("machine 127.0.0.1 login a password b")
    monkeypatch.setenv("HOME", str(tmp_path))
    file_server.status, file_server.headers = 200, {}
    assert listed(url) == more and file_server.requests[-1] == ("/photos.tgz?dl=1", "Basic YTpi")
