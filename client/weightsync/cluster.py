"""Agents that run as children of this process."""

import atexit
import contextlib
import json
import os
import re
import select
import shutil
import subprocess
import sys
import tempfile
import weakref
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from weightsync import errors
from weightsync._rank import arguments

PACKAGED_AGENT = Path(__file__).parent / "bin" / "weightsync-agent"
_START_SECONDS = 30
_STOP_SECONDS = 5
_BAD_INPUT = 2  # the agent's exit code
_MAX_SOCKET_BYTES = 107
_SOCKET = "agent.sock"


def agent_binary() -> str:
    """`WEIGHTSYNC_AGENT`, else the agent that came with this package."""
    chosen = os.environ.get("WEIGHTSYNC_AGENT") or str(PACKAGED_AGENT)
    if found := shutil.which(chosen):
        return found
    raise errors.Unavailable(f"cannot find {chosen}. Run `make build`, or set WEIGHTSYNC_AGENT to its path.")


def agent_environment() -> dict[str, str]:
    """This process's. Unless that names an NCCL, the agent is given the one that pip installed with torch."""
    packaged = (Path(folder, "nvidia/nccl/lib/libnccl.so.2") for folder in sys.path)
    nccl = next((str(path) for path in packaged if os.path.exists(path)), "")
    return {"WEIGHTSYNC_NCCL_LIBRARY": nccl, **os.environ}


def _with_every_gpu(environment: dict[str, str]) -> dict[str, str]:
    """Launchers narrow each rank to its own GPUs, but one agent serves them all, and opens only theirs.

    A value that hides every GPU stays. So does a MIG instance, which CUDA finds only if it is named.
    """
    if re.match(r"\s*(\d|GPU-)", environment.get("CUDA_VISIBLE_DEVICES", "")):
        return {name: value for name, value in environment.items() if name != "CUDA_VISIBLE_DEVICES"}
    return environment


def _stop(process: "subprocess.Popen[bytes]", folder: Path | None, owner: int) -> None:
    if os.getpid() != owner:  # A forked child has only a copy of the handle.
        return
    process.terminate()
    try:
        process.wait(_STOP_SECONDS)
    except subprocess.TimeoutExpired:
        process.kill()
        process.wait()
    if folder is not None:
        shutil.rmtree(folder, ignore_errors=True)


def _private_folder() -> Path:
    parent = tempfile.gettempdir()
    fits = len(os.fsencode(parent)) + len(f"/weightsync-12345678/{_SOCKET}") <= _MAX_SOCKET_BYTES
    return Path(tempfile.mkdtemp(prefix="weightsync-", dir=parent if fits else "/tmp"))


class Agent:
    """One agent process. It ends with this process, however that ends.

    Its socket is in `folder`, or in a private one. `launcher` goes in front of its command, and must exec
    it; `flags` go behind.
    """

    def __init__(
        self,
        folder: Path | None = None,
        *,
        listen: str = "127.0.0.1:0",
        launcher: Sequence[str] = (),
        flags: Sequence[str] = (),
    ) -> None:
        self.launcher = list(launcher)
        command = [*launcher, agent_binary(), "--parent", str(os.getpid())]
        if not any(flag.startswith("--log-") for flag in flags):
            command += ["--log-level", "warning", "--log-format", "text"]
        home = folder or _private_folder()
        self.socket = str(home / _SOCKET)
        command += ["--socket", self.socket, "--listen", listen, "--metrics-listen", "127.0.0.1:0", *flags]
        try:
            # A session of its own keeps Ctrl-C from the agent, which must outlast this process to tidy up.
            process = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                start_new_session=True,
                env=_with_every_gpu(agent_environment()),
            )
        except OSError as error:
            if folder is None:
                home.rmdir()
            raise errors.Unavailable(f"cannot start {command[0]}: {error.strerror}.") from None
        self.pid = process.pid
        self.close = weakref.finalize(self, _stop, process, None if folder else home, os.getpid())

        assert process.stdout is not None
        with process.stdout as output:
            poller = select.poll()
            poller.register(output, select.POLLIN)
            line = output.readline() if poller.poll(_START_SECONDS * 1000) else b""
        if not line:
            self.close()
            raise errors.Unavailable(
                f"the agent did not start (exit code {process.returncode}); see its output above."
            )
        started = json.loads(line)
        self.address: str = started["address"]
        self.metrics_url: str = started["metrics"]

    def __enter__(self) -> "Agent":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def configure(
    agents: Sequence[Agent], syncs: Mapping[str, Mapping[str, Any] | None], flags: Sequence[str] = ()
) -> None:
    """Gives the agents these specs, by sync name, and deletes their other syncs. The first coordinates."""
    try:
        text = json.dumps(syncs, allow_nan=False, default=_as_json)
    except (TypeError, ValueError, RecursionError) as error:
        raise errors.SpecError(f"the spec cannot be written as JSON: {error}.") from None
    addresses = ",".join(agent.address for agent in agents)
    command = [*agents[0].launcher, agent_binary(), "configure", "--agents", addresses, *flags]
    result = subprocess.run(
        command, input=text, capture_output=True, encoding="utf-8", errors="replace", check=False
    )
    if result.returncode != 0:
        raise (errors.SpecError if result.returncode == _BAD_INPUT else errors.Unavailable)(
            result.stderr.strip()
        )


def _as_json(value: object) -> dict[Any, Any]:
    if isinstance(value, Mapping):
        return dict(value)
    raise TypeError(f"it holds {value!r}, and may hold only mappings, lists, text and numbers")


class Cluster:
    """Embedded agents on loopback, one for each node that they stand for."""

    def __init__(self, spec: Mapping[str, Any] | None, nodes: int) -> None:
        nodes = arguments.whole_number("nodes", nodes, 1, 64)
        with contextlib.ExitStack() as stack:
            self.agents = [stack.enter_context(Agent()) for _ in range(nodes)]
            self.configure({"default": spec})
            _set_environment(stack, "WEIGHTSYNC_SOCKET", self.agents[0].socket)
            _set_environment(stack, "WEIGHTSYNC_SYNC", "default")
            self._stack = stack.pop_all()
        # Ranks find the agents by their sockets, so a caller may well keep no reference to the cluster.
        atexit.register(self.close)

    def configure(self, syncs: Mapping[str, Mapping[str, Any] | None]) -> None:
        """Replaces the syncs with these specs, by name. A sync that stays keeps its ranks and versions."""
        configure(self.agents, syncs)

    def close(self) -> None:
        atexit.unregister(self.close)
        self._stack.close()

    def __enter__(self) -> "Cluster":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _set_environment(stack: contextlib.ExitStack, name: str, value: str) -> None:
    if name in os.environ:
        stack.callback(os.environ.__setitem__, name, os.environ[name])
    else:
        stack.callback(os.environ.pop, name, None)
    os.environ[name] = value


def local(spec: Mapping[str, Any] | None = None, nodes: int = 1) -> Cluster:
    """Starts embedded agents with one sync, `default`. `spec` is any part of a resource's `.spec`.

    Until the cluster is closed, the first agent is the default socket of this process and of the children
    that it starts.
    """
    return Cluster(spec, nodes)
