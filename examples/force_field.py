"""Fit a small force field, whose training needs attention's second derivative.

    python examples/force_field.py

The model predicts a molecule's energy, and the forces are the gradient of that energy with respect
to the atoms' positions. So a loss on the forces is differentiated twice. The script trains the same
model on tilewise and on dense attention, and prints both losses.
"""

import torch
from torch import nn

import tilewise

ELEMENTS, HEADS, HEAD_SIZE = 3, 2, 16


def tiled_attention(q, k, v, positions, decay, sinks):
    """The score falls with the squared distance between two atoms. No array holds all the pairs."""

    def nearby(score, b, h, i, j):
        squares = [(positions[b, i, axis] - positions[b, j, axis]) ** 2 for axis in range(3)]
        return score - decay[h] * sum(squares)

    return tilewise.attention(q, k, v, score_mod=nearby, sinks=sinks)


def dense_attention(q, k, v, positions, decay, sinks):
    """The same through the whole score matrix."""
    scores = (
        q @ k.mT * HEAD_SIZE**-0.5 - decay[:, None, None] * squared_distances(positions)[:, None]
    )
    sink = sinks[:, None, None].expand(*scores.shape[:-1], 1)
    return torch.cat([scores, sink], -1).softmax(-1)[..., :-1] @ v


def squared_distances(positions):
    return (positions[:, :, None] - positions[:, None]).square().sum(-1)


class Energy(nn.Module):
    def __init__(self, attention):
        super().__init__()
        self.attention, width = attention, HEADS * HEAD_SIZE
        self.qkv = nn.Embedding(ELEMENTS, 3 * width)
        self.log_decay = nn.Parameter(torch.linspace(-1, 1, HEADS))
        self.sinks = nn.Parameter(torch.ones(HEADS))  # lets an atom tell how crowded it is
        self.readout = nn.Sequential(nn.Linear(width, width), nn.SiLU(), nn.Linear(width, 1))

    def forward(self, elements, positions):
        q, k, v = self.qkv(elements).unflatten(-1, (3, HEADS, HEAD_SIZE)).permute(2, 0, 3, 1, 4)
        heads = self.attention(q, k, v, positions, self.log_decay.exp(), self.sinks)
        return self.readout(heads.transpose(1, 2).flatten(2)).sum()


def true_energy(elements, positions):
    """Each pair of atoms repels, and heavier elements do so more."""
    charges = (1.0 + elements) / ELEMENTS
    return (charges[:, :, None] * charges[:, None] * (-squared_distances(positions)).exp()).sum()


def forces(energy, elements, positions):
    return -torch.autograd.grad(energy(elements, positions), positions, create_graph=True)[0]


def train(attention, steps=100, molecules=8, atoms=32):
    """Yields the mean squared error of the forces at each step."""
    torch.manual_seed(0)
    model = Energy(attention)
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
    for _ in range(steps):
        elements = torch.randint(ELEMENTS, (molecules, atoms))
        positions = (2 * torch.randn(molecules, atoms, 3)).requires_grad_()
        target = forces(true_energy, elements, positions).detach()
        loss = (forces(model, elements, positions) - target).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        yield loss.item()


if __name__ == "__main__":
    ours, dense = list(train(tiled_attention)), list(train(dense_attention))
    print(f"{'step':>4}{'tilewise':>12}{'dense':>12}")
    for step in range(9, len(ours), 10):
        print(f"{step + 1:4}{ours[step]:12.6f}{dense[step]:12.6f}")
