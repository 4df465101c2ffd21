"""Trials of the broker's limits."""

import contextlib
import json
import select
import socket
import ssl
import struct
import time

GET = b"GET / HTTP/1.1\r\nHost: web.test\r\n\r\n"
held = []


def connect(name):
    return socket.create_connection((f"{name}.test", 80))


def broker():
    stream = socket.socket(socket.AF_VSOCK)
    stream.connect((socket.VMADDR_CID_HOST, 2))
    return stream


def send_query(stream, length):
    query = json.dumps({"Query": {"name": "web.test", "record_type": 1}}).ljust(length)
    with contextlib.suppress(ConnectionError):
        stream.sendall(struct.pack("<I", length) + query.encode())
    return stream.recv(4096)[4:].decode()


def message_bytes(length):
    return send_query(broker(), length)


def wait_before_request(seconds):
    stream = broker()
    select.select([stream], [], [], seconds)
    return send_query(stream, 100)


def status(stream):
    return stream.makefile("rb").readline().decode().strip() or "closed"


def ask(name, target="/", fields="", method="GET", body=""):
    stream = connect(name)
    request = f"{method} {target} HTTP/1.1\r\nHost: {name}.test\r\n{fields}\r\n{body}"
    with contextlib.suppress(ConnectionError):
        stream.sendall(request.encode())
    return status(stream)


def wait_for_connection(_):
    return ask("deaf")


def wait_for_handshake(seconds):
    context = ssl.create_default_context(cafile="/etc/casemate/ca.pem")
    stream = context.wrap_socket(connect(f"stall{seconds}"), server_hostname=f"stall{seconds}.test")
    stream.sendall(GET.replace(b"web", b"stall%d" % seconds))
    return status(stream)


def wait_half_closed(seconds):
    stream = connect("web")
    stream.sendall(GET.replace(b"/", b"/sleep/%d" % seconds, 1))
    stream.shutdown(socket.SHUT_WR)
    return status(stream)


def wait_before_body(seconds):
    stream, body = connect("rpc"), json.dumps(call("m")).encode()
    head = "POST / HTTP/1.1\r\nHost: rpc.test\r\nContent-Type: application/json\r\n"
    stream.sendall(f"{head}Content-Length: {len(body)}\r\n\r\n".encode())
    if not select.select([stream], [], [], seconds)[0]:
        stream.sendall(body)
    return status(stream)


def target_bytes(length):
    return ask("web", "/?".ljust(length, "a"))


def method_overrides(count):
    return ask("web", fields=f"X-HTTP-Method-Override: {','.join(['PUT'] * count)}\r\n")


def head_bytes(length):
    return ask("web", fields="X: ".ljust(length - len(GET) - 2, "a") + "\r\n")


def head_fields(count):
    return ask("web", fields="".join(f"X{number}: a\r\n" for number in range(count - 1)))


def answer_head_bytes(length):
    return ask("web", f"/bytes/{length}")


def answer_head_fields(count):
    return ask("web", f"/fields/{count}")


def post(name, value, length=0):
    body = json.dumps(value).ljust(length)
    fields = f"Content-Type: application/json\r\nContent-Length: {len(body)}\r\n"
    return ask(name, "/", fields, "POST", body)


def call(method):
    return {"jsonrpc": "2.0", "id": 1, "method": method}


def body_bytes(length):
    return post("rpc", call("m"), length)


def body_calls(count):
    return post("rpc", [call(f"m{number}") for number in range(count)])


def body_name_bytes(length):
    return post("rpc", call("m" * length))


def graphql_levels(count):
    return post("graphql", {"query": "{a" * count + "}" * count})


def frame(kind, flags, stream, payload=b""):
    return struct.pack(">I", len(payload))[1:] + struct.pack(">BBI", kind, flags, stream) + payload


def requests_at_once(count):
    """Adds HTTP/2 requests whose answers never end, until `count` have been made in all."""
    head = b"\x82\x86\x84\x01\x0astill.test"
    while len(held) < count:
        batch, stream = min(count - len(held), 128), connect("still")
        requests = b"".join(frame(1, 5, 2 * number + 1, head) for number in range(batch))
        stream.sendall(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + frame(4, 0, 0) + requests)
        answers = stream.makefile("rb")
        while batch:
            start = answers.read(9)
            payload = answers.read(int.from_bytes(start[:3], "big"))
            if start[3] == 1:
                # In HPACK's static table, this is status 200.
                held.append(stream if payload[0] == 0x88 else None)
                batch -= 1
    served = count - held.count(None)
    return f"{served} served, {count - served} refused, and then {ask('web')}"


def greeted():
    with contextlib.suppress(ConnectionResetError):
        stream = connect("greeter")
        assert stream.recv(1) == b"!"
        return stream
    return None


def policy_connections(count):
    """Adds connections until `count` have been made in all."""
    held.extend(greeted() for _ in range(count - len(held)))
    return f"{count - held.count(None)} open, {held.count(None)} reset"


def policy_requests_per_second(count):
    streams = [connect("web") for _ in range(count)]
    time.sleep(2)
    for stream in streams:
        stream.sendall(GET)
    heads = [stream.recv(4096).lower() for stream in streams]
    served = sum(head.startswith(b"http/1.1 200") for head in heads)
    told = sum(head.startswith(b"http/1.1 429") and b"retry-after" in head for head in heads)
    return f"{served} served, {told} told to retry"


def policy_bytes_out(length):
    stream = connect("counter")
    with contextlib.suppress(ConnectionError):
        stream.sendall(bytes(length))
        stream.shutdown(socket.SHUT_WR)
        if count := stream.recv(100):
            return f"{count.decode()} arrived, and then {ask('web')}"
    return "cut off"
