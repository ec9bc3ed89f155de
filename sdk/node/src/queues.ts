import { randomBytes } from "node:crypto";

/** In a worker's list, this stands for every queue that is not a worker's own. */
const EVERY_QUEUE = "*";
const OWN_PREFIX = "worker:";
const OWN_ID_BYTES = 60;
const MAX_NAME_BYTES = 100;
/** The server allows 100 queues, and one of them is the worker's own. */
const MAX_GIVEN_QUEUES = 99;

/** Says what is wrong with the queue of a stage or of a handler, or returns undefined if nothing is. */
export function queueProblem(name: string | undefined): string | undefined {
  if (name === EVERY_QUEUE) return `The queue must be one queue's name, and only a worker can list '*'.`;
  return name === undefined ? undefined : nameProblem(name);
}

/** Returns each queue that a worker is given once, and throws if the worker can't list them. */
export function givenQueues(names: readonly string[]): string[] {
  if (!Array.isArray(names)) throw new TypeError("queues must be an array of names.");

  const distinct = [...new Set<string>(names)];
  if (distinct.length > MAX_GIVEN_QUEUES) {
    throw new RangeError(
      `queues (PERDURE_QUEUES) has at most ${MAX_GIVEN_QUEUES} names, not ${distinct.length}.`,
    );
  }

  for (const name of distinct) {
    const problem = nameProblem(name) ?? reservedNameProblem(name);
    if (problem) throw new TypeError(`queues (PERDURE_QUEUES): ${problem}`);
  }
  return distinct;
}

/**
 * Names a worker's own queue. The name has a random part, because a worker that is started again may have the
 * same id, but need not have the same files.
 */
export function newOwnQueue(workerId: string): string {
  // Only whole characters are written, so the cut never splits one.
  const shortId = Buffer.alloc(OWN_ID_BYTES);
  const length = shortId.write(workerId);
  return `${OWN_PREFIX}${shortId.toString("utf8", 0, length)}/${randomBytes(6).toString("hex")}`;
}

function nameProblem(name: string): string | undefined {
  if (typeof name !== "string" || !name.trim() || /[\p{Cc}\p{Cs}]/u.test(name)) {
    return `A queue's name must be text that is not blank and has no control character, unlike '${name}'.`;
  }

  const size = Buffer.byteLength(name);
  return size > MAX_NAME_BYTES
    ? `A queue's name has at most ${MAX_NAME_BYTES} bytes, not ${size}.`
    : undefined;
}

function reservedNameProblem(name: string): string | undefined {
  if (!name.startsWith(OWN_PREFIX)) return undefined;
  return `Names that begin with '${OWN_PREFIX}' are workers' own, so '${name}' can't be given.`;
}
