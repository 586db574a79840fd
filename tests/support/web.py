"""A scriptable web server on loopback."""

import threading
import time
from collections import defaultdict
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


def create_response(body=b"", status=200, delay_seconds=0.0, **headers):
    """Return a handler that sends `body`. In `headers`, `_` means `-` and None omits a header."""

    def send_response(request):
        time.sleep(delay_seconds)
        request.server.end_request()
        request.send_response(status)
        for name, value in ({"content_length": len(body)} | headers).items():
            if value is not None:
                request.send_header(name.replace("_", "-"), str(value))
        request.end_headers()
        request.wfile.write(body)

    return send_response


class Server(ThreadingHTTPServer):
    """`routes` maps a path to its successive response handlers; the last one repeats."""

    request_queue_size = 64

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.routes = {}
        self.request_times = defaultdict(list)
        self.connection_count = self.active_count = self.max_active_count = 0
        self.lock = threading.Lock()

    def get_url(self, path, host="127.0.0.1"):
        return f"http://{host}:{self.server_port}{path}"

    def verify_request(self, *_):
        self.connection_count += 1
        return True

    def begin_request(self, path):
        with self.lock:
            self.active_count += 1
            self.max_active_count = max(self.max_active_count, self.active_count)
            response_handlers = self.routes.get(path, [create_response(status=404)])
            self.request_times[path].append(time.monotonic())
            return response_handlers[min(len(self.request_times[path]), len(response_handlers)) - 1]

    def end_request(self):
        with self.lock:
            self.active_count -= 1


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        with suppress(ConnectionError):
            self.server.begin_request(self.path)(self)

    def log_message(self, *_):
        pass


@contextmanager
def run_web_server():
    with Server() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
