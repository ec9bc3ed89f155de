import { formatWithOptions } from "node:util";

const ESCAPE = /\\(?:x(\p{AHex}{2})|u(\p{AHex}{4})|(.))/gu;
const CONTROLS: Record<string, string> = { b: "\b", f: "\f", n: "\n", r: "\r", t: "\t" };

// The server can mask a secret only if it appears whole, and either unescaped or escaped as in JSON.
const MASKABLE = {
  breakLength: Infinity,
  maxStringLength: null,
  stylize: (text: string, kind: string) => (kind === "string" && text.includes("\\") ? asJson(text) : text),
};

/** Formats as `console.log` does, except that a secret inside an object can still be masked. */
export function maskableText(...parts: unknown[]): string {
  return formatWithOptions(MASKABLE, ...parts);
}

/** Rewrites a JavaScript string literal as a JSON one. */
function asJson(literal: string): string {
  const value = literal.slice(1, -1).replace(ESCAPE, (_, byte, unit, letter) => {
    if (letter) return CONTROLS[letter] ?? letter;
    return String.fromCharCode(Number.parseInt(byte ?? unit, 16));
  });
  return JSON.stringify(value);
}
