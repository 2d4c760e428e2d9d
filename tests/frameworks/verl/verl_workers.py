"""verl's real actor and replica, with what a test needs to reach into them."""

import torch
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from verl.single_controller.base.decorator import Dispatch, register
from verl.workers.engine_workers import ActorRolloutRefWorker
from verl.workers.rollout.replica import RolloutReplica
from verl_doubles import AdapterDouble


class Actor(ActorRolloutRefWorker):
    @register(dispatch_mode=Dispatch.ONE_TO_ALL)
    def start(self, url):
        torch.distributed.init_process_group("gloo")
        self.init_model()
        self.rollout = AdapterDouble(None if self.rank else url, self.config.rollout.name)

    @register(dispatch_mode=Dispatch.ONE_TO_ALL)
    def step(self):
        """Changes a few elements, and returns the whole weights."""
        module = self.actor.engine.module
        for parameter in module.parameters():
            shard = parameter.data.to_local()
            shard += (torch.rand(shard.shape) < 0.05) * torch.randn(shard.shape) * 0.3
        return get_model_state_dict(module, options=StateDictOptions(full_state_dict=True))


class Replica(RolloutReplica):
    def get_ray_class_with_init_args(self):
        raise NotImplementedError

    async def launch_servers(self):
        raise NotImplementedError
