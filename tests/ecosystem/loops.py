"""The loops of other libraries. Each function trains a fresh model inside `around(model)`, and returns it."""

import tempfile

import accelerate
import torch
import torch.nn.functional as F
import transformers
from torch.utils.data import DataLoader

from tests.support import seed

STEPS, VOCABULARY, LENGTH = 3, 200, 128


def language_model():
    seed()
    config = transformers.LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=64,
        intermediate_size=512,
        num_hidden_layers=6,
        num_attention_heads=2,
    )
    return transformers.LlamaForCausalLM(config)


def rows(count):
    """Their lengths differ from batch to batch."""
    lengths = [LENGTH - 16 * (index * STEPS // count % 2) for index in range(count)]
    return [
        {"input_ids": (ids := torch.randint(3, VOCABULARY, (length,))), "labels": ids} for length in lengths
    ]


def adamw(parameters):
    """A large eps keeps rounding in tiny gradients from deciding a whole step."""
    return torch.optim.AdamW(parameters, lr=1e-3, eps=1e-4)


def plain_loop(around, device, size):
    model = language_model().to(device)
    with around(model):
        optimizer = adamw(model.parameters())
        for batch in DataLoader(rows(STEPS * size), size):
            output = model(**{name: each.to(device) for name, each in batch.items()})
            output.loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step()
            optimizer.zero_grad()
    return model


def with_accelerate(around, device, size):
    accelerator, model = (
        accelerate.Accelerator(cpu=device == "cpu", gradient_accumulation_steps=2),
        language_model(),
    )
    with around(model):
        parts = accelerator.prepare(
            model, adamw(model.parameters()), DataLoader(rows(2 * STEPS * size), size)
        )
        prepared, optimizer, loader = parts
        for batch in loader:
            with accelerator.accumulate(prepared):
                accelerator.backward(prepared(**batch).loss)
                optimizer.step()
                optimizer.zero_grad()
    return model


def with_lightning(around, device, size):
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.network = language_model()

        def training_step(self, batch, batch_idx):
            self.log("loss", loss := self.network(**batch).loss)
            return loss

        def configure_optimizers(self):
            return adamw(self.parameters())

    quiet = dict.fromkeys(
        ("logger", "enable_progress_bar", "enable_model_summary", "enable_checkpointing"), False
    )
    module, trainer = Module(), lightning.Trainer(accelerator=device, devices=1, max_epochs=1, **quiet)
    with around(module):
        trainer.fit(module, DataLoader(rows(STEPS * size), size))
    return module


def settings(folder, device, size):
    return {
        "output_dir": folder,
        "use_cpu": device == "cpu",
        "per_device_train_batch_size": size,
        "max_steps": STEPS,
        "learning_rate": 1e-3,
        "adam_epsilon": 1e-4,
        "save_strategy": "no",
        "disable_tqdm": True,
        "bf16": False,
        "gradient_checkpointing": False,
    }


def with_transformers(around, device, size, **options):
    model = language_model()
    data = [row for row in rows(2 * STEPS * size) if len(row["labels"]) == LENGTH]
    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(**settings(folder, device, size) | options)
        trainer = transformers.Trainer(model, arguments, train_dataset=data)
        with around(model):
            trainer.train()
    return model


def tokenizer():
    import tokenizers

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(n): n for n in range(VOCABULARY)}, "0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="1", eos_token="2")


def words(count):
    return " " + " ".join(map(str, torch.randint(3, VOCABULARY, (count,)).tolist())) + " "


def with_sft(around, device, size):
    import datasets
    import trl

    model = language_model()
    data = datasets.Dataset.from_list([{"text": words(LENGTH - index % 9)} for index in range(STEPS * size)])
    with tempfile.TemporaryDirectory() as folder:
        arguments = trl.SFTConfig(**settings(folder, device, size))
        trainer = trl.SFTTrainer(model, arguments, train_dataset=data, processing_class=tokenizer())
        with around(model):
            trainer.train()
    return model


def with_dpo(around, device, size):
    import datasets
    import trl

    model, reference, half = language_model(), language_model(), LENGTH // 2
    pairs = [
        {"prompt": words(half), "chosen": words(half), "rejected": words(half - 5)}
        for _ in range(STEPS * size)
    ]
    with tempfile.TemporaryDirectory() as folder:
        arguments = trl.DPOConfig(**settings(folder, device, size // 2))
        data = datasets.Dataset.from_list(pairs)
        trainer = trl.DPOTrainer(
            model, reference, arguments, train_dataset=data, processing_class=tokenizer()
        )
        with around(model):
            trainer.train()
    return model


def with_diffusers(around, device, size):
    import diffusers

    seed()
    vae = diffusers.AutoencoderKL(block_out_channels=(8,), norm_num_groups=4, mid_block_add_attention=False)
    unet = diffusers.UNet2DModel(
        32, 4, 4, down_block_types=("DownBlock2D",) * 2, up_block_types=("UpBlock2D",) * 2,
        block_out_channels=(32, 32), norm_num_groups=4,
    )  # fmt: skip
    scheduler, accelerator = diffusers.DDPMScheduler(), accelerate.Accelerator(cpu=device == "cpu")
    vae.requires_grad_(False).to(accelerator.device)
    prepared, optimizer = accelerator.prepare(unet, adamw(unet.parameters()))
    with around(unet):
        for images in torch.randn(STEPS, size, 3, 32, 32):
            latents = vae.encode(images.to(accelerator.device)).latent_dist.sample()
            noise, steps = torch.randn_like(latents), torch.randint(1000, (size,), device=latents.device)
            accelerator.backward(
                F.mse_loss(prepared(scheduler.add_noise(latents, noise, steps), steps).sample, noise)
            )
            optimizer.step()
            optimizer.zero_grad()
    return unet


LOOPS = [plain_loop, with_accelerate, with_lightning, with_transformers, with_sft, with_dpo]
