"""Continuous batching: an unchanged transformers model serves many requests from one `KVCache`.

    python examples/continuous_batching.py            # prints the answers
    python examples/continuous_batching.py --compare  # also times transformers' own generation

The prompt that all requests share is read once, and each request forks it. Every step mixes chunks
of new prompts with one token for each request that is decoding. When the cache is full, the
youngest request gives up its pages and starts again later.
"""

import argparse
import time
from collections import deque
from dataclasses import dataclass
from itertools import takewhile

import torch
import transformers

import tilewise.transformers

CHUNK = 256  # the most tokens of one request in a step
MAX_RUNNING = 16

SYSTEM = """You answer visitors' questions at the Harbour Museum. Be brief, and use these facts.
The museum is open from Tuesday to Sunday, from ten in the morning to six in the evening. It is
closed on Mondays. A ticket costs twelve euros for an adult and six euros for a student. Children
under twelve enter free. The ground floor shows fishing boats, nets and a lighthouse lamp. The first
floor has maps, compasses and the diary of a ship's cook. The second floor has paintings of storms.
The cafe is on the roof and serves soup, bread and cake. The shop is beside the entrance and sells
books, postcards and model ships. Guided tours start at eleven and at three, and last one hour.
Photographs are allowed without a flash. Dogs must stay outside, except for guide dogs. Large bags
go in the free lockers in the basement. A lift reaches every floor, and wheelchairs can be borrowed
at the desk. Bus 14 stops at the door, and the railway station is a walk of ten minutes away. There
is no car park. Schools can book a visit by telephone, at least two weeks ahead."""
QUESTIONS = [
    "When is the museum open?",
    "How much is a ticket for a student?",
    "What can I see on the first floor?",
    "Where can I eat?",
    "May I bring my dog?",
    "How do I get there from the railway station?",
    "When do the guided tours start?",
    "Can I take photographs?",
    "I use a wheelchair. Can I see everything?",
    "What does the shop sell?",
    "Where do I leave my suitcase?",
    "I teach a class of thirty children. How do we arrange a visit?",
]


@dataclass
class Request:
    name: int
    tokens: list[int]  # the prompt, and then what has been generated
    limit: int  # the length at which it stops


def forward(model, cache, new):
    """Adds the `new` tokens of each sequence to the cache, and predicts each one's next token."""
    ids = torch.tensor([token for tokens in new.values() for token in tokens], device=model.device)
    with cache.step({name: len(tokens) for name, tokens in new.items()}) as step:
        logits = model(
            ids[None],
            position_ids=step.positions[None],
            use_cache=False,
            cache_step=step,
            logits_to_keep=torch.tensor([step.rows[name].stop - 1 for name in new]),
        ).logits
    return dict(zip(new, logits[0].argmax(1).tolist(), strict=True))


@torch.inference_mode()
def serve(model, cache, prompts, max_new_tokens, stop_token=None):
    """Returns the tokens that greedy decoding generates for each prompt."""
    # Each request must read at least one token of its own, to predict the next from it.
    columns = zip(*(prompt[:-1] for prompt in prompts), strict=False)
    shared = [same[0] for same in takewhile(lambda column: len(set(column)) == 1, columns)]
    cache.add("shared")
    for start in range(0, len(shared), CHUNK):
        forward(model, cache, {"shared": shared[start : start + CHUNK]})

    requests = [Request(i, list(x), len(x) + max_new_tokens) for i, x in enumerate(prompts)]
    waiting, running = deque(requests), []
    while waiting or running:
        while waiting and len(running) < MAX_RUNNING:
            running.append(waiting.popleft())
            cache.fork("shared", running[-1].name)

        new = {r.name: r.tokens[cache.length(r.name) :][:CHUNK] for r in running}
        while len(new) > 1 and not cache.fits({name: len(x) for name, x in new.items()}):
            youngest = running.pop()
            del new[youngest.name]
            cache.free(youngest.name)
            waiting.appendleft(youngest)

        predicted = forward(model, cache, new)
        for request in list(running):
            if cache.length(request.name) < len(request.tokens):
                continue  # it has more of its prompt to read
            request.tokens.append(predicted[request.name])
            if request.tokens[-1] == stop_token or len(request.tokens) == request.limit:
                running.remove(request)
                cache.free(request.name)

    cache.free("shared")
    return [r.tokens[len(prompt) :] for r, prompt in zip(requests, prompts, strict=True)]


def compare(model, cache, prompts, max_new_tokens, stop_token):
    """Times `serve` and transformers' own generation, which runs on its default, `sdpa`."""
    config = transformers.GenerationConfig(
        max_new_tokens=max_new_tokens, eos_token_id=stop_token, pad_token_id=stop_token
    )

    def generate_batch():
        # Small pages and steps let it share the prompt too.
        sizes = {"page_size": 16, "num_blocks": 512, "max_batch_tokens": 256}
        pool = transformers.ContinuousBatchingConfig(**sizes)
        results = model.generate_batch(prompts, config, pool)
        return [result.generated_tokens for result in results.values()]

    def generate():
        rows = [torch.tensor([prompt], device=model.device) for prompt in prompts]
        return [model.generate(row, config)[0, row.shape[1] :].tolist() for row in rows]

    start = time.perf_counter()
    ours = serve(model, cache, prompts, max_new_tokens, stop_token)
    print(f"tilewise: {sum(map(len, ours)) / (time.perf_counter() - start):.1f} tokens/s")
    for peer in generate_batch, generate:
        model.set_attn_implementation("sdpa")
        start = time.perf_counter()
        theirs = peer()
        rate = sum(map(len, theirs)) / (time.perf_counter() - start)
        same = sum(answer in theirs for answer in ours)
        print(f"{peer.__name__}: {rate:.1f} tokens/s; {same} of {len(ours)} answers are the same")


def main():
    parser = argparse.ArgumentParser(description="Serve twelve requests that share a prompt.")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--max-new-tokens", type=int, default=32)
    parser.add_argument("--compare", action="store_true", help="time transformers' generation too")
    args = parser.parse_args()

    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    model = transformers.AutoModelForCausalLM.from_pretrained(
        args.model, attn_implementation="tilewise", dtype=torch.float32
    ).to("cuda" if torch.cuda.is_available() else "cpu")
    cache = tilewise.transformers.cache_for(model, max_bytes=2**30)

    system = {"role": "system", "content": SYSTEM}
    chats = [[system, {"role": "user", "content": question}] for question in QUESTIONS]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]
    job = model, cache, prompts, args.max_new_tokens, tokenizer.eos_token_id
    for question, answer in zip(QUESTIONS, serve(*job), strict=True):
        print(f"{question}\n    {tokenizer.decode(answer, skip_special_tokens=True)}")
    if args.compare:
        compare(*job)


if __name__ == "__main__":
    main()
