// Keyv on node-redis, which has neither counters nor locks. Logins get a namespace of their own.

import { createKeyv } from "@keyv/redis";
import { LONG_TTL, origin, serve, TTL, url } from "./callers.mjs";

const cache = createKeyv(url, { namespace: "posts" });
const logins = createKeyv(url, { namespace: "logins" });

/** @returns {Promise<string>} */
async function read() {
  const cached = await cache.get("post:1");
  if (cached !== undefined) return cached;
  const row = await origin();
  await cache.set("post:1", row, TTL * 1000);
  return row;
}

async function state() {
  await cache.set("session:kept", "ada", LONG_TTL * 1000);
  for (const key of ["kept", "ended"]) await logins.set(key, "ada", LONG_TTL * 1000);
  await logins.delete("ended");
  return { user: await cache.get("session:kept"), after_logout: (await logins.get("ended")) ?? "nobody" };
}

await serve(state, { get: read });
