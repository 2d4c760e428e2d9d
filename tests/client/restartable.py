"""Agents that a test kills and starts again, as a supervisor would."""

import contextlib
import os
import signal
import tempfile
import time
from pathlib import Path
from unittest import mock

from weightsync.cluster import Agent, configure


class Nodes(contextlib.ExitStack):
    """The first coordinates, and is the default socket."""

    def __init__(self, spec, count=1):
        super().__init__()
        self._spec = spec
        self._folders = [Path(self.enter_context(tempfile.TemporaryDirectory())) for _ in range(count)]
        self.agents = [self.enter_context(Agent(folder)) for folder in self._folders]
        configure(self.agents, {"default": spec})
        self.enter_context(
            mock.patch.dict(os.environ, WEIGHTSYNC_SOCKET=self.agents[0].socket, WEIGHTSYNC_SYNC="default")
        )

    def kill(self, node):
        os.kill(self.agents[node].pid, signal.SIGKILL)
        self.agents[node].close()

    def start(self, node, after=0):
        time.sleep(after)
        self.agents[node] = self.enter_context(Agent(self._folders[node], listen=self.agents[node].address))
        configure(self.agents, {"default": self._spec})
