"""Turn one text file into a folder for --data-dir, with the bytes that nanoGPT would write.

The first 90% of its characters make train.bin, and the rest val.bin.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import chain

from megatron_lite.arguments.flag import REQUIRED, build, flag
from megatron_lite.arguments.flags.overwrite import OVERWRITE
from megatron_lite.arguments.flags.tokenizer import TokenizerConfig
from megatron_lite.arguments.parser import parse
from megatron_lite.data.corpus.compression import decompressed_blocks
from megatron_lite.data.corpus.decoding import NOT_TEXT, UNDECODABLE, TextFile, is_binary
from megatron_lite.data.corpus.flags import check_encoding
from megatron_lite.data.flat import FLAT_DTYPE, SPLIT_WORDS, shards_of
from megatron_lite.messages import UserError, log
from megatron_lite.outputs import Inputs, Output, is_same_file
from megatron_lite.storage import AnyPath
from megatron_lite.tokenizer import Tokenizer, build_tokenizer
from megatron_lite.tokenizer.characters import META, MOST_TOKENS, CharacterTokenizer, meta_of
from megatron_lite.tools.command import command

MOST_CHARACTERS = 2**28  # the text is held in memory
_PIECE_CHARACTERS = 2**16  # encoded at once, at about ten bytes of memory each
_TRAIN_FRACTION = 0.9
_RECEIPT = ".prepare-text.receipt"


@dataclass(frozen=True, kw_only=True)
class TextConfig:
    """The text file, its tokenizer and the folder to write."""

    input: AnyPath = flag(REQUIRED, "a text file, compressed or not")
    output_dir: AnyPath = flag(REQUIRED, "the folder for train.bin, val.bin and the vocabulary")
    overwrite: bool = flag(False, OVERWRITE)
    encoding: str = flag("utf-8", "the text encoding of a file that has no byte-order mark")
    tokenizer_type: str | None = flag(
        None,
        "the tokenizer (default: one token a character, or GPT-2's BPE with --vocab-file)",
        choices=("CharacterTokenizer", "GPT2BPETokenizer"),
    )
    vocab_file: AnyPath | None = flag(
        None, "the vocab.json of GPT2BPETokenizer; by default GPT-2's, from the hub"
    )
    merge_file: AnyPath | None = flag(None, "the merges.txt of GPT2BPETokenizer")

    def __post_init__(self) -> None:
        check_encoding(self.encoding)
        if self.bpe_files and self.tokenizer_type == "CharacterTokenizer":
            raise UserError("CharacterTokenizer reads no --vocab-file or --merge-file; remove them")

    @property
    def bpe_files(self) -> list[AnyPath]:
        """Those of `--vocab-file` and `--merge-file` that are given."""
        return [path for path in (self.vocab_file, self.merge_file) if path]


SECTIONS = [TextConfig]


@command
def main(argv: Sequence[str]) -> None:
    given = parse(argv, __doc__, SECTIONS)
    config = build(TextConfig, given)
    output = _output_of(config)
    output.require_writable()
    text = _read_text(config.input, config.encoding)

    tokenizer: Tokenizer
    if config.bpe_files or config.tokenizer_type == "GPT2BPETokenizer":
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

    # train.bin is published last, so that no mixture of old and new files can be trained on.
    train_characters = int(len(text) * _TRAIN_FRACTION)
    files["val.bin"] = _encode(text[train_characters:], tokenizer)
    files["train.bin"] = _encode(text[:train_characters], tokenizer)
    _write_folder(files, config, output)

    train_tokens = len(files["train.bin"]) // FLAT_DTYPE.itemsize
    val_tokens = len(files["val.bin"]) // FLAT_DTYPE.itemsize
    log.info(
        f"{config.output_dir}: {train_tokens:,} tokens in train.bin and {val_tokens:,} in val.bin, "
        f"from a vocabulary of {tokenizer.vocab_size:,}"
    )


def _read_text(path: AnyPath, encoding: str) -> str:
    """Read all of a text file, refusing one that is too long, undecodable or trivial."""
    text = ""
    with path.open("rb") as file:
        content = decompressed_blocks(file, str(path))
        head = next(content, b"")
        if encoding == "utf-8" and is_binary(head, encoding):  # another may be meant for any bytes
            raise UserError(f"{path} {NOT_TEXT}")
        reader = TextFile(chain([head], content), str(path), encoding, MOST_CHARACTERS)
        for block in reader.blocks:
            text += block
            if len(text) > MOST_CHARACTERS:
                raise UserError(
                    f"{path} has over {MOST_CHARACTERS:,} characters; use tools/preprocess_data.py"
                )
    if UNDECODABLE in text:
        line = text.count("\n", 0, text.index(UNDECODABLE)) + 1
        raise UserError(f"{path}, line {line}: {reader.undecodable.reason}")
    if not text or text.count(text[0]) == len(text):
        raise UserError(f"{path} has fewer than two different characters; give another --input")
    return text


def _encode(text: str, tokenizer: Tokenizer) -> bytes:
    """The ids of a text, as a .bin holds them. BPE takes it uncut, since a cut may change ids."""
    pieces: Iterable[str] = [text]
    if isinstance(tokenizer, CharacterTokenizer):
        starts = range(0, len(text), _PIECE_CHARACTERS)
        pieces = (text[start : start + _PIECE_CHARACTERS] for start in starts)
    return b"".join(tokenizer.encode_array(piece).astype(FLAT_DTYPE).tobytes() for piece in pieces)


def _output_of(config: TextConfig) -> Output:
    """The guard of `--output-dir`."""
    if config.input.is_file():
        inputs = Inputs(paths=[config.input], also_read=config.bpe_files)
    else:  # what came through a pipe cannot be recognized when it comes again
        inputs = Inputs(also_read=config.bpe_files, is_final=True)
    receipt = config.output_dir / _RECEIPT
    return Output("prepare-text", "--output-dir", receipt, inputs, config.overwrite)


def _write_folder(files: dict[str, bytes], config: TextConfig, output: Output) -> None:
    """Publish `files` in `--output-dir`, in order, and remove an earlier vocabulary there."""
    folder = config.output_dir
    contents = {folder / name: content for name, content in files.items()}
    stale = [folder / META]  # a character vocabulary would outrank a BPE's files
    for name, given in (("vocab.json", config.vocab_file), ("merges.txt", config.merge_file)):
        path = folder / name
        is_the_input = given and path.exists() and is_same_file(path, given)
        if is_the_input:
            del contents[path]
        elif output.wrote(path):
            stale.append(path)

    shards = shards_of(str(folder))
    output.refuse_others(path for path in shards if _would_be_hidden(path, files))
    output.write(contents, stale)


def _would_be_hidden(shard: AnyPath, files: dict[str, bytes]) -> bool:
    """Whether training reads this shard now, but would read train.bin or val.bin in its place."""
    if shard.name in files or shard.with_suffix(".idx").exists():
        return False
    return any(SPLIT_WORDS[split].search(shard.name) for split in ("train", "val"))
