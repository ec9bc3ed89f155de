import type { LogLine, Notes } from "../generated/perdure/v1/worker_service.js";

/** The most bytes of one attempt's log lines that a request carries. */
export const MAX_LOG_BYTES = 192 * 1024;

const LINE_OVERHEAD_BYTES = 32;

/** Returns the size of the notes in a request, rounded up a little. */
export function notesBytes({ logs, progressJson, secretsJson }: Notes): number {
  const texts = [progressJson, ...secretsJson];
  return (
    logs.reduce((sum, line) => sum + lineBytes(line), 0) +
    texts.reduce((sum, text) => sum + Buffer.byteLength(text), 0)
  );
}

function lineBytes(line: LogLine): number {
  return Buffer.byteLength(line.message) + LINE_OVERHEAD_BYTES;
}

/**
 * An attempt's log lines, progress and new secrets that the server has not yet acknowledged. The handlers'
 * thread limits their number and size. Every batch carries all the pending secrets, so no text reaches the
 * server before a secret that it contains.
 */
export class PendingNotes {
  readonly #lines: LogLine[] = [];
  readonly #secrets = new Set<string>();
  #logBytes = 0;
  #progress = "";

  get empty(): boolean {
    return this.#lines.length === 0 && this.#secrets.size === 0 && this.#progress === "";
  }

  get logBytes(): number {
    return this.#logBytes;
  }

  addLine(line: LogLine): void {
    this.#lines.push(line);
    this.#logBytes += lineBytes(line);
  }

  addSecret(json: string): void {
    this.#secrets.add(json);
  }

  setProgress(json: string): void {
    this.#progress = json;
  }

  /** Returns the next batch, which stays pending until it is passed to `acknowledge`. */
  peek(maxLogBytes = Number.POSITIVE_INFINITY): Notes {
    const logs = [];
    let bytes = 0;
    for (const line of this.#lines) {
      bytes += lineBytes(line);
      if (bytes > maxLogBytes) break;
      logs.push(line);
    }
    return { logs, progressJson: this.#progress, secretsJson: [...this.#secrets] };
  }

  acknowledge(notes: Notes): void {
    for (const line of this.#lines.splice(0, notes.logs.length)) this.#logBytes -= lineBytes(line);
    for (const secret of notes.secretsJson) this.#secrets.delete(secret);
    if (this.#progress === notes.progressJson) this.#progress = "";
  }
}
