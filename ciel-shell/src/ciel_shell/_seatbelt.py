"""The macOS back end: `sandbox-exec`, with a profile that denies whatever it does not name."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

from ciel_shell._job import Job, Started, scratch_folder, spawn, system_paths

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
(allow file-read* file-write* (subpath (param "WORKSPACE")) (subpath (param "SCRATCH")))
"""
_NETWORK = """
(allow network-outbound (remote ip) (literal "/private/var/run/mDNSResponder"))
(allow network-bind network-inbound (local ip))
(allow system-socket)
(allow mach-lookup (global-name "com.apple.trustd.agent" "com.apple.SystemConfiguration.configd"))
"""


@contextmanager
def start(job: Job) -> Iterator[Started]:
    profile = _PROFILE + (_NETWORK if job.settings.network else "")
    system = system_paths(network=job.settings.network)
    readable = [*_SYSTEM, *system, *map(str, job.settings.readable)]
    with scratch_folder() as scratch:
        # Paths go as parameters, so that none is ever read as part of the profile.
        parameters = [f"-DWORKSPACE={job.workspace}", f"-DSCRATCH={scratch}"]
        for index, path in enumerate(readable):
            parameters.append(f"-DREAD{index}={os.path.realpath(path)}")
            profile += f'(allow file-read* (subpath (param "READ{index}")))\n'
        process = spawn(
            ["/usr/bin/sandbox-exec", "-p", profile, *parameters, *job.argv()],
            cwd=job.workspace,
            env=job.environment(home=job.workspace, scratch=scratch),
            start_new_session=True,
        )
        yield Started(process=process, group=process.pid)
