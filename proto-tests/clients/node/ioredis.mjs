// Cache-aside written by hand. Every caller, and the fill, shares one connection.

import { setTimeout as sleep } from "node:timers/promises";
import { Redis } from "ioredis";
import { LONG_TTL, origin, serve, TTL, together, url } from "./callers.mjs";

const RELEASE = "if redis.call('GET', KEYS[1]) == ARGV[1] then return redis.call('DEL', KEYS[1]) end return 0";
const redis = new Redis(url);

/** @param {number} fillMs */
async function read(fillMs) {
  const cached = await redis.get("app:post:1");
  if (cached !== null) return cached;
  const row = await origin(fillMs);
  await redis.set("app:post:1", row, "EX", TTL);
  return row;
}

/**
 * Callers arrive over 300 ms, and each first needs an unprotected key, which a held read keeps waiting.
 * @param {number} caller
 */
async function readAmongOtherWork(caller) {
  await sleep(caller * 6);
  await redis.get("settings");
  return read(350);
}

async function state() {
  await together(() => redis.multi().incr("app:visits").expire("app:visits", LONG_TTL).exec());
  const attempts = await together(() => redis.set("app:import", "owner", "EX", LONG_TTL, "NX"));
  await redis.eval(RELEASE, 1, "app:import", "stranger");

  for (const key of ["app:sess:kept", "app:sess:ended"]) await redis.set(key, "ada", "EX", LONG_TTL);
  await redis.del("app:sess:ended");
  return {
    counter: await redis.get("app:visits"),
    holders: attempts.filter(Boolean).length,
    user: await redis.get("app:sess:kept"),
    after_logout: (await redis.get("app:sess:ended")) ?? "nobody",
  };
}

await serve(state, { get: () => read(100), slow: readAmongOtherWork });
