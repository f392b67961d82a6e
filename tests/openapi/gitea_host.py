"""A process of a host that offers Gitea's API. `python gitea_host.py CONFIG resume|call ...`"""

import json
import sys

import ciel
from ciel.testing import ScriptedProvider


def resume(config, run_id):
    with ciel.Agent(provider=ScriptedProvider("Done."), config=config) as agent:
        response = agent.resume(run_id, tenant_id="acme")
    print(json.dumps([response.status, [[call.kind, call.id] for call in response.pending]]))


def call(config, user):
    with ciel.Toolbox(config=config) as toolbox:
        toolbox.tools(tenant_id="acme")
        print("ready", flush=True)
        input()  # All processes go on at the same moment.
        result = toolbox.call("userGetCurrent", tenant_id="acme", user=user)
    print(result.error or result.data["body"]["login"])


if __name__ == "__main__":
    config, command, argument = sys.argv[1:]
    {"resume": resume, "call": call}[command](json.loads(config), argument)
