"""Reading the Hugging Face tokenizer of a checkpoint from release 0.1.

Such a checkpoint holds copies of the user's files, where a later one holds what `folder.resolve`
makes of them. So it may name its special tokens in a special_tokens_map.json, which outranks
tokenizer_config.json, and it may give each as an object in place of a string.
"""

from pathlib import Path

from megatron_lite.limits import parse_json
from megatron_lite.tokenizer.folder import ROLES, SETTINGS, SPECIAL_TOKENS_MAP, as_json, unreadable
from megatron_lite.tokenizer.sources import read_file


def migrate_hugging_face_files(files: dict[str, bytes], folder: Path) -> dict[str, bytes]:
    """A checkpoint's tokenizer files, with each special token as a string in tokenizer_config.json.

    `files` were read from `folder`. Files that have this form already are returned as they are.
    """
    special_tokens_map = b"{}"
    if (folder / SPECIAL_TOKENS_MAP).exists():
        special_tokens_map = read_file(folder / SPECIAL_TOKENS_MAP, "the saved")
    try:
        stored = parse_json(files.get(SETTINGS, b"{}"))
        settings = dict(stored)
        for role, token in parse_json(special_tokens_map).items():
            if token:
                settings[role] = token
        for role in ROLES:
            if settings.get(role) and isinstance(settings[role], dict):
                settings[role] = settings[role]["content"]
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise unreadable(folder, error) from None
    if SETTINGS in files and settings == stored:
        return files
    return files | {SETTINGS: as_json(settings)}
