"""Talks to servers/chat.py. Both ends would compress, as they do by default."""

import asyncio
import os

from websockets.legacy.client import connect


async def main():
    bearer = f"Bearer {os.environ['TOKEN']}"
    patient = {"open_timeout": None, "ping_interval": None, "close_timeout": 600}
    headers = {"Authorization": bearer}
    async with connect("wss://stream.test/chat", extra_headers=headers, **patient) as socket:
        greeting = await socket.recv()
        assert greeting == bearer, greeting
        # The last bytes of the second could be the start of the secret.
        for message in ["first", "ends in sk-", "", os.urandom(200_000)]:
            await socket.send(message)
            assert await socket.recv() == message
        await (await socket.ping())
    assert socket.close_code == 1000, socket.close_code
    print("done")


asyncio.run(main())
