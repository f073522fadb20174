"""Turn one text file into a folder for --data-dir, with the bytes that nanoGPT would write.

The first 90% of its characters make train.bin, and the rest val.bin.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from megatron_lite.cli.command import command
from megatron_lite.data.flat import FLAT_DTYPE
from megatron_lite.files import publish, write_durably
from megatron_lite.flags.flag import REQUIRED, build, flag
from megatron_lite.flags.parser import parse
from megatron_lite.flags.preprocess import check_encoding
from megatron_lite.flags.tokenizer import TokenizerConfig
from megatron_lite.messages import UserError, log
from megatron_lite.preprocess.streams import UNDECODED, Stream, undecoded_reason, unpacked
from megatron_lite.tokenizer import Tokenizer, build_tokenizer
from megatron_lite.tokenizer.characters import META, MOST_TOKENS, CharacterTokenizer, meta_of

MOST_CHARACTERS = 2**28


@dataclass(frozen=True, kw_only=True)
class TextConfig:
    """The text and its tokens."""

    input: Path = flag(REQUIRED, "a text file, compressed or not")
    output_dir: Path = flag(REQUIRED, "the folder for train.bin, val.bin and the vocabulary")
    encoding: str = flag("utf-8", "of a file that has no byte-order mark")
    tokenizer_type: str | None = flag(
        None,
        "characters, unless this or --vocab-file asks for GPT-2's BPE",
        choices=("CharacterTokenizer", "GPT2BPETokenizer"),
    )
    vocab_file: Path | None = flag(None, "its vocab.json; by default GPT-2's, from the hub")
    merge_file: Path | None = flag(None, "its merges.txt")

    def __post_init__(self) -> None:
        check_encoding(self.encoding)
        if (self.vocab_file or self.merge_file) and self.tokenizer_type == "CharacterTokenizer":
            raise UserError("CharacterTokenizer reads no --vocab-file or --merge-file; remove them")


@command
def main(argv: Sequence[str]) -> None:
    given = parse(argv, __doc__, [TextConfig])
    config = build(TextConfig, given)
    text = _read(config.input, config.encoding)
    tokenizer: Tokenizer
    if config.vocab_file or config.merge_file or config.tokenizer_type == "GPT2BPETokenizer":
        tokenizer = build_tokenizer(build(TokenizerConfig, given))
        files = dict(tokenizer.files)
    else:
        tokenizer = CharacterTokenizer.of(sorted(set(text)))
        files = {META: meta_of(tokenizer.characters)}
    if tokenizer.vocab_size > MOST_TOKENS:
        raise UserError(
            f"{tokenizer.vocab_size:,} tokens do not fit the 16 bits of train.bin; "
            "use tools/preprocess_data.py"
        )
    cut = int(len(text) * 0.9)
    for name, part in {"val.bin": text[cut:], "train.bin": text[:cut]}.items():
        files[name] = tokenizer.encode_array(part).astype(FLAT_DTYPE).tobytes()
    _write(files, config.output_dir, config.input)
    train, valid = (len(files[name]) // FLAT_DTYPE.itemsize for name in ("train.bin", "val.bin"))
    counts = f"{train:,} tokens in train.bin and {valid:,} in val.bin"
    log.info(f"{config.output_dir}: {counts}, from a vocabulary of {tokenizer.vocab_size:,}")


def _read(path: Path, encoding: str) -> str:
    with path.open("rb") as file:
        reader = unpacked(Stream(file, str(path))).text(encoding)
        text = reader.read(MOST_CHARACTERS + 1)
    if len(text) > MOST_CHARACTERS:
        raise UserError(
            f"{path} has over {MOST_CHARACTERS:,} characters; use tools/preprocess_data.py"
        )
    if UNDECODED in text:
        line = text.count("\n", 0, text.index(UNDECODED)) + 1
        raise UserError(f"{path}, line {line}: {undecoded_reason(reader)}")
    if len(set(text)) < 2:
        raise UserError(f"{path} has fewer than two different characters; give another --input")
    return text


def _write(files: dict[str, bytes], folder: Path, source: Path) -> None:
    """The old train.bin goes first and the new one comes last, so no mixture can be trained on."""
    if source.resolve() in [(folder / name).resolve() for name in (*files, META)]:
        raise UserError(f"the output would overwrite the input {source}; change --output-dir")
    folder.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(prefix=".unfinished-", dir=folder) as staging:
        for name, content in files.items():
            write_durably(Path(staging, name), [content])
        stale = folder / "train.bin", folder / META
        publish({Path(staging, name): folder / name for name in files}, stale)
