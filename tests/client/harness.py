"""What the tests of the running product share."""

import copy
import re
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

import weightsync

INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
MIB = 1 << 20
ANY_BITS = {"rejectNonFinite": False}


def cluster(nodes=1, timeout="20s", transfer=None, **spec):
    return weightsync.local({"transfer": {"timeout": timeout, **(transfer or {})}, **spec}, nodes=nodes)


def weights(seed, rows=600, columns=2048, dtype=torch.bfloat16):
    """By default a few blocks, with a small tensor and a scalar beside them."""
    generator = torch.Generator().manual_seed(seed)
    return {
        "big": torch.randn(rows, columns, generator=generator).to(dtype),
        "small": torch.randn(300, generator=generator).to(dtype),
        "count": torch.tensor(seed),
    }


def bits(tensor):
    """The same memory as integers, which every operation supports and which compare NaNs as equal."""
    return tensor.detach().view(INTEGERS[tensor.element_size()])


def nudge(state, seed, share=0.02):
    """Moves a share of the elements by one unit in the last place, as a small optimizer step does."""
    generator = torch.Generator().manual_seed(seed)
    for tensor in state.values():
        if tensor.is_floating_point():
            bits(tensor).add_((torch.rand(tensor.shape, generator=generator) < share).to(tensor.device))


def overwrite(state, new):
    for name, tensor in state.items():
        tensor.copy_(new[name])


def poison(state):
    """Overwrites all the storage of a module or a mapping."""
    module = isinstance(state, torch.nn.Module)
    for tensor in [*state.parameters(), *state.buffers()] if module else state.values():
        tensor.untyped_storage().fill_(0xA5)


def snapshot(state):
    return copy.deepcopy(state)


def same(engine, trainer):
    return engine.keys() == trainer.keys() and all(
        torch.equal(bits(engine[name]), bits(trainer[name].to(engine[name].dtype))) for name in engine
    )


def size(state):
    return sum(tensor.nbytes for tensor in state.values())


def part(state, rank, world_size, axis=0):
    """One rank's shards. A tensor without that axis is replicated."""
    shards = []
    for name, tensor in state.items():
        offset, view = [0] * tensor.ndim, tensor
        if tensor.ndim > axis:
            offset[axis] = tensor.shape[axis] * rank // world_size
            view = tensor.narrow(
                axis, offset[axis], tensor.shape[axis] * (rank + 1) // world_size - offset[axis]
            )
        shards.append(weightsync.Shard(name, view, offset, tensor.shape))
    return shards


def background(function, *arguments, **keywords):
    pool = ThreadPoolExecutor(1)
    future = pool.submit(function, *arguments, **keywords)
    pool.shutdown(wait=False)
    return future


def together(*functions):
    """Runs them at once, as ranks would, and gives each one's result or error."""
    futures = [background(function) for function in functions]
    return [future.exception() or future.result() for future in futures]


def scrape(agent):
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(agent.metrics_url) as response:
        return response.read().decode()


def metric(agent, name, **labels):
    """The sum of the matching series, of which there must be one at least."""
    values = [
        float(value)
        for found, text, value in re.findall(r"^(\w+)(?:\{(.*)\})? (\S+)$", scrape(agent), re.MULTILINE)
        if found == f"weightsync_{name}" and all(f'{key}="{want}"' in text for key, want in labels.items())
    ]
    assert values, f"no series of {name} with {labels}"
    return sum(values)


def held(agent, tag=None):
    return metric(agent, "host_memory_bytes", **({"tag": tag} if tag else {}))


def status(agent, field):
    """From /proc: a count, or kibibytes."""
    return int(re.search(rf"{field}:\s+(\d+)", Path(f"/proc/{agent.pid}/status").read_text())[1])


def eventually(condition, seconds=10):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.02)


def write_cgroup_fixture(folder, version, limit, used, cache=0):
    """Plain files in the kernel's formats. Nothing is charged to them."""
    files = {
        1: {
            "memory.limit_in_bytes": limit,
            "memory.usage_in_bytes": used + cache,
            "memory.stat": f"inactive_file 0\ntotal_cache {used + cache}\ntotal_inactive_file {cache}",
            "memory.oom_control": "oom_kill_disable 0\nunder_oom 0\noom_kill 3",
        },
        2: {
            "memory.max": limit,
            "memory.current": used + cache,
            "memory.stat": f"file {used + cache}\nshmem {used}\ninactive_file {cache}",
            "memory.events": "oom 5\noom_kill 3\noom_group_kill 0",
        },
    }[version]
    for name, text in files.items():
        (folder / "next").write_text(f"{text}\n")
        (folder / "next").replace(folder / name)
