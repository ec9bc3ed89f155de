import { hostname } from "node:os";
import { HandlerOffer } from "../generated/perdure/v1/worker_service.js";
import { attemptOptionsToWire } from "../pipeline.js";
import { givenQueues, newOwnQueue } from "../queues.js";
import type { SessionSettings } from "../session/messages.js";
import { type ConnectionOptions, connectionSettings, variable } from "../settings.js";
import type { Handler } from "./handler.js";

/** A worker has at most this many slots, because one Heartbeat can renew no more leases than this. */
const MAX_SLOTS = 10_000;
const MAX_HANDLERS = 1000;

/** What a worker serves, and how. */
export interface WorkerOptions extends ConnectionOptions {
  handlers: readonly Handler[];
  /**
   * The queues whose stages the worker takes, besides the stages that have no queue. "*" stands for every queue
   * that is not a worker's own. Default: PERDURE_QUEUES, which has spaces between the names.
   */
  queues?: readonly string[] | undefined;
  /** The most attempts to run at once. Default: PERDURE_SLOTS, or 100. */
  slots?: number | undefined;
  /**
   * How long handlers may keep running once the worker is told to stop. Default: PERDURE_DRAIN_SECONDS, or
   * 30.
   */
  drainSeconds?: number | undefined;
  /** The worker's name in views. Default: PERDURE_WORKER_ID, or the host's name and the process id. */
  workerId?: string | undefined;
  /** Takes the worker's own warnings. Default: `console.warn`. */
  onWarning?: ((text: string) => void) | undefined;
}

/** Fills in the defaults, and throws if an option can't work. */
export function sessionSettings(options: WorkerOptions): SessionSettings {
  const slots = options.slots ?? variable("PERDURE_SLOTS") ?? 100;
  if (!Number.isInteger(Number(slots)) || Number(slots) < 1 || Number(slots) > MAX_SLOTS) {
    throw new RangeError(
      `slots (PERDURE_SLOTS) must be a whole number from 1 to ${MAX_SLOTS}, not ${slots}.`,
    );
  }

  const drainSeconds = options.drainSeconds ?? variable("PERDURE_DRAIN_SECONDS") ?? 30;
  if (!(Number(drainSeconds) >= 0)) {
    throw new RangeError(`drainSeconds (PERDURE_DRAIN_SECONDS) must be 0 or more, not ${drainSeconds}.`);
  }

  const workerId = options.workerId ?? variable("PERDURE_WORKER_ID") ?? `${hostname()}-${process.pid}`;
  return {
    connection: connectionSettings(options),
    workerId,
    queues: givenQueues(options.queues ?? variable("PERDURE_QUEUES")?.split(/\s+/) ?? []),
    ownQueue: newOwnQueue(workerId),
    slots: Number(slots),
    drainSeconds: Number(drainSeconds),
    offers: offersOf(options.handlers),
  };
}

function offersOf(handlers: readonly Handler[]): HandlerOffer[] {
  if (handlers.length === 0 || handlers.length > MAX_HANDLERS) {
    throw new RangeError(`A worker serves 1 to ${MAX_HANDLERS} handlers, not ${handlers.length}.`);
  }

  return handlers.map(({ name, options }, index) => {
    if (handlers.findIndex((other) => other.name === name) !== index) {
      throw new TypeError(`Two handlers are named '${name}'.`);
    }
    return HandlerOffer.create({
      name,
      queue: options.queue ?? "",
      maxTasks: options.slots,
      ...attemptOptionsToWire(options),
    });
  });
}
