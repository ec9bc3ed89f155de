const CHECK_INTERVAL_MS = 250;
const BLOCKED_MS = 1000;

/** Warns when the event loop was blocked, and names the handlers that may have done it. */
export class Watchdog {
  readonly #warn: (text: string) => void;
  readonly #timer = setInterval(() => this.#check(), CHECK_INTERVAL_MS).unref();
  /** How many attempts each handler is running. */
  readonly #running = new Map<string, number>();
  #checkedAt = performance.now();

  constructor(warn: (text: string) => void) {
    this.#warn = warn;
  }

  /** Runs an attempt. If it blocks before its first `await`, the warning names only its handler. */
  async observe(handler: string, attempt: () => Promise<void>): Promise<void> {
    this.#check();
    this.#count(handler, +1);
    const running = attempt();
    this.#check(handler);

    await running;
    this.#check();
    this.#count(handler, -1);
  }

  stop(): void {
    clearInterval(this.#timer);
  }

  #count(handler: string, change: number): void {
    const count = (this.#running.get(handler) ?? 0) + change;
    if (count === 0) this.#running.delete(handler);
    else this.#running.set(handler, count);
  }

  #check(culprit?: string): void {
    const now = performance.now();
    const gapMs = now - this.#checkedAt;
    this.#checkedAt = now;
    if (gapMs < BLOCKED_MS || this.#running.size === 0) return;

    const suspects = (culprit ? [culprit] : [...this.#running.keys()]).map((name) => `'${name}'`);
    this.#warn(
      `The event loop was blocked for about ${(gapMs / 1000).toFixed(1)} s, in handler ${suspects.join(" or ")}. ` +
        "Leases were renewed, but other handlers and cancellations had to wait.",
    );
  }
}
