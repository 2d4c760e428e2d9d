"""Turns a configuration's lists of modules into patterns for the whole names of weights."""

import re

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
_BEYOND_RE2 = re.compile(r"\(\?(?:[=!>#(]|<[=!]|P=)|\\[1-9Z]|[*+?}]\+")


def of_module(entry: str) -> str:
    """Matches the weights of a module and of those inside it, whatever prefix the model has.

    `entry` is its name, which may have wildcards, or a regular expression.
    """
    if entry.startswith("re:"):  # It matches the start of a module's name.
        return "(?:" + re.sub(r"(?<!\\)\$", r"(?:\\.weight)?$", entry[3:]) + ").*"
    if entry.startswith(".*") or re.search(r"[\\()\[|^$+]", entry):
        name = entry.removeprefix("^").removesuffix("$")
    else:
        name = ".*".join(map(re.escape, entry.strip(".").split("*")))
    return rf"(?:.*\.)?(?:{name})(?:\..*)?"


def fits_re2(pattern: str) -> bool:
    """The agents' regular expressions have no look-around and no references."""
    return not _BEYOND_RE2.search(pattern)
