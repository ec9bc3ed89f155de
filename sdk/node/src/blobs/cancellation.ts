/** The cancellation of one transfer, which follows the signals that it was given until it is ended. */
export class Cancellation {
  readonly #controller = new AbortController();
  readonly #followed: AbortSignal[];
  readonly #follow = () => this.end(this.#followed.find((signal) => signal.aborted)?.reason);

  constructor(...signals: (AbortSignal | undefined)[]) {
    this.#followed = signals.filter((signal) => signal !== undefined);
    for (const signal of this.#followed) signal.addEventListener("abort", this.#follow);
    if (this.#followed.some((signal) => signal.aborted)) this.#follow();
  }

  get signal(): AbortSignal {
    return this.#controller.signal;
  }

  /** Aborts whatever is still in flight. Only the first reason counts. */
  end(reason?: unknown): void {
    for (const signal of this.#followed) signal.removeEventListener("abort", this.#follow);
    this.#controller.abort(reason);
  }
}

/** Waits for a promise, but rejects as soon as the signal aborts. */
export function unlessAborted<Value>(promise: Promise<Value>, signal: AbortSignal): Promise<Value> {
  return new Promise((resolve, reject) => {
    const abort = () => reject(signal.reason);
    if (signal.aborted) abort();
    signal.addEventListener("abort", abort);
    promise.then(resolve, reject).finally(() => signal.removeEventListener("abort", abort));
  });
}
