import { setMaxListeners } from "node:events";
import type { Blobs } from "../blobs/blobs.js";
import { Cancellation } from "../blobs/cancellation.js";
import { BlobReader } from "../blobs/reader.js";
import { withSource } from "../blobs/source.js";
import { Transfers } from "../blobs/transfers.js";
import { Service } from "../client/service.js";
import type { ConnectionSettings } from "../settings.js";

/** The hold must last until a payload refers to the blob, which is usually when the attempt ends. */
const HOLD_SECONDS = 7 * 86_400;
/** How long each call is retried, so that a full blob store fails the attempt. */
const RETRY_SECONDS = 60;

/**
 * The blobs of a worker's handlers. They have a connection of their own on the handlers' thread, opened on
 * first use, so that no heartbeat waits behind a part.
 */
export class WorkerBlobs {
  readonly #service: Service;
  readonly #transfers: Transfers;

  constructor(settings: ConnectionSettings) {
    this.#service = new Service(settings, RETRY_SECONDS);
    this.#transfers = new Transfers(this.#service);
  }

  /** Returns `ctx.blobs` for an attempt, whose signal is `stopped`. */
  forAttempt(runId: string, stopped: AbortSignal): Blobs {
    const transfers = this.#transfers;
    const hold = { holder: runId, holdSeconds: HOLD_SECONDS };
    // Each transfer listens to the signal, and a handler may have many at once.
    setMaxListeners(0, stopped);

    return {
      async upload(content, options = {}) {
        const cancellation = new Cancellation(stopped, options.signal);
        const { signal } = cancellation;
        try {
          return await withSource(content, signal, (source) => transfers.upload(source, hold, signal));
        } finally {
          cancellation.end();
        }
      },
      open: (blob, { signal } = {}) => new BlobReader(transfers, blob, stopped, signal),
    };
  }

  close(): void {
    this.#service.close();
  }
}
