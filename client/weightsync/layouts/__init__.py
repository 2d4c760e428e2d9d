"""How frameworks' tensors map to boxes of canonical tensors."""

from weightsync.layouts.converter.learn import converted
from weightsync.layouts.discovery import EngineLayout, discover
from weightsync.layouts.manifest import Manifest
from weightsync.layouts.mcore import megatron
from weightsync.layouts.record import recording
from weightsync.layouts.replay import Finaliser
from weightsync.layouts.sglang_engine import sglang
from weightsync.layouts.vllm_engine import vllm

__all__ = [
    "EngineLayout",
    "Finaliser",
    "Manifest",
    "converted",
    "discover",
    "megatron",
    "recording",
    "sglang",
    "vllm",
]
