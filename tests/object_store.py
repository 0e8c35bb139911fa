"""A real S3 server on loopback, and an environment in which no client looks anywhere else.

Run as a program, this is the server: moto, behind a socket that a test can close and open again.
"""

import itertools
import json
import os
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from unittest.mock import patch

_numbers = itertools.count()


class Server:
    """The objects outlast `stop` and `start`, as they outlast an outage of a real store."""

    def __init__(self, host=None):
        """On loopback, or on a `hosts.Host`, whose address only the other host can reach."""
        address = host.address if host else "127.0.0.1"
        within = ["nsenter", f"--target={host.pid}", "--net"] if host else []
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        self.process = subprocess.Popen([*within, sys.executable, __file__, address], **pipes)
        self.endpoint = f"http://{address}:{int(self.process.stdout.readline())}"

    def new_bucket(self):
        self._ask("make_bucket", name := f"bucket-{next(_numbers)}")
        return f"s3://{name}"

    def stop(self):
        self._ask("stop")

    def start(self):
        self._ask("start")

    def stop_at(self, pattern):
        """Stop when a request's "METHOD /path" next matches: it is carried out but not answered."""
        self._ask("stop_at", pattern)

    def ignore_conditions(self, ignores):
        """As older S3-compatible stores do."""
        self._ask("ignore_conditions", ignores)

    def is_stopped(self):
        return self._ask("is_stopped")

    @contextmanager
    def outage_at(self, pattern, seconds):
        """As `stop_at`, and start again after this long. Fails if no request matched."""
        self.stop_at(pattern)
        is_over, outages = threading.Event(), []

        def mend():
            while not (is_over.wait(0.02) or self.is_stopped()):
                pass
            outages.append(self.is_stopped())
            is_over.wait(seconds)
            self.start()

        (mender := threading.Thread(target=mend)).start()
        try:
            yield
        finally:
            is_over.set()
            mender.join()
            self.stop_at(None)
        assert outages == [True], f"no request matched {pattern}"

    def requests(self):
        """The method, path and Range header of each request since the last call."""
        return self._ask("requests")

    def close(self):
        self.process.kill()
        self.process.communicate()

    def _ask(self, *command):
        print(json.dumps(command), file=self.process.stdin, flush=True)
        return json.loads(self.process.stdout.readline())


def environment(endpoint, retry_seconds=30):
    return {
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_ALLOW_HTTP": "true",
        "AWS_REGION": "us-east-1",
        "AWS_ACCESS_KEY_ID": "dummy-key-id",
        "AWS_SECRET_ACCESS_KEY": "dummy-secret-key",
        "AWS_EC2_METADATA_DISABLED": "true",
        "GOOGLE_SERVICE_ACCOUNT": os.devnull,  # no client can be made from it
        "MEGATRON_HOOKS_RETRY_SECONDS": str(retry_seconds),
    }


def reach_no_store():
    """For this process and those that it starts: a stray URL goes to a closed port on loopback."""
    for name in [name for name in os.environ if name.startswith(("AWS_", "GOOGLE_", "AZURE_"))]:
        del os.environ[name]
    os.environ.update(environment("http://127.0.0.1:1", retry_seconds=0.5))


def only_reaching(server):
    return patch.dict(os.environ, environment(server.endpoint))


class _Moto:
    def __init__(self):
        import logging

        os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
        from moto.moto_server.werkzeug_app import create_backend_app

        logging.getLogger("werkzeug").disabled = True
        self.app, self.port, self.server = create_backend_app("s3"), 0, None
        self.pattern, self.log, self.ignores_conditions = None, [], False
        self.lock = threading.Lock()  # moto's own conditional create is not atomic
        self.start()

    def __call__(self, environ, start_response):
        import io
        import re
        import socket

        length = int(environ.get("CONTENT_LENGTH") or 0)
        environ["wsgi.input"] = io.BytesIO(body := environ["wsgi.input"].read(length))
        method, path = environ["REQUEST_METHOD"], environ["PATH_INFO"]
        if self.ignores_conditions:
            environ.pop("HTTP_IF_NONE_MATCH", None)
        with self.lock:
            if self.server and len(body) == length:
                self.log.append((method, path, environ.get("HTTP_RANGE")))
                answer = list(self.app(environ, start_response))
                if not (self.pattern and re.search(self.pattern, f"{method} {path}")):
                    return answer
                self.pattern = None
                self.stop()
        environ["werkzeug.socket"].shutdown(socket.SHUT_RDWR)
        raise ConnectionAbortedError

    def make_bucket(self, name):
        assert self.app.test_client().put(f"/{name}").status_code == 200

    def start(self):
        from werkzeug.serving import make_server

        if self.server is None:
            self.server = make_server(sys.argv[1], self.port, self, threaded=True)
            self.port = self.server.port
            threading.Thread(target=self.server.serve_forever, args=(0.02,), daemon=True).start()

    def stop(self):
        if server := self.server:
            server.shutdown()
            while server.socket.fileno() != -1:
                time.sleep(0.005)
            self.server = None

    def stop_at(self, pattern):
        self.pattern = pattern

    def ignore_conditions(self, ignores):
        self.ignores_conditions = ignores

    def is_stopped(self):
        return self.server is None

    def requests(self):
        log, self.log = self.log, []
        return log


if __name__ == "__main__":
    moto = _Moto()
    print(moto.port, flush=True)
    for line in sys.stdin:
        name, *arguments = json.loads(line)
        print(json.dumps(getattr(moto, name)(*arguments)), flush=True)
