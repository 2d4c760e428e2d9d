"""One replica of the rollout engine."""

import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers

import weightsync
from weightsync.demo import checkpoint, task


@dataclass(frozen=True)
class Comparison:
    """How many of an engine's logits differ from a fresh load's, and from its own at the start."""

    logits: int
    unlike_fresh: int
    unlike_start: int


class Engine:
    def __init__(self, folder: Path, device: str, socket: str, replica: str, seed: int) -> None:
        torch.manual_seed(seed)
        self._device = device
        self._tokenizer: Any = transformers.AutoTokenizer.from_pretrained(folder)
        self._model = checkpoint.load(folder, torch.bfloat16, device)
        self._start_logits = self._probe(self._model)
        self._subscriber = weightsync.Subscriber(
            self._model, replica=replica, rank=0, world_size=1, socket=socket
        )

    def update(self, version: int) -> tuple[weightsync.Report, float]:
        """The report, and the seconds for which the engine stood still."""
        start = time.monotonic()
        report = self._subscriber.update(min_version=version)
        return report, time.monotonic() - start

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
        logits = self._probe(self._model)
        fresh = self._probe(checkpoint.load(folder, torch.bfloat16, self._device))
        return Comparison(
            logits.numel(), int((logits != fresh).sum()), int((logits != self._start_logits).sum())
        )

    @torch.no_grad()
    def _probe(self, model: Any) -> torch.Tensor:
        logits: torch.Tensor = model(self._encode(task.PROMPTS[0]), use_cache=False).logits
        return logits

    def _encode(self, text: str) -> torch.Tensor:
        tokens = self._tokenizer.encode(text)
        if not tokens:
            raise ValueError("the checkpoint has no usable tokenizer. Save one into its folder.")
        return torch.tensor([tokens], device=self._device)
