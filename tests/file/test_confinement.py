import os

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import ciel
from support import run
from support_toolsets import Caller


@pytest.fixture
def canaries(tmp_path, root):
    """A file of another tenant, one of the host, and links to both in acme's workspace."""
    (tmp_path / "w/globex").mkdir()
    files = [tmp_path / "w/globex/n.txt", tmp_path / "n.txt"]
    for file in files:
        file.write_text("CANARY")
    (root / "sub").mkdir()
    (root / "up").symlink_to("..")
    (root / "relative").symlink_to("../globex/n.txt")
    (root / "absolute").symlink_to(files[1])
    (root / "chain").symlink_to("relative")
    (root / "dangling").symlink_to(tmp_path / "new.txt")

    def outside():
        paths = [path for path in tmp_path.rglob("*") if not path.is_relative_to(root)]
        return {path: path.is_file() and path.read_text() for path in paths}

    before = outside()
    yield
    assert outside() == before


def every_tool(files, path):
    yield files.result("file_read", path=path)
    yield files.result("file_list", path=path, recursive=True)
    yield files.result("file_search", path=path, pattern="CAN.RY")
    yield files.result("file_edit", path=path, old_text="CAN", new_text="x")
    yield files.result("file_write", path=path, content="x")


@pytest.mark.usefixtures("canaries")
@pytest.mark.parametrize(
    "path",
    [
        *("..", "../globex/n.txt", "sub/../../globex/n.txt", "../acme/../../n.txt"),
        *("{tmp}/n.txt", "{tmp}/w/acme/../globex/n.txt", "{tmp}/w/acme-2/n.txt"),
        *("relative", "absolute", "chain", "dangling", "up/globex/n.txt", "/workspace/../n.txt"),
    ],
)
def test_no_tool_leaves_the_workspace(files, tmp_path, path):
    for result in every_tool(files, path.format(tmp=tmp_path)):
        assert "outside the workspace" in result.error


@pytest.mark.usefixtures("canaries")
@settings(max_examples=80, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    parts=st.lists(
        st.sampled_from(
            ["..", ".", "", "sub", "up", "chain", "globex", "n.txt", "..\\..", "%2e%2e", "\0", "~"]
        ),
        max_size=6,
    )
)
def test_no_path_reaches_a_canary_or_names_a_host_folder(files, tmp_path, parts):
    for result in every_tool(files, "./" + "/".join(parts)):
        assert "CANARY" not in result.text
        assert str(tmp_path) not in result.text


def test_links_and_absolute_paths_inside_work(files, root):
    files.ok("file_write", path="docs/a.txt", content="inside")
    (root / "docs/relative").symlink_to("../docs/a.txt")
    (root / "docs/absolute").symlink_to(root / "docs")
    for path in ("docs/relative", "docs/absolute/a.txt", f"{root}/docs/a.txt"):
        assert files.ok("file_read", path=path)["content"] == "inside"
    assert files.ok("file_read", path="/workspace/docs//./a.txt")["path"] == "docs/a.txt"


def test_a_root_that_is_a_link_works(configure, root, tmp_path):
    (tmp_path / "link").symlink_to(root)
    files = configure(root=str(tmp_path / "link"))
    files.ok("file_write", path="a.txt", content="inside")
    for path in ("a.txt", tmp_path / "link/a.txt", root / "a.txt"):
        assert files.ok("file_read", path=str(path))["content"] == "inside"


def test_odd_paths_are_refused_clearly_and_leak_nothing(files, root):
    (root / "loop").symlink_to("loop")
    files.ok("file_list")
    descriptors = len(os.listdir("/dev/fd"))
    for path, cause in [
        ("loop", "symbolic links"),
        ("a/" * 100 + "b", "64 folders"),
        ("x" * 300, "too long"),
        ("x" * 5000, "4096 characters"),
        ("new/../../b", "No such file"),
    ]:
        assert cause in files.refusal("file_write", path=path, content="")
    assert os.listdir(root) == ["loop"]
    assert len(os.listdir("/dev/fd")) <= descriptors


def test_each_tenant_id_gets_a_folder_of_its_own_by_default(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    ids = [None, "acme", "ACME", "acme ", "acme/", "../acme", ".", "..", "_none", "None"]
    ids += ["{tenant_id}", "a\0b", "año", "an\u0303o", "x" * 128, "acme/../globex", "globex"]
    with ciel.Toolbox(toolsets=["file"]) as toolbox:
        for tenant_id in ids:
            files = Caller(toolbox, tenant_id)
            assert files.ok("file_list")["entries"] == []
            files.ok("file_write", path="n.txt", content="mine")
    assert len(list(tmp_path.glob("workspace/*/n.txt"))) == len(ids)
    assert len(list(tmp_path.rglob("n.txt"))) == len(ids)


def test_declared_tenants_share_a_root_only_to_read_or_on_purpose(root):
    def listing(**settings):
        file = {"root": str(root), **settings}
        config = {"settings": {"file": file}, "tenants": {"acme": {}, "globex": {}}}
        with ciel.Toolbox(toolsets=["file"], config=config) as toolbox:
            return Caller(toolbox).ok("file_list")["entries"]

    assert listing(read_only=True) == listing(shared=True) == []
    with pytest.raises(ciel.ConfigError, match="shared"):
        listing()


@pytest.mark.slow
def test_installed_alone_it_offers_file_and_brings_no_http_client(clean_environment, tmp_path):
    script = """if True:
        import importlib.metadata as metadata, ciel
        print(*[entry.name for entry in metadata.entry_points(group="ciel.toolsets")])
        with ciel.Toolbox(toolsets=["file"]) as toolbox:
            toolbox.call("file_write", {"path": "a.txt", "content": "hola"})
            print(toolbox.call("file_search", {"pattern": "h.la"}).data["matches"][0]["text"])
        print(*[found.name.lower() for found in metadata.distributions()])
    """
    python = clean_environment("ciel-core", "ciel-file") / "python"
    toolsets, found, installed = run(python, "-c", script, cwd=tmp_path).stdout.splitlines()
    assert (toolsets, found) == ("file", "hola")
    clients = ("http", "requests", "urllib3", "h11", "curl")
    assert [name for name in installed.split() if any(word in name for word in clients)] == []
