import { setImmediate, setTimeout as sleep } from "node:timers/promises";
import { AttemptCancelled, type CancelReason, Failure } from "../errors.js";
import type * as wire from "../generated/perdure/v1/pipeline.js";
import type { Success, Task } from "../generated/perdure/v1/worker_service.js";
import { decodeOptional, encode } from "../json.js";
import { type Stage, stageToWire } from "../pipeline.js";
import type { Answer, AttemptEvent, AttemptRequest, Outcome, ToSession } from "../session/messages.js";
import { signUrlRequest } from "../signed-url.js";
import type { WorkerBlobs } from "./blobs.js";
import type { Context } from "./context.js";
import { Emitter } from "./emitter.js";
import { failureOf } from "./failures.js";
import { AwaitApproval, type Handler } from "./handler.js";
import { numberedLog } from "./log.js";
import { type Page, PagedOutputs } from "./outputs.js";
import { TrackedValues } from "./values.js";

const MAX_PROGRESS_BYTES = 256 * 1024;
const MAX_NEW_STAGES = 100_000;
const ENDED = "The attempt has ended.";

/**
 * How long the report of an unexpected error waits to see whether a drain begins. A handler may see its
 * subprocess die from a signal before the worker sees that signal.
 */
const SIGNAL_MS = 50;

interface OpenRequest {
  resolve(answer: Answer): void;
  reject(error: unknown): void;
}

/** One attempt, as the handlers' thread sees it. */
export class Attempt {
  readonly #task: Task;
  readonly #workerQueue: string;
  readonly #blobs: WorkerBlobs;
  readonly #post: (message: ToSession) => void;
  readonly #values: TrackedValues;
  readonly #controller = new AbortController();
  readonly #appended: wire.Stage[] = [];
  readonly #requests = new Map<number, OpenRequest>();
  #requestCount = 0;
  #newStageCount = 0;
  #lastSpawn: Promise<unknown> | undefined;
  #emitter: Emitter | undefined;
  #progressJson: string;
  #stopped = false;
  #ended = false;
  #interrupt: ((outcome: Outcome) => void) | undefined;

  constructor(task: Task, workerQueue: string, blobs: WorkerBlobs, post: (message: ToSession) => void) {
    this.#task = task;
    this.#workerQueue = workerQueue;
    this.#blobs = blobs;
    this.#post = post;
    this.#values = new TrackedValues(task, (json) => this.#send({ kind: "secret", json }));
    this.#progressJson = task.progressJson;
  }

  /** The name of the attempt's handler. */
  get handler(): string {
    return this.#task.handler;
  }

  /** Runs the handler, and sends its outcome to the session's thread. */
  async run(handler: Handler): Promise<void> {
    const beganAt = performance.now();
    const outcome = await new Promise<Outcome>((resolve) => {
      this.#interrupt = resolve;
      void this.#outcomeOf(handler).then(resolve);
    });
    this.#interrupt = undefined;
    outcome.busySeconds = (performance.now() - beganAt) / 1000;

    if (outcome.isUnexpected) {
      // If a drain is about to begin, the session must learn of it before this outcome. Node handles signals
      // after timers, so this also waits for the next iteration of the event loop.
      await sleep(SIGNAL_MS);
      await setImmediate();
    }

    try {
      this.#send({ kind: "outcome", outcome });
    } catch (error) {
      this.#send({ kind: "outcome", outcome: { failure: failureOf(error) } });
    }
    this.#ended = true;
    this.#emitter?.close(new Error(ENDED));
  }

  /** Aborts the handler's signal, and rejects the requests that the handler is waiting for. */
  stop(reason: CancelReason): void {
    const error = new AttemptCancelled(reason);
    this.#stopped = true;
    this.#emitter?.close(error);
    this.#controller.abort(error);
    for (const request of this.#requests.values()) request.reject(error);
    this.#requests.clear();
  }

  /**
   * Fails the attempt because of an error outside the handler's promise, which may now never settle. Returns
   * false if the attempt has already ended or been told to stop.
   */
  crash(thrown: unknown): boolean {
    if (this.#stopped || !this.#interrupt) return false;

    this.#interrupt({ failure: failureOf(thrown), isUnexpected: !isFailure(thrown) });
    this.stop("CRASHED");
    return true;
  }

  /** Resolves the request with this id, which the session has answered. */
  answer(id: number, answer: Answer): void {
    this.#requests.get(id)?.resolve(answer);
    this.#requests.delete(id);
  }

  /** Rejects the request with this id, which the server has refused. */
  refuse(id: number, error: Error): void {
    this.#requests.get(id)?.reject(error);
    this.#requests.delete(id);
  }

  async #outcomeOf(handler: Handler): Promise<Outcome> {
    let outcome: Outcome;
    try {
      const returned = await handler.run(decodeOptional(this.#task.inputJson), this.#context());
      outcome = { success: this.#success(returned), patch: this.#values.patch() };
    } catch (thrown) {
      outcome = this.#failure(thrown);
    }

    // The handler may not have awaited its spawns. Spawns are answered in order, so awaiting the last one
    // waits for them all.
    if (this.#lastSpawn) await this.#lastSpawn;
    return outcome;
  }

  #context(): Context {
    const attempt = this;
    const task = this.#task;

    return {
      runId: task.runId,
      stage: task.stage,
      attempt: task.attempt,
      executionId: task.executionId,
      idempotencyKey: task.idempotencyKey,
      scheduledFor: task.scheduledFor,
      traceparent: task.traceparent || undefined,
      tracestate: task.tracestate || undefined,
      workerQueue: this.#workerQueue,
      values: this.#values,
      outputs: new PagedOutputs(task, (pageToken) => this.#ask({ kind: "page", pageToken }) as Promise<Page>),
      log: numberedLog((line) => this.#send({ kind: "log", line })),

      // A getter, because Node creates a controller's signal when it is first read, and that is costly.
      get signal() {
        return attempt.#controller.signal;
      },
      get blobs() {
        return attempt.#blobs.forAttempt(task.runId, attempt.#controller.signal);
      },
      get progress() {
        return decodeOptional(attempt.#progressJson);
      },
      saveProgress: (value) => {
        this.#progressJson = encode(value, "progress", MAX_PROGRESS_BYTES);
        // A stopped attempt's chunks and spawns are refused, so a retry must not resume from after them.
        if (!this.#stopped) this.#send({ kind: "progress", json: this.#progressJson });
      },
      emit: (value, { stream = "output" } = {}) => this.#openEmitter().emit(value, stream),
      url: async (grant) =>
        (await this.#ask({ kind: "url", request: signUrlRequest(task.runId, grant) })) as string,
      append: (stages) => {
        for (const stage of this.#newStages(stages)) this.#appended.push(stage);
      },
      spawn: (stages) => this.#spawn(this.#newStages(stages)),
    };
  }

  /** Makes the emitter on first use, since most handlers never emit. */
  #openEmitter(): Emitter {
    if (!this.#emitter) {
      this.#emitter = new Emitter((event) => this.#send(event));
      if (this.#stopped) this.#emitter.close(this.#controller.signal.reason);
      else if (this.#ended) this.#emitter.close(new Error(ENDED));
    }
    return this.#emitter;
  }

  #success(returned: unknown): Success {
    const append = this.#appended;
    if (returned instanceof AwaitApproval) {
      const { message, timeoutSeconds } = returned;
      return { outputJson: "", outputHints: "", append, awaitApproval: { message, timeoutSeconds } };
    }
    return { outputJson: encode(returned, "output"), outputHints: "", append, awaitApproval: undefined };
  }

  #failure(thrown: unknown): Outcome {
    const failure = failureOf(thrown);
    if (!isFailure(thrown)) return { failure, isUnexpected: true };

    try {
      return { failure, patch: this.#values.patch() };
    } catch (unfitEdit) {
      return { failure: failureOf(unfitEdit) };
    }
  }

  #newStages(given: Stage | Stage[]): wire.Stage[] {
    const stages = [given].flat();
    this.#newStageCount += stages.length;
    if (this.#newStageCount > MAX_NEW_STAGES) {
      throw new Failure(`${this.#newStageCount} stages were added, and a run holds ${MAX_NEW_STAGES}.`, {
        code: "VALIDATION_ERROR",
      });
    }
    return stages.map(stageToWire);
  }

  #spawn(stages: wire.Stage[]): Promise<void> {
    if (stages.length === 0) return Promise.resolve();

    const spawned = this.#ask({ kind: "spawn", stages }).then(() => {});
    // The session reports a refused spawn as the attempt's failure, so a rejection that the handler does not
    // await must not crash the process.
    this.#lastSpawn = spawned.catch(() => {});
    return spawned;
  }

  #ask(request: AttemptRequest): Promise<Answer> {
    if (this.#stopped) return Promise.reject(this.#controller.signal.reason);
    if (this.#ended) return Promise.reject(new Error(ENDED));

    this.#values.maskEdits();
    const id = ++this.#requestCount;
    this.#post({ ...request, id, token: this.#task.leaseToken });
    return new Promise((resolve, reject) => this.#requests.set(id, { resolve, reject }));
  }

  #send(event: AttemptEvent): void {
    if (this.#ended) return;

    if (event.kind !== "secret") this.#values.maskEdits();
    this.#post({ ...event, token: this.#task.leaseToken });
  }
}

/** Whether a Failure was thrown. Even `instanceof` throws for some values, such as a revoked proxy. */
function isFailure(thrown: unknown): boolean {
  try {
    return thrown instanceof Failure;
  } catch {
    return false;
  }
}
