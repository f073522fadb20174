"""Turn one text file into a folder for --data-dir, with the bytes that nanoGPT would write.

The first 90% of its characters make train.bin, and the rest val.bin.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from megatron_lite.arguments.flag import REQUIRED, build, flag
from megatron_lite.arguments.flags.preprocess import OVERWRITE, check_encoding
from megatron_lite.arguments.flags.tokenizer import TokenizerConfig
from megatron_lite.arguments.parser import parse
from megatron_lite.data.corpus.compression import UNDECODED, Stream, undecoded_reason, unpacked
from megatron_lite.data.flat import FLAT_DTYPE, SPLIT_WORDS, shards_of
from megatron_lite.messages import UserError, log
from megatron_lite.outputs import Inputs, Output
from megatron_lite.tokenizer import Tokenizer, build_tokenizer
from megatron_lite.tokenizer.characters import META, MOST_TOKENS, CharacterTokenizer, meta_of
from megatron_lite.tools.command import command

MOST_CHARACTERS = 2**28
RECEIPT = ".prepare-text.receipt"


@dataclass(frozen=True, kw_only=True)
class TextConfig:
    """The text and its tokens."""

    input: Path = flag(REQUIRED, "a text file, compressed or not")
    output_dir: Path = flag(REQUIRED, "the folder for train.bin, val.bin and the vocabulary")
    overwrite: bool = flag(False, OVERWRITE)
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
    _write(files, config)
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


def _write(files: dict[str, bytes], config: TextConfig) -> None:
    """train.bin is the last of `files`, so no mixture of old and new ones can be trained on."""
    folder = config.output_dir
    vocabulary = [path for path in (config.vocab_file, config.merge_file) if path]
    inputs = Inputs(paths=[config.input], also_read=vocabulary)
    if not config.input.is_file():  # what came through a pipe cannot be told again
        inputs = Inputs(also_read=vocabulary, is_final=True)
    output = Output("prepare-text", "--output-dir", folder / RECEIPT, inputs, config.overwrite)
    contents = {folder / name: content for name, content in files.items()}
    stale = [folder / META]  # which would outrank a BPE's files
    for name, given in {"vocab.json": config.vocab_file, "merges.txt": config.merge_file}.items():
        path = folder / name
        if given and path.exists() and path.samefile(given):
            del contents[path]
        elif output.wrote(path):
            stale.append(path)
    # Training would read train.bin and val.bin in place of any shards there.
    output.refuse_others(path for path in shards_of(str(folder)) if _is_hidden_shard(path, files))
    output.write(contents, stale)


def _is_hidden_shard(path: Path, files: dict[str, bytes]) -> bool:
    is_of_a_split = SPLIT_WORDS["train"].search(path.name) or SPLIT_WORDS["val"].search(path.name)
    return bool(is_of_a_split) and path.name not in files and not path.with_suffix(".idx").exists()
