"""Judges the collectives of torch.distributed against what each rank gave them."""
