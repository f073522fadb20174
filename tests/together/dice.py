"""Random choices among flags. The empty string stands for no flag."""

import random


class Dice(random.Random):
    def rolls(self, chance):
        return self.random() < chance

    def maybe(self, chance, *choices):
        """With this chance, one of the choices."""
        return self.choice(choices) if self.rolls(chance) else ""

    def some(self, chance, *choices):
        """Each choice with this chance. A tuple holds alternatives, of which one is taken."""
        alternatives = [each if isinstance(each, tuple) else (each,) for each in choices]
        return joined(*(self.maybe(chance, *each) for each in alternatives))


def joined(*flags):
    return " ".join(" ".join(flags).split())


def value_of(name, flags):
    """The number after a flag's last occurrence, or 0 if it is absent."""
    _, found, rest = flags.rpartition(f"{name} ")
    return int(rest.split()[0]) if found else 0
