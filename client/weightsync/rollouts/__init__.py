"""Drives inference engines through an update, from the trainer."""

from weightsync.rollouts.driver import Delivery, Driver
from weightsync.rollouts.engine import Engine
from weightsync.rollouts.sglang import SGLangServer
from weightsync.rollouts.vllm import VLLMInProcess, VLLMServer

__all__ = ["Delivery", "Driver", "Engine", "SGLangServer", "VLLMInProcess", "VLLMServer"]
