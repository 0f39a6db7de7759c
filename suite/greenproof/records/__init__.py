"""The specification, every stored format, and the verdict. Nothing here imports torch."""
