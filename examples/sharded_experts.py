"""Trains a mixture of experts in which each rank holds some of the experts.

    torchrun --standalone --nproc-per-node 2 examples/sharded_experts.py

Every rank sees all the tokens. A slot that chose another rank's expert is an empty slot here, and costs nothing. The
ranks' partial results are then added up.
"""

import argparse
import copy

import torch
from torch import Tensor, distributed, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate

import sparring

WIDTH, HIDDEN, EXPERTS, TOP, TOKENS = 32, 64, 8, 2, 256


class Mixture(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.router = nn.Linear(WIDTH, EXPERTS)
        self.up = nn.Parameter(torch.randn(EXPERTS, 2 * HIDDEN, WIDTH) / WIDTH**0.5)
        self.down = nn.Parameter(torch.randn(EXPERTS, WIDTH, HIDDEN) / HIDDEN)
        self.own = range(EXPERTS)
        self.mesh: DeviceMesh | None = None

    def shard(self, mesh: DeviceMesh) -> None:
        """Keeps this rank's experts alone."""
        first, end = (EXPERTS * rank // mesh.size() for rank in (mesh.get_rank(), mesh.get_rank() + 1))
        self.own, self.mesh = range(first, end), mesh
        self.up, self.down = (nn.Parameter(weight.data[first:end].clone()) for weight in (self.up, self.down))

    def shared(self, value: Tensor) -> Tensor:
        """The same on every rank. Its gradient is the sum of theirs."""
        if self.mesh is None:
            return value
        return DTensor.from_local(value, self.mesh, [Replicate()]).to_local(grad_placements=[Partial()])

    def forward(self, tokens: Tensor) -> Tensor:
        scores, index = self.router(tokens).topk(TOP)
        index = torch.where((index >= self.own.start) & (index < self.own.stop), index - self.own.start, -1)
        out = sparring.experts(self.shared(tokens), self.up, self.down, index, self.shared(scores.softmax(-1)))
        return out if self.mesh is None else DTensor.from_local(out, self.mesh, [Partial()]).full_tensor()


def train(model: Mixture, tokens: Tensor, steps: int) -> list[float]:
    optimizer, losses = torch.optim.SGD(model.parameters(), lr=2), []
    for _ in range(steps):
        loss = (model(tokens) - tokens.roll(1, 1).sin()).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu", help="cuda needs a GPU for each rank")
    parser.add_argument("--check", action="store_true", help="compare with one process")
    options = parser.parse_args()
    if options.steps < 1 or not distributed.is_torchelastic_launched():
        parser.error("expected to be started by torchrun, with --steps of 1 or more")

    distributed.init_process_group("gloo" if options.device == "cpu" else "nccl")
    mesh = init_device_mesh(options.device, (distributed.get_world_size(),))
    torch.manual_seed(0)
    model, tokens = Mixture().to(options.device), torch.randn(TOKENS, WIDTH).to(options.device)
    whole = copy.deepcopy(model) if options.check else None
    model.shard(mesh)
    losses = train(model, tokens, options.steps)
    if distributed.get_rank() == 0:
        print(
            f"The loss went from {losses[0]:.4f} to {losses[-1]:.4f}, with {len(model.own)} of {EXPERTS} experts here"
        )
        if whole is not None:
            torch.testing.assert_close(losses, train(whole, tokens, options.steps), rtol=1e-3, atol=0)
            print(f"{mesh.size()} ranks agree with one process")
    distributed.destroy_process_group()


if __name__ == "__main__":
    main()
