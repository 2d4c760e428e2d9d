"""Boots guests under QEMU's software emulation, and runs commands in them."""

import contextlib
import itertools
import os
import shlex
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from testbed.errors import Error
from testbed.guest import image
from testbed.guest.network import SUBNET, Network
from testbed.guest.process import Process
from testbed.sandbox import Sandbox, run
from testbed.tools import ROOT
from testbed.waiting import until

_SHELL_PORT = 23
_BOOT_SECONDS = 300
_COMMAND_SECONDS = 120
# QEMU emulates these features far more slowly than the code that does without them.
_CPU = "max,-erms,-fsrm,-la57,-smap,-smep,-pku,-mpx"
_KERNEL_OPTIONS = "console=ttyS0 quiet panic=-1 mitigations=off net.ifnames=0 no_timer_check weightsync.guest"
HOST_VIEW = "/host"


class Guest:
    """One CPU, and a disk of its own. It starts to boot when it is made.

    `run` and `start` take the guest's own programs. For this machine's, wrap the command in `from_host`.
    """

    def __init__(self, name: str, sandbox: Sandbox, network: Network, memory_mib: int) -> None:
        self.name, self.network = name, network
        self.logs = sandbox.folder / name
        self.logs.mkdir()
        self.console = self.logs / "console.log"
        self._numbers = itertools.count()
        built = image.build()
        disk = sandbox.folder / f"{name}.disk"
        run(["cp", "--sparse=always", built.disk, disk])
        tap, address = network.add_port()
        self.address = str(address)
        settings = f"guest_name={name} guest_address={address}/{SUBNET.prefixlen} guest_port={_SHELL_PORT}"
        command: list[str | Path] = [
            *("nice", *network.launcher, "qemu-system-x86_64", "-nodefaults", "-no-reboot"),
            *("-accel", "tcg,tb-size=256", "-machine", "q35", "-cpu", _CPU, "-m", str(memory_mib)),
            *("-display", "none", "-serial", "stdio", "-device", "virtio-rng-pci"),
            *("-kernel", built.kernel, "-initrd", built.initrd, "-append", f"{_KERNEL_OPTIONS} {settings}"),
            *("-drive", f"file={disk},format=raw,if=virtio,cache=unsafe"),
            *("-netdev", f"tap,id=net,ifname={tap},script=no,downscript=no"),
            *("-device", f"virtio-net-pci,netdev=net,romfile=,mac=52:54:{address.packed.hex(':')}"),
            *("-virtfs", f"local,path={self.logs},mount_tag=logs,security_model=none"),
        ]
        for tag, folder in shared_folders().items():
            share = f"local,path={folder},mount_tag={tag},security_model=none,multidevs=remap,readonly=on"
            command += ["-virtfs", share]
        self._power_on = lambda: sandbox.spawn(command, self.console, os.environ)
        self._qemu = self._power_on()

    def reboot(self) -> None:
        """Its disk is written out, and no process is told."""
        self.run(["sync"])
        self._qemu.terminate()
        self._qemu.wait()
        self._qemu = self._power_on()
        self.finish_booting()

    def finish_booting(self) -> None:
        until(self._answers, f"{self.name} to boot", _BOOT_SECONDS)
        script = [f"mkdir -p {HOST_VIEW}", f"cd {HOST_VIEW}", "ln -sf usr/bin usr/sbin usr/lib usr/lib64 ."]
        for own in ("dev", "etc", "proc", "run", "sys", "tmp"):
            script.append(f"mount --mkdir --rbind /{own} {own}")
        for tag, folder in shared_folders().items():
            options = "trans=virtio,cache=loose,msize=512000,ro"
            script.append(f"mount --mkdir -t 9p -o {options} {tag} {shlex.quote(f'.{folder}')}")
        self.shell("\n".join(script))

    def start(self, command: Sequence[str | Path], name: str = "command") -> Process:
        """`name` is for its log."""
        shell = self.network.connect(self.address, _SHELL_PORT, _COMMAND_SECONDS)
        return Process(shell, command, self.logs / f"{next(self._numbers):04}-{name}.log")

    def run(self, command: Sequence[str | Path], timeout: float = _COMMAND_SECONDS) -> str:
        """Gives the standard output of a command that must succeed."""
        return self.start(command).output(timeout)

    def shell(self, script: str) -> str:
        return self.run(["sh", "-euc", script])

    def _answers(self) -> bool:
        if self._qemu.poll() is not None:
            raise Error(f"{self.name} stopped while booting:\n{self.console.read_text(errors='replace')}")
        try:
            self.network.connect(self.address, _SHELL_PORT, 1).close()
        except OSError:
            return False
        return True


def from_host(command: Sequence[str | Path], env: Mapping[str, str] | None = None) -> list[str | Path]:
    """Makes a command see this machine's /usr, checkout and Python, read-only and at their usual paths.

    A guest caches them, so it may not notice a file that changes after it has booted.
    """
    settings = [f"{name}={value}" for name, value in (env or {}).items()]
    return ["chroot", HOST_VIEW, "env", f"--chdir={ROOT}", *settings, *command]


@contextlib.contextmanager
def guests(count: int, memory_mib: int = 2048) -> Iterator[list[Guest]]:
    """Booted guests on one switch. Nothing of them outlives this process, even if that is killed."""
    image.build()
    with contextlib.closing(Sandbox()) as sandbox:
        network = Network(sandbox)
        booting = [Guest(f"guest{number}", sandbox, network, memory_mib) for number in range(count)]
        for guest in booting:
            guest.finish_booting()
        yield booting


def shared_folders() -> dict[str, Path]:
    """By 9p tag. None lies inside another."""
    # Some libraries in /usr, and one that libfabric needs, are links through /etc/alternatives.
    wanted = {
        Path("/usr"),
        Path("/etc/alternatives"),
        ROOT,
        Path(sys.prefix).resolve(),
        Path(sys.base_prefix),
    }
    outermost = sorted(folder for folder in wanted if wanted.isdisjoint(folder.parents))
    return {f"host{number}": folder for number, folder in enumerate(outermost)}
