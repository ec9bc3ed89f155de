import { InvalidRequest, ResultTimeout } from "../errors.js";
import { RunStatus } from "../generated/perdure/v1/run.js";
import { ReadStreamRequest, ReadStreamResponse } from "../generated/perdure/v1/stream_service.js";
import { decode } from "../json.js";
import type { Service } from "./service.js";
import { type ResultOptions, Wait } from "./wait.js";

const READ_STREAM = ["StreamService/ReadStream", ReadStreamRequest, ReadStreamResponse] as const;
const ENDED = [RunStatus.COMPLETED, RunStatus.FAILED, RunStatus.CANCELLED];

/** Where to begin reading a stream, and when to give up. */
export interface StreamOptions extends ResultOptions {
  /** Begin after the chunk with this offset. Default: at the start. */
  after?: number | undefined;
}

/** One value that a stage has emitted, or a reset. */
export class Chunk {
  constructor(
    /** Rises from chunk to chunk. Pass it as `after` to go on from here. One stream may skip some numbers. */
    readonly offset: number,
    /** The name of the stage that emitted the chunk. */
    readonly stage: string,
    /** What was emitted. For a reset, it is the offset from which the stage's chunks are void. */
    readonly value: unknown,
    /** The stage runs again, and some earlier chunks are void. See `withdraws`. */
    readonly isReset: boolean,
  ) {}

  /** Whether this is a reset that makes the earlier chunk void. */
  withdraws(earlier: Pick<Chunk, "offset" | "stage">): boolean {
    return this.isReset && ["", earlier.stage].includes(this.stage) && earlier.offset >= Number(this.value);
  }
}

/** See `Run.stream`. */
export async function* followStream(
  service: Service,
  runId: string,
  stream: string,
  { after = 0, ...options }: StreamOptions,
): AsyncGenerator<Chunk> {
  if (!(Number.isSafeInteger(after) && after >= 0)) {
    throw new InvalidRequest(`after must be the offset of a chunk, not ${after}.`);
  }
  const wait = new Wait(options);

  for (let cursor = ""; ; ) {
    const poll = wait.poll();
    const request = { runId, stream, after, cursor, waitSeconds: poll.waitSeconds, masked: false };
    const page = await service.call(READ_STREAM, request, poll.options);
    // A run that has ended can add nothing, so the rest of its stream is read whatever the time.
    const isLate = wait.isOver && !ENDED.includes(page.status);

    for (const each of page.chunks)
      yield new Chunk(each.offset, each.stage, decode(each.valueJson), each.isReset);
    if (page.ended) return;
    if (isLate) {
      throw new ResultTimeout(
        `Stream '${stream}' of run ${runId} had not ended after ${wait.timeoutSeconds} s.`,
      );
    }
    cursor = page.cursor;
  }
}
