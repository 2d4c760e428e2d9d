"""A worker extension through which tests reach into a real vLLM worker."""

import hashlib

import torch

from vllm import _custom_ops

# Otherwise it depends on the CPU whether vLLM repacks dense matrices, which then come as slices.
_custom_ops._supports_onednn = False


class Probes:
    def discard_weights(self):
        """What a sleep at level 2 does on a GPU. On a CPU it frees nothing."""
        for model in filter(None, (self.get_model(), self.get_draft_model())):
            for parameter in model.parameters():
                parameter.data.fill_(float("nan"))

    def sum_of_draft(self):
        return sum(
            parameter.to(torch.float64).sum().item() for parameter in self.get_draft_model().parameters()
        )

    def digest_of_draft(self):
        """Without what it shares with the model."""
        shared, digest = set(self.get_model().parameters()), hashlib.sha256()
        for parameter in self.get_draft_model().parameters():
            if parameter not in shared:
                digest.update(parameter.data.flatten().view(torch.uint8).numpy())
        return digest.hexdigest()
