import type { AttemptOptions } from "../pipeline.js";
import { queueProblem } from "../queues.js";
import { type Schema, validateInput } from "../schema.js";
import type { Context } from "./context.js";

/** Return this from a handler to make its stage wait for a decision, which becomes the stage's output. */
export class AwaitApproval {
  readonly #message: string;
  readonly timeoutSeconds: number | undefined;

  constructor(message: string, options: { timeoutSeconds?: number } = {}) {
    this.#message = message;
    this.timeoutSeconds = options.timeoutSeconds;
  }

  /** What is being asked. */
  get message(): string {
    return this.#message;
  }
}

/** A handler's name, and its defaults for stages that do not set their own options. */
export interface HandlerOptions extends AttemptOptions {
  name: string;
  /** The queue of the stages that name none. A worker takes those stages only if it lists the queue. */
  queue?: string | undefined;
  /** The most attempts of this handler that one worker runs at once. */
  slots?: number;
}

/** A function that workers serve under a name. `Input` is what a caller sends. */
export interface Handler<Input = unknown, Output = unknown> {
  readonly name: string;
  readonly options: Readonly<HandlerOptions>;
  /** Validates the input, and calls the function. */
  run(input: Input, context: Context): Promise<Output>;
}

/** Defines a handler. A schema under `input` checks the input before the function runs, and types it. */
export function handler<Output, Given = unknown, Input = unknown>(
  options: HandlerOptions & { input?: Schema<Given, Input> },
  fn: (input: Input, context: Context) => Output | Promise<Output>,
): Handler<Given, Output> {
  const { name, slots, input: schema } = options;
  if (!/^\P{Cc}{1,255}$/u.test(name)) {
    throw new TypeError(`A handler's name has 1 to 255 characters, and no control characters: '${name}'.`);
  }
  if (slots !== undefined && !(Number.isInteger(slots) && slots >= 1)) {
    throw new RangeError(`The slots of handler '${name}' must be a whole number from 1, not ${slots}.`);
  }
  const problem = queueProblem(options.queue);
  if (problem) throw new TypeError(`Handler '${name}': ${problem}`);

  return {
    name,
    options,
    async run(input, context) {
      return fn(schema ? await validateInput(schema, input) : (input as unknown as Input), context);
    },
  };
}
