"""One FSDP2 rank of the trainer."""

import time
from collections.abc import Sequence
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

import weightsync
from weightsync._safetensors import file as safetensors_file
from weightsync.demo import checkpoint, lora, memory, task


def learning_rate(adapted: bool) -> float:
    return lora.LEARNING_RATE if adapted else 3e-6


class Trainer:
    def __init__(
        self,
        folder: Path,
        device: str,
        socket: str,
        rank: int,
        ranks: int,
        rendezvous: Path,
        adapted: bool,
        syncs: Sequence[str],
    ) -> None:
        self._device = torch.device(device)
        if self._device.type == "cuda":
            torch.cuda.set_device(self._device)
        backend = "nccl" if self._device.type == "cuda" else "gloo"
        dist.init_process_group(
            backend, store=dist.FileStore(str(rendezvous), ranks), rank=rank, world_size=ranks
        )
        mesh = init_device_mesh(self._device.type, (ranks,))

        self._model = checkpoint.load(folder, torch.float32, device)
        blocks = [
            m for m in self._model.modules() if type(m).__name__ in (self._model._no_split_modules or ())
        ]
        self._adapted = adapted
        if adapted:
            self._model = lora.adapt(self._model)
        for module in [*reversed(blocks), self._model]:
            fully_shard(module, mesh=mesh, reshard_after_forward=False)
        trained = [parameter for parameter in self._model.parameters() if parameter.requires_grad]
        self._optimizer = torch.optim.AdamW(trained, lr=learning_rate(adapted), fused=True)
        self._publishers = {sync: weightsync.Publisher(self._model, sync, socket=socket) for sync in syncs}
        self._released: memory.Released | None = None

    def learn(self, group: task.Group) -> None:
        """One policy-gradient step. The samples came from this version of the weights, so it has no ratio."""
        completions = torch.tensor(group.completions, device=self._device)
        prompts = torch.tensor(group.prompt, device=self._device).expand(len(completions), -1)
        advantages = torch.tensor(task.advantages(group.rewards), device=self._device)

        inputs = torch.cat([prompts, completions[:, :-1]], dim=1)
        logits = self._model(inputs, use_cache=False).logits[:, -completions.shape[1] :]
        log_probabilities = logits.log_softmax(-1).gather(-1, completions[..., None]).squeeze(-1)
        loss = -(advantages[:, None] * log_probabilities).mean()
        loss.backward()
        self._optimizer.step()
        self._optimizer.zero_grad()
        if self._device.type == "cuda":
            torch.cuda.synchronize()  # Or the step's queued kernels would be counted as stall.

    def publish(self, step: int, sync: str = "default") -> tuple[weightsync.Report, float]:
        """The report, and the seconds for which training stood still."""
        start = time.monotonic()
        report = self._publishers[sync].publish(step=step)
        return report, time.monotonic() - start

    def offload(self) -> None:
        """Moves the weights out of the memory that they were published from. Call it after `publish`."""
        self._released = memory.Released(self._model.parameters(), keep=True)

    def wake(self) -> None:
        if self._released is not None:
            self._released.reallocate()
            self._released = None

    def save(self, folder: Path) -> None:
        """Writes a checkpoint the ordinary way, by gathering, in which WeightSync has no part."""
        state = {
            name: (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).cpu()
            for name, tensor in self._model.state_dict().items()
            if not self._adapted or ".lora_" in name
        }
        if dist.get_rank() != 0:
            return
        if self._adapted:
            lora.save(self._model, state, folder)
        else:
            self._model.config.save_pretrained(folder)
            safetensors_file.save(folder / "model.safetensors", state)
