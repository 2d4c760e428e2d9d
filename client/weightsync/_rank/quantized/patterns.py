"""Turns a configuration's lists of modules into patterns for the whole names of weights."""

import re
from collections.abc import Iterable

# Fused experts are parameters of their module, with no `.weight`.
EXPERTS = r".*\.experts\.(?:gate_up|gate|up|down)_proj"
LINEAR = r".*\.weight", EXPERTS
HEAD = r"(?:.*\.)?(?:lm_head|head|output|embed_out|score|classifier)\.weight"
EMBEDDING = r"(?:.*\.)?(?:\w*embed\w*|wte|wpe)\.weight"
SELDOM_QUANTIZED = (
    EMBEDDING,
    r"(?:.*\.)?(?:gate|router|shared_expert_gate|eh_proj|weights_proj|\w*norm\w*|\w*conv\w*)\.weight",
    r".*(?:\.router|patch_embed\w*)\..*",
    r".*\.lora_.*",
)
_ANY_PREFIX = r"(?:.*\.)?"
_BEYOND_RE2 = re.compile(r"\(\?(?:[=!>#(]|<[=!]|P=)|\\[1-9Z]|[*+?}]\+")


def of_modules(entries: Iterable[str]) -> list[str]:
    """They match the weights of these modules and of those inside them, whatever prefix the model has.

    An entry is a name, which may have wildcards, or a regular expression.
    """
    found, names = [], []
    for entry in entries:
        if entry.startswith("re:"):  # It matches the start of a module's name.
            found.append("(?:" + re.sub(r"(?<!\\)\$", r"(?:\\.weight)?$", entry[3:]) + ").*")
        elif entry.startswith(".*") or re.search(r"[\\()\[|^$+]", entry):
            found.append(_anywhere(entry.removeprefix("^").removesuffix("$")))
        else:
            names.append(".*".join(map(re.escape, entry.strip(".").split("*"))))
    # There may be thousands of names, and one pattern for all is much faster.
    return [*found, _anywhere("|".join(names))] if names else found


def _anywhere(module: str) -> str:
    return rf"{_ANY_PREFIX}(?:{module})(?:\..*)?"


def is_expression(pattern: str) -> bool:
    """Whether `of_modules` made it from a `re:` entry."""
    return not pattern.startswith(_ANY_PREFIX)


def fits_re2(pattern: str) -> bool:
    """The agents' regular expressions have no look-around and no references."""
    return not _BEYOND_RE2.search(pattern)
