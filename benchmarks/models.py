"""Whole-model times on the CPU beside transformers' default attention, and each drop-in's cost.

    python benchmarks/models.py [--only TEXT ...] [--layers N] [--seconds S]

The models have the shapes of published ones and random weights, so nothing is downloaded.
Contenders take turns and keep their best time.
"""

import argparse
import inspect
import itertools
import time
import timeit
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial

import torch
import transformers as hf

import tilewise
import tilewise.torch
import tilewise.transformers

DEFAULT = "sdpa"
DECODE_STEPS = 16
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


def decode(dtype, our_cache, layers, length=2048):
    model = build(hf.AutoModelForCausalLM, SMOLLM2_135M(), layers, dtype)
    renamed = "cache" in inspect.signature(model.forward).parameters
    token, past = torch.tensor([[1]]), torch.randn(2, 1, 3, 2 * length, 64, dtype=dtype)

    @torch.no_grad()
    def steps(cache):
        for _ in range(DECODE_STEPS):
            model(token, **{"cache" if renamed else "past_key_values": cache})

    # A real decode meets each length once, so a turn must not find an earlier one's plans: the
    # starts cycle through more lengths than tilewise keeps plans for. Both contenders get each.
    starts = itertools.cycle(length + DECODE_STEPS * (turn // 2 - 5) for turn in range(20))

    @torch.no_grad()
    def prepare(implementation, _):
        ours = implementation != DEFAULT
        cache = (our_cache if ours else hf.DynamicCache)(config=model.config)
        stored = next(starts)
        for layer in range(model.config.num_hidden_layers):
            cache.update(*past[..., :stored, :], layer)
        return partial(steps, cache)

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
MODELS = {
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


def race(task, stopwatch, seconds):
    """For the default and for tilewise: the best seconds a step, and attention's share of them."""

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
    while not times[DEFAULT] or time.perf_counter() < deadline:
        for implementation, found in times.items():
            found.append(turn(implementation))
    return min(times[DEFAULT]), min(times["tilewise"]), len(times[DEFAULT])


def calls():
    """For each drop-in: a tiny call, the same work asked of tilewise directly, and a context."""
    q, k, v = torch.randn(3, 1, 4, 2, 64)
    views = [x.transpose(1, 2) for x in (q, k, v)]
    direct = partial(tilewise.attention, q, k, v, causal=True)
    direct_views = partial(direct, layout="bshd")
    ours = partial(tilewise.torch.scaled_dot_product_attention, is_causal=True)
    torchs = partial(torch.nn.functional.scaled_dot_product_attention, is_causal=True)
    mask = hf.AttentionMaskInterface()["tilewise"](batch_size=1, q_length=4, kv_length=4)
    keywords = {"dropout": 0.0, "scaling": 0.125, "position_ids": None, "use_cache": True}
    layer = partial(tilewise.transformers.attention_forward, torch.nn.Module(), **keywords)
    flash = partial(tilewise.flash_attn.flash_attn_func, causal=True)
    patch = tilewise.torch.patch
    return {
        "`scaled_dot_product_attention`": (partial(ours, q, k, v), direct, nullcontext),
        "`scaled_dot_product_attention`, transposed views": (
            partial(ours, *views),
            direct_views,
            nullcontext,
        ),
        "`patch()`": (partial(torchs, q, k, v), direct, patch),
        "`patch()`, transposed views": (partial(torchs, *views), direct_views, patch),
        "transformers": (partial(layer, *views, mask), direct_views, nullcontext),
        "`flash_attn_func`": (partial(flash, q, k, v), direct_views, nullcontext),
    }


def microseconds(*functions, rounds=200, number=50):
    laps = [[timeit.timeit(f, number=number) for f in functions] for _ in range(rounds)]
    return [min(column) / number * 1e6 for column in zip(*laps, strict=True)]


def duration(seconds):
    return f"{seconds:.2f} s" if seconds >= 1 else f"{seconds * 1e3:.1f} ms"


def print_row(*cells, header=False):
    print("|", " | ".join(cells), "|", flush=True)
    if header:
        print("|---" + "|--:" * (len(cells) - 1) + "|")


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument(
        "--only",
        nargs="+",
        default=[""],
        help="rows that contain any of these; 'call' for the costs",
    )
    parser.add_argument("--layers", type=int, help="cut every model to this many layers")
    parser.add_argument("--seconds", type=float, default=10, help="of turns, for each row")
    args = parser.parse_args()
    hf.logging.set_verbosity_error()
    rows = [name for name in MODELS if any(x.lower() in name.lower() for x in args.only)]
    costs = any(x in "call" for x in args.only)
    if not rows and not costs:
        parser.error(f"--only matches none of: call, {'; '.join(MODELS)}")

    print(f"torch {torch.__version__}, transformers {hf.__version__}, ", end="")
    print(f"threads: {torch.get_num_threads()}, layers: {args.layers or 'all'}\n")
    if rows:
        stopwatch = Stopwatch(DEFAULT, "tilewise")
        columns = (DEFAULT, "in attention", "tilewise", "in attention", "speed-up", "turns")
        print_row("model", *columns, header=True)
        for name in rows:
            *best, turns = race(MODELS[name](args.layers), stopwatch, args.seconds)
            cells = [cell for step, share in best for cell in (duration(step), f"{share:.0%}")]
            print_row(name, *cells, f"{best[0][0] / best[1][0]:.2f}x", str(turns))
        print()
    if costs:
        print_row("drop-in", "call, µs", "`tilewise.attention`, µs", "added, µs", header=True)
        for name, (drop_in, direct, context) in calls().items():
            with context():
                whole, core = microseconds(drop_in, direct)
            print_row(name, *(f"{x:.1f}" for x in (whole, core, whole - core)))


if __name__ == "__main__":
    main()
