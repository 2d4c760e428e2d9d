"""A job whose features, and whose mishaps, are all drawn from one seed.

The ranks are threads, and the agents are real. What an engine should hold is worked out here, with torch.
"""

import contextlib
import math
import os
import random
import signal
import time
from functools import partial

import peft
import torch
from torch import nn

import weightsync
from harness import MIB, bits, held, part, together
from interrupts import Interrupt
from weightsync import BudgetError, CheckError, Publisher, Shard, Subscriber, Timeout, Unavailable
from weightsync.cluster import Agent, configure

STEPS = 6
TRIES = 12
SCALE = 2
DRAFT = "draft.weight"  # Only engines have it, and it is excluded.


class Trainer:
    def __init__(self, draw, lora):
        self.lora = lora
        sizes = {"big": (1024, 700), "gate": (64, 96), "up": (64, 96)}
        model = nn.ModuleDict({name: nn.Linear(*size) for name, size in sizes.items()})
        model.register_buffer("count", torch.zeros(5, dtype=torch.int64))
        if lora != "None":
            config = peft.LoraConfig(r=4, lora_alpha=4 * SCALE, target_modules=["big", "up"])
            model = peft.get_peft_model(model, config)
        self.model = model.to(draw.choice([torch.float32, torch.float32, torch.bfloat16]))
        self.optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad])
        self.world_size = draw.choice([1, 2, 3])
        self.axis = None if lora == "Merged" else draw.choice([None, 0, 1])

    def source(self, rank):
        if self.axis is None:
            return self.model
        return lambda: part(self.tensors(), rank, self.world_size, self.axis)

    def tensors(self):
        return {
            name.removeprefix("base_model.model.").replace(".base_layer", "").replace(".default", ""): tensor
            for name, tensor in self.model.state_dict(keep_vars=True).items()
        }

    @torch.no_grad()
    def train(self, draw):
        (group,) = self.optimizer.param_groups
        group["lr"] = draw.choice([0, 1e-6, 1e-6, 1e-5, 1e-2])
        for parameter in group["params"]:
            parameter.grad = torch.randn_like(parameter)
        self.optimizer.step()
        for name, tensor in self.tensors().items():
            if self.lora == "Merged" and ".lora_" in name:  # so that their product is exact
                tensor.copy_(torch.randint(-8, 8, tensor.shape) / 256)
        self.tensors()["count"] += 1

    @torch.no_grad()
    def published(self):
        tensors = {name: tensor.clone() for name, tensor in self.tensors().items()}
        for layer in ("big", "up") if self.lora == "Merged" else ():
            a, b = (tensors.pop(f"{layer}.lora_{factor}.weight").float() for factor in "AB")
            weight = tensors[f"{layer}.weight"]
            weight.copy_(weight.float() + SCALE * (b @ a))
        return tensors


class EngineRank:
    """`loader` says what is left to it: "nothing", "some", "all", or all and with "no target"."""

    def __init__(self, start, place, dtype, loader, adapter, **where):
        self._place, self._dtype = place, dtype
        start = {**start, DRAFT: torch.randn(32, 32)}
        self._draft = start[DRAFT]
        self._shards = {shard.name: shard for shard in part(start, *place)}
        self.memory = {name: self._cast(shard.tensor).clone() for name, shard in self._shards.items()}
        loaded = {name for name in start if (".lora_" if adapter else "gate.") in name}
        self._target = {
            "nothing": self.memory,
            "some": {name: tensor for name, tensor in self.memory.items() if name not in loaded},
            "all": self.memory,
            "no target": {},
        }[loader]
        target = self._target
        if loader in ("nothing", "some"):
            target = [Shard(n, t, self._shards[n].offset, self._shards[n].shape) for n, t in target.items()]
        hooks = {"load": self._load, "load_dtype": dtype} if loader != "nothing" else {}
        self.subscriber = Subscriber(target, rank=place[0], world_size=place[1], **hooks, **where)
        # An adapter's loader is given no buffers.
        self._unsynced = {"count"} if adapter and loader == "no target" else set()

    def _cast(self, tensor):
        return tensor.to(self._dtype) if tensor.is_floating_point() else tensor

    def _load(self, weights):
        for name, tensor in weights:
            self.memory[name].copy_(part({name: tensor}, *self._place)[0].tensor)

    def sleep(self):
        self.subscriber.offload()
        for tensor in self._target.values():
            tensor.untyped_storage().fill_(0xA5)

    def wrong(self, published):
        return [
            shard.name
            for shard in part({**published, DRAFT: self._draft}, *self._place)
            if shard.name not in self._unsynced
            and not torch.equal(bits(self.memory[shard.name]), bits(self._cast(shard.tensor)))
        ]


class Job:
    def __init__(self, seed, folder, stack):
        torch.manual_seed(seed)
        self.draw = draw = random.Random(seed)
        self.log = []
        """What was drawn and what went wrong, for the message of a failure."""
        self._stack, self._folders = stack, [folder / str(node) for node in range(draw.choice([1, 2, 3, 3]))]
        self.agents = [self._start(each) for each in self._folders]
        self.trainer = Trainer(draw, draw.choice(["None", "None", "Adapter", "Merged"]))
        self.versions = {}  # by step
        self.limit = None
        self.change_spec()
        self._interrupts = {}
        self._join_trainer()
        self._join_engines()
        self._windows = max(held(agent, "window") for agent in self.agents)

    def run(self):
        draw = self.draw
        for step in range(1, STEPS + 1):
            self.trainer.train(draw)
            mishaps = [
                self.change_spec,
                self.set_limit,
                self.restart,
                self.interrupt,
                self.edit,
                self.diverge,
            ]
            for mishap in draw.sample(mishaps, draw.choice([0, 1, 1, 2])):
                self.log.append(f"step {step}: {mishap.__name__}")
                mishap()
            self.versions[step] = self.trainer.published()
            replicas = [replica for replica in self.replicas if step == STEPS or draw.random() < 0.8]
            self._retry(partial(self._sync, step, replicas))
            for replica in replicas:
                if step < STEPS and draw.random() < self._sleepiness:
                    self.log.append(f"step {step}: {replica[0].subscriber.replica} sleeps")
                    self._retry(partial(self._sleep, step, replica))

    def change_spec(self):
        choice = self.draw.choice
        transfer = choice([{}, {}, {"mode": "Full"}, {"detector": "AdamW"}, {"fullEvery": 2}])
        checker = {"audit": choice(["Never", "Startup", "Periodic"]), "auditEvery": choice([1, 2])}
        self.spec = {
            "transfer": {"timeout": "3s", "exclude": ["draft.*"], **transfer},
            "lora": {"mode": self.trainer.lora},
            "checker": {**checker, "scope": choice(["Auto", "All"]), "rejectNonFinite": choice([None, True])},
            "rollouts": [{"keepBase": choice(["Auto", "Auto", "Always", "Never"])}],
        }
        self._configure()

    def set_limit(self):
        self.limit = int(self._windows + self.draw.choice([0.25, 1, 2, 4, 8]) * MIB)
        self._configure()

    def restart(self):
        node = self.draw.randrange(len(self.agents))
        old = self.agents[node]
        self.log.append(f"agent {node} is killed")
        os.kill(old.pid, signal.SIGKILL)
        old.close()
        self.agents[node] = self._start(self._folders[node], listen=old.address)
        self._configure()

    def interrupt(self):
        """Of one of the next few calls, on any rank."""
        self._interrupts[self.draw.randrange(8)] = Interrupt(int(2 ** self.draw.uniform(0, 10)))

    def edit(self):
        """Behind torch's back, and so of a frozen base too, unless some engine has no place for that."""
        if not self._blind:
            self.trainer.tensors()["big.weight"].data[self.draw.randrange(700), 5] += 1

    def diverge(self):
        weight = self.trainer.tensors()[
            "up.lora_B.weight" if self.trainer.lora != "None" else "up.weight"
        ].data
        weight[3, 2], before = math.nan, weight[3, 2].clone()

        def refused():
            errors = self._outcomes([partial(rank.publish, -1, will_serve=True) for rank in self.publishers])
            assert all(isinstance(error, BaseException) for error in errors), errors
            if not any(isinstance(error, CheckError) for error in errors):
                raise errors[0]

        self._retry(refused)
        weight[3, 2] = before

    def _start(self, folder, **options):
        folder.mkdir(exist_ok=True)
        return self._stack.enter_context(Agent(folder, **options))

    def _configure(self):
        spec = {**self.spec, "hostMemory": {"limit": self.limit}}
        self.log.append(str(spec))
        configure(self.agents, {"default": spec})

    def _join_trainer(self):
        trainer, nodes = self.trainer, self.draw.choice([[0], [0], [0, 1], [1]])
        self.log.append(f"trainer: {trainer.world_size} ranks on {nodes}, axis {trainer.axis}")
        self.publishers = [
            self._stack.enter_context(
                Publisher(
                    trainer.source(rank),
                    optimizer=trainer.optimizer,
                    rank=rank,
                    world_size=trainer.world_size,
                    socket=self.agents[nodes[rank % len(nodes)] % len(self.agents)].socket,
                )
            )
            for rank in range(trainer.world_size)
        ]

    def _join_engines(self):
        """Replicas mostly share a layout, so that their nodes relay."""
        draw, adapter = self.draw, self.trainer.lora == "Adapter"
        self._sleepiness = draw.choice([0, 0.3, 0.9])
        self.replicas, self._blind = [], False
        for number in range(draw.choice([1, 2, 3])):
            if number == 0 or draw.random() < 0.25:
                size, axis = draw.choice([1, 2]), draw.choice([0, 1])
                dtype = draw.choice([torch.bfloat16, torch.bfloat16, torch.float16, torch.float32])
                loader = draw.choice(["nothing", "nothing", "some", "no target"] + ["all"] * (not adapter))
            start = self.trainer.published()
            self._blind |= (blind := adapter and loader == "no target")
            if not blind and draw.random() < 0.5:
                start = {name: torch.randn(t.shape).to(t.dtype) for name, t in start.items()}
            node = -1 - number % len(self.agents)
            self.log.append(f"r{number}: {size} ranks on {node}, axis {axis}, {dtype}, loader {loader}")
            where = {"replica": f"r{number}", "socket": self.agents[node].socket}
            ranks = [EngineRank(start, (n, size, axis), dtype, loader, adapter, **where) for n in range(size)]
            self.replicas.append(ranks)
            for rank in ranks:
                self._stack.enter_context(rank.subscriber)

    def _sync(self, step, replicas):
        def update(rank):
            report = rank.subscriber.update(version)
            assert (report.step, rank.wrong(self.versions[step])) == (step, []), report

        version = self._together([partial(p.publish, step, will_serve=True) for p in self.publishers])[
            0
        ].version
        with contextlib.ExitStack() as serving:
            for publisher in self.publishers:
                serving.enter_context(publisher.serving())
            self._together([partial(update, rank) for replica in replicas for rank in replica])

    def _sleep(self, step, replica):
        if any("call update once more" in line for line in self.log[-2:]):
            self._sync(step, [replica])
        self._together([rank.sleep for rank in replica])

    def _outcomes(self, calls):
        interrupts = self._interrupts
        self._interrupts = {n - len(calls): each for n, each in interrupts.items() if n >= len(calls)}
        return together(
            *(partial(interrupts[n].during, c) if n in interrupts else c for n, c in enumerate(calls))
        )

    def _together(self, calls):
        results = self._outcomes(calls)
        errors = [result for result in results if isinstance(result, BaseException)]
        if errors:  # The worst, so that one which may be tried again hides no other.
            raise min(errors, key=lambda error: (self._passes(error), not isinstance(error, BudgetError)))
        return results

    def _passes(self, error):
        budget = isinstance(error, BudgetError) and self.limit is not None
        return budget or isinstance(error, Timeout | Unavailable | KeyboardInterrupt)

    def _retry(self, action):
        """As the docs tell users to. Only an error that names memory may be cured by more of it."""
        for _ in range(TRIES):
            try:
                return action()
            except (weightsync.Error, KeyboardInterrupt) as error:
                self.log.append(f"{type(error).__name__}: {error}")
                if not self._passes(error):
                    raise
                if isinstance(error, BudgetError):
                    self.limit += 4 * MIB
                    self._configure()
                time.sleep(0.1)
        raise AssertionError(f"{TRIES} tries were not enough")
