"""Real architectures at small sizes, with dropout off so that split batches can be compared."""

import peft
import timm
import torch
import transformers
from torch import nn
from torchvision import models

from tests.support import classify


def images(size=32):
    return torch.randn(4, 3, size, size), torch.randint(5, (4,))


def tokens(masked=True):
    ids = torch.randint(3, 50, (4, 12))
    mask = (torch.arange(12) < torch.tensor([[12], [9], [4], [6]])).long()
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


def bert():
    return transformers.BertForMaskedLM(transformers.BertConfig(**_ENCODER))


def t5():
    config = transformers.T5Config(
        d_model=16, d_ff=32, d_kv=8, num_layers=2, num_heads=2, vocab_size=50, decoder_start_token_id=0
    )
    config.dropout_rate = 0.0
    return transformers.T5ForConditionalGeneration(config)


def lora(**settings):
    config = peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    return peft.get_peft_model(llama(**settings), config)


def vgg():
    features = models.vgg.make_layers([8, "M", 8, 8, "M", 16, 16, "M"])
    return nn.Sequential(features, nn.Flatten(), nn.Linear(16 * 16, 5))


_VISION = {
    "resnet": lambda: models.ResNet(models.resnet.BasicBlock, [1, 2, 1, 1], num_classes=5),
    "vgg": vgg,
    "mobilenet": lambda: models.MobileNetV2(5, 0.25, [[1, 16, 1, 1], [2, 24, 2, 2], [2, 32, 2, 2]]),
    "densenet": lambda: models.DenseNet(4, (2, 3), 8, num_classes=5),
    "vit": lambda: timm.models.VisionTransformer(32, 8, num_classes=5, embed_dim=16, depth=3, num_heads=2),
    "convnext": lambda: timm.models.ConvNeXt(num_classes=5, depths=(1, 1, 2, 1), dims=(8, 8, 16, 16)),
    "swin": lambda: timm.models.SwinTransformer(
        32, 4, num_classes=5, embed_dim=8, depths=(2, 2), num_heads=(1, 2), window_size=4, drop_path_rate=0.0
    ),
}
_TEXT = {"gpt2": gpt2, "llama": llama, "bert": bert, "t5": t5, "lora": lora}
NAMES = [*_VISION, *_TEXT]


def build(name, dropout=False):
    """A model in train mode, a batch, and the function that gives its loss."""
    model = {**_VISION, **_TEXT}[name]().train()
    for module in model.modules():
        if isinstance(module, nn.Dropout):
            module.p = 0.2 if dropout else 0.0
    return (model, images(), classify) if name in _VISION else (model, tokens(), own_loss)
