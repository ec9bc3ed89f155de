// The program that docs/reference/conformance.md describes. It uses only the public API.
import { existsSync, renameSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { setTimeout as sleep } from "node:timers/promises";
import { type AttemptCancelled, AwaitApproval, type Context, Failure, handler, Worker } from "perdure";
import { z } from "zod";
import { download, upload } from "./blobs.js";
import { useClient } from "./client.js";

const integer = z.union([z.int(), z.bigint()]);
const holding = z.object({ folder: z.string(), deaf: z.boolean().nullish() });

// z.record() would drop a key named __proto__.
const entries = z
  .custom<object>((value) => typeof value === "object")
  .transform((it) => Object.entries(it ?? {}));

const stages = z.array(
  z
    .object({
      name: z.string(),
      handler: z.string(),
      input: z.unknown().optional(),
      depends_on: z.array(z.string()).nullish(),
    })
    .transform(({ depends_on, ...stage }) => ({ ...stage, dependsOn: depends_on ?? undefined })),
);

async function holdIn(folder: string, { attempt, signal }: Context, deaf = false): Promise<void> {
  const file = (name: string) => join(folder, `${name}-${attempt}`);
  writeFileSync(file("started"), "");

  let stopped = false;
  while (!existsSync(file("go"))) {
    if (signal.aborted && !stopped) {
      stopped = true;
      writeFileSync(file("stopping"), (signal.reason as AttemptCancelled).reason);
      renameSync(file("stopping"), file("stopped"));
      if (!deaf) return;
    }
    await sleep(10);
  }
  writeFileSync(file("finished"), "");
}

async function hold({ folder, deaf }: z.infer<typeof holding>, ctx: Context): Promise<number> {
  for (const key of ctx.values.keys()) ctx.values.get(key);
  await holdIn(folder, ctx, deaf ?? false);
  ctx.values.set("held_by", ctx.attempt);
  return ctx.attempt;
}

function explode(): never {
  throw new Error("boom");
}

const tripInput = z.object({ folder: z.string(), code: z.string().optional() });

const failInput = z.object({
  code: z.string().optional(),
  message: z.string().default(""),
  retryable: z.boolean().optional(),
  retry_after: z.number().optional(),
  details: z.unknown().optional(),
});

const editInput = z.object({
  read: z.array(z.string()).default([]),
  set: entries.default([]),
  secrets: entries.default([]),
  delete: z.array(z.string()).default([]),
});

const noteInput = z.object({ folder: z.string(), lines: z.int() });
const growInput = z.object({
  spawn: stages.default([]),
  append: stages.default([]),
  folder: z.string().nullish(),
});

const emitStep = z.object({
  do: z.enum(["emit", "flood", "save", "secret", "hold", "fail"]),
  value: z.unknown().optional(),
  stream: z.string().optional(),
  count: z.int().default(0),
  width: z.int().default(0),
  folder: z.string().default(""),
});

async function takeStep(step: z.infer<typeof emitStep>, ctx: Context): Promise<void> {
  switch (step.do) {
    case "emit":
      return ctx.emit(step.value, { stream: step.stream });
    case "flood":
      for (let number = 0; number < step.count; number++)
        await ctx.emit(String(number).padStart(step.width, "0"));
      return;
    case "save":
      return ctx.saveProgress(step.value);
    case "secret":
      return ctx.values.setSecret("secret", step.value);
    case "hold":
      return holdIn(step.folder, ctx);
    case "fail":
      throw new Failure("The step says to fail.", { code: "AGAIN" });
  }
}

const handlers = [
  useClient,
  upload,
  download,
  handler({ name: "echo" }, (input) => input),
  handler({ name: "add", input: z.object({ a: integer, b: integer }) }, ({ a, b }) => BigInt(a) + BigInt(b)),
  handler({ name: "elsewhere", queue: "unlisted" }, (input) => input),
  handler({ name: "large", input: z.int() }, (length) => "x".repeat(length)),
  handler({ name: "unsendable" }, () => Number.NaN),
  handler({ name: "ask", input: z.string() }, (message) => new AwaitApproval(message)),
  handler({ name: "hold", input: holding }, hold),
  handler(
    { name: "hurried", input: holding, timeoutSeconds: 0.5, retry: { maxRetries: 1, intervalSeconds: 0.01 } },
    hold,
  ),

  handler({ name: "count" }, async (_, ctx) => {
    let count = 1;
    for await (const [, output] of ctx.outputs) count += Number(output);
    return count;
  }),

  handler({ name: "measure" }, async (_, ctx) => {
    const lengths = new Map<string, number>();
    for await (const [stage, output] of ctx.outputs) lengths.set(stage, String(output).length);
    return Object.fromEntries(lengths);
  }),

  handler({ name: "describe", input: z.int() }, (attempts, ctx) => {
    ctx.log.info(ctx.idempotencyKey);
    if (ctx.attempt < attempts) throw new Failure("Not yet.", { code: "AGAIN" });
    return {
      run_id: ctx.runId,
      stage: ctx.stage,
      attempt: ctx.attempt,
      execution_id: ctx.executionId,
      idempotency_key: ctx.idempotencyKey,
    };
  }),

  handler({ name: "fail", input: failInput }, ({ message, retry_after, ...options }, ctx) => {
    ctx.values.set("failed", true);
    throw new Failure(message, { ...options, retryAfterSeconds: retry_after });
  }),

  handler({ name: "crash" }, (_, ctx) => {
    ctx.values.set("crashed", true);
    explode();
  }),

  handler({ name: "trip", input: tripInput }, async ({ folder, code }, ctx) => {
    await holdIn(folder, ctx);
    if (code) throw new Failure("tripped", { code });
    explode();
  }),

  handler({ name: "edit", input: editInput }, (edit, { values, log }) => {
    const read = Object.fromEntries(edit.read.map((key) => [key, values.get(key) ?? null]));
    for (const [key, value] of edit.set) values.set(key, value);
    for (const [key, value] of edit.secrets) values.setSecret(key, value);
    for (const key of edit.delete) values.delete(key);
    for (const [, secret] of edit.secrets) log.info(secret);
    return read;
  }),

  handler({ name: "note", input: noteInput }, async ({ folder, lines }, ctx) => {
    const began = ctx.progress;
    for (let line = 1; line <= lines; line++) ctx.log.info(`line ${line}`);
    ctx.log.warn("careful");
    ctx.saveProgress({ by: ctx.attempt });
    await holdIn(folder, ctx);
    return began;
  }),

  handler({ name: "grow", input: growInput }, async ({ spawn, append, folder }, ctx) => {
    await ctx.spawn(spawn);
    if (folder) await holdIn(folder, ctx);
    ctx.append(append);
  }),

  handler({ name: "pin" }, async (_, ctx) => {
    const queue = ctx.workerQueue;
    await ctx.spawn({ name: "spawned", handler: "elsewhere", queue });
    ctx.append({ name: "appended", handler: "elsewhere", queue });
    return queue;
  }),

  handler({ name: "emit", input: z.array(z.array(emitStep)) }, async (attempts, ctx) => {
    for (const step of attempts[ctx.attempt - 1] ?? []) await takeStep(step, ctx);
  }),
];

await new Worker({ handlers }).run();
