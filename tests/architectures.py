"""Real architectures at small sizes, with dropout off so that split batches can be compared."""

from functools import partial

import peft
import timm
import torch
import transformers
from torch import nn
from torchvision import models, ops

from tests.support import classify


def images(size=32, samples=4, classes=5):
    return torch.randn(samples, 3, size, size), torch.randint(classes, (samples,))


def tokens(masked=True, samples=4, length=12, classes=50):
    ids = torch.randint(3, classes, (samples, length))
    lengths = torch.tensor([[12], [9], [4], [6]]).repeat(samples // 4, 1) * length // 12
    mask = (torch.arange(length) < lengths).long()
    return {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(masked & (mask == 0), -100)}


def own_loss(model, batch):
    return model(**batch).loss


def gpt2(**settings):
    config = {"n_layer": 3, "n_embd": 16, "n_head": 2, "vocab_size": 50, "n_positions": 16}
    config |= {"bos_token_id": 0, "eos_token_id": 0, "attn_pdrop": 0.0}
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(**config | settings))


_ENCODER = {
    "hidden_size": 16,
    "intermediate_size": 32,
    "num_hidden_layers": 3,
    "num_attention_heads": 2,
    "vocab_size": 50,
}


def llama(**settings):
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**_ENCODER | settings))


def bert(**settings):
    return transformers.BertForMaskedLM(transformers.BertConfig(**_ENCODER | settings))


def t5(**settings):
    sizes = {"d_model": 16, "d_ff": 32, "d_kv": 8, "num_layers": 2, "num_heads": 2, "vocab_size": 50}
    config = transformers.T5Config(**sizes | settings, decoder_start_token_id=0)
    config.dropout_rate = 0.0
    return transformers.T5ForConditionalGeneration(config)


def lora(**settings):
    config = peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    return peft.get_peft_model(llama(**settings), config)


def vgg(layers=(8, "M", 8, 8, "M", 16, 16, "M"), classes=5):
    return nn.Sequential(models.vgg.make_layers(layers), nn.Flatten(), nn.Linear(16 * layers[-2], classes))


def vit(width=16, classes=5, **settings):
    sizes = {"num_classes": classes, "embed_dim": width, "depth": 3, "num_heads": 2}
    return timm.models.VisionTransformer(32, 8, **sizes, **settings)


def swin(width=8, classes=5):
    sizes = {"num_classes": classes, "embed_dim": width, "depths": (2, 2), "num_heads": (1, 2)}
    return timm.models.SwinTransformer(32, 4, **sizes, window_size=4, drop_path_rate=0.0)


_VISION = {
    "resnet": lambda: models.ResNet(models.resnet.BasicBlock, [1, 2, 1, 1], num_classes=5),
    "vgg": vgg,
    "mobilenet": lambda: models.MobileNetV2(5, 0.25, [[1, 16, 1, 1], [2, 24, 2, 2], [2, 32, 2, 2]]),
    "densenet": lambda: models.DenseNet(4, (2, 3), 8, num_classes=5),
    "vit": vit,
    "convnext": lambda: timm.models.ConvNeXt(num_classes=5, depths=(1, 1, 2, 1), dims=(8, 8, 16, 16)),
    "swin": swin,
}
_TEXT = {"gpt2": gpt2, "llama": llama, "bert": bert, "t5": t5, "lora": lora}
NAMES = [*_VISION, *_TEXT]


def build(name, dropout=False):
    """A model in train mode, a batch, and the function that gives its loss."""
    model = _with_dropout({**_VISION, **_TEXT}[name](), dropout)
    return (model, images(), classify) if name in _VISION else (model, tokens(), own_loss)


def _with_dropout(model, dropout):
    for module in model.modules():
        if isinstance(module, nn.Dropout):
            module.p = 0.2 if dropout else 0.0
    return model.train()


class _NarrowResNet(models.ResNet):
    """A ResNet whose stages have an eighth of the usual channels."""

    def __init__(self, classes):
        super().__init__(models.resnet.BasicBlock, [1, 2, 1, 1])
        self.fc = nn.Linear(64, classes)

    def _make_layer(self, block, planes, *args, **kwargs):
        return super()._make_layer(block, planes // 8, *args, **kwargs)


def _narrow_mobilenet(classes):
    model = models.MobileNetV2(classes, 0.25, [[1, 16, 1, 1], [2, 24, 2, 2], [2, 256, 2, 2]])
    model.features[-1] = ops.Conv2dNormActivation(64, 64, 1, activation_layer=nn.ReLU6)
    model.classifier[-1] = nn.Linear(64, classes)
    return model


def build_balanced(name, dropout=False, many_classes=False):
    """As `build`, but with enough of everything for any strategy to act.

    Activations take more than the parameters, of which some have the 4,096 elements that optimizer state
    needs to be offloaded or quantized. With `many_classes`, the logits fill more than one default chunk.
    """
    classes = 2048 if many_classes else 50
    if name in _VISION:
        builders = {
            "resnet": lambda: _NarrowResNet(classes),
            "vgg": lambda: vgg((4, 4, 4, 4, "M", 8, 8, "M", 24, 24, "M"), classes),
            "mobilenet": lambda: _narrow_mobilenet(classes),
            "densenet": lambda: models.DenseNet(16, (2, 3), 8, bn_size=2, num_classes=classes),
            "vit": lambda: vit(32, classes),
            "convnext": lambda: timm.models.ConvNeXt(
                num_classes=classes, depths=(1, 1, 2, 1), dims=(16, 16, 32, 32), patch_size=2
            ),
            "swin": lambda: swin(16, classes),
        }
        batch = images(samples=160 if many_classes else 4, classes=classes)
        return _with_dropout(builders[name](), dropout), batch, classify
    sizes = {"hidden_size": 32, "intermediate_size": 128, "vocab_size": classes}
    adapters = peft.LoraConfig(
        r=32, lora_alpha=256, target_modules=["q_proj", "up_proj"], init_lora_weights=False
    )
    decoder = partial(llama, **sizes, attention_dropout=0.2 if dropout else 0.0)
    builders = {
        "gpt2": lambda: gpt2(n_embd=32, n_positions=40, vocab_size=classes),
        "llama": decoder,
        "bert": lambda: bert(**sizes, max_position_embeddings=40),
        "t5": lambda: t5(d_model=32, d_ff=128, vocab_size=classes),
        "lora": lambda: peft.get_peft_model(decoder(), adapters),
    }
    return _with_dropout(builders[name](), dropout), tokens(length=40, classes=classes), own_loss
