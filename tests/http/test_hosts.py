import sys

import pytest

from support import run
from support_host_programs import HOSTS, check_host

PAGE = b"<html><body><h1>Hola</h1></body></html>"


@pytest.mark.parametrize("host", HOSTS)
@pytest.mark.slow
def test_it_works_in_any_host(host, site, tmp_path):
    url = site.add("/", PAGE, "text/html").replace("127.0.0.1", "localhost")
    check_host(host, "http", url, tmp_path)


def test_a_fork_while_every_converter_is_starting(site, tmp_path):
    """The child gets converters of its own, and the parent's are not left waiting for input."""
    program = """if True:
        import asyncio, os, sys
        import ciel

        settings = {"http": {"allow_private": True, "timeout": 20}}
        toolbox = ciel.Toolbox(toolsets=["http"], config={"settings": settings})
        start, started, all_started = asyncio.create_subprocess_exec, [], asyncio.Event()
        wait, release = os.pipe()

        async def start_and_fork(*words, **options):
            started.append(process := await start(*words, **options))
            if len(started) == 8:
                asyncio.create_subprocess_exec = start
                if os.fork() == 0:
                    os.close(release)
                    os.read(wait, 1)
                    print(toolbox.call("http_get", {"url": sys.argv[1]}).error, flush=True)
                    os._exit(0)
                all_started.set()
            await all_started.wait()
            return process

        async def main():
            get = lambda tenant: toolbox.acall("http_get", {"url": sys.argv[1]}, tenant_id=tenant)
            results = await asyncio.gather(*map(get, "abcdefgh"))
            print({result.error for result in results}, flush=True)

        asyncio.create_subprocess_exec = start_and_fork
        asyncio.run(main())
        os.close(release)
        os.wait()
    """
    done = run(sys.executable, "-c", program, site.add("/", PAGE, "text/html"), cwd=tmp_path)
    assert done.stdout == "{None}\nNone\n"
