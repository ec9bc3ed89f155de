import assert from "node:assert/strict";
import { test } from "node:test";
import {
  type AttemptCancelled,
  type Chunk,
  Failure,
  handler,
  InvalidRequest,
  NotFound,
  type Run,
} from "perdure";
import { Server, soon, until } from "./support.js";

const server = new Server("--http", "127.0.0.1:0");
const retry = { maxRetries: 1, intervalSeconds: 0.001 };
const WIDTH = 128 * 1024;
const numbered = (number: number) => String(number).padStart(WIDTH, "0");

async function valuesOf(run: Run): Promise<unknown[]> {
  const values = [];
  for await (const chunk of run.stream("output", soon)) values.push(chunk.value);
  return values;
}

test("a reader drops the chunks that a retry withdraws", async (t) => {
  let shown: Chunk[] = [];
  const retold = handler({ name: "retold", retry }, async (_, ctx) => {
    if (ctx.attempt > 1) {
      await ctx.emit("again");
      return ctx.emit(1, { stream: "aside" });
    }

    // The progress waits for the spawn, and must still keep its place between the chunks.
    void ctx.emit("kept");
    void ctx.spawn({ name: "child", handler: "child", dependsOn: [] });
    ctx.saveProgress(1);
    void ctx.emit("void");
    await until(() => shown.length === 2);
    throw new Failure("The connection broke.");
  });
  server.serve(t, [retold, handler({ name: "child" }, () => {})]);

  const run = await server.client.start(retold, null);
  for await (const chunk of run.stream("output", soon)) {
    shown = chunk.isReset ? shown.filter((each) => !chunk.withdraws(each)) : [...shown, chunk];
  }
  assert.deepEqual(
    shown.map((chunk) => chunk.value),
    ["kept", "again"],
  );
  assert.deepEqual(await run.streams(), ["aside", "output"]);
});

test("an invalid chunk is refused at the emit", async (t) => {
  const misspoken = handler({ name: "misspoken" }, (_, ctx) => {
    assert.throws(() => ctx.emit("x".repeat(256 * 1024)), { code: "PAYLOAD_TOO_LARGE" });
    assert.throws(() => ctx.emit(Number.NaN), { code: "VALIDATION_ERROR" });
    for (const stream of ["", " ", "a\nb", "x".repeat(256)]) {
      assert.throws(() => ctx.emit(1, { stream }), { code: "VALIDATION_ERROR" });
    }
    return ctx.emit(2n ** 64n);
  });
  server.serve(t, [misspoken]);

  const run = await server.client.start(misspoken, null);
  await run.result(soon);
  assert.deepEqual(await valuesOf(run), [2n ** 64n]);
});

test("an outage slows a producer that awaits, and loses no chunk", async (t) => {
  let state = "idle";
  let emitted = 0;
  const flood = handler({ name: "flood" }, async (_, ctx) => {
    state = "begun";
    await until(() => state === "down");
    while (emitted < 80) {
      await ctx.emit(numbered(emitted++));
      ctx.saveProgress(emitted);
    }
  });
  server.serve(t, [flood]);

  const run = await server.client.start(flood, null);
  await until(() => state === "begun");
  await server.kill();
  state = "down";
  await until(() => emitted > 0);
  const reading = valuesOf(run);
  assert.equal(emitted, 32);

  await server.start();
  assert.deepEqual((await reading).map(Number), [...Array(80).keys()]);
  assert.equal((await run.view()).stages.get("flood")?.progress, 80);
});

test("a producer that never awaits is blocked until there is room, or its attempt is stopped", async (t) => {
  const heedless = handler({ name: "heedless" }, (_, ctx) => {
    for (let number = 0; number < 140; number++) void ctx.emit(numbered(number));
  });
  let stranding: { outcome?: unknown[] } | undefined;
  const stranded = handler({ name: "stranded", progressTimeoutSeconds: 2 }, async (_, ctx) => {
    await until(() => stranding);
    await server.kill();
    ctx.saveProgress(null);

    // Only the progress timeout can end the block. Every emit after it gives the same promise, which rejects.
    const emits = Array.from({ length: 140 }, (_, number) => ctx.emit(numbered(number)));
    const reason = await emits[139]?.catch((error: AttemptCancelled) => error.reason);
    stranding = { outcome: [emits.indexOf(ctx.emit("late")), reason] };
  });
  server.serve(t, [heedless, stranded]);

  const values = await valuesOf(await server.client.start(heedless, null));
  assert.deepEqual(values.map(Number), [...Array(140).keys()]);

  await server.client.start(stranded, null);
  stranding = {};
  const outcome = await until(() => stranding?.outcome);
  await server.start();
  assert.deepEqual(outcome, [128, "TIMEOUT"]);
});

test("a reader can be aborted, and is told of a bad offset or run", async () => {
  const run = await server.client.start("unserved");
  const first = (chunks: AsyncIterable<Chunk>) => chunks[Symbol.asyncIterator]().next();

  await assert.rejects(first(run.stream("output", { signal: AbortSignal.timeout(50) })), {
    name: "TimeoutError",
  });
  await assert.rejects(first(run.stream("output", { after: 1.5 })), InvalidRequest);
  await assert.rejects(first(server.client.run("absent").stream()), NotFound);
});

test("signed addresses send a signal and follow a stream", async (t) => {
  const askBank = handler({ name: "ask_bank" }, async (_, ctx) => {
    await assert.rejects(ctx.url({ signal: "paid", expiresInSeconds: -1 }), InvalidRequest);
    await fetch(await ctx.url({ signal: "paid", expiresInSeconds: 3600 }), { method: "POST", body: "500" });
    await ctx.emit("asked");
  });
  server.serve(t, [askBank]);

  const stages = [
    { name: "ask", handler: askBank },
    { name: "paid", waitForSignal: {} },
  ];
  const run = await server.client.startPipeline({ name: "order", stages });
  assert.equal(await run.result(soon), 500);
  assert.match(await (await fetch(await run.url({ stream: "output" }))).text(), /"value":"asked"/);
  await assert.rejects(run.url({ signal: "paid", stream: "output" } as never), InvalidRequest);
});
