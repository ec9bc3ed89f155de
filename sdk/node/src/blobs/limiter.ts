import { unlessAborted } from "./cancellation.js";

/** Runs only so many calls at once. The others wait in order. */
export class Limiter {
  readonly #waiting = new Set<() => void>();
  #free: number;

  constructor(atOnce: number) {
    this.#free = atOnce;
  }

  async run<Value>(signal: AbortSignal, work: () => Promise<Value>): Promise<Value> {
    if (this.#free > 0) this.#free--;
    else await this.#awaitTurn(signal);

    try {
      return await work();
    } finally {
      this.#passTurn();
    }
  }

  async #awaitTurn(signal: AbortSignal): Promise<void> {
    let wake = () => {};
    const turn = new Promise<void>((resolve) => {
      wake = resolve;
    });
    this.#waiting.add(wake);

    try {
      await unlessAborted(turn, signal);
    } catch (reason) {
      // The turn may have come together with the abort.
      if (!this.#waiting.delete(wake)) this.#passTurn();
      throw reason;
    }
  }

  #passTurn(): void {
    const [wake] = this.#waiting;
    if (wake) {
      this.#waiting.delete(wake);
      wake();
    } else {
      this.#free++;
    }
  }
}
