// Checks the `kv` example with ioredis and node-redis: `node kv_clients.js PORT`.

const assert = require("node:assert/strict");
const Redis = require("ioredis");
const { createClient } = require("redis");

const url = `redis://127.0.0.1:${process.argv[2]}`;

async function main() {
  const [io, ioListener] = [new Redis(url), new Redis(url)];
  const node = await createClient({ url }).connect();

  assert.equal(await io.set("a", "1"), "OK");
  assert.equal(await node.incr("a"), 2);
  assert.deepEqual(await io.mget("a", "missing"), ["2", null]);
  assert.deepEqual(await node.mGet(["missing", "a"]), [null, "2"]);

  const ioHeard = new Promise((heard) => ioListener.on("message", (_, text) => heard(text)));
  const nodeHeard = new Promise((heard) => node.subscribe("news", heard));
  await ioListener.subscribe("news");
  assert.equal(await node.get("a"), "2");
  assert.equal(await io.publish("news", "hello"), 2);
  assert.deepEqual(await Promise.all([ioHeard, nodeHeard]), ["hello", "hello"]);

  await Promise.all([io.quit(), ioListener.quit(), node.close()]);
  console.log("done");
}

main();
