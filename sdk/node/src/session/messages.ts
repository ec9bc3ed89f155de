import type { status } from "@grpc/grpc-js";
import type { CancelReason } from "../errors.js";
import type { Stage } from "../generated/perdure/v1/pipeline.js";
import type { SignUrlRequest } from "../generated/perdure/v1/web_service.js";
import type {
  HandlerOffer,
  LogLine,
  NewChunk,
  ReadTaskResponse,
  Result,
  Task,
} from "../generated/perdure/v1/worker_service.js";
import type { ConnectionSettings } from "../settings.js";

/** The settings that the session's thread starts with. An offer's `maxTasks` is that handler's slot limit. */
export interface SessionSettings {
  connection: ConnectionSettings;
  workerId: string;
  /** The queues that the worker was given. It also lists `ownQueue`. */
  queues: string[];
  ownQueue: string;
  slots: number;
  drainSeconds: number;
  offers: HandlerOffer[];
}

/** How a handler ended. */
export type Outcome = Pick<Partial<Result>, "success" | "failure" | "patch" | "busySeconds"> & {
  /** The handler threw something other than a Failure. */
  isUnexpected?: boolean;
};

/** A message from an attempt to the session that needs no answer. */
export type AttemptEvent =
  | { kind: "log"; line: LogLine }
  | { kind: "progress" | "secret"; json: string }
  | { kind: "backlog"; memory: SharedArrayBuffer }
  | { kind: "chunk"; chunk: NewChunk }
  | { kind: "outcome"; outcome: Outcome };

/** A request from an attempt, which the session answers unless the attempt is stopped first. */
export type AttemptRequest =
  | { kind: "spawn"; stages: Stage[] }
  | { kind: "page"; pageToken: string }
  | { kind: "url"; request: SignUrlRequest };

/** The answer to a request: a page of outputs, a signed address, or nothing for a spawn. */
export type Answer = ReadTaskResponse | string | undefined;

/** A message from the handlers' thread to the session's thread. */
export type ToSession =
  | (AttemptEvent & { token: string })
  | (AttemptRequest & { token: string; id: number })
  | { kind: "drain"; ownsProcess: boolean };

/** A message from the session's thread to the handlers' thread. */
export type FromSession =
  | { kind: "tasks"; tasks: Task[] }
  | { kind: "stop"; token: string; reason: CancelReason }
  | { kind: "answer"; token: string; id: number; answer?: Answer }
  | { kind: "refusal"; token: string; id: number; code: status; details: string }
  | { kind: "warning"; text: string }
  | { kind: "drained" };
