"""What a run did, for people."""

from collections.abc import Mapping

from chaos.run import Run


def _listed(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{name} {count:,}" for name, count in sorted(counts.items()) if count) or "none"


def summary(run: Run) -> str:
    judge, network, updates = run.judge, run.network, run.fleet.updates
    lines = [f"{'Fault':<20}{'Count':>7}{'mid-publish':>13}{'mid-update':>12}"]
    kinds = sorted({kind for kind, _ in run.faults})
    for name, chosen in [*((kind, [kind]) for kind in kinds), ("all", kinds)]:
        timed, publish, update = (sum(run.faults[k, at] for k in chosen) for at in ("", "publish", "update"))
        lines.append(f"{name:<20}{timed + publish + update:>7}{publish:>13}{update:>12}")
    longest = (f"{call} {s:.1f} of {judge.deadline(call):g} s" for call, s in sorted(judge.longest.items()))
    moved = network.counted("transfer_bytes_total", "transport")
    facts = {
        "Beside those": _listed(run.changes),
        "Versions": f"{len(judge.steps):,}",
        "Updates": f"{updates.total():,} took a replica to a new version: {_listed(updates)}",
        "Compared": f"{judge.compared:,} updates of single ranks, which is all that returned",
        "Relayed": f"{run.relayed_bytes() / 2**20:,.0f} MiB, by nodes that never had a trainer",
        "Transport": f"{network.transport}. Bytes sent and received: {_listed(moved)}",
        "Bits flipped": f"{sum(node.proxy.hits for node in network.nodes if node.proxy):,}, "
        f"in {network.transport.exposed}",
        "Fallbacks": _listed(network.counted("fallbacks_total", "reason")),
        "Errors raised": _listed(judge.errors),
        "Longest calls": ", ".join(longest),
    }
    return "\n".join([*lines, "", *(f"{name:<16}{fact}" for name, fact in facts.items())])
