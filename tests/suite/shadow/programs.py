"""Small real models, each as a user would run it: programs.py NAME DEVICE TYPE.

Each function returns the tensors that the program computed. The first four need the extra `models`.
"""

import sys

import torch
from torch import nn
from torch.nn import functional


def _train(model, loss_of, optimizer, steps=2):
    for _ in range(steps):
        optimizer.zero_grad()
        loss = loss_of()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
    return [loss, *model.state_dict().values()]


def _llama():
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 64, "intermediate_size": 136, "vocab_size": 203}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    return LlamaForCausalLM(LlamaConfig(num_hidden_layers=2, **sizes, **heads))


def _padded_tokens(device, side):
    tokens, mask = torch.randint(3, 203, (3, 21)), torch.ones(3, 21, dtype=torch.long)
    mask[1, side] = 0
    return tokens.to(device), mask.to(device)


def lora(device, dtype):
    from peft import LoraConfig, get_peft_model

    config = LoraConfig(r=4, target_modules=["q_proj", "v_proj", "down_proj"], lora_dropout=0.1)
    model = get_peft_model(_llama().to(dtype), config).to(device).train()
    tokens, mask = _padded_tokens(device, slice(-5, None))
    labels = tokens.masked_fill(mask == 0, -100)
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-2)
    return _train(model, lambda: model(tokens, attention_mask=mask, labels=labels).loss, optimizer)


def generation(device, dtype):
    from transformers import GPT2Config, GPT2LMHeadModel

    ids = {"bos_token_id": 1, "eos_token_id": 2}
    gpt2 = GPT2LMHeadModel(GPT2Config(vocab_size=203, n_embd=64, n_layer=2, n_head=4, **ids))
    tokens, mask = _padded_tokens(device, slice(5))
    options = {"attention_mask": mask, "max_new_tokens": 6, "pad_token_id": 0}
    sampling = {"do_sample": True, "top_k": 20, "top_p": 0.9, "temperature": 0.8}
    return [
        gpt2.to(device, dtype).eval().generate(tokens, **options),
        _llama().to(device, dtype).eval().generate(tokens, **options, **sampling),
    ]


def unet(device, dtype):
    from diffusers import DDIMScheduler, UNet2DConditionModel

    model = UNet2DConditionModel(
        block_out_channels=(16, 32),
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
        layers_per_block=1,
        cross_attention_dim=24,
        attention_head_dim=2,
        norm_num_groups=8,
    ).to(device, dtype)
    latents, text = (torch.randn(size).to(device, dtype) for size in ((2, 4, 12, 12), (2, 7, 24)))
    scheduler = DDIMScheduler()
    scheduler.set_timesteps(2)
    with torch.no_grad():
        for step in scheduler.timesteps:
            latents = scheduler.step(model(latents, step, text).sample, step, latents).prev_sample
    functional.mse_loss(model(latents, 10, text).sample.float(), latents.float()).backward()
    return [latents, *(parameter.grad for parameter in model.parameters())]


def vae(device, dtype):
    from diffusers import AutoencoderKL

    model = AutoencoderKL(
        block_out_channels=(16, 32),
        down_block_types=("DownEncoderBlock2D",) * 2,
        up_block_types=("UpDecoderBlock2D",) * 2,
        norm_num_groups=8,
    ).to(device, dtype)
    with torch.inference_mode():
        latents = model.encode(torch.randn(1, 3, 24, 24).to(device, dtype)).latent_dist.sample()
        return [model.decode(latents).sample.clamp(-1, 1)]


def cnn(device, dtype):
    model = nn.Sequential(
        *(nn.Conv2d(3, 12, 3, padding=1), nn.BatchNorm2d(12), nn.ReLU(inplace=True)),
        nn.MaxPool2d(2),
        *(nn.Conv2d(12, 24, 3, stride=2, groups=2), nn.BatchNorm2d(24), nn.Hardswish()),
        *(nn.AvgPool2d(2, 1), nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Dropout(0.2)),
        nn.Linear(96, 10),
    ).to(device, dtype)
    images, labels = torch.randn(6, 3, 22, 22).to(device, dtype), torch.randint(10, (6,)).to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9, foreach=True)
    trained = _train(model, lambda: functional.cross_entropy(model(images), labels), optimizer)
    return [*trained, model.eval()(images).argmax(-1)]


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.norm = nn.Embedding(50, 16, padding_idx=0), nn.LayerNorm(16)
        self.lstm = nn.LSTM(16, 24, num_layers=2, bidirectional=True, batch_first=True)
        self.head = nn.Linear(48, 5)

    def forward(self, tokens):
        return self.head(self.lstm(self.norm(self.embedding(tokens)))[0])


def lstm(device, dtype):
    model = Tagger().to(device, dtype)
    tokens, tags = torch.randint(50, (4, 9)).to(device), torch.randint(5, (4, 9)).to(device)
    optimizer = torch.optim.Adam(model.parameters(), eps=1e-4)
    return _train(model, lambda: functional.cross_entropy(model(tokens).mT, tags), optimizer)


PROGRAMS = {each.__name__: each for each in (lora, generation, unet, vae, cnn, lstm)}

if __name__ == "__main__":
    name, device, dtype = sys.argv[1:]
    torch.manual_seed(0)
    PROGRAMS[name](device, getattr(torch, dtype))
