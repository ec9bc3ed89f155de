import assert from "node:assert/strict";
import { once } from "node:events";
import { createServer } from "node:http2";
import type { AddressInfo } from "node:net";
import { test } from "node:test";
import {
  Blob,
  Client,
  Conflict,
  Failure,
  handler,
  InvalidRequest,
  NotFound,
  ResultTimeout,
  RunCancelled,
  Unauthorized,
  Unavailable,
} from "perdure";
import { brokenAddress, Program, Server, soon } from "./support.js";

const server = new Server();
const waiting = { name: "waiting", stages: [{ name: "go", waitForSignal: {} }] };

test("an idempotency key gives the same run, and refuses another request", async () => {
  const options = { idempotencyKey: "once", labels: { shop: "eu" } };
  const first = await server.client.start("unserved", 1, options);
  const second = await server.client.start("unserved", 1, options);

  assert.deepEqual([first.existed, second.existed, second.id], [false, true, first.id]);
  assert.deepEqual((await first.view()).labels, { shop: "eu" });
  await assert.rejects(server.client.start("unserved", 2, options), Conflict);
});

test("a signal's payload is the wait's output, and its id drops a repeat", async () => {
  const run = await server.client.startPipeline(waiting);

  assert.equal(await run.signal("other"), "BUFFERED");
  assert.equal(await run.signal("go", { n: 2n ** 64n }, { id: "a" }), "DELIVERED");
  assert.equal(await run.signal("go", null, { id: "a" }), "DUPLICATE");
  assert.deepEqual(await server.client.run(run.id).result(soon), { n: 2n ** 64n });
});

test("a wait can time out or be aborted while the run goes on, until it is cancelled", async () => {
  const run = await server.client.startPipeline(waiting);
  await assert.rejects(run.result({ timeoutSeconds: 0.05 }), ResultTimeout);
  await assert.rejects(run.result({ signal: AbortSignal.timeout(50) }), { name: "TimeoutError" });
  assert.equal((await run.view()).status, "RUNNING");

  await run.cancel();
  await assert.rejects(run.result(soon), RunCancelled);
});

test("a failed run throws its stage and its error", async (t) => {
  const refuse = handler({ name: "refuse" }, () => {
    throw new Failure("No.", { code: "BUSINESS_REJECTED", details: { limit: 5 } });
  });
  server.serve(t, [refuse]);

  const run = await server.client.start(refuse, null);
  const error = { ...(await run.result(soon).catch(() => run.view()))?.error };
  assert.deepEqual([error.code, error.retryable, error.details], ["BUSINESS_REJECTED", false, { limit: 5 }]);
  await assert.rejects(run.result(soon), { name: "RunFailed", runId: run.id, stage: "refuse", error });
});

test("refusals are typed", async () => {
  await assert.rejects(server.client.run("unknown").view(), NotFound);
  await assert.rejects(server.client.startPipeline({ name: "empty", stages: [] }), InvalidRequest);
  await assert.rejects(server.client.start("unserved", { ratio: NaN }), InvalidRequest);
  await assert.rejects(server.client.start("unserved", null, { priority: 0.5 }), InvalidRequest);
});

test("a view has every page, and the parts that are too large for one", async () => {
  const input = "x".repeat(1_900_000);
  const stages = Array.from({ length: 1200 }, (_, index) => ({
    name: `stage-${index}`,
    handler: "unserved",
    input: index % 400 === 0 ? input : "y".repeat(4000),
  }));
  const view = await (await server.client.startPipeline({ name: "wide", stages })).view();

  assert.equal(view.stages.size, stages.length);
  assert.ok(stages.every((stage) => view.stages.get(stage.name)?.input === stage.input));
});

test("a call is repeated until its deadline, and at the next address", async (t) => {
  const broken = await brokenAddress(t);
  const alone = new Client({ address: broken, timeoutSeconds: 0.3 });
  const paired = new Client({ address: `${broken},${server.address}` });
  t.after(() => [alone, paired].map((client) => client.close()));

  const startedAt = performance.now();
  await assert.rejects(alone.start("unserved"), Unavailable);
  assert.ok(performance.now() - startedAt >= 300);
  assert.ok((await paired.start("unserved")).id);
});

test("clients begin at either address, and leave a server that cannot serve", async (t) => {
  let refusals = 0;
  const failing = createServer().on("stream", (stream) => {
    refusals++;
    const headers = { ":status": 200, "content-type": "application/grpc", "grpc-status": "14" };
    stream.respond(headers, { endStream: true });
  });
  await once(failing.listen(0, "127.0.0.1"), "listening");
  t.after(() => failing.close());
  const address = `127.0.0.1:${(failing.address() as AddressInfo).port},${server.address}`;

  // The chance that all 30 begin at the same address is below 1 in 10^8.
  for (let count = 0; count < 30; count++) {
    const client = new Client({ address });
    await client.start("unserved", null);
    client.close();
  }
  assert.ok(refusals > 0 && refusals < 30, `${refusals} clients began at the failing server.`);
});

test("a status that only a newer server has is not mistaken for another", async (t) => {
  // The value 99 in GetResultResponse.status, and in GetRunResponse.run.status.
  const replies: Record<string, number[]> = { GetResult: [0x08, 99], GetRun: [0x0a, 2, 0x18, 99] };
  const newer = createServer().on("stream", (stream, headers) => {
    const reply = replies[headers[":path"]?.split("/")[2] ?? ""] ?? [];
    stream.respond({ ":status": 200, "content-type": "application/grpc" }, { waitForTrailers: true });
    stream.on("wantTrailers", () => stream.sendTrailers({ "grpc-status": "0" }));
    stream.end(Buffer.from([0, 0, 0, 0, reply.length, ...reply]));
  });
  await once(newer.listen(0, "127.0.0.1"), "listening");
  const client = new Client({ address: `127.0.0.1:${(newer.address() as AddressInfo).port}` });
  t.after(() => {
    client.close();
    newer.close();
  });

  assert.equal((await client.run("any").view()).status, "UNKNOWN_99");
  await assert.rejects(client.run("any").result(soon), /status 99.*Upgrade the library/);
});

test("a blob's part gets twice the time after each try that runs out of it", async (t) => {
  const seconds: number[] = [];
  const slow = createServer().on("stream", (stream, headers) => {
    seconds.push(Math.ceil(Number.parseInt(String(headers["grpc-timeout"]), 10) / 10_000) * 10);
    // The answers are DEADLINE_EXCEEDED twice, and then NOT_FOUND.
    const code = seconds.length < 3 ? "4" : "5";
    stream.respond(
      { ":status": 200, "content-type": "application/grpc", "grpc-status": code },
      { endStream: true },
    );
  });
  await once(slow.listen(0, "127.0.0.1"), "listening");
  const client = new Client({
    address: `127.0.0.1:${(slow.address() as AddressInfo).port}`,
    timeoutSeconds: 90,
  });
  t.after(() => {
    client.close();
    slow.close();
  });

  await assert.rejects(client.blobs.open(new Blob(`sha256:${"0".repeat(64)}`, 1)).toArray(), NotFound);
  assert.deepEqual(seconds, [10, 20, 40]);
});

test("a client can see the server's version", async () => {
  assert.match(await server.client.serverVersion(), /^\d+\.\d+\.\d+/);
});

test("closing a client ends its waits", async () => {
  const client = new Client({ address: server.address });
  const result = (await client.startPipeline(waiting)).result(soon);
  client.close();
  await assert.rejects(result, /closed/);
});

test("a result, and a signal sent while the server is away, outlast a restart", async () => {
  const run = await server.client.startPipeline(waiting);
  const result = run.result(soon);

  await server.kill();
  const signalled = run.signal("go", "back");
  await server.start();
  assert.deepEqual([await signalled, await result], ["DELIVERED", "back"]);
});

// This comes last: once a key is made, the server needs one for good.
test("once the server has keys, only a client with one gets in", async (t) => {
  const creating = new Program("perdure", ["key", "create", "--role", "admin", "--address", server.address]);
  let apiKey = "";
  creating.process.stdout?.on("data", (chunk) => {
    apiKey += chunk;
  });
  await creating.exited;
  const client = new Client({ address: server.address, apiKey });
  t.after(() => client.close());

  await assert.rejects(server.client.start("unserved"), Unauthorized);
  assert.ok((await client.start("unserved")).id);
});
