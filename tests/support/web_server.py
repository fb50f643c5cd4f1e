"""A web server on the loopback, whose answers a test chooses."""

import threading
from collections import defaultdict
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from time import monotonic

from support.input_files import png


class WebServer(ThreadingHTTPServer):
    """`/7.png` is a PNG of that value. `routes` holds a function of the request for any other path."""

    request_queue_size = 256

    def __init__(self, address):
        super().__init__((address, 0), _Request)
        self.url = f"http://{address}:{self.server_port}"
        self.routes = {}
        self.before = lambda request: None  # returns true if it has dealt with the request
        self.requests = defaultdict(list)  # the times of each, by its path and query
        self.closing = threading.Event()

    def images(self, count):
        return [f"{self.url}/{n}.png" for n in range(count)]

    def handle_error(self, request, client_address):
        pass  # clients hang up on purpose


class _Request(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests[self.path].append(monotonic())
        name = self.path.partition("?")[0][1:]
        if self.server.before(self):
            return
        if name in self.server.routes:
            self.server.routes[name](self)
        elif name.removesuffix(".png").isdecimal():
            self.answer(200, png(int(name.removesuffix(".png")) % 256))
        else:
            self.answer(404)

    def answer(self, status, body=b"", *, length=True, **headers):
        self.send_response(status)
        if length:
            self.send_header("Content-Length", len(body) if length is True else length)
        for name, value in headers.items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()
        with suppress(ConnectionError):
            self.wfile.write(body)
        return True

    def log_message(self, *_):
        pass


@contextmanager
def web_server(address="127.0.0.1"):
    with WebServer(address) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server
        finally:
            server.closing.set()
            server.shutdown()
