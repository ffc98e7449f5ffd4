// The trouble that the dashboard names.

import assert from "node:assert/strict";
import { test } from "node:test";
import { setTimeout as sleep } from "node:timers/promises";
import { until } from "./stage.js";
import { browser, press, RULE, STRICT, shows, start, times } from "./steps.js";

test("trouble is named: a breakdown, an outage, and a sidecar that is gone", async (t) => {
  const stage = await start(t, `${RULE}on_outage = "miss"\n`);
  const page = await stage.open(browser);
  await shows(page, "#facts", "BreakerClosed");
  await stage.client().get("page:home");
  times(30, () => stage.client().get("page:home")).catch(() => {});
  await shows(page, "#notices", /Breakdown.*page:home.*no old value/);
  await stage.servers[0].stop();
  await shows(page, "#notices", "Redis is down");
  await shows(page, "#facts", "BreakerOpen");
  await stage.sidecars[0].stop();
  await shows(page, "#notices", "No answer");
});

test("a wave in the coming minute is a risk, and short TTLs are not", async (t) => {
  const stage = await start(t);
  const direct = stage.direct();
  // They are written again for each look, or on a slow machine they would be gone.
  const write = (/** @type {(number: number) => number} */ ttl) =>
    times(300, (number) => direct.setex(`page:${number}`, ttl(number), "row"));
  const page = await stage.open(browser);
  for (const [ttl, expected] of /** @type {const} */ ([
    [(/** @type {number} */ number) => 1 + (number % 40), "Healthy"],
    [(/** @type {number} */ number) => 1 + (number % 120), "Healthy"],
    [() => 55, "Avalanche risk within a minute"],
  ])) {
    await until(expected, async () => {
      await write(ttl);
      await page.reload();
      await shows(page, "#forecast-note", "counted");
      const hasKeys = (await page.locator("#forecast .bar").count()) > 0;
      return hasKeys && (await page.locator("#notices").innerText()).includes(expected);
    });
  }
});

test("a frozen or stopped Redis shows with no traffic, and degrading still works", async (t) => {
  const stage = await start(t);
  const page = await stage.open(browser);
  await shows(page, "#memory", "of 64 MiB");
  stage.servers[0].signal("SIGSTOP");
  await shows(page, "#notices .red", "Redis is down");
  stage.servers[0].signal("SIGCONT");
  await shows(page, "#notices", "Healthy");
  await stage.servers[0].stop();
  await shows(page, "#facts", /StateDown.*Keys–/);
  await press(page, "Degrade…");
  await press(page, "Degrade");
  await shows(page, "#outcome.orange", "degraded on this sidecar");
});

test("a restart leaves no old figures, and a failure is put in words", async (t) => {
  const stage = await start(t);
  await stage.client().set("page:1", "row");
  const page = await stage.open(browser);
  await shows(page, "#facts", "Keys1");
  await stage.sidecars[0].stop();
  await shows(page, "#notices", /No answer.*The figures are from/);
  await press(page, "Degrade…");
  await press(page, "Degrade");
  await shows(page, "#outcome.red", "The sidecar did not answer");
  await stage.startSidecar(0, new URL(stage.link).host);
  await shows(page, "#unlock", "Wrong token");
  await shows(page, "#facts", "Keys–");
});

test("reads that are turned away are not healthy, nor are those that an outage fails", async (t) => {
  const stage = await start(t, STRICT);
  const [client, page] = [stage.client(), await stage.open(browser)];
  await times(50, (number) => client.get(`page:${number}`).catch(() => {}));
  await shows(page, "#notices .red", /Reads turned away.*of 50 recent reads.*max_miss_rate/);
  await stage.servers[0].stop();
  await shows(page, "#rules tbody tr", "Redis is down");
});

test("one flush is one notice, and is mentioned with no traffic at all", async (t) => {
  const rules = ["a", "b", "c", "d"];
  const stage = await start(t, rules.map((name) => `[[rule]]\nmatch = '${name}:*'\n`).join(""));
  const [client, page] = [stage.client(), await stage.open(browser)];
  await stage.direct().flushall();
  await shows(page, "#notices", /Flushed That was noticed/);
  await Promise.all(rules.map((name) => times(30, (number) => client.get(`${name}:${number}`))));
  await shows(page, "#notices .red", /Flushed Under a:\*, b:\*, c:\* and 1 more/);
  assert.equal(await page.locator("#notices .notice").count(), 1);
});

test("a rule that slow fills have degraded says so", async (t) => {
  const stage = await start(t, `slow_fill = "1ms"\n${RULE}priority = "optional"\n[[rule]]\nmatch = "post:*"\n`);
  const [client, page] = [stage.client(), await stage.open(browser)];
  await until("the reason", async () => {
    const key = `post:${Math.floor(Math.random() * 1e9)}`;
    await client.get(key);
    await sleep(20);
    await client.setex(key, 600, "row");
    return /Degraded.*longer than the slow_fill of 1 ms/.test(await page.locator("#notices").innerText());
  });
});
