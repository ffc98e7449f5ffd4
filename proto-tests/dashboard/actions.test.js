// The dashboard's buttons: degrading, soft expiry and warm-up.

import assert from "node:assert/strict";
import { test } from "node:test";
import { browser, press, RULE, shows, site, start, times } from "./steps.js";

test("degrading waits for its confirmation, and can be undone", async (t) => {
  // Readers of one key wait to see whether the first error leads to a fill, which here it never does.
  const stage = await start(t, RULE.replace("wait = '60s'", "wait = '0s'"));
  const [client, page] = [stage.client(), await stage.open(browser)];
  await client.setex("page:0", 600, "row");
  await press(page, "Degrade…");
  await shows(page, "#outcome.red", "will get errors");
  await press(page, "Cancel");
  assert.equal(await client.get("page:1"), null);
  await press(page, "Degrade…");
  await press(page, "Degrade");
  await shows(page, "#notices", /Degraded.*errors/);
  await page.keyboard.press("Enter");
  await shows(page, ":focus", "Restore…");
  await times(8, () => assert.rejects(client.get("page:2"), /degraded/));
  await client.get("page:0");
  await shows(page, "#hit-rate .figures", "over 5 min10%");
  await shows(page, "#shielded .figures", "errors/s");
  await shows(page, "#hot-keys tr", /page:2pages0%/);
  await press(page, "Restore…");
  await press(page, "Restore");
  await shows(page, "#outcome", "restored");
  assert.equal(await client.get("page:3"), null);
});

test("a wave of expiries is forecast, and a soft expiry spreads it", async (t) => {
  const stage = await start(t, `${RULE}jitter = "1s"\nstale = "60s"\n`);
  const client = stage.client();
  await times(500, (number) => client.setex(`page:${number}`, 45 * 60 + 50, "row"));
  const page = await stage.open(browser);
  await shows(page, "#notices", "Avalanche risk in 45 min");
  await shows(page, "#notices code", "page:*");
  await press(page, "Spread them…");
  await page.getByLabel("Over (seconds)").fill("120");
  assert.ok((await client.ttl("page:7")) > 1800);
  await press(page, "Expire keys");
  await shows(page, "#outcome", "500 changed");
  assert.ok((await client.ttl("page:7")) <= 120);
  await shows(page, "#notices", "Healthy");
});

test("warm-up requests the pages once it is confirmed", async (t) => {
  /** @type {string[]} */
  const paths = [];
  const base = await site(t, "", paths);
  const stage = await start(t, `${RULE}[warm]\nbase = "${base}"\nurls = "urls"\n`, { urls: "/\n/about\n" });
  const page = await stage.open(browser);
  await press(page, "Warm up…");
  assert.equal(paths.length, 0);
  await press(page, "Start warm-up");
  await shows(page, "#notices .green", /Warm-up finished 2 of 2/);
  assert.deepEqual(paths, ["/", "/about"]);
});

test("keys from before a roll-out are spread once their risk is accepted", async (t) => {
  const stage = await start(t, `${RULE}stale = "60s"\n`);
  const direct = stage.direct();
  await times(2000, (number) => direct.setex(`page:${number}`, 630, "row"));
  const page = await stage.open(browser);
  await shows(page, "#notices", /Avalanche risk in \d+ min/);
  await press(page, "Soft expiry…");
  await page.getByLabel("Pattern").fill("page:*");
  await press(page, "Expire keys");
  await shows(page, "#outcome.orange", /0 changed, 2000 skipped.*might be locks/);
  await page.getByLabel("Also plain strings").check();
  await press(page, "Expire keys");
  await shows(page, "#outcome.green", "2000 changed");
  await shows(page, "#notices", "Healthy");
});

test("an automatic warm-up shows its progress, and that it was cut short", async (t) => {
  const urls = Array.from({ length: 2000 }, (_, number) => `/${number}\n`).join("");
  const stage = await start(t, `${RULE}[warm]\nbase = "${await site(t, "")}"\nurls = "urls"\n`, { urls });
  const [direct, page] = [stage.direct(), await stage.open(browser)];
  await direct.flushall();
  await shows(page, "#notices", /Automatic warm-up under way \d+ of 2000/);
  // With no sidecar able to claim the next one, this one stays the last.
  await direct.acl("SETUSER", "default", "-set");
  await direct.flushall();
  await shows(page, "#notices .orange", /cut short \d+ of 2000/);
});

test("a warm-up can be stopped, and has failed if every page has", async (t) => {
  const urls = Array.from({ length: 2000 }, (_, number) => `/${number}\n`).join("");
  const stage = await start(t, `${RULE}[warm]\nbase = "${await site(t, "", [], 500)}"\nurls = "urls"\n`, { urls });
  const page = await stage.open(browser);
  const confirm = async (/** @type {string[]} */ ...buttons) => {
    for (const name of [...buttons, "Close"]) await press(page, name);
  };
  await confirm("Warm up…", "Start warm-up");
  await confirm("Stop…", "Stop warm-up");
  await shows(page, "#notices", /Warm-up stopped \d+ of 2000/);
  await stage.write("urls", "/\n/about\n");
  await confirm("Warm up…", "Start warm-up");
  await shows(page, "#notices .red", /Warm-up failed 2 of 2.*500/);
});
