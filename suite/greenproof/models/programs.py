"""Small random models on transformers, peft and diffusers. Nothing is downloaded.

A program takes the same path on every device and in every type, so that its results can be
compared: it draws on the host, has no dropout, and is told which tokens to generate.
"""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor, nn

ProgramOutputs = dict[str, Tensor]

_VOCABULARY = 203
_LOSS_SCALE = 1024  # as a loss scaler would, to keep float16 gradients off the subnormals


@dataclass(frozen=True)
class Precision:
    compute: torch.dtype
    autocast: bool = False  # or else the weights are cast to `compute` by hand
    storage: torch.dtype | None = None  # of the weights between their uses, if it is narrower

    @property
    def weights(self) -> torch.dtype:
        """What the initial weights are rounded to, for the device and the oracle alike."""
        return self.storage or self.compute


@dataclass(frozen=True)
class Setting:
    device: torch.device
    precision: Precision
    seed: int
    is_oracle: bool = False
    compiler: str | None = None  # the backend of torch.compile, if the models are to be compiled

    @property
    def dtype(self) -> torch.dtype:
        """Of the parameters and the inputs."""
        if self.is_oracle:
            return torch.float64
        return torch.float32 if self.precision.autocast else self.precision.compute

    def place(self, model: nn.Module) -> Any:
        model = copy.deepcopy(model)
        for parameter in model.parameters():
            parameter.data = parameter.data.to(self.precision.weights).to(self.dtype)
        if self.compiler:
            model.compile(backend=self.compiler)
        return model.to(self.device)

    def normal(self, generator: torch.Generator, *shape: int) -> Tensor:
        values = torch.randn(shape, generator=generator).to(self.precision.compute)
        return values.to(self.dtype).to(self.device)


# Builds the models on the host, and returns the work that is to be watched.
Program = Callable[[Setting], Callable[[], ProgramOutputs]]


def _joined(tensors: list[Tensor]) -> Tensor:
    return torch.cat([each.detach().cpu().double().flatten() for each in tensors])


@lru_cache(maxsize=1)
def _adapted_llama(seed: int) -> nn.Module:
    import peft
    import transformers

    torch.manual_seed(seed)
    config = transformers.LlamaConfig(
        vocab_size=_VOCABULARY,
        hidden_size=64,
        intermediate_size=136,
        num_hidden_layers=3,
        num_attention_heads=4,
        num_key_value_heads=2,
        initializer_range=0.1,  # large enough for attention to matter
        eos_token_id=None,
    )
    # The first layer has no adapter, and the norms that do learn have a frozen input before them.
    adapters = peft.LoraConfig(
        r=4,
        target_modules=["q_proj", "v_proj", "down_proj"],
        layers_to_transform=[1, 2],
        modules_to_save=["layers.1.input_layernorm"],
        init_lora_weights=False,
    )
    model: nn.Module = peft.get_peft_model(transformers.LlamaForCausalLM(config), adapters)
    return model


def _generate(model: Any, prompt: Tensor, mask: Tensor, tokens: Tensor) -> Tensor:
    """The logits of each step, with a cache."""

    def choose(so_far: Tensor, scores: Tensor) -> Tensor:
        return scores.scatter(1, tokens[:, so_far.shape[1] - prompt.shape[1], None], 1e4)

    options = {"max_new_tokens": tokens.shape[1], "pad_token_id": 0, "logits_processor": [choose]}
    generated = model.generate(
        prompt, attention_mask=mask, return_dict_in_generate=True, output_logits=True, **options
    )
    return _joined(list(generated.logits))


def lora(setting: Setting) -> Callable[[], ProgramOutputs]:
    """Two steps of fine-tuning on padded batches; then merging, and generation."""
    model, generator = setting.place(_adapted_llama(setting.seed)), torch.Generator()
    tokens = torch.randint(3, _VOCABULARY, (3, 21), generator=generator.manual_seed(setting.seed))
    mask = torch.ones_like(tokens)
    mask[1, -5:] = 0
    labels = tokens.masked_fill(mask == 0, -100).to(setting.device)
    tokens, mask, left_padded = (x.to(setting.device) for x in (tokens, mask, mask.flip(1)))
    learning = [each for each in model.parameters() if each.requires_grad]
    frozen = [each for each in model.parameters() if not each.requires_grad]
    for each in learning if not setting.is_oracle else ():  # as peft keeps its adapters
        each.data = each.data.float() if each.ndim > 1 else each.data
    initial = _joined(learning)

    def work() -> ProgramOutputs:
        # With the usual eps, an update would follow only the sign of a gradient that is noise.
        optimizer, found = torch.optim.AdamW(learning, lr=0.05, eps=0.01), {}
        for step in (1, 2):
            optimizer.zero_grad()
            output = model(tokens, attention_mask=mask, labels=labels)
            (_LOSS_SCALE * output.loss).backward()
            found[f"logits of step {step}"] = _joined([output.logits])
            found[f"gradients of step {step}"] = _joined([each.grad for each in learning])
            for each in learning:
                each.grad /= _LOSS_SCALE
            nn.utils.clip_grad_norm_(learning, 1.0)
            optimizer.step()
        found["updates"], found["frozen weights"] = _joined(learning) - initial, _joined(frozen)
        merged = model.merge_and_unload().eval()
        with torch.no_grad():
            found["merged logits"] = _joined([merged(tokens, attention_mask=mask).logits])
        found["generated logits"] = _generate(merged, tokens, left_padded, tokens[:, :5])
        return found

    return work


@lru_cache(maxsize=1)
def _unet_and_vae(seed: int) -> tuple[nn.Module, nn.Module]:
    import diffusers

    torch.manual_seed(seed)
    unet = diffusers.UNet2DConditionModel(
        block_out_channels=(16, 32),
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
        layers_per_block=1,
        cross_attention_dim=24,
        attention_head_dim=2,
        norm_num_groups=4,
    )
    vae = diffusers.AutoencoderKL(
        block_out_channels=(16, 32),
        down_block_types=("DownEncoderBlock2D",) * 2,
        up_block_types=("UpDecoderBlock2D",) * 2,
        norm_num_groups=4,
    )
    return unet.eval(), vae.eval()


def diffusion(setting: Setting) -> Callable[[], ProgramOutputs]:
    """Three guided denoising steps, whose noise levels stay on the host, and a VAE's decoding."""
    import diffusers

    precision, generator = setting.precision, torch.Generator().manual_seed(setting.seed)
    unet, vae = map(setting.place, _unet_and_vae(setting.seed))
    for model in (unet, vae) if precision.storage and not setting.is_oracle else ():
        model.enable_layerwise_casting(precision.storage, precision.compute)
    noise, text = setting.normal(generator, 1, 4, 10, 12), setting.normal(generator, 2, 7, 24)
    scheduler = diffusers.EulerDiscreteScheduler(beta_end=0.004)
    scheduler.set_timesteps(3, setting.device)

    def denoise() -> ProgramOutputs:
        latents = noise * scheduler.init_noise_sigma
        for step in scheduler.timesteps:
            both = scheduler.scale_model_input(torch.cat([latents] * 2), step)
            plain, prompted = unet(both, step, text).sample.chunk(2)
            guided = plain + 3 * (prompted - plain)
            latents = scheduler.step(guided, step, latents).prev_sample
        image = vae.decode(latents / 4).sample
        found = {"predicted noise": guided, "latents": latents, "image": image}
        return {name: _joined([tensor]) for name, tensor in found.items()}

    def work() -> ProgramOutputs:
        with torch.no_grad():
            if setting.is_oracle or not precision.autocast:
                return denoise()
            with torch.autocast(setting.device.type, precision.compute):
                return denoise()

    return work
