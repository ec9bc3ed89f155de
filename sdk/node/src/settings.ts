import { readFileSync } from "node:fs";
import { isIPv4 } from "node:net";

const DEFAULT_ADDRESS = "127.0.0.1:7420";

// Workers in every language may share one PERDURE_TLS, so these are the same words that the Python SDK
// accepts.
const TLS_ON = ["true", "1", "yes", "on"];
const TLS_OFF = ["false", "0", "no", "off"];

/** How to reach the server. */
export interface ConnectionOptions {
  /** `HOST:PORT`, or several with commas between. Default: PERDURE_ADDRESS, or 127.0.0.1:7420. */
  address?: string | undefined;
  /** Default: PERDURE_API_KEY. */
  apiKey?: string | undefined;
  /**
   * True for a public certificate authority, the path of your own authority's PEM file, or false. Default:
   * PERDURE_TLS, or true if there is a key and any address is not loopback.
   */
  tls?: boolean | string | undefined;
}

/** Connection options with every default filled in. */
export interface ConnectionSettings {
  addresses: string[];
  apiKey: string | undefined;
  tls: boolean;
  authorityPem: string | undefined;
}

/** Fills in the defaults, and throws if a setting can't work. */
export function connectionSettings(options: ConnectionOptions): ConnectionSettings {
  const address = options.address ?? variable("PERDURE_ADDRESS") ?? DEFAULT_ADDRESS;
  const addresses = address.split(",").map((each) => each.trim());
  if (!addresses.every((each) => /^[^\s/]+:\d+$/.test(each))) {
    throw new TypeError(`The address must be HOST:PORT, or several with commas between, not '${address}'.`);
  }

  const apiKey = (options.apiKey ?? variable("PERDURE_API_KEY"))?.trim() || undefined;
  if (apiKey && !/^[!-~]+$/.test(apiKey)) throw new TypeError("The API key has characters that no key has.");

  const tls = options.tls ?? variable("PERDURE_TLS") ?? (!!apiKey && !addresses.every(isLoopback));
  const choice = String(tls).trim().toLowerCase();
  const isOff = TLS_OFF.includes(choice);
  const isPath = !isOff && !TLS_ON.includes(choice);
  return {
    addresses,
    apiKey,
    tls: !isOff,
    authorityPem: isPath ? readAuthority(String(tls)) : undefined,
  };
}

/** Whether `HOST:PORT` is on this machine. */
export function isLoopback(address: string): boolean {
  const host = address.slice(0, address.lastIndexOf(":")).toLowerCase();
  return host === "localhost" || host === "[::1]" || (isIPv4(host) && host.startsWith("127."));
}

/** Returns an environment variable's value, or undefined if it is unset or blank. */
export function variable(name: string): string | undefined {
  return process.env[name]?.trim() || undefined;
}

function readAuthority(path: string): string {
  try {
    return readFileSync(path, "utf8");
  } catch (cause) {
    throw new TypeError(`tls (PERDURE_TLS) must be true, false or a PEM file, but '${path}' can't be read.`, {
      cause,
    });
  }
}
