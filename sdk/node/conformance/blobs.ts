// The handlers `upload` and `download` of docs/reference/conformance.md.
import { createHash } from "node:crypto";
import { createReadStream, readFileSync } from "node:fs";
import type { Readable } from "node:stream";
import { Blob, DataLoss, handler, NotFound } from "perdure";
import { z } from "zod";

const contents = {
  file: (path: string) => path,
  bytes: (path: string) => readFileSync(path),
  stream: (path: string) => createReadStream(path),
};

const uploadInput = z.object({ path: z.string(), from: z.enum(["file", "bytes", "stream"]) });
const downloadInput = z.object({
  blob: z.instanceof(Blob).optional(),
  digest: z.string().default(""),
  size: z.int().default(0),
});

export async function hashOf(content: Readable): Promise<string> {
  const hash = createHash("sha256");
  for await (const chunk of content) hash.update(chunk);
  return hash.digest("hex");
}

export const upload = handler({ name: "upload", input: uploadInput }, async ({ path, from }, ctx) => ({
  blobs: [await ctx.blobs.upload(contents[from](path))],
}));

export const download = handler({ name: "download", input: downloadInput }, async (input, ctx) => {
  try {
    return await hashOf(ctx.blobs.open(input.blob ?? new Blob(input.digest, input.size)));
  } catch (error) {
    if (error instanceof NotFound) return "NOT_FOUND";
    if (error instanceof DataLoss) return "DATA_LOSS";
    throw error;
  }
});
