"""What real API descriptions cost to load, beside FastMCP, and what 1,000 tenants add.

    python benchmarks/openapi.py [--fastmcp-seconds 6] [FOLDER]

Each figure comes from a process of its own. CPU time runs from the parsed description to the
list of tools. Memory is the process's peak, with imports and parsing. FastMCP is stopped after
the given CPU seconds, and 0 skips it. Every request goes to a server that this script starts.

Each figure is from a single run. The 1,000 tenants use Xero's description, and each has its own
`fixed` value and makes one call.
"""

import argparse
import asyncio
import json
import logging
import os
import resource
import signal
import subprocess
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from importlib.util import find_spec
from pathlib import Path

DATA = Path(__file__).resolve().parents[2] / "shared/data/openapi"
UNUSED_URL = "http://127.0.0.1:9"


def report(text):
    usage = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    mebibytes = usage / (2**20 if sys.platform == "darwin" else 2**10)
    print(f"{text}, {mebibytes:.0f} MiB", flush=True)


def load_with_ciel(path):
    import jsonschema_rs

    import ciel
    from ciel_openapi import openapi_toolset

    def load(**keys):
        toolset = openapi_toolset("api", spec=path, base_url=UNUSED_URL, **keys)
        started = time.process_time()
        with ciel.Toolbox(toolsets=[toolset]) as toolbox:
            tools = toolbox.tools()
            assert not toolbox.faults(), toolbox.faults()
        return tools, time.process_time() - started

    _, parsing = load(tools=[])  # The process keeps what it has parsed.
    tools, seconds = load()
    report(f"{len(tools)} tools, {seconds:.2f} s (+ {parsing:.2f} s to import and parse)")
    for tool in tools:
        jsonschema_rs.validator_for(tool.spec.parameters)


def load_with_fastmcp(path, most_seconds):
    import httpx2
    from fastmcp import FastMCP

    from ciel_openapi._reading.limits import OPERATOR
    from ciel_openapi._reading.parse import parse

    def give_up(*_):
        report(f"stopped at {most_seconds} s")
        os._exit(0)

    logging.disable()
    spec = parse(Path(path).read_bytes(), OPERATOR)
    client = httpx2.AsyncClient(base_url=UNUSED_URL)
    signal.signal(signal.SIGPROF, give_up)
    signal.setitimer(signal.ITIMER_PROF, float(most_seconds))
    started = time.process_time()
    try:
        tools = asyncio.run(FastMCP.from_openapi(spec, client=client).list_tools())
    except Exception as error:
        print(f"refused ({type(error).__name__})")
    else:
        report(f"{len(tools)} tools, {time.process_time() - started:.2f} s")


def serve_tenants(kind, count, url):
    """Each tenant lists Xero's tools, and makes one call with its own account id."""
    import ciel

    api = {"spec": f"{url}/spec", "base_url": url}

    def table(tenant_id):
        own = {"fixed": {"xero-tenant-id": tenant_id}}
        return {"openapi": {"xero": api | own}} if kind == "own" else {"settings": {"xero": own}}

    class Tenants:
        @ciel.hookimpl
        def ciel_tenant_source(self):
            return table

    config = {"openapi": {"xero": api}, "toolsets": ["xero"]}
    if kind == "own":
        config = {"openapi": {"allow_private": ["127.0.0.1"]}}
    with ciel.Toolbox(config=config, plugins=[Tenants()]) as toolbox:
        for number in range(int(count)):
            result = toolbox.call("getAccounts", tenant_id=f"t{number}")
            assert result.error is None, result.error
        report(f"with {count}")


def start_server(spec):
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            content = spec if self.path == "/spec" else b"{}"
            self.send_response(200)
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            self.wfile.write(content)

        def log_message(self, *_):
            pass

    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return f"http://127.0.0.1:{server.server_address[1]}"


def in_new_process(function, *arguments):
    step = json.dumps([function.__name__, *map(str, arguments)])
    command = [sys.executable, "-P", __file__, "--step", step]
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout.strip()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, default=DATA)
    parser.add_argument("--fastmcp-seconds", type=float, default=6)
    parser.add_argument("--step", type=json.loads, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.step:
        globals()[options.step[0]](*options.step[1:])
        return
    if not options.folder.is_dir():
        sys.exit(f"Skipped: the descriptions are not at {options.folder}.")
    for path in sorted(filter(Path.is_file, options.folder.iterdir())):
        print(f"{path.name}\n  Ciel:    {in_new_process(load_with_ciel, path)}")
        if options.fastmcp_seconds and find_spec("fastmcp"):
            print(f"  FastMCP: {in_new_process(load_with_fastmcp, path, options.fastmcp_seconds)}")
    if (xero := options.folder / "xero.yaml.gz").exists():
        url = start_server(xero.read_bytes())
        for kind, title in (("operator", "The operator's toolset"), ("own", "Tenants' own APIs")):
            figures = [in_new_process(serve_tenants, kind, count, url) for count in (1, 1000)]
            print(f"{title}: {'; '.join(figures)}")


if __name__ == "__main__":
    main()
