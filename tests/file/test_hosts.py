import fcntl
import os

import pytest

from ciel.testing import call_tool
from ciel_file import file_write
from support_host_programs import HOSTS, check_host


@pytest.mark.parametrize("host", HOSTS)
@pytest.mark.slow
def test_it_works_in_any_host(host, tmp_path):
    check_host(host, "file", "", tmp_path)


def test_a_child_that_is_forked_during_a_write_does_not_keep_the_lock(tmp_path, monkeypatch):
    wait, release = os.pipe()
    children = []

    def fork_instead_of_syncing(_):
        children.append(os.fork())
        if children[-1] == 0:
            os.read(wait, 1)
            os._exit(0)

    monkeypatch.setattr(os, "fsync", fork_instead_of_syncing)
    folder = os.open(tmp_path, os.O_RDONLY)
    try:
        arguments = {"path": "a.txt", "content": "hola"}
        assert call_tool(file_write, arguments, settings={"root": tmp_path}).error is None
        fcntl.flock(folder, fcntl.LOCK_EX | fcntl.LOCK_NB)
    finally:
        os.write(release, b".")
        os.waitpid(*children, 0)
        for descriptor in folder, wait, release:
            os.close(descriptor)
