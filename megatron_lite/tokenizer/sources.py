"""Reading a tokenizer's files and chat template from disk, with a message for each wrong file."""

import re

from megatron_lite.files import read_text
from megatron_lite.limits import TABLE_BYTES, read_at_most
from megatron_lite.messages import UserError
from megatron_lite.storage import AnyPath, as_path

# The start of a tiktoken file, whose lines are a token in base64 and its rank.
RANK_FILE = re.compile(rb"(\xef\xbb\xbf)?([A-Za-z0-9+/]+=* \d+\r?\n){8}")
_LFS_POINTER = b"version https://git-lfs"
_JINJA_TAG = re.compile(r"\{[{%]")


def refuse_lfs_pointer(start: bytes, name: object) -> None:
    """Refuse a file whose first bytes show it to be a Git LFS pointer."""
    if start.startswith(_LFS_POINTER):
        raise UserError(f"{name} is a Git LFS pointer, and not the file; run: git lfs pull")


def refuse_rank_file(content: bytes, path: object) -> None:
    """Refuse a tiktoken file of base64 ranks, which only HuggingFaceTokenizer can read."""
    if RANK_FILE.match(content):
        raise UserError(
            f"--tokenizer-model {path} is a tiktoken file of base64 ranks, like Llama 3's, whose "
            "special tokens follow its ranks; give --tokenizer-type HuggingFaceTokenizer. "
            "TikTokenizer reads a JSON list, and puts special tokens first"
        )


def refuse_false_template(content: bytes, path: AnyPath) -> None:
    """Refuse a template's link to a file that is no template, which an export would publish."""
    if path.suffix != ".jinja" or not path.is_symlink():
        return
    if content and not _JINJA_TAG.search(content.decode(errors="replace")):
        raise UserError(f"{path} is a link to a file that is no Jinja template; remove the link")


def read_file(path: str | AnyPath | None, flag: str, most: int = TABLE_BYTES) -> bytes:
    """Read one of a tokenizer's files, of at most `most` bytes. Messages name it by its `flag`."""
    try:
        content = read_at_most(as_path(path or ""), most)
    except OSError as error:
        raise UserError(f"{flag} {path}: {error.strerror}; give the tokenizer's file") from None
    refuse_lfs_pointer(content, f"{flag} {path}")
    return content


def read_template(given: str) -> str:
    """The text of `--chat-template`, which gives a template itself, as in Megatron, or its file."""
    if _JINJA_TAG.search(given):
        return given
    try:
        template = read_text(as_path(given))
    except OSError as error:
        raise UserError(f"--chat-template {given}: {error.strerror}; give a Jinja file") from None
    if not _JINJA_TAG.search(template) or "\0" in template or given.endswith(".json"):
        raise UserError(f"--chat-template {given} is no Jinja template; give a file of just that")
    return template
