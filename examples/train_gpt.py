"""Train a small GPT on packed documents, with a sliding window and learned sinks.

    python examples/train_gpt.py              # train, and print the loss
    python examples/train_gpt.py --compare    # beside the same model on dense attention

The text is the language reference that comes with Python, one byte to a token.
"""

import argparse
import itertools
import math
import multiprocessing
import random
import statistics
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pydoc_data.topics import topics

import torch
import torch.nn.functional as F
from torch import nn

import tilewise

BYTES = 256
HEAD_SIZE = 64
IGNORED = -100  # the target of a document's last token


def tiled_attention(q, k, v, offsets, window, sinks, dropout):
    """q, k and v are (tokens, heads, size), and `offsets` are the documents' borders."""
    return tilewise.varlen_attention(
        q, k, v, offsets, causal=True, window=window, sinks=sinks, dropout=dropout
    )


def dense_attention(q, k, v, offsets, window, sinks, dropout):
    """The same through the whole score matrix, since torch's fused attention has no sinks."""
    rows = torch.arange(len(q))
    document, distance = torch.bucketize(rows, offsets, right=True), rows[:, None] - rows
    visible = (document[:, None] == document) & (distance >= 0) & (distance < window)
    scores = torch.einsum("ihd,jhd->hij", q * HEAD_SIZE**-0.5, k).where(visible, -math.inf)
    sink = sinks[:, None, None].expand(-1, len(q), 1)
    weights = torch.cat([scores, sink], -1).softmax(-1)[..., :-1]
    return torch.einsum("hij,jhd->ihd", F.dropout(weights, dropout), v)


ATTENTIONS = {"tilewise": tiled_attention, "dense": dense_attention}


class Layer(nn.Module):
    def __init__(self, config, attention):
        super().__init__()
        width = config.heads * HEAD_SIZE
        self.config, self.attention = config, attention
        self.qkv = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.sinks = nn.Parameter(torch.zeros(config.heads))
        self.mix = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x, offsets):
        q, k, v = self.qkv(x).unflatten(1, (3, -1, HEAD_SIZE)).unbind(1)
        dropout = self.config.dropout if self.training else 0.0
        heads = self.attention(q, k, v, offsets, self.config.window, self.sinks, dropout)
        x = x + self.mix(heads.flatten(1))
        return x + self.mlp(x)


class GPT(nn.Module):
    def __init__(self, config, attention):
        super().__init__()
        width = config.heads * HEAD_SIZE
        self.tokens = nn.Embedding(BYTES, width)
        self.positions = nn.Embedding(config.tokens, width)
        self.layers = nn.ModuleList(Layer(config, attention) for _ in range(config.layers))
        self.logits = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, BYTES))

    def forward(self, tokens, offsets):
        positions = torch.arange(len(tokens)) - offsets[:-1].repeat_interleave(offsets.diff())
        x = self.tokens(tokens) + self.positions(positions)
        for layer in self.layers:
            x = layer(x, offsets)
        return self.logits(x)


def packs(size):
    """Endless (tokens, targets, offsets): documents end to end, the last one cut to fit."""
    documents = [part.encode() for text in topics.values() for part in text.split("\n\n") if part]
    rng = random.Random(0)
    while True:
        text, offsets = bytearray(), [0]
        while len(text) < size:
            text += rng.choice(documents)[: size - len(text)]
            offsets.append(len(text))
        tokens, offsets = torch.tensor(text), torch.tensor(offsets)
        yield tokens, tokens.roll(-1).index_fill(0, offsets[1:] - 1, IGNORED), offsets


def train(config, attention):
    """Yield each step's loss and seconds."""
    torch.manual_seed(0)
    model = GPT(config, ATTENTIONS[attention])
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    for tokens, targets, offsets in itertools.islice(packs(config.tokens), config.steps):
        start = time.perf_counter()
        loss = F.cross_entropy(model(tokens, offsets), targets, ignore_index=IGNORED)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        yield loss.item(), time.perf_counter() - start


def measure(config, attention):
    """The losses, the median step's seconds, and this process's peak resident bytes."""
    import resource  # not on Windows

    losses, seconds = zip(*train(config, attention), strict=True)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return losses, statistics.median(seconds), peak * (1 if sys.platform == "darwin" else 1024)


def compare(config):
    """Each model runs in a new process, so that each has a peak of its own."""
    with ProcessPoolExecutor(
        1, multiprocessing.get_context("spawn"), max_tasks_per_child=1
    ) as pool:
        runs = [pool.submit(measure, config, name).result() for name in ATTENTIONS]
    losses, seconds, peaks = zip(*runs, strict=True)
    print(f"{'':18}{'tilewise':>12}{'dense':>12}")
    for step, (ours, theirs) in enumerate(zip(*losses, strict=True), 1):
        print(f"{f'loss at step {step}':18}{ours:12.6f}{theirs:12.6f}")
    print(f"{'median step, ms':18}" + "".join(f"{x * 1e3:12.1f}" for x in seconds))
    print(f"{'process peak, MiB':18}" + "".join(f"{x / 2**20:12.0f}" for x in peaks))


def parse(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--tokens", type=int, default=4096, help="in a step's pack")
    parser.add_argument("--window", type=int, default=128)
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--heads", type=int, default=4)
    parser.add_argument("--dropout", type=float, default=0.0, help="of the attention weights")
    parser.add_argument("--compare", action="store_true", help="also run on dense attention")
    return parser.parse_args(arguments)


if __name__ == "__main__":
    config = parse()
    if config.compare:
        compare(config)
    else:
        for step, (loss, seconds) in enumerate(train(config, "tilewise"), 1):
            print(f"step {step:4}  loss {loss:.4f}  {seconds * 1e3:.0f} ms", flush=True)
