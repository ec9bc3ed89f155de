import { createHash } from "node:crypto";
import { Readable } from "node:stream";
import { DataLoss, InvalidRequest } from "../errors.js";
import type { ReadBlobPartResponse } from "../generated/perdure/v1/blob_service.js";
import { Blob, partCount, partSize } from "./blob.js";
import { Cancellation } from "./cancellation.js";
import type { Transfers } from "./transfers.js";

const PARTS_AHEAD = 3;

/**
 * A stream of a blob's parts. It checks the digest before it gives out the last part, so even a caller that
 * reads exactly the blob's size learns of damage. It fetches nothing until it is read.
 */
export class BlobReader extends Readable {
  readonly #transfers: Transfers;
  readonly #blob: Blob;
  readonly #cancellation: Cancellation;
  readonly #hash = createHash("sha256");
  /** The parts that have been asked for, from `#next` on. */
  readonly #ahead: Promise<ReadBlobPartResponse>[] = [];
  #next = 0;

  constructor(transfers: Transfers, blob: Blob, ...signals: (AbortSignal | undefined)[]) {
    if (!(blob instanceof Blob)) throw new InvalidRequest("Only a Blob of this package can be opened.");
    super();
    this.#transfers = transfers;
    this.#blob = blob;
    this.#cancellation = new Cancellation(...signals);
  }

  override _read(): void {
    this.#nextPart().then(
      (data) => {
        const isLast = this.#next === partCount(this.#blob);
        if (data.length > 0) this.push(data);
        if (isLast) this.push(null);
      },
      (error) => this.destroy(error),
    );
  }

  override _destroy(error: Error | null, done: (error: Error | null) => void): void {
    this.#cancellation.end();
    this.#ahead.length = 0;
    done(error);
  }

  async #nextPart(): Promise<Uint8Array> {
    const blob = this.#blob;
    const { signal } = this.#cancellation;
    const index = this.#next++;

    // Nothing is fetched ahead of the first part, since a caller may want no more than a header.
    const wanted = index === 0 ? 1 : Math.min(1 + PARTS_AHEAD, partCount(blob) - index);
    while (this.#ahead.length < wanted) {
      const fetching = this.#transfers.readPart(blob.digest, index + this.#ahead.length, signal);
      // An error is thrown when that part's turn comes, which may be never.
      fetching.catch(() => {});
      this.#ahead.push(fetching);
    }

    const { data, size } = await (this.#ahead.shift() as Promise<ReadBlobPartResponse>);
    signal.throwIfAborted();
    this.#hash.update(data);

    const fits = size === blob.size && data.length === partSize(blob, index);
    if (!fits || (this.#next === partCount(blob) && `sha256:${this.#hash.digest("hex")}` !== blob.digest)) {
      throw new DataLoss(
        `The content of blob ${blob.digest} does not match its digest and its size of ${blob.size}.`,
      );
    }
    return data;
  }
}
