"""Muon as a rule in Python. Name this file in job.plugins, and set optimizer.name to my_muon."""

import rhea
import torch


class MyMuon(rhea.MatrixRule, name="my_muon"):
    mu: float = 0.95
    states = ("momentum",)

    def prepare(self, batch: rhea.MatrixBatch) -> torch.Tensor:
        momentum = self.mu * batch.state["momentum"] + batch.gradients()
        batch.commit(batch.state["momentum"], momentum)
        return momentum

    def transform(self, x: torch.Tensor, batch: rhea.MatrixBatch) -> torch.Tensor:
        x = x / (x.norm(dim=(1, 2), keepdim=True) + 1e-7)
        for _ in range(5):
            gram = x @ x.mT
            x = 3.4445 * x + (-4.7750 * gram + 2.0315 * gram @ gram) @ x
        return x
