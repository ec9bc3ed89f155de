import assert from "node:assert/strict";
import { execFileSync } from "node:child_process";
import { mkdtempSync, readdirSync, rmSync, truncateSync, writeFileSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { PassThrough } from "node:stream";
import { buffer, text } from "node:stream/consumers";
import { after, test } from "node:test";
import { AttemptCancelled, Blob, handler, InvalidRequest, NotFound, type Run } from "perdure";
import { z } from "zod";
import { errorOf, Server, soon, until } from "./support.js";

const MIB = 1024 * 1024;
const folder = mkdtempSync(join(tmpdir(), "perdure-blobs-"));
const store = join(folder, "store");
const server = new Server("--blobs", store);
after(() => rmSync(folder, { recursive: true }));

const upload = (content: string) => server.client.blobs.upload(Buffer.from(content));

async function awaitDeletion(run: Run, blob: Blob): Promise<void> {
  await run.cancel();
  const script = "import perdure, sys; perdure.Client(sys.argv[1]).get_run(sys.argv[2]).delete()";
  execFileSync("python3", ["-c", script, server.address, run.id]);
  await until(async () => (await buffer(server.client.blobs.open(blob)).catch((e) => e)) instanceof NotFound);
}

test("a blob is a Blob anywhere in a payload, also beside a large integer", async (t) => {
  const wrap = handler({ name: "wrap", input: z.instanceof(Blob) }, (blob, ctx) => {
    ctx.values.set("kept", blob);
    return { deep: [blob], large: 2n ** 64n, other: { ...blob.toJSON(), more: 1 } };
  });
  server.serve(t, [wrap]);

  const blob = await upload("wrapped");
  const run = await server.client.start(wrap, blob);
  const result = await run.result(soon);

  assert.deepEqual(result, { deep: [blob], large: 2n ** 64n, other: { ...blob.toJSON(), more: 1 } });
  assert.deepEqual((await run.view()).values, { kept: blob });
  for (const each of result.deep) assert.equal(await text(server.client.blobs.open(each)), "wrapped");
});

test("a stream may use its memory again, and many transfers may run at once", async () => {
  async function* chunks(count: number) {
    const chunk = Buffer.alloc(1);
    for (let index = 0; index < count; index++) yield chunk.fill(97 + index);
  }

  const { blobs } = server.client;
  const wanted = Array.from({ length: 20 }, (_, count) => "abcdefghijklmnopqrst".slice(0, count));
  const found = wanted.map(async ({ length }) => text(blobs.open(await blobs.upload(chunks(length)))));
  assert.deepEqual(await Promise.all(found), wanted);
});

test("each upload is held until a request is accepted", async () => {
  const { client } = server;
  const [blob, , marker] = [
    await upload("held twice"),
    await upload("held twice"),
    await upload("held once"),
  ];
  await assert.rejects(client.run("missing").signal("refused", blob), NotFound);

  await awaitDeletion(await client.start("unserved", [blob, marker]), marker);
  await awaitDeletion(await client.start("unserved", { blob }), blob);
});

test("content that is too large, or is not bytes, is refused", async (t) => {
  const { client } = server;
  const path = join(folder, "sparse");
  writeFileSync(path, "");
  truncateSync(path, 5 * 1024 * MIB + 1);

  server.serve(t, [handler({ name: "too_much" }, (_, ctx) => ctx.blobs.upload(path))]);
  assert.equal((await errorOf(client.start("too_much"))).code, "PAYLOAD_TOO_LARGE");

  await assert.rejects(client.blobs.upload(path), { name: "InvalidRequest", message: /5 GiB/ });
  await assert.rejects(
    client.blobs.upload(new PassThrough().setEncoding("utf8").end("text")),
    InvalidRequest,
  );
  await assert.rejects(client.start("unserved", "x".repeat(2 * MIB)), /Send large data as a Blob/);
  assert.throws(() => new Blob("sha256:short", 1), InvalidRequest);
});

test("a cancelled attempt ends its upload of a stalled stream, and a signal ends a read", async (t) => {
  const stalled = new PassThrough();
  let outcome: Promise<unknown> | undefined;
  const stall = handler({ name: "stall" }, (_, ctx) => {
    outcome = ctx.blobs.upload(stalled).catch((error) => error);
    return outcome;
  });
  server.serve(t, [stall]);

  const run = await server.client.start("stall");
  await until(() => outcome !== undefined);
  await run.cancel();
  assert.ok((await outcome) instanceof AttemptCancelled);
  assert.ok(stalled.destroyed);

  const reader = server.client.blobs.open(await upload("never read"), { signal: AbortSignal.abort() });
  await assert.rejects(buffer(reader), { name: "AbortError" });
});

test("an upload that fails leaves no parts", async () => {
  await upload("The store has a folder now.");
  const before = new Set(readdirSync(store));
  const hasParts = () => readdirSync(store).some((name) => !before.has(name));

  const controller = new AbortController();
  const uploading = server.client.blobs.upload(Buffer.alloc(128 * MIB), { signal: controller.signal });
  await until(hasParts);
  controller.abort();

  await assert.rejects(uploading, { name: "AbortError" });
  await until(() => !hasParts());
});
