import { AsyncLocalStorage } from "node:async_hooks";

type Blame = (thrown: unknown) => void;

/** Traces an uncaught exception, or an unhandled rejection, to the attempt whose code caused it. */
export class UncaughtErrors {
  readonly #blame = new AsyncLocalStorage<Blame>();
  #catching = false;

  /**
   * Starts catching errors for the rest of the process's life, since a handler's timer may outlive its
   * worker.
   */
  beginCatching(): void {
    this.#catching = true;
    process.on("uncaughtException", this.#catch);
  }

  /** Runs `work`. An error that escapes from any callback or promise that it starts is passed to `blame`. */
  watch<Value>(blame: Blame, work: () => Value): Value {
    return this.#catching ? this.#blame.run(blame, work) : work();
  }

  readonly #catch = (thrown: unknown): void => {
    const blame = this.#blame.getStore();
    if (blame) {
      blame(thrown);
    } else if (process.listenerCount("uncaughtException") === 1) {
      // No handler caused this error, so it ends the process as it would have without this listener.
      process.off("uncaughtException", this.#catch);
      process.nextTick(() => {
        throw thrown;
      });
    }
  };
}
