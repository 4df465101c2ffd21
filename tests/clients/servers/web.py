"""An HTTPS server: a few pages, package repositories, git, and a mock of OpenAI's API.

It prints its port, and notes each request in the file `seen` as it arrived.
"""

import base64
import gzip
import json
import os
import ssl
import subprocess
import threading
from http.server import BaseHTTPRequestHandler
from socketserver import ThreadingTCPServer
from urllib.parse import unquote

from repositories import FILES

BEARER = f"Bearer {os.environ['SECRET']}"
BASIC = "Basic " + base64.b64encode(f"x-access-token:{os.environ['SECRET']}".encode()).decode()
PAGES = FILES | {"/hello": b"hello\n", "/empty": b""}
acknowledged = threading.Semaphore(0)


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_GET(self):
        with open("seen", "a") as seen:
            print(self.command, self.path, file=seen)
        path, _, query = self.path.partition("?")
        path, body = unquote(path).replace("/./", "/"), self.read_body()
        token = self.headers["Authorization"]
        if path.startswith("/acme/") and token != BASIC:
            self.reply(401, headers={"WWW-Authenticate": 'Basic realm="git"'})
        elif path.startswith(("/token", "/v1/", "/@acme/")) and token != BEARER:
            self.reply(401)
        elif path.startswith("/acme/"):
            self.git(path, query, body)
        elif path == "/v1/chat/completions":
            self.complete()
        elif path == "/v1/models/next":
            acknowledged.release()
            self.reply(200, b'{"id": "next"}', {"Content-Type": "application/json"})
        elif path == "/token":
            self.reply(200, gzip.compress(token.encode()), {"Content-Encoding": "gzip"})
        elif path == "/echo":
            self.reply(200, body)
        elif path == "/moved":
            self.reply(302, headers={"Location": "/hello"})
        elif path in PAGES:
            kind = "text/html" if path.endswith("/") else "application/octet-stream"
            self.reply(200, PAGES[path], {"Content-Type": kind})
        else:
            self.reply(404)

    do_POST = do_GET

    def read_body(self):
        if self.headers["Transfer-Encoding"] != "chunked":
            return self.rfile.read(int(self.headers.get("Content-Length", 0)))
        body = b""
        while size := int(self.rfile.readline(), 16):
            body += self.rfile.read(size + 2)[:size]
        self.rfile.readline()
        return body

    def reply(self, status, body=b"", headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def git(self, path, query, body):
        variables = {
            "PATH": os.environ["PATH"],
            "GIT_PROJECT_ROOT": os.getcwd(),
            "GIT_HTTP_EXPORT_ALL": "1",
            "GIT_PROTOCOL": self.headers.get("Git-Protocol", ""),
            "REMOTE_USER": "agent",
            "REQUEST_METHOD": self.command,
            "PATH_INFO": path,
            "QUERY_STRING": query,
            "CONTENT_TYPE": self.headers.get("Content-Type", ""),
            "HTTP_CONTENT_ENCODING": self.headers.get("Content-Encoding", ""),
        }
        output = subprocess.check_output(["git", "http-backend"], input=body, env=variables)
        head, _, body = output.partition(b"\r\n\r\n")
        headers = dict(line.split(": ", 1) for line in head.decode().splitlines())
        self.reply(int(headers.pop("Status", "200")[:3]), body, headers)

    def complete(self):
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        self.send_header("Transfer-Encoding", "chunked")
        self.end_headers()
        for word in ["one", "two", "three"]:
            event = {"choices": [{"index": 0, "delta": {"content": word}}]}
            self.send_chunk(f"data: {json.dumps(event)}\n\n")
            acknowledged.acquire()
        self.send_chunk("data: [DONE]\n\n")
        self.send_chunk("")

    def send_chunk(self, text):
        self.wfile.write(f"{len(text):x}\r\n{text}\r\n".encode())


context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
context.load_cert_chain("server.pem", "server.key")
server = ThreadingTCPServer(("127.0.0.1", 0), Handler)
server.socket = context.wrap_socket(server.socket, server_side=True, do_handshake_on_connect=False)
print(server.server_address[1], flush=True)
server.serve_forever()
