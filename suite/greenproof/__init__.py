"""Conformance and benchmark suite for PyTorch accelerators.

Importing this package loads no torch, so that the supervisor outlives a broken installation.
"""

__version__ = "0.4.0"
