import { InvalidRequest } from "../errors.js";
import * as wire from "../generated/perdure/v1/pipeline.js";
import { encode } from "../json.js";

const IF_OPEN = {
  fail: wire.IfOpen.FAIL,
  use: wire.IfOpen.USE,
  queue: wire.IfOpen.QUEUE,
  replace: wire.IfOpen.REPLACE,
};

/** Collects a key's starts into windows, each of which has one run. */
export interface Debounce {
  /** The run begins once no start has come for this long. */
  quietSeconds: number;
  /** The run begins no later than this after the window's first start. */
  longestSeconds?: number | undefined;
  /** The run begins at this many starts. */
  count?: number | undefined;
  /** Whether the handler gets the last input, which is the default, or an array of all of them in order. */
  keep?: "last" | "all" | undefined;
}

/** A start's key, and the options that need one. */
export interface KeyOptions {
  /** Names a thing, such as an account. Of the runs with this name and key, one is under way at a time. */
  key?: string | undefined;
  /**
   * What to do if the key has an open run: "fail" with a Conflict, "use" that run, "queue" behind it, or
   * "replace" it. Default: "use" with `signal`, and otherwise "fail".
   */
  ifOpen?: "fail" | "use" | "queue" | "replace" | undefined;
  /**
   * A signal for the run that is started or used, sent in the same transaction. If the run completes without
   * reading it, a successor starts with the same input and gets it.
   */
  signal?: { name: string; payload?: unknown } | undefined;
  /** This does not go with `ifOpen`, `signal` or `delaySeconds`. */
  debounce?: Debounce | undefined;
}

/** Whether a start has a key, or an option that needs one. */
export function usesKey({ key, ifOpen, signal, debounce }: KeyOptions): boolean {
  return [key, ifOpen, signal, debounce].some((option) => option !== undefined);
}

/** Converts the options to a pipeline's fields. It refuses only what the server could not notice. */
export function keyOptionsToWire({ key, ifOpen, signal, debounce }: KeyOptions): Partial<wire.Pipeline> {
  if (key === "" || key === null) throw new InvalidRequest("key must not be empty.");
  if (ifOpen !== undefined && !Object.hasOwn(IF_OPEN, ifOpen)) {
    throw new InvalidRequest(`ifOpen must be fail, use, queue or replace, not '${ifOpen}'.`);
  }
  if (signal instanceof AbortSignal) {
    throw new InvalidRequest("A start's signal is a name and a payload for the run, not an AbortSignal.");
  }

  return {
    key,
    ifOpen: ifOpen && IF_OPEN[ifOpen],
    signal:
      signal &&
      wire.StartSignal.create({ name: signal.name, payloadJson: encode(signal.payload, "signal.payload") }),
    debounce: debounce && debounceToWire(debounce),
  };
}

function debounceToWire({ keep = "last", ...limits }: Debounce): wire.Debounce {
  if (keep !== "last" && keep !== "all") {
    throw new InvalidRequest(`debounce.keep must be last or all, not '${keep}'.`);
  }
  return wire.Debounce.create({ ...limits, keepAll: keep === "all" });
}
