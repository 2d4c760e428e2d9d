"""`weightsync demo`."""

import argparse
import importlib.util

from weightsync.errors import Error


def demo(given: argparse.Namespace) -> None:
    for package in ("transformers", "numpy", *(["peft"] if given.lora else [])):
        if importlib.util.find_spec(package) is None:
            raise Error(f"the demo needs {package}. Install it with: pip install 'weightsync[demo]'")
    from weightsync.demo.loop import run

    run(given.model, given.steps, given.lora, given.audit, given.colocated, given.quantization is not None)
