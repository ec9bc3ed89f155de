import { type ChannelOptions, experimental } from "@grpc/grpc-js";

/** A channel to `${SCHEME}:HOST:PORT` begins at a random one of the host's addresses. */
export const SCHEME = "perdure";

/**
 * Looks a name up as gRPC does, and starts the list of its addresses at a random place. The option
 * `shuffleAddressList` of grpc-js is of no use here, since it never reorders a list of two.
 */
class SpreadingResolver implements experimental.Resolver {
  readonly #dns: experimental.Resolver;

  constructor(
    target: experimental.GrpcUri,
    listener: experimental.ResolverListener,
    options: ChannelOptions,
  ) {
    const spread: experimental.ResolverListener = (found, ...rest) =>
      listener(found.ok ? experimental.statusOrFromValue(rotated(found.value)) : found, ...rest);
    this.#dns = experimental.createResolver({ ...target, scheme: "dns" }, spread, options);
  }

  static getDefaultAuthority(target: experimental.GrpcUri): string {
    return target.path;
  }

  updateResolution(): void {
    this.#dns.updateResolution();
  }

  destroy(): void {
    this.#dns.destroy();
  }
}

function rotated<Item>(items: Item[]): Item[] {
  const start = Math.floor(Math.random() * items.length);
  return [...items.slice(start), ...items.slice(0, start)];
}

experimental.registerResolver(SCHEME, SpreadingResolver);
