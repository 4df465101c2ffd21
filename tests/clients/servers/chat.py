"""A WebSocket server. It sends the client's token back in fragments, and then echoes."""

import asyncio
import os
import ssl

from websockets.legacy.server import serve


async def chat(socket):
    bearer = socket.request_headers["Authorization"]
    assert bearer == f"Bearer {os.environ['SECRET']}"
    await socket.send([bearer[:12], bearer[12:13], bearer[13:]])
    async for message in socket:
        await socket.send(message)


async def main():
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain("server.pem", "server.key")
    server = await serve(chat, "127.0.0.1", 0, ssl=context, ping_interval=None, close_timeout=600)
    print(server.sockets[0].getsockname()[1], flush=True)
    await server.serve_forever()


asyncio.run(main())
