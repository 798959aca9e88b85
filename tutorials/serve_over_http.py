"""Serve saved models over HTTP, with a thread for each request, and replace them while it runs.

    mkdir models && tvm-ext compile espcn -o models/espcn.so
    python tutorials/serve_over_http.py models --port 8000 --processes 2
    curl --data-binary @image.npy http://127.0.0.1:8000/espcn -o answer.npy

A request's body is the model's one input as an .npy file, and the answer is its first output.
The server listens on loopback only: put your own proxy before it.
"""

import argparse
import contextlib
import io
import os
import signal
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np

import tvm_ext

MOST_BYTES = 64 << 20


class Served:
    """A model that follows its file."""

    def __init__(self, path):
        self.path, self.reloading = path, threading.Lock()
        self.stamp, self.model = self.stamped(), tvm_ext.load(path)

    def stamped(self):
        status = self.path.stat()
        return status.st_mtime_ns, status.st_size

    def current(self):
        # A half-copied file is refused by its checksum, and the old model goes on serving.
        # That one is freed when its last request has ended.
        with self.reloading, contextlib.suppress(tvm_ext.Error, FileNotFoundError):
            if (stamp := self.stamped()) != self.stamp:
                self.model, self.stamp = tvm_ext.load(self.path), stamp
        return self.model


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        if not (served := self.server.models.get(self.path[1:])):
            return self.send_error(404, explain="There is no such model.")
        length = self.headers.get("Content-Length", "")
        if not (length.isdecimal() and len(length) < 10 and int(length) <= MOST_BYTES):
            return self.send_error(413, explain=f"Send at most {MOST_BYTES} bytes.")
        try:
            array = np.lib.format.read_array(io.BytesIO(self.rfile.read(int(length))))
            # No lock is needed: calls overlap, and share one pool of threads.
            outputs = served.current().run(array)
        except (tvm_ext.Error, ValueError, MemoryError) as error:
            return self.send_error(400, explain=str(error))
        np.save(body := io.BytesIO(), outputs[0])
        self.send_response(200)
        self.send_header("Content-Length", str(body.tell()))
        self.end_headers()
        self.wfile.write(body.getvalue())

    def log_request(self, code="-", size="-"):
        """Only errors are logged."""


parser = argparse.ArgumentParser()
parser.add_argument("folder", type=Path, help="Each NAME.so in it is served at /NAME.")
parser.add_argument("--port", type=int, default=8000)
parser.add_argument("--processes", type=int, default=1)
arguments = parser.parse_args()

ThreadingHTTPServer.request_queue_size = 128
server = ThreadingHTTPServer(("127.0.0.1", arguments.port), Handler)
server.models = {path.stem: Served(path) for path in arguments.folder.glob("*.so")}
for each in server.models.values():  # The first run takes the memory and starts the threads.
    each.model.run(*(np.zeros(port.shape, port.dtype) for port in each.model.signature.inputs))

# As gunicorn's --preload does: fork after loading, so that the processes share the weights.
children = []
for _ in range(arguments.processes - 1):
    if (child := os.fork()) == 0:
        server.serve_forever()
    children.append(child)

signal.signal(signal.SIGTERM, lambda *_: sys.exit())
print(f"Serving {sorted(server.models)} on port {server.server_port}", flush=True)
try:
    server.serve_forever()
finally:
    for child in children:
        os.kill(child, signal.SIGTERM)
