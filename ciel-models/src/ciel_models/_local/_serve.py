"""The script of the llama.cpp process.

It reads one line of JSON settings, prints its address, and serves until its input closes, so it
never outlives its parent. The key comes this way because anyone can read a command line.
"""

import json
import os
import sys


def main() -> None:
    # Keep the pipe for the address alone: whatever llama.cpp prints goes to the log.
    parent = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    settings = json.loads(sys.stdin.readline())

    import xllamacpp  # type: ignore[import-untyped]

    params = xllamacpp.CommonParams()
    params.model.path = settings["path"]
    params.model_alias = {settings["name"]}
    params.n_ctx = settings["context"]
    params.n_parallel = 1
    params.cache_ram_mib = 512
    params.cpuparams.n_threads = params.cpuparams_batch.n_threads = settings["threads"]
    params.verbosity = 1  # errors only

    params.hostnames = ["127.0.0.1"]
    params.api_keys = [settings["key"]]
    params.cors_origins = "http://127.0.0.1:0"  # an origin that no page can have
    params.cors_origins_explicit = True
    params.cors_credentials = params.ui = params.endpoint_slots = False

    server = xllamacpp.Server(params)
    print(server.listening_address, file=parent, flush=True)
    sys.stdin.read()
    os._exit(0)  # an orderly shutdown would wait for the reply being written


if __name__ == "__main__":
    main()
