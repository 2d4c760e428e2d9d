"""`weightsync check`."""

import argparse
import contextlib

from weightsync import errors
from weightsync._proto import window_pb2 as pb
from weightsync._rank import arguments
from weightsync._rank.connection import GRACE_SECONDS, Connection, error_for
from weightsync._rank.pod_token import PodToken
from weightsync.commands.output import plain, print_json, progress
from weightsync.version import __version__

_GOOD = ("passed", "repaired")


def check(given: argparse.Namespace) -> None:
    request = pb.CheckRequest(
        sync=arguments.sync_name(given.sync or arguments.DEFAULT_SYNC),
        group=given.group and arguments.text("--group", given.group),
        replica=given.replica and arguments.text("--replica", given.replica),
        timeout_seconds=given.timeout and arguments.whole_number("--timeout", given.timeout, 1, 720 * 3600),
    )
    with progress(lambda: "waiting for each replica's next update"):
        results = _ask(arguments.socket_path(given.socket), request)
    if given.json:
        fields = [field.name for field in pb.AuditResult.DESCRIPTOR.fields]
        print_json([{name: getattr(result, name) for name in fields} for result in results])
    else:
        for result in results:
            version = f" at version {result.version}" if result.version else ""
            print(plain(f"{result.group}/{result.replica}: {result.result}{version}"))
            for line in result.message.splitlines():
                print("  " + plain(line))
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
