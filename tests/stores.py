"""A real S3 server on loopback, and a proxy before it that is slow, throttles or drops connections.

Every client gets the proxy's address, made-up credentials, and no way to look for another host.
"""

import contextlib
import http.client
import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import threading
import time
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, quote, unquote, urlsplit
from xml.etree import ElementTree

KEY = "made-up-key"
SECRET = "made-up/secret+value"
HOST = "127.0.0.1"

# What a fault does with a request. In "lose reply" and "cut reply" the request takes effect.
FAULTS = ("throttle", "fail", "drop", "lose reply", "cut reply", "stall")
_ERRORS = {
    "throttle": (503, "SlowDown"),
    "fail": (500, "InternalError"),
    "deny": (403, "AccessDenied"),
}
_HOP_HEADERS = {"authorization", "connection", "expect", "transfer-encoding", "content-length"}


def _free_ports(count):
    with contextlib.ExitStack() as stack:
        sockets = [stack.enter_context(socket.create_server((HOST, 0))) for _ in range(count)]
        return [each.getsockname()[1] for each in sockets]


def _seaweedfs_command(folder, port):
    command = ["weed", "server", "-s3", f"-dir={folder}", f"-ip={HOST}", f"-ip.bind={HOST}"]
    command += [f"-s3.port={port}", "-s3.port.iceberg=0", "-master.telemetry=false"]
    command += ["-volume.max=2000", "-master.volumeSizeLimitMB=4096"]
    identities = {"identities": [{"name": "anonymous", "actions": ["Admin"]}]}
    Path(folder, "s3.json").write_text(json.dumps(identities))
    command.append(f"-s3.config={folder}/s3.json")
    names = ["master.port", "volume.port", "filer.port"]
    names += [f"{name}.grpc" for name in [*names, "s3.port"]]
    ports = _free_ports(len(names))
    return command + [f"-{name}={number}" for name, number in zip(names, ports, strict=True)]


@contextlib.contextmanager
def serving():
    """Start an S3 server, and give its port."""
    [port] = _free_ports(1)
    with tempfile.TemporaryDirectory() as folder, open(Path(folder, "log"), "wb") as output:
        command = [sys.executable, "-m", "moto.server", "-H", HOST, "-p", str(port)]
        if shutil.which("weed"):
            command = _seaweedfs_command(folder, port)
        environment = {k: v for k, v in os.environ.items() if not k.startswith("AWS_")}
        environment["AWS_EC2_METADATA_DISABLED"] = "true"
        server = subprocess.Popen(
            command, stdout=output, stderr=output, cwd=folder, env=environment
        )
        try:
            deadline = time.monotonic() + 60
            while (reply := _try_a_file(port))[0] != 200:
                is_starting = server.poll() is None and time.monotonic() < deadline
                assert is_starting, (reply, Path(folder, "log").read_text()[-3000:])
                time.sleep(0.2)
            yield port
        finally:
            server.kill()
            server.wait()


def _try_a_file(port):
    try:
        _send(port, "PUT", "/first")
        return _send(port, "PUT", "/first/file", b"x")
    except (OSError, http.client.HTTPException) as error:
        return None, error


def _send(port, method, target, body=b"", headers=()):
    """One request straight to the server. Returns the status, the headers and the body."""
    # moto lets only signed requests read, and checks no signature. SeaweedFS here wants none.
    headers = dict(headers)
    if not shutil.which("weed"):
        headers["Authorization"] = f"AWS4-HMAC-SHA256 Credential={KEY}/20270101/us-east-1/s3/x"
    if body:
        headers.setdefault("Content-Type", "application/octet-stream")
    with contextlib.closing(
        http.client.HTTPConnection(HOST, port, 600, blocksize=2**20)
    ) as connection:
        connection.request(method, target, body, headers)
        reply = connection.getresponse()
        return reply.status, reply.getheaders(), reply.read()


@dataclass
class Request:
    """A request that reached the proxy, and how many bytes it was sent back."""

    method: str
    key: str
    query: dict
    headers: dict
    sent: int = 0
    time: float = field(default_factory=time.monotonic)


class Bucket:
    """A new bucket at `url`, which clients reach through a proxy.

    Attributes:
        requests: All that the proxy has seen.
        fault: Called with each request. It returns None, "deny", or one of FAULTS.
        latency: The seconds that are added to each request.
        page: If set, the most keys in one page of a listing.
    """

    def __init__(self, server_port):
        self.name = f"lab-{os.urandom(6).hex()}"
        self.url = f"s3://{self.name}"
        self.requests = []
        self.fault = lambda request: None
        self.latency = 0.0
        self.page = None
        self.server_port = server_port
        assert _send(server_port, "PUT", f"/{self.name}")[0] == 200
        self._proxy = _Proxy((HOST, 0), _Handler)
        self._proxy.bucket = self
        self.endpoint = f"http://{HOST}:{self._proxy.server_port}"

    def __enter__(self):
        threading.Thread(target=self._proxy.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self._proxy.shutdown()
        self._proxy.server_close()

    def environment(self, home):
        """The variables of a machine whose only folder is `home`."""
        Path(home, "tmp").mkdir(parents=True, exist_ok=True)
        return {
            "AWS_ENDPOINT_URL": self.endpoint,
            "AWS_ACCESS_KEY_ID": KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            "NO_PROXY": HOST,
            "no_proxy": HOST,
            "XDG_CACHE_HOME": str(Path(home, "cache")),
            "TMPDIR": str(Path(home, "tmp")),
        }

    # These go straight to the server, and so use nothing of the library.

    def write(self, key, content):
        assert _send(self.server_port, "PUT", self._target(key), content)[0] == 200

    def read(self, key):
        status, _, content = _send(self.server_port, "GET", self._target(key))
        assert status == 200, key
        return content

    def delete(self, key):
        assert _send(self.server_port, "DELETE", self._target(key))[0] == 204

    def keys(self, prefix=""):
        """The keys that begin with a prefix, in order. There must be fewer than 1,000."""
        return self._listed(f"list-type=2&prefix={quote(prefix)}")

    def unfinished_uploads(self):
        return self._listed("uploads")

    def upload(self, path, key):
        """Copy a local file or folder into the bucket, and return its URL."""
        files = [path] if path.is_file() else filter(Path.is_file, path.rglob("*"))
        for file in files:
            target = self._target(str(Path(key, file.relative_to(path))))
            length = {"Content-Length": file.stat().st_size}
            with open(file, "rb") as content:
                assert _send(self.server_port, "PUT", target, content, length)[0] == 200
        return f"{self.url}/{key}"

    def download(self, key, folder):
        """Copy a folder of the bucket to a local one, and return that."""
        for name in self.keys(f"{key}/"):
            path = folder / name.removeprefix(f"{key}/")
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(self.read(name))
        return folder

    def fetched(self, suffix=""):
        """The bytes that clients have been sent of the files whose keys end in a suffix."""
        gets = [request for request in self.requests if request.method == "GET" and request.key]
        return sum(request.sent for request in gets if request.key.endswith(suffix))

    def _listed(self, query):
        listing = _send(self.server_port, "GET", f"/{self.name}?{query}")[2]
        keys = [element.text for element in ElementTree.fromstring(listing).findall(".//{*}Key")]
        return sorted(key for key in keys if not key.endswith("/"))

    def _target(self, key):
        return f"/{self.name}/{quote(key)}"


class _Proxy(ThreadingHTTPServer):
    request_queue_size = 256

    def handle_error(self, request, client_address):
        if not isinstance(sys.exc_info()[1], ConnectionError):  # as when a client is killed
            super().handle_error(request, client_address)


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def _relay(self):
        bucket = self.server.bucket
        length = int(self.headers.get("Content-Length", 0))
        body = self.rfile.read(length)
        if len(body) < length:
            self.close_connection = True
            return
        parts = urlsplit(self.path)
        key = unquote(parts.path).lstrip("/").partition("/")[2]
        query = parse_qs(parts.query, keep_blank_values=True)
        request = Request(self.command, key, query, dict(self.headers))
        bucket.requests.append(request)
        fault = bucket.fault(request)
        time.sleep(bucket.latency + (1.0 if fault == "stall" else 0.0))

        if fault in _ERRORS:
            status, code = _ERRORS[fault]
            content = f"<Error><Code>{code}</Code><Message>{code}</Message></Error>".encode()
            self._reply(status, [("Content-Length", len(content))], content)
            return
        if fault == "drop":
            self.close_connection = True
            return

        target = self.path
        if bucket.page and "list-type" in query and "max-keys" not in query:
            target += f"&max-keys={bucket.page}"
        headers = {k: v for k, v in self.headers.items() if k.lower() not in _HOP_HEADERS}
        status, reply_headers, content = _send(
            bucket.server_port, self.command, target, body, headers
        )
        if fault == "lose reply":
            self.close_connection = True
            return
        kept = [(k, v) for k, v in reply_headers if k.lower() not in _HOP_HEADERS]
        stated = dict(reply_headers).get("Content-Length", 0)
        kept.append(("Content-Length", stated if self.command == "HEAD" else len(content)))
        if fault == "cut reply":
            content = content[: len(content) // 2]
            self.close_connection = True
        request.sent = len(content)
        self._reply(status, kept, content)

    def _reply(self, status, headers, content):
        self.send_response_only(status)
        for name, value in headers:
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = _relay
