import assert from "node:assert/strict";
import { once } from "node:events";
import { type TestContext, test } from "node:test";
import { AttemptCancelled, handler, InvalidRequest, Worker } from "perdure";
import { z } from "zod";
import { brokenAddress, errorOf, outcomesOf, Program, Server, soon, until } from "./support.js";

const LEASE_SECONDS = 2;
const server = new Server("--lease-seconds", String(LEASE_SECONDS));
const echo = handler({ name: "echo" }, (input) => input);

/** Runs a worker in a process of its own, with one handler, named `name`. */
function program(t: TestContext, name: string, body: string, env: Record<string, string> = {}): Program {
  const source = `
    import { handler, Worker } from "perdure";
    await new Worker({ handlers: [handler({ name: "${name}" }, async (input, ctx) => { ${body} })] }).run();`;
  const started = new Program(process.execPath, ["--input-type=module", "--eval", source], {
    env: { ...process.env, PERDURE_ADDRESS: server.address, ...env },
  });
  t.after(() => started.kill());
  return started;
}

test("a handler that blocks the event loop for several lease periods runs once, and is named", async (t) => {
  const warnings: string[] = [];
  const crunch = handler({ name: "crunch" }, () => {
    Atomics.wait(new Int32Array(new SharedArrayBuffer(4)), 0, 0, 3 * LEASE_SECONDS * 1000);
  });
  server.serve(t, [crunch, echo], { onWarning: (text) => warnings.push(text) });

  const run = await server.client.start(crunch, null);
  await run.result(soon);
  assert.deepEqual(await outcomesOf(run, "crunch"), ["SUCCEEDED"]);
  assert.match(warnings.join("\n"), /blocked .* in handler 'crunch'\./);
});

test("each worker has its own queue, even with the same id", async (t) => {
  const whose = handler({ name: "whose", queue: "default" }, (_, ctx) => ctx.workerQueue);
  const ask = async (queue?: string) => {
    const stages = [{ name: "whose", handler: whose, queue }];
    return (await server.client.startPipeline<string>({ name: "whose", stages })).result(soon);
  };

  // The id is cut in the middle of a character.
  const workerId = `x${"é".repeat(40)}`;
  server.serve(t, [whose], { workerId, queues: ["first"] });
  const first = await ask("first");

  // A stage takes the queue of a handler that is given as an object, so a worker that lacks it is passed over.
  server.serve(t, [handler({ name: "whose" }, () => "no queue")]);
  assert.equal(await (await server.client.start("whose")).result(soon), "no queue");
  const asked = await server.client.start(whose, null);
  server.serve(t, [whose], { workerId, queues: ["*"] });
  const second = await asked.result(soon);

  assert.notEqual(first, second);
  for (const queue of [first, second]) {
    assert.match(queue, /^worker:xé{29}\/[0-9a-f]{12}$/);
    assert.equal(await ask(queue), queue);
  }
});

test("bad queues are refused with a reason", async () => {
  const listing = (queues: string[]) => () => new Worker({ handlers: [echo], queues });
  assert.throws(listing([" "]), /not blank/);
  assert.throws(listing(["é".repeat(51)]), /at most 100 bytes, not 102/);
  assert.throws(listing(["worker:a"]), /workers' own/);
  assert.throws(listing(Array.from({ length: 100 }, (_, number) => `${number}`)), /at most 99 names/);
  assert.throws(() => handler({ name: "any", queue: "*" }, () => {}), /one queue's name/);

  await assert.rejects(
    server.client.startPipeline({ name: "any", stages: [{ name: "any", handler: echo, queue: "*" }] }),
    (error) => error instanceof InvalidRequest && /stage 'any': .*one queue's name/.test(error.message),
  );
});

test("a handler's slots cap it, and hold up no other", async (t) => {
  const gates: Array<() => void> = [];
  const narrow = handler({ name: "narrow", slots: 2 }, () => new Promise<void>((open) => gates.push(open)));
  server.serve(t, [narrow, echo]);

  const runs = await Promise.all([1, 2, 3].map(() => server.client.start(narrow, null)));
  await until(() => gates.length >= 2);
  await (await server.client.start(echo, 1)).result(soon);
  assert.equal(gates.length, 2);

  for (const index of runs.keys()) (await until(() => gates[index]))();
  await Promise.all(runs.map((run) => run.result(soon)));

  // The waiting call left this handler out while it was full, and would last 20 s.
  const late = await server.client.start(narrow, null);
  const startedAt = performance.now();
  (await until(() => gates[3]))();
  assert.ok(performance.now() - startedAt < 10_000);
  await late.result(soon);
});

test("inside a service it sets no signal handlers, and stop hands back what is unfinished", async (t) => {
  let signal: AbortSignal | undefined;
  const patient = handler({ name: "patient" }, async (_, ctx) => {
    signal = ctx.signal;
    await once(signal, "abort");
    return "too late";
  });
  const listeners = process.listenerCount("SIGTERM");
  const worker = server.serve(t, [patient]);

  const run = await server.client.start(patient, null);
  await until(() => signal);
  assert.equal(process.listenerCount("SIGTERM"), listeners);

  await worker.stop();
  assert.deepEqual(signal?.reason, new AttemptCancelled("SHUTDOWN"));
  assert.deepEqual(await outcomesOf(run, "patient"), ["RELEASED"]);
});

test("a handler that blocks for good during a drain is handed back, and the process ends", async (t) => {
  const body = `
    console.log("started");
    await new Promise((resolve) => process.once("SIGTERM", resolve));
    Atomics.wait(new Int32Array(new SharedArrayBuffer(4)), 0, 0);`;
  const worker = program(t, "stuck", body, { PERDURE_DRAIN_SECONDS: "0" });
  const run = await server.client.start("stuck");
  await worker.printed(/started/);

  worker.process.kill("SIGTERM");
  await until(() => worker.process.signalCode === "SIGKILL");
  assert.deepEqual(await outcomesOf(run, "stuck"), ["RELEASED"]);
});

test("a signal that also kills a handler's subprocess hands its stage back, unless it throws a Failure", async (t) => {
  const body = `
    const { execSync } = await import("node:child_process");
    const { Failure } = await import("perdure");
    try {
      execSync("kill -TERM " + process.pid + " $$");
    } catch (error) {
      throw input === "deliberate" ? new Failure("It was killed.") : error;
    }`;

  for (const [input, outcome] of Object.entries({ unexpected: "RELEASED", deliberate: "FAILED" })) {
    const name = `shell-${input}`;
    const run = await server.client.start(name, input);
    await program(t, name, body).exited;
    assert.deepEqual(await outcomesOf(run, name), [outcome]);
  }
});

test("an error outside a handler's promise fails that attempt alone", async (t) => {
  const body = `
    if (input === "timer") setTimeout(() => { throw new Error("from a timer"); });
    if (input === "promise") Promise.reject(new Error("from a promise"));
    if (input === "listener") ctx.signal.onabort = () => { throw new Error("hunter2"); };
    if (input === "fine") return input;
    console.log("holding " + input);
    await new Promise(() => {});`;
  const worker = program(t, "stray", body, { PERDURE_SLOTS: "2" });
  const neighbour = await server.client.start("stray", "listener");
  await worker.printed(/holding listener/);

  for (const source of ["timer", "promise"]) {
    const error = await errorOf(server.client.start("stray", source));
    assert.equal(error.code, "UNHANDLED_EXCEPTION");
    assert.match(error.stack, new RegExp(`from a ${source}\\n +at `));
  }

  await neighbour.cancel();
  await worker.printed(/handler 'stray' threw after.*\n +at /);
  assert.doesNotMatch(worker.output, /hunter2/);
  assert.equal(await (await server.client.start("stray", "fine")).result(soon), "fine");
});

test("a stray error is reported even if spawns, progress and chunks are queued behind each other", async (t) => {
  const body = `
    const { Failure } = await import("perdure");
    if (input === "child") return;
    setTimeout(() => {
      for (const name of ["first", "second"]) ctx.spawn({ name, handler: "queued", input: "child" });
      ctx.saveProgress("spawned");
      ctx.emit("spawned");
      throw new Failure("From a timer.", { code: "MINE" });
    });
    await new Promise(() => {});`;
  program(t, "queued", body);

  assert.equal((await errorOf(server.client.start("queued"))).code, "MINE");
});

test("progress after a stray error is not saved, since the chunks before it were refused", async (t) => {
  const body = `
    for (let number = ctx.progress ?? 0; number < 3; number++) {
      if (number === 1 && ctx.attempt === 1) {
        Promise.reject(new Error("A stray error."));
        await new Promise((resolve) => ctx.signal.addEventListener("abort", resolve));
      }
      ctx.emit(number);
      ctx.saveProgress(number + 1);
    }`;
  program(t, "counting", body);

  const stages = [{ name: "counting", handler: "counting", retry: { intervalSeconds: 0.001 } }];
  const run = await server.client.startPipeline({ name: "counting", stages });
  const values = [];
  for await (const chunk of run.stream("output", soon)) if (!chunk.isReset) values.push(chunk.value);

  assert.deepEqual(values, [0, 1, 2]);
  assert.deepEqual(await outcomesOf(run, "counting"), ["FAILED", "SUCCEEDED"]);
});

test("an error that no handler caused still ends the process", async (t) => {
  const source = `
    import { handler, Worker } from "perdure";
    setTimeout(() => { throw new Error("of the program"); });
    await new Worker({ handlers: [handler({ name: "unused" }, () => {})] }).run();`;
  const worker = new Program(process.execPath, ["--input-type=module", "--eval", source], {
    env: { ...process.env, PERDURE_ADDRESS: server.address },
  });
  t.after(() => worker.kill());

  assert.deepEqual(await worker.exited, [1, null]);
  assert.match(worker.output, /of the program/);
});

test("it finds the address that works, ignores a proxy for loopback, and reads its variables", async (t) => {
  const broken = await brokenAddress(t);
  program(t, "far", "return input;", {
    PERDURE_ADDRESS: `${broken}, ${server.address.replace("127.0.0.1", "localhost")}`,
    PERDURE_WORKER_ID: "from-the-variable",
    grpc_proxy: `http://${broken}`,
    no_grpc_proxy: "",
    no_proxy: "",
  });

  const run = await server.client.start("far", 7);
  assert.equal(await run.result(soon), 7);
  assert.equal((await run.view()).stages.get("far")?.attempts[0]?.workerId, "from-the-variable");
});

test("a lost lease is not kept by a handler that ignores its signal", async (t) => {
  let signal: AbortSignal | undefined;
  const deaf = handler({ name: "deaf" }, (_, ctx) => {
    signal ??= ctx.signal;
    return ctx.attempt === 1 ? new Promise<number>(() => {}) : ctx.attempt;
  });
  server.serve(t, [deaf]);
  const run = await server.client.start(deaf, null);
  await until(() => signal);

  await server.kill();
  await until(() => signal?.aborted);
  await server.start();
  assert.deepEqual(signal?.reason, new AttemptCancelled("LEASE_LOST"));
  assert.equal(await run.result(soon), 2);
});

test("a result that the server keeps failing at is given up, and its stage is offered again", async (t) => {
  const unlucky = handler({ name: "unlucky" }, (_, ctx) => ctx.attempt);
  server.failAt(t, "perdure_stages", "NEW.first_attempt LIKE '%SUCCEEDED%'");
  const warnings: string[] = [];
  server.serve(t, [unlucky], { onWarning: (text) => warnings.push(text) });

  assert.equal(await (await server.client.start(unlucky, null)).result(soon), 2);
  assert.match(warnings.join("\n"), /Gave up an attempt of handler 'unlucky'/);
});

test("a spawn that the server keeps failing at is given up, and its stage is offered again", async (t) => {
  const spawner = handler({ name: "spawner" }, async (_, ctx) => {
    await ctx.spawn({ name: `child-${ctx.attempt}`, handler: echo, input: 1 });
  });
  server.failAt(t, "perdure_stages", "NEW.name = 'child-1'");
  server.serve(t, [spawner, echo]);

  const run = await server.client.start(spawner, null);
  await run.result(soon);
  assert.deepEqual([...(await run.view()).stages.keys()], ["spawner", "child-2"]);
});

test("more lines than a request can hold don't hold up the result", async (t) => {
  const chatty = handler({ name: "chatty", input: z.int() }, (lines, ctx) => {
    for (let line = 0; line < lines; line++) ctx.log.debug("€".repeat(20_000));
    return "said";
  });
  server.serve(t, [chatty]);

  assert.equal(await (await server.client.start(chatty, 600)).result(soon), "said");
});

test("an offer that the server refuses is a warning that names the field", async (t) => {
  const warnings: string[] = [];
  const wrong = handler({ name: "wrong", timeoutSeconds: -1 }, () => {});
  server.serve(t, [wrong], { onWarning: (text) => warnings.push(text) });

  assert.match(await until(() => warnings[0]), /INVALID_ARGUMENT.*timeout/);
});

test("options that can't work are refused at once", () => {
  const handlers = [echo];
  assert.throws(() => new Worker({ handlers: [] }), /1 to 1000 handlers/);
  assert.throws(() => new Worker({ handlers: [echo, echo] }), /Two handlers are named 'echo'/);
  assert.throws(() => new Worker({ handlers, slots: 0 }), /PERDURE_SLOTS/);
  assert.throws(() => new Worker({ handlers, drainSeconds: NaN }), /PERDURE_DRAIN_SECONDS/);
  assert.throws(() => new Worker({ handlers, address: "http://localhost:1" }), /HOST:PORT/);
  assert.throws(() => new Worker({ handlers, tls: "missing.pem" }), /PERDURE_TLS/);
  assert.throws(() => handler({ name: "" }, () => {}), /name/);

  const retry = { backoff: "expo" as "exponential" };
  assert.throws(() => new Worker({ handlers: [handler({ name: "h", retry }, () => {})] }), /retry.backoff/);
});
