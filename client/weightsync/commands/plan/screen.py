"""A forecast as text: the fullest node and the busiest link of each kind."""

import itertools
from collections import Counter
from collections.abc import Collection, Iterator
from typing import Any

from weightsync.commands.output import counted, size, table
from weightsync.commands.plan import deltas

_VERSIONS = ("first_bytes", "later_bytes")


def render(result: dict[str, Any], changed: float, encodings: Collection[str]) -> str:
    later = (
        "whole"
        if result["mode"] == "Full"
        else f"deltas by {result['detector']}, of {changed:.2%} of the elements"
    )
    model = f"{counted(result['tensors'], 'tensor')}, {size(result['bytes'])}"
    heading = (
        f"{model}, in {counted(result['pieces'], 'piece')} for each replica.\n"
        f"The first version goes to engines that hold none of it. Later ones are {later}."
    )
    if formats := [f"{counted(count, 'weight')} in {name}" for name, count in result["formats"].items()]:
        heading += f"\nThe engines hold {' and '.join(formats)}, with scales."
    if result["mode"] != "Full":
        heading += "".join(f"\n{line}" for line in _bases(encodings))
    nodes, links = result["nodes"], result["links"]
    return "\n\n".join([heading, _nodes(nodes), _caches(result), _links(links, nodes)])


def _bases(encodings: Collection[str]) -> Iterator[str]:
    if set(encodings) - {deltas.FLOATS, deltas.SCALES, deltas.UNKNOWN}:
        yield "That share is of bf16 values. Codes change in the proportion that was measured on AdamW steps."
    if deltas.UNKNOWN in encodings:
        yield "Weights in a format that no trainer produces are counted whole in every version."


def _caches(result: dict[str, Any]) -> str:
    lines = [
        "AT MOST adds the caches that slow replicas can fill, which yield to the limit. On a trainer's node",
        "those are deltas, and a copy of the last commit and of each version that a replica still reads.",
    ]
    if sum(node["engine_ranks"] > 0 for node in result["nodes"]) > 1 and result["replicas"] > 1:
        window = size(result["relay_window_bytes"])
        lines.append(f"A relay needs a window of {window}, and uses spare room for nodes that come late.")
    return "\n".join(lines)


def _nodes(nodes: list[dict[str, Any]]) -> str:
    tags = [tag for tag in nodes[0]["tags"] if any(node["tags"][tag] for node in nodes)]
    rows: list[list[object]] = [
        ["FULLEST OF", "RANKS", "PEAK MEMORY", *map(str.upper, tags), "LATER MEMORY", "AT MOST"]
    ]
    for _, group in itertools.groupby(
        nodes, lambda node: (node["trainer_ranks"] > 0, node["engine_ranks"] > 0)
    ):
        alike = list(group)
        node = max(alike, key=lambda node: node["peak_bytes"])
        names = " to ".join(dict.fromkeys([alike[0]["name"], alike[-1]["name"]]))
        sizes = [
            node["peak_bytes"],
            *(node["tags"][tag] for tag in tags),
            node["later_bytes"],
            node["most_bytes"],
        ]
        rows.append(
            [
                names,
                node["trainer_ranks"] + node["engine_ranks"],
                *(size(each) if each else "-" for each in sizes),
            ]
        )
    return table(rows)


def _links(links: list[dict[str, Any]], nodes: list[dict[str, Any]]) -> str:
    if not links:
        return "Nothing crosses the network."
    trainers = {node["name"] for node in nodes if node["trainer_ranks"]}
    rows = [["BUSIEST", "", "FIRST VERSION", "LATER VERSIONS"]]
    for from_trainer, kind in (True, "trainer link"), (False, "relay link"):
        if alike := [link for link in links if (link["from"] in trainers) == from_trainer]:
            link = max(alike, key=lambda link: link["first_bytes"])
            rows.append(
                [
                    f"of {counted(len(alike), kind)}",
                    f"{link['from']} -> {link['to']}",
                    *(size(link[key]) for key in _VERSIONS),
                ]
            )
    for end, title in ("from", "sender"), ("to", "receiver"):
        sums: dict[str, Counter[str]] = {key: Counter() for key in _VERSIONS}
        for link, key in itertools.product(links, _VERSIONS):
            sums[key][link[end]] += link[key]
        ((node, _),) = sums["first_bytes"].most_common(1)
        rows.append([title, node, *(size(sums[key][node]) for key in _VERSIONS)])
    return table(rows)
