"""Random rules, as Python source for torch, and the arrays that they capture."""

from dataclasses import dataclass

import torch

from tests.behaviour.draw import normal

# In a template, I is any integer, B a boolean and F a float of moderate size. No boolean depends
# on a float, since its rounding differs between the kernels and the oracle.
_LEAVES = {
    "I": ["i", "j", "(i - j)", "(j - i)", "(i + h)", "(j + b)", "N"],
    "B": ["(i >= j)", "(j % N > 0)", "(abs(i - j) < 9 * N)", "(i // (9 * N) != j // (9 * N))"],
    "F": ["s", "s", "scale", "by_head[h % 3]", "by_pair[i % 37, j % 41]", "(I % 7 / 4)"],
}
_TEMPLATES = {
    "I": [
        *(f"(I {op} I)" for op in "+-*&|^"),
        *("(I // N)", "(I % N)", "(I // -N)", "(I % (I | 1))", "(I >> 2)", "(I << 33)", "abs(I)"),
        *("torch.minimum(I + 0 * i, j)", "(I + j).clamp(-N, 9 * N)", "torch.where(B, I, I)"),
        *("runs[(I + 0 * i) % 300]", "runs[j.clamp(-300, 299)]", "runs[runs[i % 300]]"),
    ],
    "B": [
        *("(B & B)", "(B | B)", "(B ^ B)", "(~B)"),
        *(f"(I + 0 * i {op} I)" for op in ("<", "<=", "!=")),
        *("flags[i // 16 % 5, j // 32 % 7]", "(runs[i % 300] == runs[j % 300])"),
    ],
    "F": [
        *("(F + F)", "(F - F)", "(F * torch.tanh(F))", "(F / (2 + torch.cos(F)))"),
        *("torch.sigmoid(F)", "torch.erf(F)", "torch.sin(F)", "torch.log1p(F ** 2)"),
        *("torch.exp(-abs(F + s))", "torch.sqrt(1 + F ** 2)", "(F + s).clamp(-0.7, 0.9)"),
        *("torch.where(B, F, F)", "torch.maximum(F + s, scale)", "(1.5 + torch.sin(F)) ** scale"),
        *("by_distance[h % 3, (j - i).clamp(-20, 20) + 20]", "by_key[b % 2, j % 50]"),
        *("by_key[1, (I + 0 * j) % 50]", "by_key[0][i % 50]"),
    ],
}
_SHAPES = {
    "scale": (),
    "by_head": (3,),
    "by_pair": (37, 41),
    "by_distance": (3, 41),
    "by_key": (2, 50),
}


@dataclass(frozen=True)
class RandomRules:
    mask: str
    score: str
    fixed: dict
    learned: dict

    def bind(self, learned):
        """The two options, reading these tensors."""
        names = {"torch": torch, **self.fixed, **learned}
        return {
            "mask_mod": eval(f"lambda b, h, i, j: {self.mask}", names),
            "score_mod": eval(f"lambda s, b, h, i, j: {self.score}", names),
        }


def random_rules(rng):
    def expand(kind, depth):
        if kind == "N":
            return str(rng.integers(2, 9))
        choices = _TEMPLATES[kind] if depth > 0 else _LEAVES[kind]
        template = choices[rng.integers(len(choices))]
        deeper = depth - 1 if kind != "F" or depth else 1
        return "".join(expand(x, deeper) if x in "IBFN" else x for x in template)

    fixed = {
        "runs": torch.from_numpy(rng.random(300) < 0.02).cumsum(0).int(),
        "flags": torch.from_numpy(rng.random((5, 7)) < 0.6),
    }
    score = f"s * torch.cos({expand('F', 1)}) + {expand('F', 3)}"
    if rng.random() < 0.3:
        score = f"torch.where({expand('B', 0)}, {score}, -torch.inf)"
    learned = {name: normal(rng, *shape) for name, shape in _SHAPES.items() if name in score}
    return RandomRules(f"{expand('B', 3)} | {expand('B', 1)}", score, fixed, learned)
