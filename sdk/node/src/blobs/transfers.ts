import type { Method, Service } from "../client/service.js";
import { NotFound } from "../errors.js";
import * as wire from "../generated/perdure/v1/blob_service.js";
import { partCount } from "./blob.js";
import { Cancellation } from "./cancellation.js";
import { Limiter } from "./limiter.js";
import type { Source } from "./source.js";

const BEGIN = ["BlobService/BeginBlob", wire.BeginBlobRequest, wire.BeginBlobResponse] as const;
const WRITE = ["BlobService/WriteBlobPart", wire.WriteBlobPartRequest, wire.WriteBlobPartResponse] as const;
const FINISH = ["BlobService/FinishBlob", wire.FinishBlobRequest, wire.FinishBlobResponse] as const;
const CANCEL = ["BlobService/CancelBlob", wire.CancelBlobRequest, wire.CancelBlobResponse] as const;
const RELEASE = ["BlobService/ReleaseBlobs", wire.ReleaseBlobsRequest, wire.ReleaseBlobsResponse] as const;
const READ = ["BlobService/ReadBlobPart", wire.ReadBlobPartRequest, wire.ReadBlobPartResponse] as const;

// A server refuses a connection that has more parts than these in flight.
const WRITES_AT_ONCE = 3;
const READS_AT_ONCE = 8;

const UPLOAD_TRIES = 3;
const FINISH_WAIT_MS = 10_000;
/** How long to try a call that only tidies up. What it would have ended expires by itself. */
const TIDYING_MS = 2000;

/** Who keeps a blob until a payload refers to it, and for how long. */
export interface Hold {
  holder: string;
  holdSeconds: number;
}

/** Makes one connection's calls to BlobService. The service's timeout limits each call, and not a transfer. */
export class Transfers {
  readonly #service: Service;
  readonly #writes = new Limiter(WRITES_AT_ONCE);
  readonly #reads = new Limiter(READS_AT_ONCE);

  constructor(service: Service) {
    this.#service = service;
  }

  /** Puts a hold on the content, and sends it unless the server has it. */
  async upload(source: Source, hold: Hold, signal: AbortSignal): Promise<void> {
    const { digest, size } = source.blob;

    for (let tries = 1; ; tries++) {
      const { uploadId } = await this.#service.call(BEGIN, { digest, size, ...hold }, { signal });
      if (!uploadId) return;

      try {
        await this.#writeParts(source, uploadId, signal);
        return await this.#finish(uploadId, signal);
      } catch (error) {
        // An upload is not found if another of the same blob has replaced it, or if a restore has lost it.
        if (error instanceof NotFound && tries < UPLOAD_TRIES) continue;
        await this.#tidy(CANCEL, { uploadId });
        throw error;
      }
    }
  }

  release(holder: string): Promise<void> {
    return this.#tidy(RELEASE, { holder });
  }

  readPart(digest: string, index: number, signal: AbortSignal): Promise<wire.ReadBlobPartResponse> {
    return this.#reads.run(signal, () =>
      this.#service.call(READ, { digest, index }, { signal, isBulky: true }),
    );
  }

  /** Sends several parts at a time, and stops them all at the first error. */
  async #writeParts(source: Source, uploadId: string, outer: AbortSignal): Promise<void> {
    const writing = new Cancellation(outer);
    const { signal } = writing;
    let taken = 0;

    const write = async () => {
      while (taken < partCount(source.blob)) {
        const index = taken++;
        await this.#writes.run(signal, async () =>
          this.#service.call(
            WRITE,
            { uploadId, index, data: await source.part(index) },
            { signal, isBulky: true },
          ),
        );
      }
    };

    await Promise.all(Array.from({ length: WRITES_AT_ONCE }, () => write().catch((e) => writing.end(e))));
    signal.throwIfAborted();
    writing.end();
  }

  async #finish(uploadId: string, signal: AbortSignal): Promise<void> {
    const request = { uploadId, waitSeconds: FINISH_WAIT_MS / 1000 };
    const options = { timeoutMs: this.#service.timeoutMs + FINISH_WAIT_MS, waitMs: FINISH_WAIT_MS, signal };

    for (let stored = false; !stored; ) ({ stored } = await this.#service.call(FINISH, request, options));
  }

  async #tidy<Request, Response>(method: Method<Request, Response>, request: Request): Promise<void> {
    await this.#service.call(method, request, { timeoutMs: TIDYING_MS }).catch(() => {});
  }
}
