"""A status as text. The worst comes first, so that a large fleet fits a screen."""

import re
import textwrap

from weightsync.commands.output import counted, duration, plain, size, table
from weightsync.commands.status.overview import Status

_MOST_ROWS = 12
_MOST_PROBLEMS = 6
_DETAIL_WIDTH = 80
_OWN_NAME = re.compile(r'^replica "[^"]*" | of replica "[^"]*"')


def render(status: Status, everything: bool) -> str:
    parts = [_sync(sync, everything) for sync in status["syncs"]]
    if status["problems"]:
        parts.append(_problems(status["problems"], everything))
    return "\n\n".join(parts) or "The agents have no sync."


def _sync(sync: Status, everything: bool) -> str:
    parts = [_summary(sync)]
    if sync["replicas"]:
        parts.append(_shortened(_replicas(sync["replicas"]), "replica", everything))
    if len(tiers := _tiers(sync["replicas"])) > 1:
        parts.append(_shortened(tiers, "row", everything))
    parts.append(_shortened(_nodes(sync["nodes"]), "node", everything))
    if sync["exclude"]:
        parts.append(_shortened(_exclusions(sync["exclude"]), "glob", everything))
    if sync["problems"]:
        parts.append(_problems(sync["problems"], everything))
    return "\n\n".join(parts)


def _summary(sync: Status) -> str:
    rows = [("Sync", f"{sync['name']}, coordinated by {sync['coordinator_name']}")]
    if sync["version"] is None:
        return table(rows)
    version = "none yet"
    if update := sync["last_update"]:
        step = "" if update["step"] is None else f" (step {update['step']})"
        version = f"{sync['version']}{step}: {update['mode']}, {size(update['wire_bytes'])}, "
        version += f"{duration(update['age_seconds'])} ago"
        version += f", as {update['reason']}" if update["reason"] and update["mode"] == "full" else ""
    trainer = sync["trainer"]
    ranks = f"{trainer['ranks']}/{trainer['world_size']} ranks" if trainer["ranks"] else "no rank has joined"
    if trainer["pods"]:
        ranks += f" in {_first_of(trainer['pods'])} on {_first_of(trainer['node_names'])}"
    if trainer["publishing_seconds"] is not None:
        ranks += f", trying to publish for {duration(trainer['publishing_seconds'])}"
    rows += [("Version", version), ("Trainer", ": ".join(filter(None, [ranks, trainer["detail"]])))]
    for title, check in ("Verified", sync["last_check"]), ("Audited", sync["last_audit"]):
        if check:
            rows.append((title, f"{check['result']} at version {check['version']}, on {check['replica']}"))
    current = sum(replica["state"] == "current" for replica in sync["replicas"])
    rows.append(("Replicas", f"{current}/{len(sync['replicas'])} current"))
    if gone := [each for each in sync["gone"] if each["name"]]:
        last = gone[-1]
        more = f", and {len(gone) - 1} before it" if len(gone) > 1 else ""
        rows.append(("Gone", f"{last['group']}/{last['name']}, {duration(last['age_seconds'])} ago{more}"))
    return table(rows)


def _replicas(replicas: list[Status]) -> list[list[object]]:
    # A replica's default name begins with its pod's.
    with_pods = any(not each["name"].startswith(pod) for each in replicas for pod in each["pods"])
    place = ["POD", "NODE"] if with_pods else ["NODE"]
    rows: list[list[object]] = [["REPLICA", "RANKS", "VERSION", "BEHIND", "STATE", *place, "WHY"]]
    for each in sorted(replicas, key=lambda each: (each["state"] == "current", -each["lag_seconds"])):
        rows.append(
            [
                f"{each['group']}/{each['name']}",
                f"{each['ranks']}/{each['world_size']}",
                each["version"] or "-",
                f"{each['lag_versions']}, for {duration(each['lag_seconds'])}"
                if each["lag_versions"]
                else "-",
                each["state"],
                *([_first_of(each["pods"])] if with_pods else []),
                _first_of(each["node_names"]),
                textwrap.shorten(_OWN_NAME.sub("", each["detail"]), _DETAIL_WIDTH, placeholder="..."),
            ]
        )
    return rows


def _first_of(names: list[str]) -> str:
    first, *others = names or [""]
    return first + (f" +{len(others)}" if others else "")


def _tiers(replicas: list[Status]) -> list[list[object]]:
    """For those that are not simply written in place. Replicas of a group that are alike share their rows."""
    rows = dict.fromkeys(
        (
            each["group"],
            name.replace("_", " "),
            f"{tier['share']:.1%}",
            size(tier["bytes"]),
            plain(tier["reason"]),
        )
        for each in replicas
        if each["tiers"].keys() - {"in_place"}
        for name, tier in each["tiers"].items()
    )
    return [["GROUP", "WRITTEN", "SHARE", "BYTES", "WHY"], *map(list, rows)]


def _nodes(nodes: list[Status]) -> list[list[object]]:
    tags = list(dict.fromkeys(tag for node in nodes for tag, held in node["tags"].items() if held))
    rows: list[list[object]] = [["NODE", "MEMORY", "LIMIT", *map(str.upper, tags), "LARGEST HOLDER"]]
    for node in sorted(nodes, key=lambda node: -node["bytes"] / max(node["limit_bytes"], 1)):
        by_tag = [size(node["tags"][tag]) if node["tags"].get(tag) else "-" for tag in tags]
        largest = next((f"{held['owner']} ({size(held['bytes'])})" for held in node["holders"]), "-")
        rows.append([node["name"], size(node["bytes"]), size(node["limit_bytes"]), *by_tag, largest])
    return rows


def _exclusions(exclusions: list[Status]) -> list[list[object]]:
    def tensors(side: Status | None) -> str:
        return "?" if side is None else counted(side["tensors"], "tensor") if side["tensors"] else "nothing"

    def examples(each: Status) -> list[str]:
        return next(
            (side["examples"] for side in (each["trainer"], each["replicas"]) if side and side["tensors"]), []
        )

    def trained(each: Status) -> int:
        return each["trainer"]["trained"] if each["trainer"] else 0

    rows: list[list[object]] = [["EXCLUDED", "ON THE TRAINER", "TRAINED", "ON REPLICAS", "SUCH AS"]]
    for each in sorted(exclusions, key=lambda each: (-trained(each), bool(examples(each)))):
        first = next(iter(examples(each)), "-")
        rows.append(
            [each["glob"], tensors(each["trainer"]), trained(each) or "-", tensors(each["replicas"]), first]
        )
    return rows


def _shortened(rows: list[list[object]], noun: str, everything: bool) -> str:
    hidden = 0 if everything else len(rows) - 1 - _MOST_ROWS
    if hidden <= 1:
        return table(rows)
    return f"{table(rows[:-hidden])}\nand {counted(hidden, 'more ' + noun)}; --all shows them"


def _problems(problems: list[str], everything: bool) -> str:
    shown = problems if everything else problems[:_MOST_PROBLEMS]
    lines = ["Problem: " + "\n  ".join(map(plain, problem.splitlines())) for problem in shown]
    if len(shown) < len(problems):
        lines.append(f"and {counted(len(problems) - len(shown), 'more problem')}; --all shows them")
    return "\n".join(lines)
