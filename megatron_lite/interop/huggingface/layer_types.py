"""The names that a config.json gives to the kinds of layer, and the usual patterns of them."""

from collections.abc import Collection

from megatron_lite import limits
from megatron_lite.arguments.flags.hybrid import ATTENTION, DENSE_MLP, EXPERTS, MAMBA
from megatron_lite.interop.huggingface.family import Config

FULL = "full_attention"
SLIDING = "sliding_attention"
LINEAR = "linear_attention"  # any recurrent layer
_OLDER_NAMES = {"mamba": LINEAR, "attention": FULL}
# The kinds of layer with one branch, by their symbols in a layer pattern.
_TYPE_OF_SYMBOL = {MAMBA: LINEAR, ATTENTION: FULL, DENSE_MLP: "mlp", EXPERTS: "moe"}


def layer_numbers(config: Config) -> range:
    """The layers' numbers, up to our limit, which the model's flags then enforce."""
    return range(min(config["num_hidden_layers"], limits.LAYERS))


def every_nth(config: Config, period: int) -> list[bool]:
    """For each layer, whether it is the Nth, the 2Nth and so on."""
    return [(layer + 1) % period == 0 for layer in layer_numbers(config)]


def full_every_nth(config: Config, period: int, others: str) -> list[str]:
    """The `layer_types` with full attention in every Nth layer, and `others` between."""
    return [FULL if is_nth else others for is_nth in every_nth(config, period)]


def read_types(config: Config, key: str, known: Collection[str]) -> list[str]:
    """The kinds of layer that a key lists. Raises ValueError for one that is not `known`."""
    kinds = [_OLDER_NAMES.get(kind, kind) for kind in config[key]]
    for kind in kinds:
        if kind not in known:
            raise ValueError(f"its {key} has {kind!r}, and only {', '.join(known)} are known")
    return kinds


def symbols_of(config: Config, key: str) -> str:
    """The layer pattern for a key that lists layers of one branch."""
    symbols = {kind: symbol for symbol, kind in _TYPE_OF_SYMBOL.items()}
    return "".join(symbols[kind] for kind in read_types(config, key, symbols))


def types_of(pattern: str) -> list[str]:
    """The kinds of a pattern's layers. Raises ValueError for a symbol that has no name."""
    for symbol in pattern:
        if symbol not in _TYPE_OF_SYMBOL:
            raise ValueError(
                f"its layer pattern has {symbol!r}, and only {' '.join(_TYPE_OF_SYMBOL)} are known"
            )
    return [_TYPE_OF_SYMBOL[symbol] for symbol in pattern]
