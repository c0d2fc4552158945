"""A TCP relay on loopback that can fail as a network does."""

import asyncio
import contextlib


class Relay:
    def __init__(self, target):
        self.target = target
        self.is_cut = False
        self.pairs = []
        # These get neither bytes nor an end, ever again.
        self.starved = set()

    async def __aenter__(self):
        self.server = await asyncio.start_server(self.serve, "127.0.0.1", 0)
        self.address = f"127.0.0.1:{self.server.sockets[0].getsockname()[1]}"
        return self

    async def __aexit__(self, *_):
        self.server.close()
        self.hang_up()

    def cut(self, answers_only=False):
        """Drops all further traffic of the open WebSockets, and closes new connections until `mend`."""
        self.is_cut = True
        for client, server in self.pairs:
            self.starved |= {client} if answers_only else {client, server}

    def mend(self):
        self.is_cut = False

    def hang_up(self):
        for pair in self.pairs:
            for writer in pair:
                writer.close()

    async def serve(self, requests, client):
        try:
            request_line = await requests.readline()
            if self.is_cut or not request_line:
                return client.close()
            answers, server = await asyncio.open_connection(*self.target.rsplit(":", 1))
        except ConnectionError:
            return client.close()
        server.write(request_line)
        # HTTP connections are exempt from `cut`, because a reload reuses them.
        if request_line.startswith(b"GET /rooms/"):
            self.pairs.append((client, server))
        await asyncio.gather(self.copy(requests, server), self.copy(answers, client))

    async def copy(self, reader, writer):
        with contextlib.suppress(ConnectionError):
            while data := await reader.read(65536):
                if writer not in self.starved:
                    writer.write(data)
        if writer not in self.starved:
            writer.close()
