"""DeepSeek's multi-head latent attention (MLA), decoded in its absorbed form.

A token is one latent vector and one rotary key, which all heads share. The expanded form projects
the latent up to a key and a value for each head. The absorbed form applies those projections to the
query and the output instead, so the cache holds a single row for each token.
"""

import torch

import tilewise

HEADS, LATENT, ROTARY, PLAIN, VALUE = 16, 512, 64, 128, 128
SCALE = (PLAIN + ROTARY) ** -0.5


def expanded(q, rows, up_keys, up_values):
    """q is `(tokens, HEADS, PLAIN + ROTARY)`, and `rows` is `(tokens, LATENT + ROTARY)`."""
    latent, rotary = rows.split([LATENT, ROTARY], -1)
    k = torch.einsum("tl,hdl->thd", latent, up_keys)
    k = torch.cat([k, rotary[:, None].expand(-1, HEADS, -1)], -1)
    v = torch.einsum("tl,hdl->thd", latent, up_values)
    return tilewise.attention(q, k, v, causal=True, scale=SCALE, layout="bshd")


def absorbed(step, q, rows, up_keys, up_values):
    """The same for a step's new tokens."""
    plain, rotary = q.split([PLAIN, ROTARY], -1)
    q = torch.cat([torch.einsum("thd,hdl->thl", plain, up_keys), rotary], -1)
    latent = step.attend(0, q, rows[:, None], scale=SCALE)
    return torch.einsum("thl,hdl->thd", latent, up_values)


def main():
    torch.manual_seed(0)
    weights = [torch.randn(HEADS, size, LATENT) / LATENT**0.5 for size in (PLAIN, VALUE)]
    q, rows = torch.randn(64, HEADS, PLAIN + ROTARY), torch.randn(64, LATENT + ROTARY)
    cache = tilewise.KVCache(
        layers=1,
        kv_heads=1,
        head_size=LATENT + ROTARY,
        value_size=LATENT,
        latent=True,
        dtype=torch.float32,
    )
    cache.add("chat")
    outs = []
    for count in (60, 1, 1, 1, 1):  # a prompt, and then a token at a time
        with cache.step({"chat": count}) as step:
            outs.append(absorbed(step, q[step.positions], rows[step.positions], *weights))

    error = (torch.cat(outs) - expanded(q, rows, *weights)).abs().max().item()
    expanded_bytes = 64 * HEADS * (PLAIN + ROTARY + VALUE) * 4
    print(f"largest difference {error:.1e}; {cache.bytes_used} bytes in place of {expanded_bytes}")
    return error


if __name__ == "__main__":
    main()
