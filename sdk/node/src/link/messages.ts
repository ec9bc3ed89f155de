import type { CancelReason } from "../errors.js";
import type { Stage } from "../generated/perdure/v1/pipeline.js";
import type {
  HandlerOffer,
  LogLine,
  ReadTaskResponse,
  Result,
  Task,
} from "../generated/perdure/v1/worker_service.js";
import type { ConnectionSettings } from "../settings.js";

/** What the link's thread starts with. An offer's `maxTasks` is that handler's slots. */
export interface LinkSettings {
  connection: ConnectionSettings;
  workerId: string;
  slots: number;
  drainSeconds: number;
  offers: HandlerOffer[];
}

/** How a handler ended. With no field set, it gave no outcome that counts. */
export type Outcome = Pick<Partial<Result>, "success" | "failure" | "patch"> & {
  /** The handler threw something other than a Failure. */
  isUnexpected?: boolean;
};

/** What an attempt tells the link. */
export type Note =
  | { kind: "log"; line: LogLine }
  | { kind: "progress" | "secret"; json: string }
  | { kind: "outcome"; outcome: Outcome };

/** What an attempt asks of the link. Each gets an answer, unless the attempt is stopped first. */
export type Question = { kind: "spawn"; stages: Stage[] } | { kind: "page"; pageToken: string };

/** A message from the handlers' thread to the link's. */
export type ToLink =
  | (Note & { token: string })
  | (Question & { token: string; id: number })
  | { kind: "drain"; ownsProcess: boolean };

/** A message from the link's thread to the handlers'. */
export type FromLink =
  | { kind: "tasks"; tasks: Task[] }
  | { kind: "stop"; token: string; reason: CancelReason }
  | { kind: "answer"; token: string; id: number; page?: ReadTaskResponse }
  | { kind: "warning"; text: string }
  | { kind: "drained" };
