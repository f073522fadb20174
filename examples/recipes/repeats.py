"""A dataset made on the fly: a random phrase over and over, which a model must learn to copy."""

import numpy as np

from megatron_lite.api import Recipe


class Repeats:
    def __init__(self, split, seq_length, vocab_size, seed):
        self.seed = [seed, ["train", "valid", "test"].index(split)]
        self.length = seq_length + 1
        self.vocab_size = vocab_size

    def __getitem__(self, number):
        # From the sample's number alone, so that every layout and every restart sees the same.
        random = np.random.default_rng([*self.seed, number])
        phrase = random.integers(self.vocab_size, size=random.integers(2, 9))
        return np.resize(phrase, self.length)


recipe = Recipe(dataset=Repeats)
