// The workload as a Restate service on Node. Its arguments are the folder that has the SDK, and the port to listen on.

const http2 = require("node:http2");
const { createRequire } = require("node:module");

const [home, port] = process.argv.slice(2);
const restate = createRequire(`${home}/`)("@restatedev/restate-sdk");

const bench = restate.service({
  name: "bench",
  handlers: {
    step: async (_ctx, count) => count + 1,
    inline: async (ctx, steps) => {
      let count = 0;
      for (let number = 0; number < steps; number++) {
        count = await ctx.run(`step-${number}`, async () => count + 1);
      }
      return count;
    },
  },
});

http2.createServer(restate.createEndpointHandler({ services: [bench] })).listen(Number(port), "127.0.0.1");
