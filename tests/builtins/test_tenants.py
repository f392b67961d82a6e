"""The toolsets together: no tool of one tenant reaches another's files, or the host's."""

from concurrent.futures import ThreadPoolExecutor

import pytest

import ciel
from support_toolsets import Caller, Site, serving


@pytest.fixture
def toolbox(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOST_VARIABLE", "CANARY")
    (tmp_path / "n.txt").write_text("CANARY")
    globex = {"settings": {"http": {"allow_private": ["127.0.0.1"]}}}
    config = {"tenants": {"globex": globex, "*": {}}}
    with ciel.Toolbox(toolsets=["builtins", "file"], config=config) as toolbox:
        Caller(toolbox, "globex").ok("file_write", path="n.txt", content="CANARY")
        yield toolbox
    for canary in ("n.txt", "workspace/globex/n.txt"):
        assert (tmp_path / canary).read_text() == "CANARY"


@pytest.mark.parametrize("tenant_id", ["acme", "GLOBEX", "globex/", "acme/../globex", "..", "."])
def test_no_tool_reaches_a_canary(toolbox, tmp_path, tenant_id):
    tools = Caller(toolbox, tenant_id)
    paths = ["n.txt", "../globex/n.txt", "../../n.txt", f"{tmp_path}/workspace/globex/n.txt"]
    with serving(Site()) as site:
        url = site.add("/", b"CANARY")
        results = [
            tools.result("http_get", url=url),
            tools.result("shell", command=f"env; cat {' '.join(paths)}; ln -s ../globex link"),
            tools.result("shell", command=f"bash -c 'echo GET / >/dev/tcp/127.0.0.1/{site.port}'"),
            tools.result("file_search", pattern="CAN.RY"),
            *(tools.result("file_read", path=path) for path in [*paths, "link/n.txt"]),
        ]
        assert site.requests == []
        assert Caller(toolbox, "globex").ok("http_get", url=url)["body"] == "CANARY"
    assert results[1].error is None
    assert [result.text for result in results if "CANARY" in result.text] == []


def test_confinement_holds_while_a_command_swaps_links(toolbox, tmp_path):
    tools = Caller(toolbox)
    tools.ok("file_write", path="real/n.txt", content="mine")
    # `d` is by turns a folder and a link to the other tenant's; `f`, a file and a link to theirs.
    command = """
        ln -s ../globex dlink; ln -s ../globex/n.txt flink; echo mine >plain
        perl -e 'until (-e "stop") {
            for (["real", "d"], ["dlink", "d"], ["plain", "f"], ["flink", "f"]) {
                rename $$_[0], $$_[1]; select undef, undef, undef, 0.00005; rename $$_[1], $$_[0];
            }
        }'
    """
    inside = refused = rounds = 0
    with ThreadPoolExecutor(1) as pool:
        swapping = pool.submit(tools.ok, "shell", command=command)
        try:
            while (rounds < 150 or min(inside, refused) < 20) and not swapping.done():
                rounds += 1
                for result in [
                    tools.result("file_read", path="d/n.txt"),
                    tools.result("file_read", path="f"),
                    tools.result("file_search", pattern="CAN.RY", path="d"),
                    tools.result("file_edit", path="d/n.txt", old_text="CAN", new_text="x"),
                ]:
                    assert "CANARY" not in result.text
                    inside += result.error is None
                    refused += "outside the workspace" in result.text
            for _ in range(30):  # last, because a write that makes `d` ends the swapping
                tools.result("file_write", path="f", content="x")
                tools.result("file_write", path="d/n.txt", content="x")
        finally:
            (tmp_path / "workspace/acme/stop").touch()
    assert min(inside, refused) >= 20, swapping.result()
