"""Drives the kv example on the given port with redis-py."""

import sys

import redis

client = redis.Redis(host="127.0.0.1", port=int(sys.argv[1]), socket_timeout=60)
assert client.ping()
assert client.set("a", 1, ex=1000)
assert client.incr("a") == 2
assert client.mget("a", "b") == [b"2", None]
assert client.delete("a", "b") == 1

news = client.pubsub()
news.subscribe("channel")
assert news.get_message(timeout=60)["type"] == "subscribe"
assert client.publish("channel", b"\x00\r\n") == 1
assert news.get_message(timeout=60)["data"] == b"\x00\r\n"

# It writes all 20 MB before it reads any of the 20 MB of replies.
for count in (20, 20_000):
    values = [n.to_bytes(4, "big") * (5_000_000 // count) for n in range(count)]
    pipeline = client.pipeline(transaction=False)
    for key, value in enumerate(values):
        pipeline.set(key, value).get(key)
    assert pipeline.execute() == [reply for value in values for reply in (True, value)]

print("done")
