"""A process of a host that offers Gitea's API. `python gitea_host.py CONFIG resume|call ...`"""

import importlib
import json
import multiprocessing
import os
import sys

import ciel
from ciel.testing import ScriptedProvider


def resume(config, run_id):
    with ciel.Agent(provider=ScriptedProvider("Done."), config=config) as agent:
        response = agent.resume(run_id, tenant_id="acme")
    print(json.dumps([response.status, [[call.kind, call.id] for call in response.pending]]))


def call_in_eight_processes(config, user):
    """Fork workers as a web server does, so that the imports are paid for only once."""
    importlib.import_module("authlib.oauth2.rfc7523")
    with ciel.Toolbox(config=config) as toolbox:
        toolbox.tools(tenant_id="acme")
    forks = multiprocessing.get_context("fork")
    barrier = forks.Barrier(8, timeout=120)
    workers = [forks.Process(target=call, args=[config, user, barrier]) for _ in range(8)]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()


def call(config, user, barrier):
    with ciel.Toolbox(config=config) as toolbox:
        toolbox.tools(tenant_id="acme")
        barrier.wait()  # All processes go on at the same moment.
        result = toolbox.call("userGetCurrent", tenant_id="acme", user=user)
    os.write(1, f"{result.error or result.data['body']['login']}\n".encode())


if __name__ == "__main__":
    config, command, argument = sys.argv[1:]
    {"resume": resume, "call": call_in_eight_processes}[command](json.loads(config), argument)
