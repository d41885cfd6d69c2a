"""A server in a process of its own, on loopback."""

import contextlib
import http.client
import json
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from urllib.parse import urlsplit

import openai
from prometheus_client.parser import text_string_to_metric_families

EASYDEL = [str(Path(sys.executable).with_name("easydel"))]
JSON = {"Content-Type": "application/json"}


class Server:
    def __init__(self, process, errors, key):
        self.process, self._errors = process, errors
        self.greeting = process.stdout.readline()
        assert "http://" in self.greeting, self.log
        self.port = urlsplit(self.greeting.split()[-1]).port
        self.headers = JSON | ({"Authorization": f"Bearer {key}"} if key else {})
        # Its own switch, with which the client checks each reply against its types.
        self.client = openai.OpenAI(
            base_url=f"http://127.0.0.1:{self.port}/v1",
            api_key=key or "none",
            max_retries=0,
            timeout=120,
            _strict_response_validation=True,
        )

    @property
    def log(self):
        return Path(self._errors.name).read_text()

    def send(self, path, body=None, headers=None, method=None):
        """The open connection, with the reply unread."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=120)
        body = json.dumps(body).encode() if isinstance(body, dict) else body
        headers = {name: value for name, value in (self.headers | (headers or {})).items() if value is not None}
        connection.request(method or ("GET" if body is None else "POST"), path, body, headers)
        return connection

    def ask(self, *request, **options):
        """The status, and the body as JSON."""
        with contextlib.closing(self.send(*request, **options)) as connection:
            response = connection.getresponse()
            return response.status, json.loads(response.read())

    def metrics(self):
        """By name without `easydel_`, or by name and label values."""
        with contextlib.closing(self.send("/metrics")) as connection:
            families = text_string_to_metric_families(connection.getresponse().read().decode())
        samples = [(one.name.removeprefix("easydel_"), one) for family in families for one in family.samples]
        return {(name, *one.labels.values()) if one.labels else name: one.value for name, one in samples}

    def wait_for(self, **figures):
        until(lambda: figures.items() <= self.metrics().items())

    def is_listening(self):
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0


def until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@contextlib.contextmanager
def start(command, key=None):
    with (
        tempfile.NamedTemporaryFile() as errors,
        subprocess.Popen(
            list(map(str, command)), stdout=subprocess.PIPE, stderr=errors, text=True, cwd=Path(__file__).parents[2]
        ) as process,
    ):
        try:
            with (server := Server(process, errors, key)).client:
                yield server
        finally:
            process.kill()
