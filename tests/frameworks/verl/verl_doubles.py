"""What verl needs a GPU for. Each of its processes imports this, through VERL_USE_EXTERNAL_MODULES."""

import json
import os
import signal
import types
import urllib.error

from verl.plugin.platform.platform_cuda import PlatformCUDA
from verl.plugin.platform.platform_manager import PlatformRegistry, set_platform

from rigs import call
from sglang_servers import release


class DeviceDouble:
    def current_device(self):
        return "cpu"

    def is_available(self):
        return False

    def mem_get_info(self):
        return 0, 0

    def get_device_name(self):
        return "CPU"

    def get_device_properties(self, *_):
        return types.SimpleNamespace(total_memory=0)

    def __getattr__(self, name):
        if name.startswith("_"):
            raise AttributeError(name)
        return lambda *_, **__: 0


@PlatformRegistry.register(platform="double")
class PlatformDouble(PlatformCUDA):
    device_name = "cpu"
    device_module = DeviceDouble()

    def current_device(self):
        return "cpu"

    def communication_backend_name(self):
        return "gloo"


set_platform(PlatformDouble())


class ServerDouble:
    """Has the methods of verl's vLLM server, and passes each to a real vLLM server."""

    def __init__(self, url):
        self.url, self.global_steps, self.doomed = url, None, []

    def kill_in_next_pause(self, pid):
        self.doomed.append(pid)

    def collective_rpc(self, method, kwargs):
        try:
            call(f"{self.url}/collective_rpc", {"method": method, "kwargs": kwargs})
        except urllib.error.HTTPError as error:
            raise RuntimeError(json.load(error)["error"]["message"]) from None

    def abort_all_requests(self, reject_request):
        call(f"{self.url}/pause?mode=abort", {})
        if self.doomed:
            os.kill(self.doomed.pop(), signal.SIGKILL)

    def resume_generation(self):
        call(f"{self.url}/resume", {})

    def clear_kv_cache(self):
        call(f"{self.url}/reset_prefix_cache", {})

    def sleep(self):
        call(f"{self.url}/sleep?level=2", {})

    def set_global_steps(self, global_steps):
        self.global_steps = global_steps

    def get_global_steps(self):
        return self.global_steps


class SGLangServerDouble(ServerDouble):
    """The same for verl's colocated SGLang server."""

    def clear_kv_cache(self):
        call(f"{self.url}/flush_cache", {})

    def sleep(self):
        release(self.url, tags=["kv_cache", "weights"])


class AdapterDouble:
    """How a colocated actor wakes its engine."""

    def __init__(self, url, engine):
        self.url, self.engine = url, engine

    async def resume(self, tags):
        if self.url and self.engine == "sglang":
            call(f"{self.url}/resume_memory_occupation", {"tags": tags})
        elif self.url:
            call(f"{self.url}/wake_up?tags={tags[0]}", {})
