"""An address is fetched whole or not at all, and its private part stays in one file."""

import logging
import re
import shutil
import stat
from http.server import BaseHTTPRequestHandler

import needs
import pytest
from conftest import CHECKOUT, Cli, background, contents, on_loopback, ready, saved, shell, until, zipped
from PIL import Image

from cbmflow.data.addresses import public_name
from cbmflow.data.download import Unreachable
from cbmflow.errors import UserError
from cbmflow.runtime.inputs import check, current_inputs, source_for
from cbmflow.stores.addresses import Addresses
from cbmflow.stores.workspace import Workspace

SECRET = "s3cr3t"
PRIVATE = ".cbmflow/addresses.json"


def archive_of(*labels):
    return zipped(
        {f"{label}/{n}.jpg": saved(Image.new("RGB", (8, 8), (40 * n, 0, 0))) for label in labels for n in range(3)}
    )


@pytest.fixture
def host():
    """Sends the one of its `archives` that the query names, and other data for the bare address."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            server.requests.append((self.path, self.headers["Authorization"]))
            path, _, query = self.path.partition("?")
            if server.down:
                return
            if path == "/moved":
                self.send_response(302)
                self.send_header("Location", f"/a.zip?{SECRET}=pets")
            else:
                self.send_response(200 if query in server.archives else 403)
                self.send_header("ETag", "the same for all")
            self.end_headers()
            self.wfile.write(server.archives.get(query, b""))

    with on_loopback(Handler) as server:
        server.requests, server.down = [], False
        server.archives = {
            "": archive_of("other", "data"),
            f"{SECRET}=pets": archive_of("cat", "dog"),
            f"{SECRET}=farm": archive_of("cow", "pig"),
        }
        server.pets, server.farm = (f"{server.url}/a.zip?{SECRET}={name}" for name in ("pets", "farm"))
        yield server


@pytest.fixture
def new(tmp_path):
    return Cli(tmp_path / "workspace", {})


def next_classes(cli):
    """Those that a run without arguments would train on."""
    workspace = Workspace.at(cli.root)
    return check(workspace, workspace.params_file().params()).classes


def setting(cli, key="data.path"):
    return Workspace.at(cli.root).params_file().params().flat()[key]


def holders(cli):
    """Where the secret is."""
    stored = contents(cli.root) | {"git": shell("git", "log", "--all", "--patch", cwd=cli.root).encode()}
    return {name for name, data in stored.items() if SECRET.encode() in data}


def write_by_hand(cli, name, url):
    path = cli.root / "params.yaml"
    path.write_text(re.sub(rf"(?m)^  {name}:.*", f"  {name}: {url}  # mine", path.read_text()))


@pytest.mark.parametrize(
    ("url", "name"),
    [
        ("https://example.org/a.zip#top", "https://example.org/a.zip"),
        ("https://example.org/@me/a.zip?", "https://example.org/@me/a.zip?"),
        ("https://example.org/a.zip?dl=1#top", "https://example.org/a.zip?<private>"),
        ("https://me:p@ss@example.org:8/a.zip", "https://example.org:8/a.zip?<private>"),
        ("https://example.org?to=me@example.org/a b?c", "https://example.org?<private>"),
        ("https://example.org/a.zip?<private-0f>", "https://example.org/a.zip?<private-0f>"),
        ("https://example.org/a.zip?<private-0f>&key=1", "https://example.org/a.zip?<private>"),
    ],
)
def test_what_is_shown_of_an_address(url, name):
    assert public_name(url) == name


@pytest.mark.parametrize("query", [f"sha={'ab' * 20}", "passwd=hunter2", "dl=1", "a=%2F%2b+&a=&b&X-Amz-Signature=f0"])
def test_any_query_is_sent_whole_each_time_and_kept_in_one_file(new, host, query):
    host.archives[query := f"{query}&{SECRET}"] = archive_of("cat", "dog")
    url = f"{host.url.replace('//', f'//me:{SECRET}@')}/a.zip?{query}"
    result = new.invoke("init", f"--set=data.path={url}")
    assert result.exit_code == 0 and SECRET not in result.output
    assert next_classes(new) == ["cat", "dog"]
    assert host.requests == [(f"/a.zip?{query}", "Basic bWU6czNjcjN0")] * 2
    assert re.fullmatch(rf"{host.url}/a\.zip\?<private-[0-9a-f]{{16}}>", setting(new))
    assert holders(new) == {PRIVATE} and new.read(PRIVATE) == {"format": 1, "addresses": {setting(new): url}}
    assert stat.S_IMODE((new.root / PRIVATE).stat().st_mode) == 0o600
    assert shell("git", "status", "--short", cwd=new.root) == ""


def test_a_name_cannot_be_worked_out_from_its_address(new, host, tmp_path):
    other = Cli(tmp_path / "other", {})
    for cli in (new, other):
        cli("init", host.pets)
    assert setting(new) != setting(other)


def test_addresses_that_differ_in_their_query_are_not_mixed_up(new, host):
    new("init", host.pets)
    name = setting(new)
    new("init", host.farm)
    assert next_classes(new) == ["cow", "pig"]
    shell("git", "checkout", "HEAD~", "--", "params.yaml", cwd=new.root)
    host.down = True
    with pytest.raises(Unreachable):  # the copy at hand is the other one's
        next_classes(new)
    host.down = False
    assert next_classes(new) == ["cat", "dog"]
    host.down = True
    assert next_classes(new) == ["cat", "dog"]
    new("init", host.pets)
    assert setting(new) == name


def test_a_failed_command_keeps_the_saved_address(new, host, webhook):
    new("init", host.pets)
    before = [(new.root / name).read_bytes() for name in ("params.yaml", PRIVATE)]
    host.archives[f"{SECRET}=one"] = archive_of("cat")
    for arguments, words in [
        (("run", f"{host.url}/a.zip?{SECRET}=expired"), "HTTP 403"),
        (("run", f"{host.url}/a.zip?{SECRET}=one"), "one class"),
        (("init", host.farm, "--set=concepts.file=nowhere.txt"), "Cannot read"),
        (("schedule", "--audit-data", host.farm), "--cron"),
        (("init", f"--set=schedule.audit_data=s3://me:{SECRET}@bucket/a.zip"), "https://"),
        (("init", f"--set=backbone.checkpoint={host.farm}"), "takes a file"),
        (("run", "--set", f"{host.url}/a.zip?{SECRET}"), "key=value"),
        (("run", f"--set=head.nec=http://me:{SECRET}@127.0.0.1/a.zip?{SECRET}"), "valid number"),
    ]:
        message = new.refusal(*arguments)
        assert words in message and SECRET not in message
    assert len(webhook.messages) == 4 and SECRET not in str(webhook.messages)
    assert [(new.root / name).read_bytes() for name in ("params.yaml", PRIVATE)] == before
    assert next_classes(new) == ["cat", "dog"] and holders(new) == {PRIVATE}


def test_a_clone_never_fetches_the_bare_address(new, host, tmp_path):
    new("init", host.pets, f"--set=schedule.audit_data={host.farm}")
    shell("git", "clone", new.root, "clone", cwd=tmp_path)
    clone, requests = Cli(tmp_path / "clone", {}), len(host.requests)
    assert "cbmflow run 'URL'" in clone.refusal("run")
    assert "lacks the private part" in clone.refusal("audit", setting(new))
    assert "lacks the private part" in new.refusal("run", f"{setting(new)}&more=1")
    assert "cbmflow schedule --audit-data 'URL'" in clone.refusal("schedule", "--cron", "0 3 * * 1")
    assert len(host.requests) == requests
    clone("init", host.pets)
    assert next_classes(clone) == ["cat", "dog"]


@pytest.mark.parametrize("moment", ["before the lock", "before a restart", "before the commit"])
def test_an_address_written_by_hand_goes_no_further(new, host, moment):
    new("init", host.pets)
    write_by_hand(new, "path", host.farm)
    write_by_hand(new, "audit_data", host.pets)
    workspace = Workspace.at(new.root)
    if moment == "before the lock":
        with workspace.locked():
            assert holders(new) == {PRIVATE}
    elif moment == "before a restart":
        assert SECRET not in current_inputs(workspace, "live").params.model_dump_json()
    else:
        workspace.commit("Record")
    assert holders(new) == {PRIVATE} and next_classes(new) == ["cow", "pig"]
    assert workspace.origin_of(setting(new, "schedule.audit_data")) == host.pets
    assert (new.root / "params.yaml").read_text().count("# mine") == 2


def test_neither_an_address_nor_its_redirect_is_logged(new, host, caplog):
    with caplog.at_level(logging.DEBUG, "httpx"), caplog.at_level(logging.DEBUG, "httpcore"):
        new("init", f"{host.url}/moved?{SECRET}")
        logging.getLogger("httpx").info("other requests")
    assert "other requests" in caplog.text and SECRET not in caplog.text
    assert next_classes(new) == ["cat", "dog"] and holders(new) == {PRIVATE}


@pytest.mark.parametrize(("text", "words"), [('{"format": 2}', "Upgrade cbmflow"), ("[", "is damaged")])
def test_a_private_file_that_cannot_be_read_is_left_alone(tmp_path, text, words):
    (path := tmp_path / "addresses.json").write_text(text)
    with pytest.raises(UserError, match=words):
        Addresses(path).keep({"data": {"path": "https://example.org/a.zip?dl=1"}})
    assert path.read_text() == text


def test_make_gives_each_address_a_workspace_whose_name_tells_nothing(tmp_path):
    make = needs.program("make"), "--no-print-directory"
    (tmp_path / "cbmflow").write_text('#!/bin/sh\nprintf "%s\\n" "$@"')
    (tmp_path / "cbmflow").chmod(0o755)
    recipe = shell(*make, "--dry-run", "run", "INSTALLED=", "BIN=.", cwd=CHECKOUT)

    def workspace_for(url):
        _, _, workspace, _, data = shell("sh", "-c", recipe, cwd=tmp_path, env={"DATA": url}).splitlines()
        assert data == url and SECRET not in workspace
        return workspace

    urls = [f"https://example.org/a.zip?{SECRET}=1&x=/b", "https://example.org/a.zip?2", f"https://me:{SECRET}@host"]
    names = [workspace_for(url) for url in urls]
    assert len(set(names)) == 3 and workspace_for(urls[0]) == names[0]
    shutil.rmtree(tmp_path / "workspaces")
    assert workspace_for(urls[0]) != names[0]
    url, show = "https://example.org/a?$format=zip", 'show: ; @printf %s "$$DATA"'
    assert shell(*make, "--eval", show, "show", f"DATA={url}", cwd=CHECKOUT) == url


def test_what_an_earlier_release_recorded_goes_no_further(trained, host, tmp_path, monkeypatch):
    host.archives[f"{SECRET}=pets"] = zipped(contents(trained.photos))
    with monkeypatch.context() as patch:  # a version with the query in all its records
        patch.setattr(Addresses, "keep", lambda *_: None)
        patch.setattr(Addresses, "hide", lambda *_: False)
        trained("run", host.pets, "--set=head.nec=2")
    before = holders(trained)
    assert {"params.yaml", "dvc.lock"} < before

    edited = trained("edit", "--model", "2", "--ban", "a blue circle", "--reason", "why")
    audited = trained("audit", "--model", "2")
    assert (edited["version"], audited["version"]) == (3, 2) and SECRET not in str([edited, audited])
    assert not {"params.yaml", "dvc.lock"} & holders(trained)
    assert not [name for name in holders(trained) - before if re.search(r"\.(lock|yaml)$|^versions/|/audit-", name)]

    again = Cli(tmp_path / "again", trained.env)
    assert trained("rebuild", "2", again.root)["identical"] and holders(again) == {PRIVATE}

    shell("git", "clone", trained.root, "clone", cwd=tmp_path)
    clone = Workspace.at(tmp_path / "clone")
    assert source_for(clone, clone.params_file().params()) == "clone"
    assert "dvc pull" in Cli(clone.root, trained.env).refusal("run") and len(host.requests) == 1


@pytest.mark.long(seconds=120)
def test_a_schedule_fetches_both_addresses_whole(trained, host, prefect_home):
    photos = contents(trained.photos)
    host.archives[f"{SECRET}=pets"] = zipped(photos)
    host.archives[f"{SECRET}=farm"] = zipped(dict(sorted(photos.items())[1:4]))
    write_by_hand(trained, "path", host.pets)
    options = "--cron", "* * * * * */10", "--audit-data", host.farm
    # A default storage that a run cannot even load.
    env = trained.env | {"PREFECT_DEFAULT_RESULT_STORAGE_BLOCK": "local-file-system/nowhere"}
    with background("cbmflow", "schedule", "-w", trained.root, "--json", *options, env=env) as scheduler:
        ready(scheduler)
        until(lambda: list(trained.root.glob("reports/audit-*/audit.html")))
        until(lambda: "<private-" in shell("git", "show", "HEAD:dvc.lock", cwd=trained.root))
    assert {path for path, _ in host.requests} == {f"/a.zip?{SECRET}=pets", f"/a.zip?{SECRET}=farm"}
    assert holders(trained) == {PRIVATE}
    assert not [name for name, data in contents(prefect_home).items() if f"{SECRET}=farm".encode() in data]
