"""A double of an engine that finalises each module after loading it. It proves nothing about a real one."""

import functools
import types

import torch
from torch import nn

from weightsync.frameworks.models import Model
from weightsync.frameworks.receiver import Host, Receiver
from weightsync.layouts import Finaliser, Manifest, discover, recording
from weightsync.layouts.discovery import alone

ROWS, COLUMNS, PADDING = 16, 24, 8


def parameter(tensor):
    return nn.Parameter(tensor, requires_grad=False)


def checkpoint(names, seed):
    generator = torch.Generator().manual_seed(seed)
    state = {"norm": torch.randn(COLUMNS, generator=generator).bfloat16()}
    for name in names:
        for half in "gate", "up":
            state[f"{name}.{half}"] = torch.randn(ROWS, COLUMNS, generator=generator).bfloat16()
            state[f"{name}.{half}_scale"] = torch.rand(ROWS, generator=generator).bfloat16() + 0.5
    return state


class Layer(nn.Module):
    """A rank's rows of gate and up. The loader pads the columns, and the constructor the scales."""

    def __init__(self, rank, size):
        super().__init__()
        self.rows = ROWS // size
        self.weight = parameter(torch.full((2 * self.rows, COLUMNS + PADDING), 7.0).bfloat16())
        self.scale = parameter(torch.ones(2 * self.rows + 2).bfloat16())
        self.kernel = types.SimpleNamespace(ready=False)
        self.first = rank * self.rows
        self.weight.weight_loader = self.scale.weight_loader = self._load

    def _load(self, parameter, tensor, half):
        rows = parameter.data[half * self.rows :][: self.rows]
        if rows.ndim == 2:
            rows[:, COLUMNS:].zero_()
            rows = rows[:, :COLUMNS]
        rows.copy_(tensor[self.first :][: self.rows])


class Handle:
    """As oneDNN's, it has the weights where only the kernel can reach them."""

    memory = {}  # noqa: RUF012

    def __init__(self, weight):
        self.memory[id(self)] = weight.flatten().view(torch.int16).tolist()

    def __del__(self):
        self.memory.pop(id(self), None)


def replace(layer, tensor, name="weight"):
    setattr(layer, name, parameter(tensor))


def pairs(weight):
    """As VNNI packs them."""
    return weight.view(-1, 4, weight.shape[1] // 2, 2).permute(0, 2, 1, 3).contiguous()


def past_the_dispatcher(layer):
    """As a kernel that is given an address."""
    bits = layer.weight.data.view(torch.int16).numpy()
    bits[...] = bits.reshape(2, -1, bits.shape[1]).transpose(1, 0, 2).reshape(bits.shape).copy()


def in_a_closure(layer):
    packed = pairs(layer.weight)
    layer.read = lambda: packed
    replace(layer, torch.empty(0))


def renames(layer):
    replace(layer, layer.weight.t().contiguous(), "packed")
    del layer.weight


def copies_a_scale(layer):
    replace(layer, pairs(layer.weight))
    layer.kernel.config = types.SimpleNamespace(own=layer.scale, copy=layer.scale.clone())


def makes_constants(layer):
    replace(layer, nn.functional.pad(layer.weight, (0, 8, 0, 3), value=3.0))
    replace(layer, torch.arange(5), "workspace")


def hands_over(layer, *, keep):
    handle = Handle(layer.weight)
    layer.read = lambda: torch.tensor(Handle.memory[id(handle)])
    if not keep:
        replace(layer, torch.empty(0))


def keeps_a_number(layer):
    replace(layer, pairs(layer.weight))
    layer.kernel.alpha = layer.scale.max().item()


def refills(layer):
    """The buffer is there before the first finalising."""
    layer.kernel.buffer.copy_(layer.weight[0])


def swizzles(layer):
    """Along the first row and column, which learning looks at, it is the identity."""
    rows, columns = (torch.arange(size) for size in layer.weight.shape)
    replace(layer, layer.weight.gather(1, columns ^ (rows[:, None] % 2 * (columns > 1))))


# Each finaliser has the tiers that its module's bytes must take.
FINALISERS = {
    "leaves": (lambda layer: None, "in_place"),
    "wraps_again": (lambda layer: replace(layer, layer.weight.data.clone()), "in_place"),
    "transposes": (lambda layer: replace(layer, layer.weight.t()), "in_place"),
    "renames": (renames, "in_place"),
    "swaps_halves": (lambda layer: layer.weight.copy_(torch.cat(layer.weight.chunk(2)[::-1])), "in_place"),
    "rolls": (lambda layer: replace(layer, layer.weight.roll((3, 5), (0, 1))), "in_place"),
    "past_the_dispatcher": (past_the_dispatcher, "in_place"),
    "makes_constants": (makes_constants, "in_place"),
    "widens_a_scale": (lambda layer: replace(layer, layer.scale.float(), "scale"), "in_place"),
    "sums": (lambda layer: replace(layer, layer.weight.float().sum(1), "sums"), "in_place"),
    "refills": (refills, "in_place"),
    "keeps_a_handle_too": (functools.partial(hands_over, keep=True), "in_place"),
    "packs": (lambda layer: replace(layer, pairs(layer.weight)), "arranged"),
    "packs_as_words": (lambda layer: replace(layer, pairs(layer.weight).view(torch.int32)), "arranged"),
    "in_a_closure": (in_a_closure, "arranged"),
    "copies_a_scale": (copies_a_scale, "arranged"),
    "scales": (lambda layer: layer.weight.mul_(layer.scale[:-2, None]), "sliced"),
    "clamps": (lambda layer: replace(layer, pairs(layer.weight.clamp(-448, 448))), "sliced"),
    "clamps_a_scale": (lambda layer: layer.scale.clamp_(min=1e-10), "sliced"),
    "rounds": (lambda layer: replace(layer, layer.weight.to(torch.float8_e4m3fn).bfloat16()), "sliced"),
    "packs_and_sums": (lambda layer: (FINALISERS["sums"][0](layer), FINALISERS["packs"][0](layer)), "sliced"),
    "flips": (lambda layer: replace(layer, layer.weight.flip(0, 1)), "sliced"),
    "swizzles": (swizzles, "sliced"),
    "keeps_a_number": (keeps_a_number, "sliced"),
    "hands_over": (functools.partial(hands_over, keep=False), "sliced"),
}


class Engine(nn.Module):
    """`layers` has each layer's finaliser. `quirks` has, by name, what the loader does to a tensor first."""

    def __init__(self, layers, state, rank=0, size=1, quirks=None):
        super().__init__()
        self.arguments, self.norm = (rank, size, quirks), parameter(torch.empty(COLUMNS).bfloat16())
        self.layers = nn.ModuleDict({name: Layer(rank, size) for name in layers})
        if "refills" in layers:
            self.layers["refills"].kernel.buffer = torch.zeros(COLUMNS + PADDING)
        self.recipes = layers
        self.load_weights(state.items())
        with recording(self), torch.no_grad():
            for finaliser in self.finalisers():
                finaliser.run()

    def finalisers(self):
        def once(layer, finalise):
            """As in real engines, a second run would do nothing."""
            if not layer.kernel.ready:
                finalise(layer)
                layer.kernel.ready = True

        return [
            Finaliser([self.layers[name]], functools.partial(once, self.layers[name], finalise))
            for name, finalise in self.recipes.items()
        ]

    def load_weights(self, weights):
        for name, tensor in weights:
            tensor = (self.arguments[2] or {}).get(name, lambda tensor: tensor)(tensor)
            if name == "norm":
                self.norm.copy_(tensor)
                continue
            layer, kind = name.split(".")
            held = getattr(self.layers[layer], "scale" if kind.endswith("scale") else "weight")
            held.weight_loader(held, tensor, kind.startswith("up"))

    def tensors(self):
        """All that its kernels would read from memory that torch can see."""
        held = dict(self.named_parameters())
        for name, layer in self.layers.items():
            config = vars(getattr(layer.kernel, "config", layer.kernel))
            cells = (cell.cell_contents for cell in getattr(layer, "read", replace).__closure__ or ())
            held |= {
                f"{name}:{key}": each
                for key, each in (*config.items(), *enumerate(cells))
                if torch.is_tensor(each)
            }
        return {key: tensor.data for key, tensor in held.items() if tensor.numel()}

    def state(self):
        """And what they would read from anywhere else."""
        held = {key: tensor.clone() for key, tensor in self.tensors().items()}
        for name, layer in self.layers.items():
            held[f"{name}:alpha"] = torch.tensor(getattr(layer.kernel, "alpha", 0.0))
            held[f"{name}:read"] = getattr(layer, "read", lambda: torch.zeros(1))().clone()
        return held

    def addresses(self):
        return {key: tensor.data_ptr() for key, tensor in self.tensors().items()}

    def fresh(self, state):
        return Engine(self.recipes, state, *self.arguments)

    def layout(self, manifest=None, **options):
        manifest = manifest or Manifest(checkpoint(self.layers, 0))
        return discover(
            self, manifest, torch.bfloat16, self.load_weights, finalisers=self.finalisers(), **options
        )

    def receiver(self, manifest=None, gather=alone, asleep=False, **parts):
        def reload(_):
            raise AssertionError("the whole model was to be loaded")

        model = Model(self.layout(manifest, gather=gather, asleep=asleep), self.load_weights, reload)
        return Receiver(Host(model, torch.bfloat16, self.arguments[0], gather, **parts), asleep=asleep)
