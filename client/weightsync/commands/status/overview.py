"""Asks the agents what they know, and gives it the form that `--json` prints."""

import contextlib
import dataclasses
import re
from collections.abc import Sequence
from typing import Any

from weightsync._proto import control_pb2 as control
from weightsync._proto import window_pb2 as pb
from weightsync._rank.connection import GRACE_SECONDS, Connection
from weightsync._rank.pod_token import PodToken
from weightsync.commands import agent
from weightsync.commands.output import duration
from weightsync.errors import SpecError, Unavailable
from weightsync.report import tiers_from_message
from weightsync.version import __version__

Status = dict[str, Any]
_TROUBLED = {"failed": "has failed", "refused": "is refused", "starved": "is starved"}
_MEND = (
    "If an update had begun to write, its weights are half-written and its server stays paused. "
    "Call update again; behind a plug-in, run the driver's sync again, or `weightsync push`."
)


def ask_node(socket: str, sync: str) -> Status:
    """This node's agent asks the sync's coordinator, which asks all its nodes."""
    return _status(_ask(socket, pb.StatusRequest(sync=sync)), None)


def find_misfit(socket: str, sync: str, layout: pb.Layout) -> str:
    """Why a trainer of one rank, with this layout, could not publish to every replica."""
    overview = _ask(socket, pb.StatusRequest(sync=sync, trial=layout))
    if not any(state.HasField("roster") for node in overview.nodes for state in node.syncs.values()):
        raise Unavailable(_text(overview.failures[0]))
    return _text(overview.misfit)


def _ask(socket: str, request: pb.StatusRequest) -> control.Overview:
    with contextlib.closing(Connection(socket)) as connection:
        connection.greet(__version__, PodToken().read())
        connection.send(pb.ToAgent(status=request))
        connection.set_timeout(connection.expect("progress").progress.timeout_seconds + GRACE_SECONDS)
        return control.Overview.FromString(connection.expect("overview").overview)


def ask_agents(agents: Sequence[str], tls_dir: str | None, sync: str | None) -> Status:
    with agent.start(["observe", *agent.reaching(agents, tls_dir)]) as process:
        stdout, stderr = process.communicate()
    if process.returncode != 0:
        raise agent.failure(process.returncode, stderr)
    return _status(control.Overview.FromString(stdout), sync)


def _status(overview: control.Overview, only: str | None) -> Status:
    names = sorted({name for node in overview.nodes for name in node.syncs})
    if only is not None and only not in names and not overview.failures:
        raise SpecError(f"no agent has a sync {only!r}. They have {', '.join(map(repr, names)) or 'none'}.")
    syncs = [_sync(name, overview) for name in names if only in (None, name)]
    problems = [_text(failure) for failure in overview.failures]
    problems += [
        f"the agent at {node.node}: {_text(node.unsaved)}" for node in overview.nodes if node.unsaved
    ]
    # Buffers under DDP differ as a matter of course, so that problem alone leaves a sync healthy.
    troubled = any(problem != sync["copies_differ"] for sync in syncs for problem in sync["problems"])
    return {"syncs": syncs, "problems": problems, "healthy": not problems and not troubled}


def _sync(name: str, overview: control.Overview) -> Status:
    def age(micros: int) -> float | None:
        return round(max(0, overview.unix_micros - micros) / 1e6, 3) if micros else None

    def check(found: control.LastCheck) -> Status | None:
        if not found.unix_micros:
            return None
        result = control.LastCheck.Result.Name(found.result).lower()
        fields = {"version": found.version, "result": result, "replica": found.replica}
        return fields | {"message": _text(found.message), "age_seconds": age(found.unix_micros)}

    states = {node.node: node.syncs[name] for node in overview.nodes if name in node.syncs}
    known = next((state.roster for state in states.values() if state.HasField("roster")), None)
    roster = control.Roster() if known is None else known
    last = roster.last_update
    update = {
        "step": last.step if last.HasField("step") else None,
        "mode": "delta" if last.delta else "full",
        "reason": _text(last.reason),
        "wire_bytes": last.wire_bytes,
        "age_seconds": age(last.unix_micros),
    }
    coordinator = next(iter(states.values())).coordinator
    sync: Status = {
        "name": name,
        "coordinator": _address(coordinator),
        "coordinator_name": _name(coordinator),
        "version": None if known is None else last.version,
        "lora": roster.lora or None,
        "last_update": update if last.version else None,
        "last_check": check(roster.last_check),
        "last_audit": check(roster.last_audit),
        "copies_differ": _text(roster.copies_differ),
        "exclude": [
            {"glob": _text(each.glob), "trainer": _matches(each.trainer), "replicas": _matches(each.replicas)}
            for each in roster.exclusions
        ],
        "trainer": _rank_group(roster.trainer)
        | {"publishing_seconds": age(roster.publishing_since_micros), "detail": _trainer_detail(roster)},
        "replicas": [
            _replica(replica, last.version, age(replica.behind_since_micros)) for replica in roster.replicas
        ],
        "groups": [
            {"name": each.name, "joined": each.joined, "min_replicas": each.min_replicas}
            for each in roster.groups
        ],
        "gone": [
            {
                "group": each.group,
                "name": each.name,
                "lost": each.lost,
                "cause": _text(each.cause),
                "age_seconds": age(each.unix_micros),
            }
            for each in roster.departures
        ],
        "nodes": [_node(address, state) for address, state in sorted(states.items())],
    }
    unheard = " ".join(map(_text, overview.failures))
    for replica in sync["replicas"]:
        for address, node in zip(replica["nodes"], replica["node_names"], strict=True):
            if re.search(rf"{re.escape(address)}\b", unheard):
                replica["detail"] = f"its agent at {node} does not answer"
                break
    return sync | {"problems": _problems(sync, roster, states)}


def _name(agent: str) -> str:
    """In Kubernetes an agent is known as `node@host:port`. Elsewhere its address stands for its node."""
    return agent.partition("@")[0]


def _address(agent: str) -> str:
    return agent.rpartition("@")[2]


def _rank_group(group: control.RankGroupState) -> Status:
    return {
        "ranks": group.ranks,
        "world_size": group.world_size,
        "nodes": [*map(_address, group.nodes)],
        "node_names": [*map(_name, group.nodes)],
        "pods": list(group.pod_names),
    }


def _matches(matches: control.Matches) -> Status | None:
    if not matches.known:
        return None
    return {
        "tensors": matches.tensors,
        "trained": matches.trained,
        "examples": [*map(_text, matches.examples)],
    }


def _trainer_detail(roster: control.Roster) -> str:
    trainer = roster.trainer
    return _text(trainer.refusal or roster.publish_awaits or trainer.failure or trainer.absent)


def _replica(replica: control.ReplicaState, newest: int, behind: float | None) -> Status:
    state = control.ReplicaState.Activity.Name(replica.activity).lower()
    tiers = tiers_from_message(pb.Tiers.FromString(replica.tiers))
    return {
        "group": replica.group,
        "name": replica.name,
        **_rank_group(replica.rank_group),
        "version": replica.version,
        "lag_versions": 0 if state == "offloaded" else max(0, newest - replica.version),
        "lag_seconds": behind or 0,
        "stale": replica.stale,
        "in_doubt": replica.in_doubt,
        "state": state,
        "detail": _text(replica.detail),
        "tiers": {name: dataclasses.asdict(tier) for name, tier in tiers.items()},
    }


def _node(agent: str, state: control.SyncState) -> Status:
    return {
        "name": _name(agent),
        "address": _address(agent),
        "bytes": state.host_memory,
        "peak_bytes": state.host_memory_peak,
        "limit_bytes": state.host_memory_limit,
        "tags": {held.tag: held.bytes for held in state.tags},
        "holders": [
            {"owner": _text(held.owner), "tag": held.tag, "bytes": held.bytes} for held in state.holders
        ],
        "gpu_fallback": _text(state.fallback),
    }


def _problems(sync: Status, roster: control.Roster, states: dict[str, control.SyncState]) -> list[str]:
    problems = _disagreements(states)
    if sync["version"] is None:
        problems.append(
            f"the coordinator at {sync['coordinator_name']} did not answer, or is not among --agents."
        )
    if cause := roster.trainer.refusal or roster.trainer.failure:
        problems.append(f"the trainer cannot publish: {_text(cause)}")
    if roster.detector_fallback:
        problems.append(f"detector AdamW keeps sending tensors whole: {_text(roster.detector_fallback)}")
    problems += filter(None, map(_replica_problem, sync["replicas"]))
    for gone in sync["gone"]:
        if gone["lost"]:
            who = f"replica {gone['group']}/{gone['name']}" if gone["name"] else "the trainer"
            problems.append(f"{who} was lost {duration(gone['age_seconds'])} ago: {gone['cause']}")
    for group in sync["groups"] if roster.trainer.ranks and sync["version"] else ():
        if group["joined"] < group["min_replicas"]:
            problems.append(
                f"group {group['name']} has {group['joined']} of its minReplicas, {group['min_replicas']}."
            )
    for address, state in sorted(states.items()):
        causes = (state.refusal, state.link_failure, state.pressure)
        problems += [f"on {_name(address)}, {_text(cause)}" for cause in causes if cause]
    if sync["copies_differ"]:
        problems.append(sync["copies_differ"])
    return problems


def _replica_problem(replica: Status) -> str:
    if replica["state"] in _TROUBLED:
        verdict = _TROUBLED[replica["state"]]
    elif replica["in_doubt"]:
        verdict = "has lost its version"
    elif replica["stale"]:
        verdict = "is stale"
    else:
        return ""
    # A first update that was cut short leaves no trace, so such a replica looks like one that has had none.
    unproven = replica["in_doubt"] or (replica["state"] == "idle" and not replica["version"])
    where = f" (pod {replica['pods'][0]})" if replica["pods"] else ""
    problem = f"replica {replica['group']}/{replica['name']}{where} {verdict}: {replica['detail']}"
    return f"{problem}\n{_MEND}" if unproven else problem


def _disagreements(states: dict[str, control.SyncState]) -> list[str]:
    """Finds agents whose configurations differ, as after an `apply` that named only some of them."""
    advice = "Run `weightsync apply` with all of them in --agents."
    coordinators = sorted({state.coordinator for state in states.values()})
    if len(coordinators) > 1:
        return [
            f"the agents follow {len(coordinators)} coordinators, {' and '.join(coordinators)}, and no "
            f"version passes from one's ranks to another's. {advice}"
        ]
    by_spec = {state.spec_hash: address for address, state in states.items() if state.spec_hash}
    if len(by_spec) > 1:
        return [f"the agents at {' and '.join(sorted(by_spec.values()))} have different specs. {advice}"]
    return []


def _text(data: bytes) -> str:
    return data.decode(errors="replace")
