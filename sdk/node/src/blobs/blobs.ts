import type { Readable } from "node:stream";
import type { Blob } from "./blob.js";

/** The path or the `file:` URL of a file, bytes, or a stream of bytes. */
export type BlobContent = string | URL | Uint8Array | AsyncIterable<Uint8Array>;

/** The options of an upload or a read. */
export interface BlobOptions {
  /** Ends the transfer. A handler's transfers also end when its attempt is stopped. */
  signal?: AbortSignal | undefined;
}

/** Uploads and reads blobs, for a handler or a client. */
export interface Blobs {
  /**
   * Stores the content, unless the server has it already. A file or bytes are read in place, twice, and must not
   * change meanwhile. A stream of more than 1 MiB is first copied to a temporary file.
   *
   * Content over 5 GiB gives a handler a Failure with PAYLOAD_TOO_LARGE, and a client InvalidRequest. Throws
   * Conflict if the server has no blob store.
   */
  upload(content: BlobContent, options?: BlobOptions): Promise<Blob>;

  /**
   * Returns a stream of the content, which keeps a few MiB in memory. It fails with NotFound if the blob is not
   * stored, and with DataLoss if it is damaged. The digest is checked before the last part is given out, so
   * trust what was read only once the stream has ended.
   */
  open(blob: Blob, options?: BlobOptions): Readable;
}
