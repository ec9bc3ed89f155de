import { createHash, randomUUID } from "node:crypto";
import { type FileHandle, open, unlink } from "node:fs/promises";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { Readable } from "node:stream";
import { setImmediate } from "node:timers/promises";
import { Failure } from "../errors.js";
import { Blob, MAX_BLOB_BYTES, PART_BYTES } from "./blob.js";
import type { BlobContent } from "./blobs.js";
import { unlessAborted } from "./cancellation.js";

/**
 * Content whose digest is known, and whose parts can be read in any order. An upload needs both, since it
 * begins with the digest and may have to begin again.
 */
export interface Source {
  readonly blob: Blob;
  part(index: number): Promise<Uint8Array>;
}

/** Reads the content, and lends it to `use` as a source. */
export async function withSource(
  content: BlobContent,
  signal: AbortSignal,
  use: (source: Source) => Promise<void>,
): Promise<Blob> {
  const files: FileHandle[] = [];
  try {
    const source = await sourceOf(content, signal, files);
    await use(source);
    return source.blob;
  } finally {
    await Promise.all(files.map((file) => file.close()));
  }
}

/** Adds each file that it opens to `files`, which the caller closes. */
async function sourceOf(content: BlobContent, signal: AbortSignal, files: FileHandle[]): Promise<Source> {
  if (content instanceof Uint8Array) return inPlace(content.length, partsOfBytes(content), signal);

  if (typeof content === "string" || content instanceof URL) {
    const file = await open(content);
    files.push(file);
    const stats = await file.stat();

    // A pipe, a device or a file that the kernel makes up does not know its length.
    if (stats.isFile() && stats.size > 0) return inPlace(stats.size, partsOfFile(file, stats.size), signal);
    return copied(file.createReadStream(), signal, files);
  }

  if (typeof content?.[Symbol.asyncIterator] !== "function") throw notBytes();
  return copied(content, signal, files);
}

async function inPlace(size: number, part: Source["part"], signal: AbortSignal): Promise<Source> {
  checkSize(size);

  const hash = createHash("sha256");
  for (let index = 0; index * PART_BYTES < size; index++) {
    // Hashing a large buffer in one go would block the event loop.
    if (index > 0) await setImmediate();
    signal.throwIfAborted();
    hash.update(await part(index));
  }
  return { blob: new Blob(`sha256:${hash.digest("hex")}`, size), part };
}

/** Keeps a stream in memory if it fits in one part, and otherwise in a temporary file. */
async function copied(
  stream: AsyncIterable<Uint8Array>,
  signal: AbortSignal,
  files: FileHandle[],
): Promise<Source> {
  const hash = createHash("sha256");
  let unwritten: Uint8Array[] = [];
  let [size, written] = [0, 0];
  let spool: FileHandle | undefined;

  const flush = async () => {
    spool ??= await openSpool(files);
    await spool.writeFile(Buffer.concat(unwritten));
    [unwritten, written] = [[], size];
  };

  for await (const chunk of abortable(stream, signal)) {
    if (!(chunk instanceof Uint8Array)) throw notBytes();
    size += chunk.length;
    checkSize(size);
    hash.update(chunk);

    // The chunk is copied, since the stream may use its memory again.
    unwritten.push(Buffer.from(chunk));
    if (size - written > PART_BYTES) await flush();
  }
  if (spool) await flush();

  const part = spool ? partsOfFile(spool, size) : partsOfBytes(Buffer.concat(unwritten));
  return { blob: new Blob(`sha256:${hash.digest("hex")}`, size), part };
}

/** Opens a temporary file that has no name, so that a crash leaves nothing behind. */
async function openSpool(files: FileHandle[]): Promise<FileHandle> {
  const path = join(tmpdir(), `perdure-blob-${randomUUID()}`);
  const file = await open(path, "wx+", 0o600);
  files.push(file);
  await unlink(path);
  return file;
}

/** Yields a stream's chunks, and throws when the signal aborts, even if the stream has stalled. */
async function* abortable(stream: AsyncIterable<unknown>, signal: AbortSignal): AsyncGenerator<unknown> {
  const chunks = stream[Symbol.asyncIterator]();
  let hasEnded = false;
  try {
    while (!hasEnded) {
      const next = await unlessAborted(Promise.resolve(chunks.next()), signal);
      if (next.done) hasEnded = true;
      else yield next.value;
    }
  } finally {
    if (!hasEnded && stream instanceof Readable) stream.destroy();
    // This is not awaited, since a stalled stream would never answer.
    if (!hasEnded) Promise.resolve(chunks.return?.()).catch(() => {});
  }
}

function partsOfBytes(bytes: Uint8Array): Source["part"] {
  return async (index) => bytes.subarray(index * PART_BYTES, (index + 1) * PART_BYTES);
}

function partsOfFile(file: FileHandle, size: number): Source["part"] {
  return async (index) => {
    const start = index * PART_BYTES;
    const part = Buffer.allocUnsafe(Math.min(size - start, PART_BYTES));

    for (let filled = 0; filled < part.length; ) {
      const { bytesRead } = await file.read(part, filled, part.length - filled, start + filled);
      if (bytesRead === 0) throw new Error("The blob's file became shorter while it was being uploaded.");
      filled += bytesRead;
    }
    return part;
  };
}

function checkSize(size: number): void {
  if (size > MAX_BLOB_BYTES) {
    throw new Failure(`The blob is over the limit of ${MAX_BLOB_BYTES} bytes (5 GiB).`, {
      code: "PAYLOAD_TOO_LARGE",
    });
  }
}

function notBytes(): Failure {
  return new Failure("A blob's content must be a file's path, a Uint8Array, or a stream of Uint8Arrays.", {
    code: "VALIDATION_ERROR",
  });
}
