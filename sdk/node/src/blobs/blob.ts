import { InvalidRequest } from "../errors.js";

export const MAX_BLOB_BYTES = 5 * 1024 ** 3;
export const PART_BYTES = 1024 * 1024;
export const DIGEST_PATTERN = "sha256:[0-9a-f]{64}";

const DIGEST = new RegExp(`^${DIGEST_PATTERN}$`);

/**
 * Refers to up to 5 GiB of bytes that the server stores. It can be anywhere in a payload, and the content is
 * kept while a run, an entity or a schedule refers to it. `ctx.blobs` and `client.blobs` make and read blobs.
 * This is not the global class of the same name.
 */
export class Blob {
  /** Refers to a blob that is already stored. */
  constructor(
    /** "sha256:" and the content's SHA-256 in lowercase hex. */
    readonly digest: string,
    /** The number of bytes. */
    readonly size: number,
  ) {
    if (!isDigest(digest)) {
      throw new InvalidRequest(`A blob's digest is 'sha256:' and 64 lowercase hex digits, not '${digest}'.`);
    }
    if (!isSize(size)) {
      throw new InvalidRequest(`A blob's size is an integer from 0 to ${MAX_BLOB_BYTES}, not ${size}.`);
    }
    Object.freeze(this);
  }

  toJSON(): { $blob: string; size: number } {
    return { $blob: this.digest, size: this.size };
  }
}

/** Returns the blob that a decoded JSON value refers to, and any other value as it is. */
export function fromReference(value: unknown): unknown {
  if (typeof value !== "object" || value === null || !("$blob" in value && "size" in value)) return value;

  const { $blob, size } = value;
  return Object.keys(value).length === 2 && isDigest($blob) && isSize(size) ? new Blob($blob, size) : value;
}

/** This is at least 1, since an empty blob has one empty part. */
export function partCount({ size }: Blob): number {
  return Math.max(Math.ceil(size / PART_BYTES), 1);
}

export function partSize({ size }: Blob, index: number): number {
  return Math.min(size - index * PART_BYTES, PART_BYTES);
}

function isDigest(value: unknown): value is string {
  return typeof value === "string" && DIGEST.test(value);
}

function isSize(value: unknown): value is number {
  return typeof value === "number" && Number.isInteger(value) && value >= 0 && value <= MAX_BLOB_BYTES;
}
