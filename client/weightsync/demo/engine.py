"""One replica of the rollout engine."""

import copy
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers

import weightsync
from weightsync.demo import checkpoint, fp8, lora, memory, task

# PEFT sums in another order, so a few of its merged weights round the other way.
MERGED_TOLERANCE = 0.01


@dataclass(frozen=True)
class Comparison:
    """How many of an engine's logits differ from a fresh load's, and from its own at the start."""

    logits: int
    unlike_fresh: int
    unlike_start: int


@dataclass(frozen=True)
class Sizes:
    quantized_layers: int
    bytes: int
    bytes_in_bf16: int


def _in_float32(model: Any) -> Any:
    """A copy. FP8 codes stay as they are."""
    model = copy.deepcopy(model)
    for tensor in *model.parameters(), *model.buffers():
        if tensor.dtype == torch.bfloat16:
            tensor.data = tensor.data.float()
    return model


class Engine:
    def __init__(
        self,
        folder: Path,
        device: str,
        socket: str,
        replica: str,
        seed: int,
        mode: str | None,
        quantized: bool = False,
        sync: str = "default",
    ) -> None:
        torch.manual_seed(seed)
        self._folder, self._device, self._mode, self._quantized = folder, device, mode, quantized
        self._tokenizer: Any = transformers.AutoTokenizer.from_pretrained(folder)
        self._model = self._in_format(checkpoint.load(folder, torch.bfloat16, device))
        if mode == "adapter":
            self._model = lora.adapt(self._model)
        self._start_logits = self._own_logits()
        self._released: memory.Released | None = None
        self._subscriber = weightsync.Subscriber(
            self._model,
            sync,
            replica=replica,
            rank=0,
            world_size=1,
            socket=socket,
            quantization=fp8.CONFIG if quantized else None,
        )

    def sizes(self) -> Sizes:
        layers = [module for module in self._model.modules() if isinstance(module, fp8.Linear)]
        parameters = list(self._model.parameters())
        floats = sum(each.numel() for each in parameters) - sum(
            each.weight_scale_inv.numel() for each in layers
        )
        return Sizes(len(layers), sum(each.nbytes for each in parameters), floats * torch.bfloat16.itemsize)

    def update(self, version: int) -> tuple[weightsync.Report, float]:
        """The report, and the seconds for which the engine stood still."""
        if self._released is not None:
            self._released.reallocate()
            self._released = None
        start = time.monotonic()
        report = self._subscriber.update(min_version=version)
        return report, time.monotonic() - start

    def offload(self) -> int:
        """Frees the weights, and keeps no copy. Returns their size in bytes."""
        self._subscriber.offload()
        self._released = memory.Released(self._model.parameters(), keep=False)
        return self._released.bytes

    @torch.no_grad()
    def generate(self, prompt: str) -> task.Group:
        """Samples the model's own distribution, which a checkpoint's generation settings would bend."""
        prompt_tokens = self._encode(prompt)
        tokens, cache, sampled = prompt_tokens.expand(task.SAMPLES_PER_PROMPT, -1), None, []
        for _ in range(task.NEW_TOKENS):
            output = self._model(tokens, past_key_values=cache, use_cache=True, logits_to_keep=1)
            tokens = torch.multinomial(output.logits[:, -1].float().softmax(-1), 1)
            cache = output.past_key_values
            sampled.append(tokens)
        completions = torch.cat(sampled, dim=1).tolist()
        texts = self._tokenizer.batch_decode(completions, skip_special_tokens=True)
        return task.Group(prompt_tokens[0].tolist(), completions, texts)

    def compare(self, folder: Path) -> Comparison:
        logits, fresh = self._own_logits(), self._probe(self._in_format(self._load_trained(folder)))
        unlike = logits != fresh
        if self._mode == "merged":
            moved = float((fresh - self._start_logits).abs().max())
            unlike = ~torch.isclose(logits, fresh, rtol=0, atol=MERGED_TOLERANCE * moved)
        return Comparison(logits.numel(), int(unlike.sum()), int((logits != self._start_logits).sum()))

    def _load_trained(self, folder: Path) -> Any:
        if self._mode == "merged":
            return lora.load_merged(checkpoint.load(self._folder, torch.float32, self._device), folder)
        if self._mode == "adapter":
            return lora.load(checkpoint.load(self._folder, torch.bfloat16, self._device), folder)
        return checkpoint.load(folder, torch.bfloat16, self._device)

    def _in_format(self, model: Any) -> Any:
        return fp8.convert(model) if self._quantized else model

    def _own_logits(self) -> torch.Tensor:
        # In bf16, one weight that is rounded the other way changes the rounding of all that follows.
        return self._probe(_in_float32(self._model) if self._mode == "merged" else self._model)

    @torch.no_grad()
    def _probe(self, model: Any) -> torch.Tensor:
        logits: torch.Tensor = model(self._encode(task.PROMPTS[0]), use_cache=False).logits
        return logits

    def _encode(self, text: str) -> torch.Tensor:
        tokens = self._tokenizer.encode(text)
        if not tokens:
            raise ValueError("the checkpoint has no usable tokenizer. Save one into its folder.")
        return torch.tensor([tokens], device=self._device)
