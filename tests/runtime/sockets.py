"""Where a process listens, read from Linux's /proc."""

import contextlib
import os
import sys
from ipaddress import ip_address
from pathlib import Path

import pytest

LISTEN = "0A"

needs_proc = pytest.mark.skipif(not Path("/proc/net/tcp").exists(), reason="needs Linux's /proc")


def listening_addresses(pid="self"):
    """The address of each of the process's listening TCP sockets."""
    opened = set()
    for descriptor in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):  # closed meanwhile
            opened.add(os.readlink(descriptor))
    addresses = []
    for table in Path(f"/proc/{pid}/net").glob("tcp*"):
        for row in table.read_text().splitlines()[1:]:
            fields = row.split()
            if fields[3] == LISTEN and f"socket:[{fields[9]}]" in opened:
                addresses.append(_address(fields[1].partition(":")[0]))
    return addresses


def _address(digits):
    """/proc prints an address as 32-bit words in the machine's byte order."""
    words = [int(digits[start : start + 8], 16) for start in range(0, len(digits), 8)]
    return str(ip_address(b"".join(word.to_bytes(4, sys.byteorder) for word in words)))
