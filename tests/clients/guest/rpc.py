"""Calls servers/rpc.py."""

import os
import queue

import grpc

bearer = f"Bearer {os.environ['TOKEN']}"
metadata = [("authorization", bearer)]
channel = grpc.secure_channel("stream.test", grpc.ssl_channel_credentials())


def failure(method):
    try:
        channel.unary_unary(method)(b"", metadata=metadata)
    except grpc.RpcError as error:
        return error
    raise AssertionError(f"{method} succeeded")


reply, call = channel.unary_unary("/test.Echo/Token").with_call(b"", metadata=metadata)
assert reply.decode() == bearer, reply
assert dict(call.trailing_metadata()) == {"token": bearer}, call.trailing_metadata()

outbox = queue.Queue()
replies = channel.stream_stream("/test.Echo/Duplex")(iter(outbox.get, None), metadata=metadata)
# The last bytes of the second could be the start of the secret.
for message in [b"first", b"ends in sk-", b"", os.urandom(200_000)]:
    outbox.put(message)
    assert next(replies) == message
outbox.put(None)
assert list(replies) == []
assert dict(replies.trailing_metadata()) == {"count": "4"}, replies.trailing_metadata()

error = failure("/test.Echo/Fail")
assert (error.code(), error.details()) == (grpc.StatusCode.NOT_FOUND, "no such thing"), error
error = failure("/test.Echo/Forbidden")
assert error.code() == grpc.StatusCode.PERMISSION_DENIED, error
print("done")
