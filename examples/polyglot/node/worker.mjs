// The carrier whose handler is in Node.
import { setTimeout as sleep } from "node:timers/promises";
import { handler, Worker } from "perdure";

const quoteByAir = handler({ name: "quote_by_air" }, async (parcel, { log, signal }) => {
  log.info("asking the airline");
  signal.addEventListener("abort", () => console.log(`the airline stopped: ${signal.reason.reason}`));

  await sleep(parcel.seconds * 1000, undefined, { signal });
  return { carrier: "air", cents: 100 + 450 * parcel.kilos };
});

await new Worker({ handlers: [quoteByAir] }).run();
