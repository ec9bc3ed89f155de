import { LogLevel } from "../generated/perdure/v1/run.js";
import type { LogLine } from "../generated/perdure/v1/worker_service.js";
import type { Log } from "./context.js";
import { maskableText } from "./text.js";

// Both limits are above the server's, so that the server makes the cut and marks it.
const MAX_LINES = 10_001;
const MAX_LINE_LENGTH = 24 * 1024;

/** A log that numbers its lines, and bounds their count and length. */
export function numberedLog(send: (line: LogLine) => void): Log {
  let count = 0;

  const writer =
    (level: LogLevel) =>
    (...parts: unknown[]) => {
      if (count === MAX_LINES) return;
      const message = maskableText(...parts).slice(0, MAX_LINE_LENGTH);
      send({ message, level, time: new Date(), number: ++count });
    };

  return {
    debug: writer(LogLevel.DEBUG),
    info: writer(LogLevel.INFO),
    warn: writer(LogLevel.WARNING),
    error: writer(LogLevel.ERROR),
  };
}
