import { Failure } from "./errors.js";
import { fieldName } from "./json.js";

const MAX_ISSUES_SHOWN = 10;

interface Issue {
  readonly message: string;
  readonly path?: ReadonlyArray<PropertyKey | { readonly key: PropertyKey }> | undefined;
}

type Verdict<Value> =
  { readonly value: Value; readonly issues?: undefined } | { readonly issues: ReadonlyArray<Issue> };

/** A Standard Schema, such as one of Zod or Valibot. It turns a `Given` into a `Value`. */
export interface Schema<Given = unknown, Value = Given> {
  readonly "~standard": {
    readonly version: 1;
    readonly validate: (value: unknown) => Verdict<Value> | Promise<Verdict<Value>>;
    readonly types?: { readonly input: Given; readonly output: Value } | undefined;
  };
}

/** Returns the input as the schema parses it, or throws a Failure that names the fields at fault. */
export async function validateInput<Value>(schema: Schema<unknown, Value>, input: unknown): Promise<Value> {
  const verdict = await schema["~standard"].validate(input);
  if (!verdict.issues) return verdict.value;

  const faults = verdict.issues.slice(0, MAX_ISSUES_SHOWN).map(({ path = [], message }) => {
    const keys = path.map((segment) => (typeof segment === "object" ? segment.key : segment));
    return `${fieldName("input", keys)}: ${message}`;
  });
  throw new Failure(faults.join("; "), { code: "VALIDATION_ERROR" });
}
