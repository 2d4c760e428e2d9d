"""Each way to move the model, under each condition: the link, share changed, TLS, SIMD and tensor size."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import Enum
from functools import partial

from bench import scenarios
from bench.peers import torchstore
from bench.peers.mooncake import Mooncake
from bench.peers.nixl import Nixl
from bench.rig import Rig


class Method(Enum):
    DELTA = "WeightSync Delta"
    FULL = "WeightSync Full"
    BROADCAST = "Broadcast"
    MOONCAKE = "Mooncake"
    NIXL = "NIXL"
    TORCHSTORE = "TorchStore"


PEERS = (Method.MOONCAKE, Method.NIXL, Method.TORCHSTORE)
LEARNING_RATES = {"0.1%": 4e-8, "15%": 2e-5}
"""By the share of elements that a step changes, roughly. For 100%, every other state is negated."""
AVX2_ALONE = (
    "env",
    "WEIGHTSYNC_SIMD=AVX2",
    "ATEN_CPU_CAPABILITY=avx2",
    "GLIBC_TUNABLES=glibc.cpu.hwcaps=-AVX512F,-AVX512VL,-AVX512BW",
)


@dataclass(frozen=True)
class Setting:
    """What takes processes of its own."""

    shaped: bool = False
    avx2: bool = False
    moe: bool = False
    rails: bool = False
    """Two more shaped links carry the weights."""
    distant: bool = False
    """The shaped link is the long one."""

    @property
    def link(self) -> str:
        if not self.shaped:
            return "loopback"
        return "two shaped links" if self.rails else "long link" if self.distant else "shaped link"


@dataclass(frozen=True)
class Variant:
    method: Method
    setting: Setting = Setting()
    share: str = "1.5%"
    tls: bool = False
    rdma: bool = False

    @property
    def workload(self) -> str:
        words = [
            f"Delta, {self.share} changed" if self.method is Method.DELTA else "Full",
            self.setting.link,
            "TLS" * self.tls,
            "libfabric's tcp provider" * self.rdma,
            "AVX2 alone" * self.setting.avx2,
            "30,000 tensors" * self.setting.moe,
        ]
        return ", ".join(filter(None, words))

    @property
    def value(self) -> str:
        """Its name in the results, as with a `Need`."""
        return f"{self.workload}: {self.method.value}"

    def rival(self, method: Method) -> "Variant":
        """These send everything whatever has changed, have no TLS, and keep all the CPU's instructions."""
        return Variant(method, replace(self.setting, avx2=False))

    @property
    def peers(self) -> list["Variant"]:
        # TorchStore's job has one host, and it takes minutes over 30,000 tensors.
        plain = not self.setting.shaped and not self.setting.moe
        return [self.rival(method) for method in (PEERS if plain else PEERS[:2])]

    @property
    def scenario(self) -> Callable[[Rig], scenarios.Series]:
        match self.method:
            case Method.DELTA:
                return scenarios.Deltas(tls=self.tls, dense=self.share == "100%")
            case Method.FULL:
                return scenarios.Fulls(tls=self.tls, rdma=self.rdma)
            case Method.BROADCAST:
                return scenarios.broadcasts
            case Method.MOONCAKE:
                return partial(scenarios.written, transfers=Mooncake)
            case Method.NIXL:
                return partial(scenarios.written, transfers=Nixl)
            case Method.TORCHSTORE:
                return torchstore.fulls


BROADCAST, DELTA, FULL = (
    Variant(method, Setting(shaped=True)) for method in (Method.BROADCAST, Method.DELTA, Method.FULL)
)
BROADCAST_LOOPBACK, FULL_LOOPBACK = Variant(Method.BROADCAST), Variant(Method.FULL)
FULL_TLS, FULL_LIBFABRIC = Variant(Method.FULL, tls=True), Variant(Method.FULL, rdma=True)
FULL_RAILS = Variant(Method.FULL, Setting(shaped=True, rails=True))
FULL_DISTANT = Variant(Method.FULL, Setting(shaped=True, distant=True))


def _on(setting: Setting) -> list[Variant]:
    return [
        *(Variant(Method.DELTA, setting, share) for share in ("0.1%", "1.5%", "15%", "100%")),
        Variant(Method.FULL, setting),
        *(Variant(method, setting, tls=True) for method in (Method.DELTA, Method.FULL)),
    ]


WORKLOADS = [
    *_on(Setting(shaped=True)),
    *_on(Setting()),
    *(
        Variant(method, setting)
        for setting in (Setting(avx2=True), Setting(moe=True))
        for method in (Method.DELTA, Method.FULL)
    ),
]
