"""A small program to shadow: python examples/rotary.py DEVICE"""

import sys

import torch

angles = torch.arange(4096.0)[:, None] * 10_000 ** -torch.linspace(0, 1, 32)
x, angles = torch.randn(4096, 32).to(sys.argv[1]), angles.to(sys.argv[1])
rotated = x * angles.cos() + x.flip(1) * angles.sin()
print(f"mean square: {rotated.square().mean().item():.2f}")
