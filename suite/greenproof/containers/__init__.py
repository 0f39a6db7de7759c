"""The target matrix and all that follows from it: images, their runs, and CI jobs. No torch."""
