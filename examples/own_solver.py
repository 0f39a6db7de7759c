"""A subject that offers one solver and nothing else.

greenproof run --subject own_solver:Subject
"""

from typing import NoReturn

import torch
from torch import Tensor

from greenproof.subjects import NotOffered


class Subject:
    name = "own solver"

    def solve(self, phi: Tensor, y: Tensor, l2: float, method: str) -> tuple[Tensor, Tensor]:
        if method != "hybrid":
            raise NotOffered("it solves on the host alone")
        features, targets = phi.cpu().double(), y.cpu().double()
        ridge = l2 * features.norm(dim=0).mean().clamp(min=1e-6) ** 2
        gram = features.T @ features + ridge * torch.eye(phi.shape[1])
        lower, info = torch.linalg.cholesky_ex(gram)
        weights = torch.cholesky_solve(features.T @ targets, lower).float()
        usable = (info == 0) & lower.isfinite().all() & weights.isfinite().all()
        return weights.to(phi.device), usable.to(phi.device)

    def kernel(self, *_: object) -> NoReturn:
        raise NotOffered("it has no kernel")

    def learner(self, *_: object) -> NoReturn:
        raise NotOffered("it does not train")
