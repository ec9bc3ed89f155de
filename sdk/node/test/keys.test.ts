import assert from "node:assert/strict";
import { once } from "node:events";
import { createServer } from "node:http2";
import type { AddressInfo } from "node:net";
import { test } from "node:test";
import { Client, Conflict, handler, InvalidRequest } from "perdure";
import { z } from "zod";
import { Server, soon } from "./support.js";

const server = new Server();
const waiting = { name: "waiting", stages: [{ name: "go", waitForSignal: {} }] };

test("a view shows a run's key, what it waits behind, and an entity's method", async () => {
  const first = await server.client.startPipeline(waiting, { key: "a" });
  const queued = await (await server.client.startPipeline(waiting, { key: "a", ifOpen: "queue" })).view();
  assert.deepEqual([queued.key, queued.waitingForTurn, queued.waitingBehind], ["a", true, first.id]);

  const call = await (await server.client.entity("Unserved", "b").send("add")).view();
  assert.deepEqual([call.name, call.key, call.method], ["Unserved", "b", "add"]);
});

test("a debounced start that keeps all inputs takes one item of the handler's array", async (t) => {
  const join = handler({ name: "join", input: z.array(z.string()) }, (words) => words.join(" "));
  server.serve(t, [join]);

  const options = { key: "a", debounce: { quietSeconds: 3600, count: 2, keep: "all" } } as const;
  const run = await server.client.start(join, "one", options);
  await server.client.start(join, "two", options);
  assert.equal(await run.result(soon), "one two");
});

test("options that the server would read as absent are refused", async () => {
  const mistakes = [
    { key: "" },
    { key: "a", ifOpen: "wait" },
    { key: "a", debounce: { quietSeconds: 1, keep: "first" } },
  ];
  for (const options of mistakes) {
    await assert.rejects(server.client.start("unserved", null, options as never), InvalidRequest);
  }
});

test("a key is not sent to a server that would ignore it", async (t) => {
  // It answers StartRun with an empty message, and any other call with UNIMPLEMENTED.
  const older = createServer().on("stream", (stream, headers) => {
    const isKnown = headers[":path"]?.endsWith("/StartRun");
    stream.respond({ ":status": 200, "content-type": "application/grpc" }, { waitForTrailers: true });
    stream.on("wantTrailers", () => stream.sendTrailers({ "grpc-status": isKnown ? "0" : "12" }));
    stream.end(Buffer.alloc(isKnown ? 5 : 0));
  });
  await once(older.listen(0, "127.0.0.1"), "listening");
  const client = new Client({ address: `127.0.0.1:${(older.address() as AddressInfo).port}` });
  t.after(() => {
    client.close();
    older.close();
  });

  await client.start("unserved");
  await assert.rejects(client.start("unserved", null, { key: "a" }), /InvalidRequest.*Upgrade the server/);
});

test("a call names its id after a timeout, can be aborted, and outlasts a restart", async () => {
  const run = await server.client.startPipeline(waiting);
  await assert.rejects(run.call("early", 1, { id: "first", timeoutSeconds: 0.05 }), /ResultTimeout.*'first'/);
  await assert.rejects(run.call("early", 2, { signal: AbortSignal.timeout(50) }), { name: "TimeoutError" });

  const refused = assert.rejects(run.call("unread", null, soon), Conflict);
  await server.kill();
  await server.start();
  await run.cancel();
  await refused;
});

test("keys that differ only in a lone surrogate do not name one run", async () => {
  for (const options of [{ key: "a\ud800" }, { idempotencyKey: "a\udc00" }, { labels: { "\ud800": "a" } }]) {
    await assert.rejects(server.client.start("unserved", null, options), /has a lone surrogate/);
  }
  const run = await server.client.start("unserved", null, { key: "a\ud83d\ude00" });
  assert.equal((await run.view()).key, "a😀");
});
