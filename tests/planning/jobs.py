"""Jobs that are hard to plan for. Each function returns a model, a batch and a forward_fn."""

import peft
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch.nn.utils import rnn
from torchvision.models import detection, resnet

from tests.support import mlp

SMALL = {"hidden_size": 64, "intermediate_size": 256, "num_hidden_layers": 3, "num_attention_heads": 4}


def own_loss(model, batch):
    return model(**batch).loss


def text(scale, vocabulary=500):
    ids = torch.randint(3, vocabulary, (scale, 256))
    return {"input_ids": ids, "labels": ids}


def qlora(scale, device):
    import bitsandbytes

    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=4000, **SMALL))
    for name, layer in list(model.model.named_modules()):
        if isinstance(layer, nn.Linear):
            packed = bitsandbytes.nn.Linear4bit(
                layer.in_features, layer.out_features, False, quant_type="nf4"
            )
            packed.load_state_dict(layer.state_dict())
            model.model.set_submodule(name, packed.to(device))
    model.is_loaded_in_4bit = True
    adapters = peft.LoraConfig(target_modules=["q_proj", "up_proj"], init_lora_weights=False)
    return peft.get_peft_model(model, adapters), text(scale, 4000), own_loss


def experts(scale, device):
    config = transformers.MixtralConfig(
        vocab_size=500, num_local_experts=4, num_key_value_heads=2, output_router_logits=True, **SMALL
    )
    config._experts_implementation = "eager"
    return transformers.MixtralForCausalLM(config), text(2 * scale), own_loss


def detector(scale, device):
    blocks = [resnet.BasicBlock(16, 16, norm_layer=nn.Identity) for _ in range(6)]
    backbone = nn.Sequential(nn.Conv2d(3, 16, 3, 1, 1), nn.ReLU(), *blocks, nn.MaxPool2d(8))
    backbone.out_channels = 16
    anchors = detection.anchor_utils.AnchorGenerator(((16,),), ((1.0,),))
    model = detection.RetinaNet(backbone, 3, 64, 64, anchor_generator=anchors)
    boxes = [torch.tensor([[8.0, 8, 24 + index, 24]]) for index in range(4 * scale)]
    batch = (
        [torch.rand(3, 64, 64) for _ in boxes],
        [{"boxes": each, "labels": torch.tensor([1])} for each in boxes],
    )
    return model, batch, lambda model, batch: sum(model(*batch).values())


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.LSTM(32, 32, batch_first=True) for _ in range(4))
        self.head = nn.Linear(32, 4)

    def forward(self, inputs, lengths):
        packed = rnn.pack_padded_sequence(inputs, lengths.cpu(), batch_first=True, enforce_sorted=False)
        for layer in self.layers:
            packed = layer(packed)[0]
        return self.head(rnn.pad_packed_sequence(packed, batch_first=True)[0])


def packed_lstm(scale, device):
    batch = torch.randn(256 * scale, 12, 32), torch.randint(6, 13, (256 * scale,))
    return Tagger(), batch, lambda model, batch: model(*batch).square().mean()


def physics(scale, device):
    def residual(model, batch):
        points = batch["interior"].detach().requires_grad_()
        (slope,) = torch.autograd.grad(model(points).sum(), points, create_graph=True)
        (curvature,) = torch.autograd.grad(slope[:, 0].sum(), points, create_graph=True)
        return (curvature[:, 0] + 1).square().mean() + model(batch["boundary"]).square().mean()

    return (
        mlp(8, 64, 2, 1),
        {"interior": torch.rand(1000 * scale, 2), "boundary": torch.rand(100, 2)},
        residual,
    )


class Graph:
    def __init__(self, **tensors):
        vars(self).update(tensors)

    def to(self, device):
        return Graph(**{name: each.to(device) for name, each in vars(self).items()})


class MessagePassing(nn.Module):
    def __init__(self):
        super().__init__()
        self.message = nn.Sequential(nn.Linear(64, 32), nn.Tanh())

    def forward(self, nodes, edges):
        messages = self.message(torch.cat([nodes[edges[0]], nodes[edges[1]]], 1))
        return nodes + torch.zeros_like(nodes).index_add_(0, edges[1], messages) / 8


class GraphNetwork(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.layers = nn.Linear(64, 32), nn.ModuleList(MessagePassing() for _ in range(8))

    def forward(self, graph):
        nodes = self.first(graph.features)
        for layer in self.layers:
            nodes = layer(nodes, graph.edges)
        return nodes


def graph_network(scale, device):
    count = 1000 * scale
    graph = Graph(
        features=torch.randn(count, 64),
        edges=torch.randint(count, (2, 4 * count)),
        labels=torch.randint(32, (count,)),
    )
    return GraphNetwork(), graph, lambda model, graph: F.cross_entropy(model(graph), graph.labels)


class Denoiser(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.time, self.last = nn.Conv2d(4, 32, 1), nn.Embedding(100, 32), nn.Conv2d(32, 4, 1)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.GroupNorm(4, 32), nn.SiLU(), nn.Conv2d(32, 32, 3, padding=1)) for _ in range(8)
        )

    def forward(self, latents, steps):
        hidden = self.first(latents)
        for block in self.blocks:
            hidden = hidden + block(hidden + self.time(steps)[:, :, None, None])
        return self.last(hidden)


def diffusion(scale, device):
    """A frozen encoder makes the latents, and each step draws its own noise."""
    encoder = nn.Sequential(nn.Conv2d(3, 8, 2, 2), nn.SiLU(), nn.Conv2d(8, 4, 1)).requires_grad_(False)
    encoder.register_buffer("codebook", torch.zeros(2**18 * scale))
    encoder.to(device)

    def denoise(model, images):
        latents = encoder(images)
        noise, steps = torch.randn_like(latents), torch.randint(100, (len(images),), device=images.device)
        return F.mse_loss(model(latents + noise, steps), noise)

    return Denoiser(), torch.randn(4 * scale, 3, 64, 64), denoise


def distillation(scale, device):
    """The teacher runs after the student, when the student's activations are still held."""
    teacher = mlp(2, 256, outputs=32).requires_grad_(False).to(device)
    return (
        mlp(10, 64, outputs=32),
        torch.randn(2000 * scale, 8),
        lambda model, x: F.mse_loss(model(x), teacher(x)),
    )


JOBS = [qlora, experts, detector, packed_lstm, physics, graph_network, diffusion, distillation]
