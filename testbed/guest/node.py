"""Makes a guest a Kubernetes node, with containerd, a kubelet and kube-proxy."""

import json
import shlex
import shutil
from collections.abc import Sequence
from pathlib import Path

from testbed.api import Object
from testbed.control_plane import ControlPlane
from testbed.guest.machine import HOST_VIEW, Guest, shared_folders
from testbed.guest.process import GUEST_LOGS
from testbed.servers import SERVICES
from testbed.waiting import until

PAUSE_IMAGE = "pause:0"
PATIENCE = 600
_SETTINGS = "/etc/kubernetes"
_MODULES = "overlay br_netfilter veth nf_conntrack"
_PODS = "10.244.0.0/16"


class Node:
    """Its kubelet acts as the administrator, and answers anyone on the guests' network."""

    def __init__(self, guest: Guest, plane: ControlPlane, handlers: Sequence[str]) -> None:
        """`handlers` are more names for runc, which a RuntimeClass can ask for."""
        self.guest, self.name = guest, guest.name
        self._pods = f"10.244.{guest.address.rpartition('.')[2]}.0/24"
        guest.network.add_route(self._pods, guest.address)
        self._write("ca.crt", plane.authority.certificate.read_text())
        kubeconfig = plane.kubeconfig.read_text()
        self._write("kubeconfig", kubeconfig.replace(str(plane.authority.certificate), f"{_SETTINGS}/ca.crt"))
        self._write("kubelet.json", json.dumps(self._kubelet_settings()))
        self._write("network/10-pods.conflist", json.dumps(self._network_settings()))
        self._write("container.json", json.dumps(self._container_settings()))
        self._write("containerd.toml", self._runtime_settings(handlers))

    def start(self, peers: Sequence["Node"]) -> None:
        """After each boot."""
        routes = "\n".join(
            f"ip route add {peer._pods} via {peer.guest.address}" for peer in peers if peer is not self
        )
        self.guest.shell(
            f"""
            grep -qw weightsync.guest /proc/cmdline
            modprobe -a {_MODULES}
            echo 1 >/proc/sys/net/ipv4/ip_forward
            test -s /etc/machine-id || tr -d - </proc/sys/kernel/random/uuid >/etc/machine-id
            ip route add {SERVICES} dev eth0
            {routes}
            """
        )
        self.guest.start(["containerd", "--config", f"{_SETTINGS}/containerd.toml"], "containerd")
        version = ["ctr", "version"]
        until(
            lambda: self.guest.start(version).wait(PATIENCE)[0] == 0, f"containerd on {self.name}", PATIENCE
        )
        access = f"--kubeconfig={_SETTINGS}/kubeconfig"
        kubelet = ["kubelet", access, f"--config={_SETTINGS}/kubelet.json", f"--node-ip={self.guest.address}"]
        self.guest.start(kubelet, "kubelet")
        self.guest.start(
            ["kube-proxy", access, "--conntrack-max-per-core=0", f"--cluster-cidr={_PODS}"], "kube-proxy"
        )

    def load_image(self, archive: Path) -> None:
        """Takes what `docker load` takes."""
        shared = self.guest.logs / archive.name
        shutil.copy(archive, shared)
        self.guest.run(
            ["ctr", "--namespace=k8s.io", "images", "import", f"{GUEST_LOGS}/{shared.name}"], PATIENCE
        )
        shared.unlink()

    def _write(self, name: str, text: str) -> None:
        path = Path(_SETTINGS, name)
        self.guest.shell(f"mkdir -p {path.parent}; printf %s {shlex.quote(text)} >{path}")

    def _kubelet_settings(self) -> Object:
        return {
            "apiVersion": "kubelet.config.k8s.io/v1beta1",
            "kind": "KubeletConfiguration",
            "authentication": {"anonymous": {"enabled": True}, "webhook": {"enabled": False}},
            "authorization": {"mode": "AlwaysAllow"},
            "cgroupDriver": "cgroupfs",
            "resolvConf": "",
            "runtimeRequestTimeout": "10m",
            # Images cannot be pulled again.
            "imageGCHighThresholdPercent": 100,
            "systemReserved": {"memory": "256Mi"},
        }

    def _runtime_settings(self, handlers: Sequence[str]) -> str:
        cri = 'plugins."io.containerd.grpc.v1.cri"'
        lines = [
            "version = 2",
            f'[{cri}]\nsandbox_image = "{PAUSE_IMAGE}"\ndisable_apparmor = true',
            f'[{cri}.cni]\nbin_dir = "/usr/lib/cni"\nconf_dir = "{_SETTINGS}/network"',
        ]
        for handler in ("runc", *handlers):
            lines += [
                f"[{cri}.containerd.runtimes.{handler}]",
                f'runtime_type = "io.containerd.runc.v2"\nbase_runtime_spec = "{_SETTINGS}/container.json"',
            ]
        return "\n".join(lines)

    def _network_settings(self) -> Object:
        addresses = {"type": "host-local", "subnet": self._pods, "routes": [{"dst": "0.0.0.0/0"}]}
        bridge = {"type": "bridge", "bridge": "pods", "isGateway": True, "ipam": addresses}
        return {"cniVersion": "1.0.0", "name": "pods", "plugins": [bridge]}

    def _container_settings(self) -> Object:
        """containerd's defaults, and this machine's folders under HOST_VIEW, for images to link to."""
        settings: Object = json.loads(self.guest.run(["ctr", "oci", "spec"]))
        mounts = settings["mounts"]
        for folder in shared_folders().values():
            path = f"{HOST_VIEW}{folder}"
            mounts.append({"type": "bind", "source": path, "destination": path, "options": ["bind", "ro"]})
        return settings
