"""Holds the real client to conversations.txt, which describes its own format."""

import contextlib
import fcntl
import json
import os
import socket
import struct
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from google.protobuf import text_format

import weightsync
from weightsync._proto import window_pb2 as pb

NAMES = "w0", "w1.lora_A"
ROWS, COLUMNS = 12, 24
WINDOW_BYTES = 1536
LONGEST_WAIT = 60
ERRORS = {
    "UNAVAILABLE": weightsync.Unavailable,
    "SUPERSEDED": weightsync.Unavailable,
    "SPEC": weightsync.SpecError,
    "CHECK": weightsync.CheckError,
    "BUDGET": weightsync.BudgetError,
    "TIMEOUT": weightsync.Timeout,
    "OWN": RuntimeError,
}


def read_table():
    """Returns the ignored fields, and each conversation's lines as number, verb and argument."""
    lines = []
    for number, text in enumerate(Path(__file__).with_name("conversations.txt").read_text().splitlines(), 1):
        if text.startswith(" "):
            lines[-1][2] += text
        elif text and not text.startswith("#"):
            verb, _, argument = text.partition(" ")
            lines.append([number, verb, argument])
    ignored, blocks, block = set(), {"define": {}, "conversation": {}}, []
    for number, verb, argument in lines:
        if verb == "ignore":
            ignored = set(argument.split())
        elif verb in blocks:
            block = blocks[verb][argument] = []
        elif verb == "use":
            block += blocks["define"][argument]
        else:
            block.append((number, verb, argument))
    return ignored, blocks["conversation"]


IGNORED, CONVERSATIONS = read_table()


def clear_ignored(actual, expected):
    """Clears the ignored fields of `actual` that `expected` does not set."""
    wanted = dict(expected.ListFields())
    for field, value in actual.ListFields():
        if field not in wanted:
            if field.name in IGNORED:
                actual.ClearField(field.name)
        elif hasattr(value, "ListFields"):
            clear_ignored(value, wanted[field])
        elif field.message_type:
            for pair in zip(value, wanted[field], strict=False):
                clear_ignored(*pair)


class ScriptedAgent:
    """The agent's end of the rank's connections."""

    def __init__(self, folder):
        self.path = f"{folder}/socket"
        self._listener = socket.create_server(self.path, family=socket.AF_UNIX)
        self._listener.settimeout(LONGEST_WAIT)
        self._socket = None
        self._window = os.memfd_create("window", os.MFD_ALLOW_SEALING)
        os.ftruncate(self._window, WINDOW_BYTES)
        fcntl.fcntl(self._window, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW)

    def accept(self):
        """Takes the next connection, up to its join."""
        self._socket, _ = self._listener.accept()
        self._socket.settimeout(LONGEST_WAIT)
        self.send(pb.ToRank(welcome=pb.Welcome(protocol=self.receive().hello.protocol)))

    def receive(self):
        (length,) = struct.unpack("<I", self._read(4))
        return pb.ToAgent.FromString(self._read(length))

    def send(self, message):
        body = message.SerializeToString()
        window = [self._window] if message.HasField("joined") else []
        socket.send_fds(self._socket, [struct.pack("<I", len(body)) + body], window)

    def send_write(self, shard, value):
        """The list has one step, as docs/formats.md lays it out."""
        write, axes, bfloat16, width, data_offset = 4, 2, 2, 2, 192
        step = struct.pack("<4B4xI4xQ24x", write, axes, bfloat16, width, shard, data_offset)
        step += struct.pack("<8I", 0, ROWS, 0, COLUMNS, 0, COLUMNS, 0, 1)
        os.pwrite(self._window, step.ljust(data_offset, b"\0") + struct.pack("<H", value) * ROWS * COLUMNS, 0)
        self.send(pb.ToRank(batch=pb.Batch(list_bytes=len(step), writes=True)))

    def hang_up(self):
        if self._socket is not None:
            self._socket.close()

    def close(self):
        self._listener.close()
        self.hang_up()
        os.close(self._window)

    def _read(self, size):
        data = b""
        while len(data) < size:
            chunk = self._socket.recv(size - len(data))
            assert chunk, "the rank has hung up"
            data += chunk
        return data


class Conversation:
    """Has a method for each verb. The rank runs on a thread of its own, so that the script can answer it."""

    def __init__(self, agent, thread):
        self._agent, self._thread = agent, thread
        self._tensors = {name: torch.zeros(ROWS, COLUMNS, dtype=torch.bfloat16) for name in NAMES}
        self._rank = self._call = self._raise_in = None
        self._tokens = set()

    def trainer(self, _):
        # The AdamW detector cannot follow a step that is taken in bfloat16.
        parameters = {name: torch.nn.Parameter(tensor.float()) for name, tensor in self._tensors.items()}
        self._make(weightsync.Publisher, parameters, optimizer=torch.optim.AdamW(parameters.values()))

    def engine(self, argument):
        kind, *hook = argument.split()
        first = weightsync.Shard(NAMES[0], self._tensors[NAMES[0]], (0, 0), (ROWS, COLUMNS))
        targets = {
            "target_in_place": self._tensors,
            "target_empty": {},
            "target_partial": [first],
            "target_loader_fills": self._tensors,
        }
        self._make(
            weightsync.Subscriber,
            targets[kind],
            load=None if kind == "target_in_place" else self._load,
            before_update=(lambda: None) if hook else None,
            after_update=lambda: self._raise_if_due("after_update"),
        )

    def update(self, min_version):
        self._begin(self._rank.update, *map(int, min_version.split()))

    def offload(self, _):
        self._begin(self._rank.offload)

    def publish(self, step):
        self._begin(self._rank.publish, int(step))

    def wait(self, version):
        self._begin(self._rank.wait, int(version))

    def serve(self, _):
        def block():
            with self._rank.serving():
                pass

        self._begin(block)

    def raise_in(self, place):
        self._raise_in = place

    def expect(self, text):
        expected = text_format.Parse(text, pb.ToAgent())
        if expected.HasField("join"):
            self._agent.accept()
        actual = self._agent.receive()
        if actual.HasField("join"):
            self._tokens.add(actual.join.token)
        assert len(self._tokens) == 1
        clear_ignored(actual, expected)
        assert str(actual) == str(expected)

    def send(self, text):
        self._agent.send(text_format.Parse(text, pb.ToRank()))

    def write(self, argument):
        self._agent.send_write(*map(int, argument.split()))

    def hang_up(self, _):
        self._agent.hang_up()

    def returns(self, _):
        self._call.result(LONGEST_WAIT)

    def raises(self, kind):
        with pytest.raises(ERRORS[kind]):
            self._call.result(LONGEST_WAIT)

    def holds(self, values):
        held = [tensor.view(torch.int16).unique().tolist() for tensor in self._tensors.values()]
        assert held == [[int(value)] for value in values.split()]

    def adapter_has(self, text):
        assert text in json.dumps(self._rank.adapter_config, separators=(",", ":"))

    def close(self):
        self._agent.close()
        self._thread.shutdown()
        if self._rank is not None:
            self._rank.close()

    def _make(self, role, source, **options):
        def make():
            self._rank = role(source, rank=0, world_size=1, socket=self._agent.path, **options)

        self._begin(make)

    def _begin(self, function, *arguments):
        self._call = self._thread.submit(function, *arguments)

    def _load(self, weights):
        for name, tensor in weights:
            self._raise_if_due("load")
            self._tensors[name].copy_(tensor)

    def _raise_if_due(self, place):
        if self._raise_in == place:
            self._raise_in = None
            raise RuntimeError("planned")


@pytest.mark.parametrize("name", CONVERSATIONS)
def test_the_client_holds_the_conversation(name):
    # pytest's own folders are too deep for the path of a socket.
    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.closing(Conversation(ScriptedAgent(folder), ThreadPoolExecutor(1))) as conversation,
    ):
        for number, verb, argument in CONVERSATIONS[name]:
            print(f"conversations.txt:{number}: {verb} {argument}")  # A failure shows how far it came.
            getattr(conversation, verb)(argument)
