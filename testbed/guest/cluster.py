"""A control plane on this machine, and guests as its nodes."""

import contextlib
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from testbed import release, servers
from testbed.api import Object
from testbed.control_plane import ControlPlane
from testbed.guest import container_images, machine
from testbed.guest.network import GATEWAY
from testbed.guest.node import PATIENCE, Node
from testbed.waiting import until


class GuestCluster(ControlPlane):
    """Use it from a thread that is inside the guests' network, as `running` does."""

    def __init__(self) -> None:
        super().__init__(flags=servers.MUTATING_POLICIES, controllers=True, host=GATEWAY)
        self.nodes: list[Node] = []

    def install(self, values: Object | None = None, chart: Path = release.CHART) -> None:
        release.install(self, values, chart)
        self.wait_for_release()

    def wait_for_release(self) -> None:
        until(lambda: release.rolled_out(self), "the agents and operators to be ready", PATIENCE, pause=1)

    def reboot(self, node: Node) -> None:
        """With no drain and no shutdown of its pods."""
        before = self._boot_of(node)
        node.guest.reboot()
        node.start(self.nodes)
        until(lambda: self._boot_of(node) not in ("", before), f"{node.name} to be ready", PATIENCE, pause=1)

    def wait_for_nodes(self) -> None:
        until(lambda: all(map(self._boot_of, self.nodes)), "the nodes to be ready", PATIENCE, pause=1)

    def _boot_of(self, node: Node) -> str:
        """Empty unless it is ready."""
        for body in self.api.find("Node", labels=f"kubernetes.io/hostname={node.name}"):
            if ("Ready", "True") in ((each["type"], each["status"]) for each in body["status"]["conditions"]):
                return str(body["status"]["nodeInfo"]["bootID"])
        return ""


@contextlib.contextmanager
def running(handlers: Sequence[Sequence[str]], memory_mib: int) -> Iterator[GuestCluster]:
    """A node for each of `handlers`, which are its runtimes besides runc. Each has the images."""
    with (
        machine.guests(len(handlers), memory_mib) as guests,
        guests[0].network.entered(),
        GuestCluster() as cluster,
    ):
        archives = container_images.archives(cluster.folder)
        cluster.nodes = [Node(guest, cluster, own) for guest, own in zip(guests, handlers, strict=True)]

        def prepare(node: Node) -> None:
            node.start(cluster.nodes)
            for archive in archives:
                node.load_image(archive)

        with ThreadPoolExecutor(len(guests)) as threads:
            list(threads.map(prepare, cluster.nodes))
        cluster.wait_for_nodes()
        yield cluster
