import { Worker as Thread } from "node:worker_threads";
import { publicError } from "../client/service.js";
import { type CancelReason, PerdureError } from "../errors.js";
import type { Task } from "../generated/perdure/v1/worker_service.js";
import { RpcError } from "../rpc/status.js";
import type { FromSession, SessionSettings, ToSession } from "../session/messages.js";
import { Attempt } from "./attempt.js";
import { WorkerBlobs } from "./blobs.js";
import { failureOf } from "./failures.js";
import type { Handler } from "./handler.js";
import { sessionSettings, type WorkerOptions } from "./options.js";
import { UncaughtErrors } from "./uncaught-errors.js";
import { Watchdog } from "./watchdog.js";

const STOP_SIGNALS = ["SIGTERM", "SIGINT"] as const;
const CLEANUP_MS = 1500;

/** Serves handlers on this thread's event loop, while a thread of its own talks to the server. */
export class Worker {
  readonly #settings: SessionSettings;
  readonly #handlers: Map<string, Handler>;
  readonly #warn: (text: string) => void;
  readonly #blobs: WorkerBlobs;
  readonly #attempts = new Map<string, Attempt>();
  readonly #uncaughtErrors = new UncaughtErrors();
  #thread: Thread | undefined;
  #ended: Promise<void> | undefined;
  #draining = false;

  /** Throws if an option, or the environment variable that stands in for it, is invalid. */
  constructor(options: WorkerOptions) {
    this.#settings = sessionSettings(options);
    this.#blobs = new WorkerBlobs(this.#settings.connection);
    this.#handlers = new Map(options.handlers.map((handler) => [handler.name, handler]));
    this.#warn = options.onWarning ?? ((text) => console.warn(`perdure: ${text}`));
  }

  /**
   * Serves until SIGTERM or SIGINT, and then drains. Once this resolves, the caller has 1.5 s to clean up
   * before the process exits, even if a handler is still running. An error that escapes from a handler's
   * callback or unawaited promise fails that attempt, and not the process.
   */
  async run(): Promise<void> {
    this.start();
    this.#uncaughtErrors.beginCatching();
    const drain = () => this.#drain({ ownsProcess: true });
    for (const signal of STOP_SIGNALS) process.on(signal, drain);

    try {
      await this.#ended;
    } finally {
      for (const signal of STOP_SIGNALS) process.off(signal, drain);
    }
    setTimeout(() => process.exit(), CLEANUP_MS).unref();
  }

  /** Begins to serve inside an existing service. It sets no signal handlers, and never ends the process. */
  start(): void {
    if (this.#thread) throw new PerdureError("A worker can be started only once.");

    // The process's own flags, such as a loader or --input-type, don't suit this thread.
    const entry = new URL("../session/thread.js", import.meta.url);
    const thread = new Thread(entry, { workerData: this.#settings, execArgv: [] });
    const watchdog = new Watchdog(this.#warn);
    thread.on("message", (message: FromSession) => this.#receive(message, watchdog));

    this.#thread = thread;
    this.#ended = new Promise((resolve, reject) => {
      thread.once("error", reject);
      thread.once("exit", () => {
        watchdog.stop();
        for (const attempt of this.#attempts.values()) this.#stopAttempt(attempt, "SHUTDOWN");
        this.#blobs.close();
        resolve();
      });
    });
  }

  /** Takes no new tasks, lets handlers finish for `drainSeconds`, and hands back the unfinished stages. */
  async stop(): Promise<void> {
    this.#drain({ ownsProcess: false });
    await this.#ended;
  }

  #drain({ ownsProcess }: { ownsProcess: boolean }): void {
    if (this.#draining || !this.#thread) return;

    this.#draining = true;
    this.#post({ kind: "drain", ownsProcess });
  }

  #receive(message: FromSession, watchdog: Watchdog): void {
    switch (message.kind) {
      case "tasks":
        for (const task of message.tasks) void watchdog.observe(task.handler, () => this.#execute(task));
        break;
      case "stop":
        this.#stopAttempt(this.#attempts.get(message.token), message.reason);
        break;
      case "answer":
        this.#attempts.get(message.token)?.answer(message.id, message.answer);
        break;
      case "refusal":
        this.#attempts
          .get(message.token)
          ?.refuse(message.id, publicError(new RpcError(message.code, message.details)));
        break;
      case "warning":
        this.#warn(message.text);
        break;
      case "drained":
        void this.#thread?.terminate();
        break;
    }
  }

  async #execute(task: Task): Promise<void> {
    const attempt = new Attempt(task, this.#settings.ownQueue, this.#blobs, (message) => this.#post(message));
    this.#attempts.set(task.leaseToken, attempt);
    await this.#onBehalfOf(attempt, () => attempt.run(this.#handlers.get(task.handler) as Handler));
    this.#attempts.delete(task.leaseToken);
  }

  #stopAttempt(attempt: Attempt | undefined, reason: CancelReason): void {
    if (attempt) this.#onBehalfOf(attempt, () => attempt.stop(reason));
  }

  #onBehalfOf<Value>(attempt: Attempt, work: () => Value): Value {
    return this.#uncaughtErrors.watch((thrown) => {
      if (!attempt.crash(thrown)) this.#warnOfLateError(attempt, thrown);
    }, work);
  }

  /**
   * Logs the error's stack frames but not its message, which could contain a secret. Only the server masks
   * secrets, and this warning does not pass through it.
   */
  #warnOfLateError(attempt: Attempt, thrown: unknown): void {
    const frames = failureOf(thrown).traceback.match(/^ {4}at .*/gm) ?? [];
    const text = `Code of handler '${attempt.handler}' threw after its attempt had ended or was stopped.`;
    this.#warn([text, ...frames].join("\n"));
  }

  #post(message: ToSession): void {
    this.#thread?.postMessage(message);
  }
}
