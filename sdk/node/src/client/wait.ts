import type { CallOptions } from "./service.js";

const MAX_WAIT_MS = 20_000;
const FIRST_WAIT_MS = 5000;
/** How long past the caller's timeout the server's last answer may take to arrive. */
const ANSWER_MS = 1000;

/** When to stop waiting for a result or a reply. Neither option affects the run. */
export interface ResultOptions {
  /** Default: no limit. */
  timeoutSeconds?: number | undefined;
  signal?: AbortSignal | undefined;
}

/** One long poll: the `waitSeconds` of its request, and the options to send it with. */
interface LongPoll {
  waitSeconds: number;
  options: CallOptions;
}

/** A caller's wait, which is spent on a series of long polls. */
export class Wait {
  readonly timeoutSeconds: number;
  readonly #deadline: number;
  readonly #signal: AbortSignal | undefined;

  constructor({ timeoutSeconds = Infinity, signal }: ResultOptions) {
    if (Number.isNaN(timeoutSeconds)) throw new RangeError("timeoutSeconds must be a number, not NaN.");
    this.timeoutSeconds = timeoutSeconds;
    this.#deadline = performance.now() + timeoutSeconds * 1000;
    this.#signal = signal;
  }

  get isOver(): boolean {
    return this.#leftMs === 0;
  }

  /** The next long poll, which is retried for as long as the wait lasts. */
  poll(): LongPoll {
    const leftMs = this.#leftMs;
    return this.#longPoll(Math.min(leftMs, MAX_WAIT_MS), leftMs + ANSWER_MS);
  }

  /**
   * A long poll that also stores something under a request id. It is short, so that it is retried for about
   * as long as any other request that stores something.
   */
  firstPoll(clientTimeoutMs: number): LongPoll {
    const leftMs = this.#leftMs;
    const waitMs = Math.min(leftMs, FIRST_WAIT_MS, clientTimeoutMs / 2);
    return this.#longPoll(waitMs, Math.min(clientTimeoutMs, leftMs + FIRST_WAIT_MS));
  }

  get #leftMs(): number {
    return Math.max(this.#deadline - performance.now(), 0);
  }

  #longPoll(waitMs: number, timeoutMs: number): LongPoll {
    return { waitSeconds: waitMs / 1000, options: { timeoutMs, waitMs, signal: this.#signal } };
  }
}
