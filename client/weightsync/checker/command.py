"""`weightsync check`."""

import argparse
import contextlib
import json

from weightsync import arguments, errors
from weightsync._proto import window_pb2 as pb
from weightsync.connection import Connection, error_for
from weightsync.member import GRACE_SECONDS
from weightsync.pod_token import PodToken
from weightsync.version import __version__

_GOOD = ("passed", "repaired")


def check(given: argparse.Namespace) -> None:
    request = pb.CheckRequest(
        sync=arguments.sync_name(given.sync or arguments.DEFAULT_SYNC),
        group=given.group and arguments.text("--group", given.group),
        replica=given.replica and arguments.text("--replica", given.replica),
        timeout_seconds=given.timeout and arguments.whole_number("--timeout", given.timeout, 1, 720 * 3600),
    )
    results = _ask(arguments.socket_path(given.socket), request)
    if given.json:
        fields = [field.name for field in pb.AuditResult.DESCRIPTOR.fields]
        print(json.dumps([{name: getattr(result, name) for name in fields} for result in results], indent=2))
    else:
        for result in results:
            version = f" at version {result.version}" if result.version else ""
            print(f"{result.group}/{result.replica}: {result.result}{version}")
            if result.message:
                print("  " + result.message.replace("\n", "\n  "))
    if bad := sum(result.result not in _GOOD for result in results):
        raise errors.CheckError(f"{bad} of {len(results)} replicas did not pass.")


def _ask(path: str, request: pb.CheckRequest) -> list[pb.AuditResult]:
    with contextlib.closing(Connection(path)) as connection:
        connection.greet(__version__, PodToken().read())
        connection.send(pb.ToAgent(check=request))
        connection.set_timeout(connection.expect("progress").progress.timeout_seconds + GRACE_SECONDS)
        answer = connection.expect("checked").checked
    if answer.HasField("failure"):
        raise error_for(answer.failure)
    return list(answer.results)
