import { randomUUID } from "node:crypto";
import type { Readable } from "node:stream";
import { type Blob, DIGEST_PATTERN } from "../blobs/blob.js";
import type { BlobContent, BlobOptions, Blobs } from "../blobs/blobs.js";
import { Cancellation } from "../blobs/cancellation.js";
import { BlobReader } from "../blobs/reader.js";
import { type Source, withSource } from "../blobs/source.js";
import { Transfers } from "../blobs/transfers.js";
import { Failure, InvalidRequest } from "../errors.js";
import { asBuffer } from "../rpc/connection.js";
import type { Service } from "./service.js";

const HOLD_SECONDS = 86_400;
const REFERENCE = new RegExp(`"\\$blob":"(${DIGEST_PATTERN})"`, "g");

/** A client's blobs. It holds each upload until the server accepts a request that refers to the blob. */
export class ClientBlobs implements Blobs {
  readonly #transfers: Transfers;
  /**
   * The holds, oldest first. Each upload has its own, so that one caller's request does not end the hold of
   * another who has the same content.
   */
  readonly #holds: { digest: string; holder: string; endsAt: number }[] = [];

  constructor(service: Service) {
    this.#transfers = new Transfers(service);
    service.onAccepted = async (name, request) => {
      // A part of a blob is not a payload, whatever it contains.
      if (this.#holds.length > 0 && !name.startsWith("BlobService/")) await this.#releaseFor(request);
    };
  }

  async upload(content: BlobContent, options: BlobOptions = {}): Promise<Blob> {
    const cancellation = new Cancellation(options.signal);
    const { signal } = cancellation;
    try {
      return await withSource(content, signal, (source) => this.#hold(source, signal));
    } catch (error) {
      throw error instanceof Failure ? new InvalidRequest(error.message, { cause: error }) : error;
    } finally {
      cancellation.end();
    }
  }

  open(blob: Blob, { signal }: BlobOptions = {}): Readable {
    return new BlobReader(this.#transfers, blob, signal);
  }

  async #hold(source: Source, signal: AbortSignal): Promise<void> {
    const holder = randomUUID();
    try {
      await this.#transfers.upload(source, { holder, holdSeconds: HOLD_SECONDS }, signal);
    } catch (error) {
      await this.#transfers.release(holder);
      throw error;
    }

    const now = performance.now();
    while ((this.#holds[0]?.endsAt ?? Infinity) < now) this.#holds.shift();
    this.#holds.push({ digest: source.blob.digest, holder, endsAt: now + HOLD_SECONDS * 1000 });
  }

  /** Ends one hold for each reference in a serialized request. */
  async #releaseFor(request: Uint8Array): Promise<void> {
    const ended = [...asBuffer(request).toString("latin1").matchAll(REFERENCE)].flatMap(([, digest]) => {
      const index = this.#holds.findIndex((hold) => hold.digest === digest);
      return index < 0 ? [] : this.#holds.splice(index, 1);
    });
    await Promise.all(ended.map(({ holder }) => this.#transfers.release(holder)));
  }
}
