"""A gRPC server whose messages are plain bytes."""

import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc


def authenticate(context):
    bearer = dict(context.invocation_metadata()).get("authorization")
    if bearer != f"Bearer {os.environ['SECRET']}":
        context.abort(grpc.StatusCode.UNAUTHENTICATED, "wrong token")
    return bearer


def token(_request, context):
    bearer = authenticate(context)
    context.set_trailing_metadata([("token", bearer)])
    return bearer.encode()


def duplex(requests, context):
    authenticate(context)
    count = 0
    for request in requests:
        count += 1
        yield request
    context.set_trailing_metadata([("count", str(count))])


def fail(_request, context):
    context.abort(grpc.StatusCode.NOT_FOUND, "no such thing")


methods = {
    "Token": grpc.unary_unary_rpc_method_handler(token),
    "Duplex": grpc.stream_stream_rpc_method_handler(duplex),
    "Fail": grpc.unary_unary_rpc_method_handler(fail),
}
service = grpc.method_handlers_generic_handler("test.Echo", methods)
server = grpc.server(ThreadPoolExecutor(), [service])
identity = (Path("server.key").read_bytes(), Path("server.pem").read_bytes())
port = server.add_secure_port("127.0.0.1:0", grpc.ssl_server_credentials([identity]))
server.start()
print(port, flush=True)
server.wait_for_termination()
