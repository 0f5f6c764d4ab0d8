"""Generated text with a known entropy."""

import random

ANIMALS = {"cat": "purrs", "dog": "barks", "cow": "moos", "owl": "hoots"}
COLORS = ["red", "grey", "black", "white"]
SMALL = {"hidden_size": 24, "embedding_size": 16, "rounds": 2, "batch_size": 8, "window": 12, "checks": 2}
SMALL |= {"precision": "float32"}


def generate_sentences(count, seed=0):
    """The animal determines the verb four tokens later. A line has 7 tokens and 4 bits of entropy."""
    rng = random.Random(seed)
    animals = rng.choices(list(ANIMALS), k=count)
    return [f"the {animal} is {rng.choice(COLORS)} and {ANIMALS[animal]}" for animal in animals]


def write_lines(path, lines):
    path.write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")
    return path


def make_setting_flags(**settings):
    return [f"--set={name}={value}" for name, value in (SMALL | settings).items()]
