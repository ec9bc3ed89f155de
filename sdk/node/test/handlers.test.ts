import assert from "node:assert/strict";
import { once } from "node:events";
import { test } from "node:test";
import { AttemptCancelled, Failure, handler, type Run } from "perdure";
import { z } from "zod";
import { brokenAddress, errorOf, outcomesOf, Server, soon, until } from "./support.js";

const server = new Server();

test("a schema types the input, transforms it, and names the field that does not fit", async (t) => {
  let calls = 0;
  const input = z.object({ lines: z.array(z.object({ day: z.string().transform((day) => new Date(day)) })) });
  const first = handler({ name: "first", input }, ({ lines }) => {
    calls++;
    return { day: lines[0]?.day ?? new Date(0) };
  });
  server.serve(t, [first]);

  const run: Run<{ day: string }> = await server.client.start(first, { lines: [{ day: "2030-01-02" }] });
  assert.deepEqual(await run.result(soon), { day: "2030-01-02T00:00:00.000Z" });

  // @ts-expect-error A day is a string.
  const error = await errorOf(server.client.start(first, { lines: [{ day: 5 }] }));
  assert.equal(error.code, "VALIDATION_ERROR");
  assert.match(error.message, /input\.lines\[0\]\.day/);
  assert.equal(calls, 1);
});

test("large integers and odd keys survive inputs, outputs and the context", async (t) => {
  const copy = handler({ name: "copy" }, (input, { values }) => {
    values.set("constructor", values.get("__proto__"));
    return input;
  });
  server.serve(t, [copy]);

  const numbers = [2n ** 70n + 1n, -(2n ** 53n) - 1n, 2 ** 53 - 1, 2 ** 60, 0.12345678901234568, -0];
  const input = { numbers, text: '"12345678901234567890\\', ["__proto__"]: { a: 1 } };
  const run = await server.client.start(copy, input, { values: { ["__proto__"]: 10n ** 30n } });

  assert.deepEqual(await run.result(soon), input);
  assert.deepEqual((await run.view()).values, { ["__proto__"]: 10n ** 30n, constructor: 10n ** 30n });
});

test("an output that JSON would alter is refused, naming the field", async (t) => {
  const cycle: unknown[] = [];
  cycle.push(cycle);
  const outputs = [
    Infinity,
    new Map(),
    new Set(),
    Buffer.alloc(1),
    cycle,
    [undefined],
    () => {},
    new Date(NaN),
  ];
  const give = handler({ name: "give", input: z.int() }, (index) => ({ part: outputs[index] }));
  server.serve(t, [give]);

  for (const index of outputs.keys()) {
    const error = await errorOf(server.client.start(give, index));
    assert.equal(error.code, "VALIDATION_ERROR");
    assert.match(error.message, /^output\.part/);
  }
});

test("whatever is thrown fails that attempt alone", async (t) => {
  const { proxy, revoke } = Proxy.revocable({}, {});
  revoke();
  const values = ["text", undefined, null, Symbol("s"), Object.create(null), proxy, new Error("a \ud800 b")];
  const raise = handler({ name: "raise", input: z.int() }, (index) => Promise.reject(values[index]));
  server.serve(t, [raise]);

  const errors = await Promise.all(values.map((_, index) => errorOf(server.client.start(raise, index))));
  assert.deepEqual(new Set(errors.map((error) => error.code)), new Set(["UNHANDLED_EXCEPTION"]));
  assert.equal(errors[0]?.message, "text");
  assert.equal(errors.at(-1)?.message, "Error: a \ufffd b");
  assert.match(errors.at(-1)?.stack ?? "", /handlers\.test\.js/);
});

test("timeouts and network errors get their own codes", async (t) => {
  const address = await brokenAddress(t);
  const call = handler({ name: "call" }, () => fetch(`http://${address}`));
  const wait = handler({ name: "wait" }, async () => {
    const signal = AbortSignal.timeout(1);
    await once(signal, "abort");
    signal.throwIfAborted();
  });
  server.serve(t, [call, wait]);

  assert.equal((await errorOf(server.client.start(call, null))).code, "TRANSPORT_UNAVAILABLE");
  assert.equal((await errorOf(server.client.start(wait, null))).code, "TIMEOUT");
});

test("a failure survives details that can't be sent, and lone surrogates", async (t) => {
  const refuse = handler({ name: "refuse" }, (_, ctx) => {
    ctx.log.info("\udc00");
    throw new Failure("No \ud800.", { code: "MINE", details: { ratio: NaN } });
  });
  server.serve(t, [refuse]);

  const error = await errorOf(server.client.start(refuse, null));
  assert.equal(error.code, "MINE");
  assert.match(error.message, /^No \ufffd\..*details\.ratio/);
});

test("a handler's poll is the default of its stages", async (t) => {
  const poll = { path: "ready", equals: true, intervalSeconds: 1 };
  const track = handler({ name: "track", poll }, (_, { attempt }) => ({ ready: attempt > 1 }));
  server.serve(t, [track]);

  assert.deepEqual(await (await server.client.start(track, null)).result(soon), { ready: true });
});

test("an edit in place is kept, and an object that was only read is not written", async (t) => {
  let release: (() => void) | undefined;
  const edit = handler({ name: "edit" }, async (_, { values }) => {
    (values.get("cart") as { items: number[] }).items.push(2);
    (values.get("cart") as { items: number[] }).items.push(3);
    const fresh: string[] = [];
    values.set("fresh", fresh);
    fresh.push("later");
    (values.get("gone") as number[]).push(2);
    values.delete("gone");
    values.get("read");
    await new Promise<void>((resolve) => {
      release = resolve;
    });
  });
  const overwrite = handler({ name: "overwrite" }, (_, { values }) => values.set("read", ["new"]));
  server.serve(t, [edit, overwrite]);

  const stages = [edit, overwrite].map((each) => ({ name: each.name, handler: each, dependsOn: [] }));
  const values = { cart: { items: [1] }, gone: [1], read: [2n ** 70n] };
  const run = await server.client.startPipeline({ name: "edits", stages }, { values });
  await until(async () => (await outcomesOf(run, "overwrite"))?.[0] === "SUCCEEDED");
  (await until(() => release))();

  await run.result(soon);
  assert.deepEqual((await run.view()).values, {
    cart: { items: [1, 2, 3] },
    fresh: ["later"],
    read: ["new"],
  });
});

test("an edit in place that JSON can't hold is refused, naming the field", async (t) => {
  const spoil = handler(
    { name: "spoil" },
    (_, { values }) => void (values.get("list") as number[]).push(NaN),
  );
  server.serve(t, [spoil]);

  const error = await errorOf(server.client.start(spoil, null, { values: { list: [1] } }));
  assert.equal(error.code, "VALIDATION_ERROR");
  assert.match(error.message, /^values\.list\[1\]/);
});

test("a secret that is overwritten or edited in place stays masked", async (t) => {
  const rotate = handler({ name: "rotate" }, (_, { values }) => {
    values.set("token", "second-secret");
    (values.get("login") as { password: string }).password = "third-secret";
    throw new Error("Rejected second-secret and third-secret");
  });
  server.serve(t, [rotate]);

  const secrets = { token: "first-secret", login: { password: "old-secret" } };
  const error = await errorOf(server.client.start(rotate, null, { secrets }));
  assert.equal(error.message, "Error: Rejected [REDACTED] and [REDACTED]");
});

test("a secret inside an object is masked, whatever its lines, quotes and length", async (t) => {
  const leak = handler({ name: "leak" }, (_, { values }) => Promise.reject({ key: values.get("key") }));
  server.serve(t, [leak]);

  for (const key of ["hunter2\n".repeat(20), "hunter2 \\ \"'` \x01", 'hunter2 "\n']) {
    const error = await errorOf(server.client.start(leak, null, { secrets: { key } }));
    assert.equal(error.message, '{ key: "[REDACTED]" }');
  }
});

test("timeouts stop handlers while the server is away", async (t) => {
  const signals: AbortSignal[] = [];
  const handlers = [{ timeoutSeconds: 3 }, { progressTimeoutSeconds: 3 }].map((limit, index) =>
    handler({ name: `limited-${index}`, ...limit }, (_, { signal }) => {
      signals.push(signal);
      return once(signal, "abort");
    }),
  );
  server.serve(t, handlers);
  const runs = await Promise.all(handlers.map((each) => server.client.start(each, null)));
  await until(() => signals.length === 2);

  await server.kill();
  await until(() => signals.every((signal) => signal.aborted));
  await server.start();

  for (const signal of signals) assert.deepEqual(signal.reason, new AttemptCancelled("TIMEOUT"));
  for (const run of runs) assert.equal((await errorOf(Promise.resolve(run))).code, "TIMEOUT");
});

test("spawns that nobody awaits keep their order, and outputs can be read by name", async (t) => {
  const echo = handler({ name: "echo" }, (input) => input);
  const pick = handler({ name: "pick" }, async (_, { outputs }) => [
    await outputs.get("b"),
    await outputs.get("a"),
  ]);
  const fan = handler({ name: "fan" }, (_, ctx) => {
    void ctx.spawn({ name: "a", handler: echo, input: 1 });
    void ctx.spawn({ name: "b", handler: echo, input: 2 });
  });
  server.serve(t, [echo, pick, fan]);

  const stages = [fan, pick].map((each) => ({ name: each.name, handler: each }));
  const run = await server.client.startPipeline({ name: "fan", stages });
  assert.deepEqual(await run.result(soon), [2, 1]);
  assert.deepEqual([...(await run.view()).stages.keys()], ["fan", "pick", "a", "b"]);
});

test("progress that follows a refused spawn is never saved", async (t) => {
  const crawl = handler({ name: "crawl" }, (_, ctx) => {
    ctx.saveProgress("before");
    void ctx.spawn({ name: "page", handler: "page", dependsOn: ["unknown"] });
    ctx.saveProgress("after");
  });
  server.serve(t, [crawl]);

  const starting = server.client.start(crawl, null);
  assert.equal((await errorOf(starting)).code, "VALIDATION_ERROR");
  assert.equal((await (await starting).view()).stages.get("crawl")?.progress, "before");
});

test("a stage that can't be encoded fails its appender alone", async (t) => {
  const grow = handler({ name: "grow" }, (_, ctx) => ctx.append({ name: "a", handler: "a", priority: 0.5 }));
  server.serve(t, [grow]);

  assert.equal((await errorOf(server.client.start(grow, null))).code, "VALIDATION_ERROR");
});

test("an attempt carries the trace context of its run", async (t) => {
  const traced = handler({ name: "traced" }, (_, { traceparent, tracestate }) => ({
    traceparent,
    tracestate,
  }));
  server.serve(t, [traced]);

  const context = { traceparent: `00-${"1".repeat(32)}-${"2".repeat(16)}-01`, tracestate: "vendor=7" };
  const run = await server.client.start(traced, null, context);
  assert.deepEqual(await run.result(soon), context);
});
