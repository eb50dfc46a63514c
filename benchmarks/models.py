"""Whole-model times on the CPU, beside transformers' default attention.

    python benchmarks/models.py [--only TEXT ...] [--layers N] [--seconds S] [--save FILE]

The models have the shapes of published ones and random weights, so nothing is downloaded.
The contenders take turns, and each time is a median. Decoding never repeats a cache's length.
"""

import argparse
import inspect
import itertools
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from statistics import median

import torch
import transformers as hf
from comparison import Table

import tilewise.transformers
from tilewise.cli.bench.report import duration, ratio

DEFAULT = "sdpa"
DECODE_STEPS = 16
MOST_TURNS = 40  # keeps GPT-2 within its 1,024 positions
WARM_UP_LENGTH = 256  # enough to compile the kernels that a long prefill uses

SMOLLM2_135M = partial(
    hf.LlamaConfig,
    vocab_size=49152,
    hidden_size=576,
    intermediate_size=1536,
    num_hidden_layers=30,
    num_attention_heads=9,
    num_key_value_heads=3,
    max_position_embeddings=8192,
    tie_word_embeddings=True,
)
SMALL_GPT2 = partial(hf.GPT2Config, n_layer=6, n_embd=256, n_head=4, vocab_size=1000)
WHISPER_BASE = partial(
    hf.WhisperConfig,
    d_model=512,
    encoder_layers=6,
    encoder_attention_heads=8,
    encoder_ffn_dim=2048,
    decoder_layers=0,
)


class Stopwatch:
    """Adds up the time inside attention functions, and inside their backward passes."""

    def __init__(self, *names):
        self.seconds = 0.0
        for name in names:
            hf.AttentionInterface.register(name, partial(self._run, hf.AttentionInterface()[name]))

    def _start(self, *_):
        self.seconds -= time.perf_counter()

    def _stop(self, *_):
        self.seconds += time.perf_counter()

    def _run(self, function, module, query, *args, **kwargs):
        self._start()
        out, weights = function(module, query, *args, **kwargs)
        self._stop()
        if out.requires_grad:
            out.register_hook(self._start)
            query.register_hook(self._stop)
        return out, weights


@dataclass
class Task:
    model: hf.PreTrainedModel
    prepare: Callable  # (implementation, warming up) -> the work to time
    steps: int = 1


def build(kind, config, layers, dtype=torch.float32):
    config.num_hidden_layers = layers or config.num_hidden_layers
    return kind.from_config(config, dtype=dtype).eval()


def prefill(length, padded, layers):
    """Padded: a batch of two, of which the second is half as long and padded on the left."""
    model = build(hf.AutoModelForCausalLM, SMOLLM2_135M(), layers)

    def prepare(_, warming_up):
        n = WARM_UP_LENGTH if warming_up else length
        mask = torch.arange(n) >= torch.tensor([[0], [n // 2]] if padded else [[0]])
        tokens = torch.randint(1000, mask.shape)
        return torch.no_grad()(lambda: model(tokens, attention_mask=mask, logits_to_keep=1))

    return Task(model, prepare)


def new_lengths(first):
    """Where each turn starts to decode. Both contenders get each length, and neither twice."""
    return (first + DECODE_STEPS * (turn // 2) for turn in itertools.count())


def generation(config, layers):
    """`model.generate` after a prompt, whose own forward pass is not timed."""
    model, lengths = build(hf.AutoModelForCausalLM, config(), layers), new_lengths(32)
    steps = {"min_new_tokens": DECODE_STEPS, "max_new_tokens": DECODE_STEPS, "pad_token_id": 0}

    @torch.no_grad()
    def prepare(*_):
        tokens = torch.randint(1, 1000, (1, next(lengths)))
        cache = hf.DynamicCache(config=model.config)
        model(tokens[:, :-1], logits_to_keep=1, **cache_argument(model, cache))
        return partial(model.generate, tokens, **steps, **cache_argument(model, cache))

    return Task(model, prepare, DECODE_STEPS)


def cache_argument(model, cache):
    renamed = "cache" in inspect.signature(model.forward).parameters
    return {"cache" if renamed else "past_key_values": cache}


def decode(dtype, our_cache, layers, length=2048):
    model = build(hf.AutoModelForCausalLM, SMOLLM2_135M(), layers, dtype)
    token, past = torch.tensor([[1]]), torch.randn(2, 1, 3, 2 * length, 64, dtype=dtype)

    @torch.no_grad()
    def steps(cache):
        for _ in range(DECODE_STEPS):
            model(token, **cache)

    starts = new_lengths(length)

    @torch.no_grad()
    def prepare(implementation, _):
        ours = implementation != DEFAULT
        cache = (our_cache if ours else hf.DynamicCache)(config=model.config)
        stored = next(starts)
        for layer in range(model.config.num_hidden_layers):
            cache.update(*past[..., :stored, :], layer)
        return partial(steps, cache_argument(model, cache))

    return Task(model, prepare, DECODE_STEPS)


def whisper_encoder(layers):
    model = build(hf.AutoModel, WHISPER_BASE(), layers)
    audio = torch.randn(1, 80, 3000)
    return Task(model, lambda *_: torch.no_grad()(lambda: model.encoder(audio)))


def gpt2_training(layers):
    model = build(hf.AutoModelForCausalLM, hf.GPT2Config(), layers).train()
    optimiser = torch.optim.AdamW(model.parameters(), fused=True)

    def step(tokens):
        model(tokens, labels=tokens, use_cache=False).loss.backward()
        optimiser.step()
        optimiser.zero_grad()

    def prepare(_, warming_up):
        return partial(step, torch.randint(1000, (1, WARM_UP_LENGTH if warming_up else 1024)))

    return Task(model, prepare)


IN_PLACE = tilewise.transformers.InPlaceCache
SCALED_GPT2 = partial(SMALL_GPT2, scale_attn_by_inverse_layer_idx=True)
MODELS = {
    "GPT-2 of 6 layers and width 256, generate": partial(generation, SMALL_GPT2),
    "the same with a scale for each layer, generate": partial(generation, SCALED_GPT2),
    "SmolLM2-135M, generate": partial(generation, SMOLLM2_135M),
    "SmolLM2-135M prefill, 2k": partial(prefill, 2048, False),
    "SmolLM2-135M prefill, 2k + 1k padded": partial(prefill, 2048, True),
    "SmolLM2-135M prefill, 8k": partial(prefill, 8192, False),
    "SmolLM2-135M prefill, 8k + 4k padded": partial(prefill, 8192, True),
    "SmolLM2-135M decode at 2k, float32": partial(decode, torch.float32, hf.DynamicCache),
    "SmolLM2-135M decode at 2k, float32, InPlaceCache": partial(decode, torch.float32, IN_PLACE),
    "SmolLM2-135M decode at 2k, bfloat16": partial(decode, torch.bfloat16, hf.DynamicCache),
    "SmolLM2-135M decode at 2k, bfloat16, InPlaceCache": partial(decode, torch.bfloat16, IN_PLACE),
    "Whisper-base encoder, 30 s of audio": whisper_encoder,
    "GPT-2 training step, 1k tokens, dropout 0.1": gpt2_training,
}


def measure(task, stopwatch, seconds):
    """For each contender and turn: the seconds of a step, and attention's share of them."""

    def turn(implementation, warming_up=False):
        task.model.set_attn_implementation(implementation)
        work = task.prepare(implementation, warming_up)
        stopwatch.seconds, start = 0.0, time.perf_counter()
        work()
        elapsed = time.perf_counter() - start
        return elapsed / task.steps, stopwatch.seconds / elapsed

    times = {DEFAULT: [], "tilewise": []}
    for implementation in times:
        turn(implementation, warming_up=True)
    deadline = time.perf_counter() + seconds
    for _ in range(MOST_TURNS):
        for implementation, found in times.items():
            found.append(turn(implementation))
        if time.perf_counter() > deadline:
            break
    return times


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--only", nargs="+", default=[""], help="rows that contain any of these")
    parser.add_argument("--layers", type=int, help="cut every model to this many layers")
    parser.add_argument("--seconds", type=float, default=10, help="of turns, for each row")
    parser.add_argument("--save", metavar="FILE", help="write the rows here, as JSON")
    args = parser.parse_args()
    hf.logging.set_verbosity_error()
    rows = [name for name in MODELS if any(x.lower() in name.lower() for x in args.only)]
    if not rows:
        parser.error(f"--only matches none of: {'; '.join(MODELS)}")

    cut = f", cut to {args.layers} layers" if args.layers else ""
    stopwatch = Stopwatch(DEFAULT, "tilewise")
    with Table(args.save, f", transformers {hf.__version__}{cut}") as table:
        for name in rows:
            row, seconds = {"model": name}, []
            for contender, turns in measure(
                MODELS[name](args.layers), stopwatch, args.seconds
            ).items():
                step, share = map(median, zip(*turns, strict=True))
                row[f"{contender} (in attention)"] = f"{duration(step)} ({share:.0%})"
                seconds.append(step)
            table.add(row | {"speed-up": ratio(seconds[0] / seconds[1]), "turns": str(len(turns))})


if __name__ == "__main__":
    main()
