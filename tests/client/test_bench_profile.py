"""The profile's arithmetic, on lines as `perf script` prints them, and then the command itself."""

import re
import subprocess
import sys

import pytest

from bench import checkout, perf, profile, rig
from bench.profile import Kind, Role
from bench.ranks import Call

ROLES = {1: Role.TRAINER, 2: Role.ENGINE, 3: Role.AGENT}


def sample(pid, time, symbol="f", file="/lib/libtorch_cpu.so", address="7f00"):
    return perf.parse(f"  {pid} {time:.6f}:    2000000      {address} {symbol} ({file})")


@pytest.mark.parametrize(
    ("pid", "symbol", "file", "kind"),
    [
        (1, "[unknown]", "/lib/libweightsync_rank.so", Kind.LIBRARY),
        (2, "at::(anonymous namespace)::f<void (int)>", "/lib/libtorch_cpu.so", Kind.PYTHON),
        (3, "weightsync::N_AVX2::SumKeyedRows<unsigned short>", "/bin/weightsync-agent", Kind.KERNELS),
        (3, "weightsync::EncodeSparse[abi:cxx11]", "/bin/weightsync-agent (deleted)", Kind.KERNELS),
        (3, "__memmove_avx_unaligned_erms", "/lib/libc.so.6", Kind.COPIES),
        (3, "[unknown]", "/lib/libgrpc.so.29", Kind.GRPC),
        (3, "weightsync::pb::Report::Clear", "/bin/weightsync-agent", Kind.GRPC),
        (3, "[unknown]", "/lib/libcrypto.so.3", Kind.OPENSSL),
        (3, "[unknown]", "/lib/libxxhash.so.0.8.1", Kind.XXHASH),
        (3, "XXH3_hashLong_64b_withSeed", "/bin/weightsync-agent", Kind.XXHASH),
        (3, "weightsync::transport::BufferPool::Take", "/bin/weightsync-agent", Kind.TRANSPORT),
        (3, "asio::detail::epoll_reactor::run", "/bin/weightsync-agent", Kind.TRANSPORT),
        (3, "malloc", "/lib/libc.so.6", Kind.REST),
    ],
)
def test_a_sample_has_a_kind(pid, symbol, file, kind):
    assert profile.kind_of(ROLES[pid], sample(pid, 1, symbol, file)) is kind


@pytest.mark.parametrize(
    ("symbol", "kind"),
    [
        ("rep_movs_alternative", Kind.LINUX_COPIES),
        ("_copy_to_iter", Kind.LINUX_COPIES),
        ("tcp_sendmsg_locked", Kind.LINUX_TCP),
        ("__skb_datagram_iter", Kind.LINUX_TCP),
        ("finish_task_switch.isra.0", Kind.LINUX),
        ("clear_page_erms", Kind.LINUX),
    ],
)
def test_a_sample_in_linux_has_a_kind(symbol, kind):
    assert profile.kind_of(Role.AGENT, sample(3, 1, symbol, "[kernel.kallsyms]", "ffffffff81000000")) is kind


def test_only_samples_inside_the_updates_count():
    updates = [rig.Update([Call(at, at + 1, None)], [Call(at - 1, at + 2, None)], 0) for at in (10, 20)]
    samples = [sample(1, time) for time in (9.5, 10.5, 11.5, 15, 21, 23)]
    samples += [sample(3, 11, "memcpy_orig", "[kernel.kallsyms]", "ffffffff81000000"), sample(4, 11)]
    found = profile.summarize(samples, ROLES, updates)

    assert found.kinds == {(Role.TRAINER, Kind.PYTHON): 3, (Role.AGENT, Kind.LINUX): 1}
    text = profile.render({"Delta": found}, symbols=1)
    assert "| **All** |  | **4** |" in text
    assert "| Trainer ranks | 3.0 | `f` in libtorch_cpu.so |" in text


@pytest.mark.long
def test_the_command_samples_every_role():
    command = [sys.executable, "-m", "bench.profile", "--workloads", "full", "--mib", "32", "--repeats", "2"]
    output = subprocess.check_output(command, cwd=checkout.ROOT, text=True)
    assert set(re.findall(r"^\| ([\w ]+) \|", output, re.MULTILINE)) > {role.value for role in Role}
