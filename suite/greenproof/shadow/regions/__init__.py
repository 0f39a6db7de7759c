"""Judges each region of torch.compile against its own graph, while the compiled code runs."""
