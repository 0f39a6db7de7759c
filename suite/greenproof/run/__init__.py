"""`greenproof run`: a supervisor that loads no torch, and the workers that run the checks."""
