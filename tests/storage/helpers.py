"""Runs whose data and checkpoints are in a bucket, on machines that share no folder."""

import tempfile

from megatron_lite.checkpoint.folder import RunFolder
from megatron_lite.storage import as_path, lease, s3, store
from tests import faults
from tests.ranks import REFERENCE, start

DATA_FILES = ["a_text_document.bin", "a_text_document.idx", "vocab.json", "merges.txt"]


def with_data_in(bucket, flags):
    """Put the reference data into a bucket, and return the flags with its URLs."""
    for name in DATA_FILES:
        bucket.upload(REFERENCE / name, f"data/{name}")
    for name in ("a_text_document", "vocab.json", "merges.txt"):
        flags = flags.replace(f" {name}", f" {bucket.url}/data/{name}")
    return flags


def hurry():
    """Shorten a rank's waits for leases and between attempts."""
    faults.replace(lease, "RENEWAL_SECONDS", 0.2)
    faults.replace(lease, "EXPIRY_SECONDS", 2.0)
    faults.replace(lease, "_POLL_SECONDS", 0.1)
    faults.replace(store, "_FIRST_PAUSE_SECONDS", 0.01)
    s3.S3_CLIENT["retries"] = {"total_max_attempts": 1}


def start_on_new_machine(bucket, scratch, flags, ranks=1, before=hurry, environment=None):
    """Start a job in an empty folder, with a cache of its own."""
    home = tempfile.mkdtemp(dir=scratch)
    variables = bucket.environment(home) | (environment or {})
    return start(flags, ranks, before=before, cwd=home, environment=variables)


def saved_in(url):
    return RunFolder(as_path(url)).iterations()[::-1]


def files_in(folder):
    """The content of a local folder's files that are not hidden, by name."""
    return {path.name: path.read_bytes() for path in folder.glob("[!.]*")}


def keys_in(bucket, folder):
    """The same as `files_in`, for a folder of the bucket."""
    names = [key.removeprefix(f"{folder}/") for key in bucket.keys(f"{folder}/")]
    return {name: bucket.read(f"{folder}/{name}") for name in names if not name.startswith(".")}
