// Requests that ../outages.rs starts one at a time. As in Directus, each also publishes to a subscriber.

import { createInterface } from "node:readline";
import { createClient } from "@keyv/redis";
import { Redis } from "ioredis";
import { url } from "./callers.mjs";

const ignore = () => {};

async function withIoredis() {
  const [redis, subscriber] = [new Redis(url), new Redis(url)].map((client) => client.on("error", ignore));
  await subscriber.subscribe("news");
  return async () => {
    if ((await redis.get("cache:page")) === null) await redis.set("cache:page", "row", "EX", 600);
    await redis.publish("news", "visited");
  };
}

async function withNodeRedis() {
  const connect = () =>
    createClient({ url, commandOptions: { timeout: 20_000 } })
      .on("error", ignore)
      .connect();
  const [redis, subscriber] = await Promise.all([connect(), connect()]);
  await subscriber.subscribe("news", ignore);
  return async () => {
    if ((await redis.get("cache:page")) === null) await redis.setEx("cache:page", 600, "row");
    await redis.publish("news", "visited");
  };
}

const request = await (process.argv[3] === "ioredis" ? withIoredis() : withNodeRedis());
let outcome = "";
for await (const line of createInterface({ input: process.stdin })) {
  console.log(line === "start" ? "started" : outcome);
  if (line === "start") {
    outcome = await request().then(
      () => "ok",
      (error) => String(error),
    );
  }
}
process.exit();
