"""The macOS back end: `sandbox-exec`, with a profile that denies whatever it does not name."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

from ciel_sandbox._backends.job import Job, Started, scratch_folder, spawn, system_paths

_SYSTEM = ("/System/Library", "/System/Cryptexes", "/Library/Developer", "/private/var/select")
_PROFILE = """
(version 1)
(deny default)
(allow process-fork process-exec file-read-metadata)
(allow signal process-info* (target same-sandbox))
(allow sysctl-read (sysctl-name-prefix "hw.") (sysctl-name-prefix "kern.os")
    (sysctl-name "kern.version" "kern.hostname" "kern.argmax" "kern.usrstack64"))
(allow file-read* (literal "/" "/dev/zero" "/dev/random" "/dev/urandom"))
(allow file-read* file-write-data (literal "/dev/null") (subpath "/dev/fd"))
"""
_NETWORK = """
(allow network-outbound (remote ip) (literal "/private/var/run/mDNSResponder"))
(allow network-bind network-inbound (local ip))
(allow system-socket)
(allow mach-lookup (global-name "com.apple.trustd.agent" "com.apple.SystemConfiguration.configd"))
"""


@contextmanager
def start(job: Job) -> Iterator[Started]:
    profile = _PROFILE + (_NETWORK if job.network else "")
    system = system_paths(network=job.network)
    readable = [*_SYSTEM, *system, *map(str, job.read)]
    with scratch_folder() as scratch:
        # Paths go as parameters, so that none is ever read as part of the profile.
        parameters = []
        for index, folder in enumerate(job.writable(scratch)):
            parameters.append(f"-DWRITE{index}={folder}")
            profile += f'(allow file-read* file-write* (subpath (param "WRITE{index}")))\n'
        for index, path in enumerate(readable):
            parameters.append(f"-DREAD{index}={os.path.realpath(path)}")
            profile += f'(allow file-read* (subpath (param "READ{index}")))\n'
        process = spawn(
            ["/usr/bin/sandbox-exec", "-p", profile, *parameters, *job.argv()],
            start_new_session=True,
            **job.at_real_paths(scratch),
        )
        yield Started(process=process, group=process.pid)
