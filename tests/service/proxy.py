"""A reverse proxy that serves the service under a path, as nginx's `location /tools/ss/` would."""

import http.client
import threading
from contextlib import closing, contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

PREFIX = "/tools/ss"


@contextmanager
def proxy_to(port):
    """Gives its address, and the paths outside the prefix that it was asked for."""
    strays = []

    class Handler(BaseHTTPRequestHandler):
        def forward(self):
            if not self.path.startswith(f"{PREFIX}/"):
                strays.append(self.path)
                return self.send_error(404)
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            headers = {name: value for name, value in self.headers.items() if name != "Host"}
            with closing(http.client.HTTPConnection("127.0.0.1", port)) as service:
                try:
                    service.request(self.command, self.path.removeprefix(PREFIX), body, headers)
                    answer = service.getresponse()
                except OSError:
                    return self.send_error(502)
                self.send_response(answer.status)
                for name, value in answer.getheaders():
                    if name.lower() != "transfer-encoding":
                        self.send_header(name, value)
                with suppress(OSError):
                    self.end_headers()
                    while chunk := answer.read1():
                        self.wfile.write(chunk)
                return None

        do_GET = do_POST = forward

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}{PREFIX}", strays
        server.shutdown()
