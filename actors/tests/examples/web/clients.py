"""Checks an example with Python's websockets: `clients.py echo|chat ADDRESS`."""

import asyncio
import itertools
import json
import sys
import time

import websockets


async def echo(address):
    async with websockets.connect(f"ws://{address}/any/path?x=1", max_size=None) as socket:
        for message in ["", "café", bytes(range(256)) * 4096]:
            await socket.send(message)
            assert await socket.recv() == message
        await socket.send(["in ", "", "frag", "ments"])
        assert await socket.recv() == "in fragments"
        await socket.send([b"x" * 1000] * 1000)
        assert await socket.recv() == b"x" * 1_000_000
        await (await socket.ping(b"there?"))
        await socket.close(4321, "done")
        assert (socket.close_code, socket.close_reason) == (4321, "done")

    async with websockets.connect(f"ws://{address}/") as socket:
        await socket.send(b"x" * (2**20 + 1))
        await socket.wait_closed()
        assert socket.close_code == 1009 and "1048576" in socket.close_reason


async def chat(address):
    keys = map(str, itertools.count())
    start_ms = int(time.time() * 1000)

    async def enter(room, name, key=None):
        socket = await websockets.connect(f"ws://{address}/rooms/{room}")
        socket.key = key or next(keys)
        await call(socket, kind="join", name=name, key=socket.key)
        return socket

    async def call(socket, **fields):
        await socket.send(json.dumps(fields))

    async def refuses(socket, code):
        await socket.wait_closed()
        assert socket.close_code == code and socket.close_reason, socket.close_code

    async def expect(socket, history=(), **expected):
        actual = json.loads(await socket.recv())
        if actual["kind"] == "said":
            assert start_ms <= actual.pop("time") <= time.time() * 1000
        if actual["kind"] == "welcome":
            assert [message["text"] for message in actual.pop("history")] == list(history)
        assert actual == expected, actual

    first = await enter("a", "first")
    await expect(first, kind="welcome", present=["first"])
    apart = await enter("b", "first", "secret")
    await expect(apart, kind="welcome", present=["first"])
    second = await enter("A", " second ")
    await second.send(['{"kind": "say", "id": "1", "text": "at ', r'\"once\"\n"}'])
    await expect(second, kind="welcome", present=["first", "second"])
    await expect(first, kind="joined", name="second")
    for socket in first, second:
        await expect(socket, kind="said", id="1", name="second", text='at "once"\n')

    for name in ["FIRST", "", "x" * 33, "a\tb", "\u200d", "\u2800", "a\u2028b", "a\U000e0041"]:
        await refuses(await enter("a", name), 4000)
    too_long = json.dumps({"kind": "say", "id": "2", "text": "x" * 1001})
    long_id = json.dumps({"kind": "say", "id": "2" * 65, "text": "x"})
    for message, code in [("plain", 4000), (too_long, 4000), (long_id, 4000), (b"x", 1003), ("x" * 9000, 1009)]:
        refused = await enter(f"c{next(keys)}", "third")
        await expect(refused, kind="welcome", present=["third"])
        await refused.send(message)
        await refuses(refused, code)

    shaped = await enter("d", "a \u2764\ufe0f")
    await expect(shaped, kind="welcome", present=["a \u2764\ufe0f"])
    await refuses(await enter("d", "a  \u2764"), 4000)
    await call(shaped, kind="ping")
    await expect(shaped, kind="pong")
    await shaped.close()

    for index, (name, equivalent) in enumerate([
        ("山田\u3000太郎", "山田 太郎"), ("a\u00a0b", "a b"), ("Jos\u00e9", "JOSE\u0301"), ("Ａｂ", "ab"),
    ]):
        holder = await enter(f"unicode{index}", name)
        await expect(holder, kind="welcome", present=[name])
        await refuses(await enter(f"unicode{index}", equivalent), 4000)
        await holder.close()

    # The replay is the last 100 messages, at their largest encoding, also after the room was empty.
    texts = [f"{index:03}" + "\x01" * 997 for index in range(101)]
    author = await enter("history", "author")
    await expect(author, kind="welcome", present=["author"])
    for text in texts:
        await call(author, kind="say", id=text[:3], text=text)
        await expect(author, kind="said", id=text[:3], name="author", text=text)
    await author.close()
    reader = await enter("history", "author", author.key)
    await expect(reader, kind="welcome", present=["author"], history=texts[1:])
    await reader.close()

    replaced, apart = apart, await enter("b", "first", "secret")
    await expect(apart, kind="welcome", present=["first"])
    await refuses(replaced, 4001)

    second.transport.abort()
    await expect(first, kind="left", name="second")
    await call(apart, kind="say", id="3", text="alone")
    await expect(apart, kind="said", id="3", name="first", text="alone")
    await asyncio.gather(first.close(), apart.close())

    for path, origin, status in [("rooms/a", "http://other.test", 403), ("rooms/", None, 404)]:
        try:
            await websockets.connect(f"ws://{address}/{path}", origin=origin)
        except websockets.InvalidHandshake as refusal:
            assert str(status) in str(refusal), refusal
        else:
            raise AssertionError(f"{path} from {origin} was accepted")


asyncio.run(asyncio.wait_for({"echo": echo, "chat": chat}[sys.argv[1]](sys.argv[2]), 60))
