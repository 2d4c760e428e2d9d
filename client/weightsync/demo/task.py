"""The task: continue a sentence with as many vowels as possible."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, pstdev

PROMPTS = (
    "My favourite animal is",
    "On holiday we went to",
    "For dinner I would like",
    "The best music is",
    "Tomorrow I am going to",
    "A good name for a cat is",
)
SAMPLES_PER_PROMPT = 4
NEW_TOKENS = 8


@dataclass(frozen=True)
class Group:
    """One prompt's samples."""

    prompt: list[int]
    completions: list[list[int]]
    texts: list[str]

    @property
    def rewards(self) -> list[float]:
        return [reward(text) for text in self.texts]


def reward(text: str) -> float:
    """The share of the text that is vowels."""
    return sum(character in "aeiou" for character in text.lower()) / max(len(text), 1)


def advantages(rewards: Sequence[float]) -> list[float]:
    """How much better each sample is than the rest of its group, as in GRPO."""
    mean, deviation = fmean(rewards), pstdev(rewards)
    return [(value - mean) / (deviation + 1e-6) for value in rewards]
