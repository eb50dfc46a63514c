"""Continuous batching on `tilewise.KVCache`, with a small transformer of random weights.

Each step mixes chunks of new prompts with one token for every request that is decoding. When the
cache is full, the youngest request gives up its pages and starts again later.
"""

from collections import deque
from dataclasses import dataclass

import torch
from torch import nn

import tilewise

VOCABULARY, HEADS, KV_HEADS, HEAD_SIZE = 256, 4, 2, 16
WIDTH = HEADS * HEAD_SIZE
WINDOWS = [16, None]  # a local layer and a global one
CHUNK = 24  # the most tokens of one request in a step
MAX_RUNNING = 4


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.place = nn.Embedding(VOCABULARY, WIDTH), nn.Embedding(512, WIDTH)
        self.qkv = nn.ModuleList(
            nn.Linear(WIDTH, (HEADS + 2 * KV_HEADS) * HEAD_SIZE) for _ in WINDOWS
        )
        self.unembed = nn.Linear(WIDTH, VOCABULARY)

    def forward(self, tokens, positions, attend):
        x = self.embed(tokens) + self.place(positions)
        for layer, qkv in enumerate(self.qkv):
            heads = qkv(x).unflatten(1, (-1, HEAD_SIZE))
            x = x + attend(layer, *heads.split([HEADS, KV_HEADS, KV_HEADS], 1)).flatten(1)
        return self.unembed(x)


@dataclass
class Request:
    name: str
    tokens: list[int]  # the prompt, and then what has been generated
    length: int  # at which it is finished


@torch.inference_mode()
def serve(model, cache, requests, device):
    """Yields each request as it finishes."""
    waiting, running = deque(requests), []
    while waiting or running:
        if waiting and len(running) < MAX_RUNNING:
            running.append(waiting.popleft())
            cache.add(running[-1].name)

        new = {r.name: r.tokens[cache.length(r.name) :][:CHUNK] for r in running}
        counts = {name: len(tokens) for name, tokens in new.items()}
        while len(running) > 1 and not cache.fits(counts):
            youngest = running.pop()
            del counts[youngest.name]
            cache.free(youngest.name)
            waiting.appendleft(youngest)

        tokens = torch.tensor([token for name in counts for token in new[name]], device=device)
        with cache.step(counts) as step:
            choices = model(tokens, step.positions, step.attend).argmax(1).tolist()

        for request in list(running):
            if cache.length(request.name) == len(request.tokens):  # its prompt has been read
                request.tokens.append(choices[step.rows[request.name]][-1])
            if len(request.tokens) >= request.length:
                running.remove(request)
                cache.free(request.name)
                yield request


def main():
    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.manual_seed(0)
    model = Model().to(device)
    cache = tilewise.KVCache(
        layers=len(WINDOWS),
        kv_heads=KV_HEADS,
        head_size=HEAD_SIZE,
        dtype=torch.float32,
        device=device,
        window=WINDOWS,
        page_size=8,
        max_bytes=56 * 1024,
    )
    requests = [
        Request(f"request {i}", torch.randint(VOCABULARY, (size,)).tolist(), size + 12)
        for i, size in enumerate([70, 5, 41, 18, 64, 9, 33, 1])
    ]
    for request in serve(model, cache, requests, device):
        print(f"{request.name}: {request.tokens[-12:]}  {cache}")
    return model, cache, requests


if __name__ == "__main__":
    main()
