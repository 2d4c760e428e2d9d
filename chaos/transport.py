"""How a run's weights are meant to travel, and the check that they did."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

from bench.product import TCP_PROVIDER
from chaos.judge import Violation
from chaos.wire import Part


@dataclass(frozen=True)
class Transport:
    name: str
    """`spec.transfer.transport`. The nodes have no RDMA hardware, so `Auto` must take TCP."""
    tls: bool

    def __str__(self) -> str:
        if self.rdma:
            return "libfabric's tcp provider" + ", with TLS for the messages" * self.tls
        return "TCP with TLS" if self.tls else "TCP"

    @property
    def rdma(self) -> bool:
        return self.name == "RDMA"

    @property
    def launcher(self) -> tuple[str, ...]:
        """Put before an agent."""
        return TCP_PROVIDER if self.rdma else ("env", "-u", "FI_PROVIDER")

    @property
    def exposed(self) -> str:
        """Where the proxies flip bits."""
        if self.rdma:
            return "the headers of frames" + " and in TLS records" * self.tls
        return "TLS records" if self.tls else "frames"

    def check(self, moved: Mapping[str, int], fallbacks: Mapping[str, int], passed: Collection[Part]) -> None:
        """Takes the agents' bytes by transport, their fallbacks by reason, and what the proxies saw."""
        if set(moved) != {"rdma" if self.rdma else "host"}:
            raise Violation(f"all weights should have gone by {self}, but the agents count {dict(moved)}")
        expected = Part.FABRIC if self.rdma else Part.SLICE_RECORD if self.tls else Part.SLICE
        if (carriers := set(passed) - {Part.MESSAGE_RECORD}) != {expected}:
            saw = ", ".join(sorted(part.value for part in carriers)) or "none"
            raise Violation(f"the proxies should have seen only {expected.value}, but saw {saw}")
        if expected is Part.SLICE_RECORD and (frames := fallbacks.get("damaged_frame")):
            raise Violation(f"{frames} frames were damaged, though TLS should end the connection first")
