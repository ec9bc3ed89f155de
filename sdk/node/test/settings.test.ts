import assert from "node:assert/strict";
import { test } from "node:test";
import { connectionSettings } from "../dist/settings.js";
import "./support.js";

test("a key turns TLS on unless every address is loopback", () => {
  const tlsFor = (address: string) => connectionSettings({ address, apiKey: "key" }).tls;

  assert.equal(tlsFor("localhost:1,127.0.0.2:1,[::1]:1"), false);
  assert.equal(tlsFor("localhost:1,perdure.example:1"), true);
  assert.equal(tlsFor("127.0.0.1.example:1"), true);
  assert.equal(connectionSettings({ address: "perdure.example:1" }).tls, false);
});

test("an option beats its variable, which beats the default", (t) => {
  process.env.PERDURE_TLS = "false";
  t.after(() => delete process.env.PERDURE_TLS);
  const options = { address: "perdure.example:1", apiKey: "key" };

  assert.equal(connectionSettings(options).tls, false);
  assert.equal(connectionSettings({ ...options, tls: true }).tls, true);
});

test("TLS is turned on and off by the same words as in Python", () => {
  const tlsFor = (tls: string) => connectionSettings({ tls }).tls;

  assert.deepEqual(["1", "Yes", "on"].map(tlsFor), [true, true, true]);
  assert.deepEqual(["0", "no", "OFF"].map(tlsFor), [false, false, false]);
});
