"""Reads its CAs once and holds a connection open. Then it reports for each line it is sent."""

import http.client
import os
import socket
import ssl

context = ssl.create_default_context()
context.verify_flags |= ssl.VERIFY_X509_STRICT


def get(connection, key):
    try:
        connection.request("GET", "/", headers={"X-Key": key})
        return connection.getresponse().read().decode()
    except (OSError, http.client.HTTPException):
        return "cut"


held = http.client.HTTPSConnection("allowed.test", context=context)
get(held, os.environ["KEY"])
for client, _ in iter(socket.create_server(("127.0.0.1", 7)).accept, None):
    print("output that nobody reads in a clone", flush=True)
    key = client.makefile().readline().strip()
    fresh = http.client.HTTPSConnection("allowed.test", context=context)
    client.sendall(
        " ".join([get(held, key), get(fresh, key), get(fresh, os.environ["KEY"])]).encode()
    )
    client.close()
