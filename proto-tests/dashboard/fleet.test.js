// The dashboard with several sidecars, and on a Cluster.

import assert from "node:assert/strict";
import { test } from "node:test";
import { until } from "./stage.js";
import { browser, press, RULE, STRICT, shows, start, times } from "./steps.js";

test("in a Cluster, one sidecar's page acts on another, and shows every primary", async (t) => {
  const stage = await start(t, RULE, {}, true);
  const [first, second] = [await stage.open(browser), await stage.open(browser, {}, await stage.startSidecar(1))];
  const client = stage.client(1);
  await times(300, (number) => client.setex(`page:${number}`, 86_400, "row"));
  await press(first, "Soft expiry…");
  await first.getByLabel("Pattern").fill("page:*");
  await first.getByLabel("Over (seconds)").fill("3000");
  await press(first, "Expire keys");
  await shows(first, "#outcome.green", "300 changed");
  await press(first, "Close");
  await until("three primaries", async () => (await first.locator("#memory progress").count()) === 3);

  await press(first, "Degrade…");
  await press(first, "Degrade");
  await shows(second, "#notices", "Degraded");
  await assert.rejects(client.get("page:new"), /degraded/);
  stage.servers[1].signal("SIGSTOP");
  for (const page of [first, second]) await shows(page, "#notices .red", "Redis is down");
});

test("the switch reaches another sidecar, is plain to see, and gives a comparison", async (t) => {
  const stage = await start(t, `observe = true\n${RULE}`);
  const [first, second] = [await stage.open(browser), await stage.open(browser, {}, await stage.startSidecar(1))];
  const [filler, ...others] = Array.from({ length: 10 }, () => stage.client(1));
  const crowd = async (/** @type {string} */ key, /** @type {number} */ held) => {
    await filler.get(key);
    const reads = Promise.all(others.map((client) => client.get(key)));
    const info = () => stage.client(1).info("snowshed");
    await (held ? until("held reads", async () => (await info()).includes(`reads_held:${held}`)) : reads);
    for (const client of held ? [filler] : [filler, ...others]) await client.setex(key, 600, "row");
    await reads;
    await times(90, () => filler.get(key));
  };
  await shows(second, "#notices", /Observing pages/);
  await crowd("page:1", 0);
  await shows(first, "#comparison", /would have saved 9 queries/);

  await press(first, "Switch on…");
  await press(first, "Switch on");
  await press(first, "Close");
  await shows(second, "#notices", /Switched on pages.*by order/);
  await crowd("page:2", 9);
  await shows(first, "#comparison", /Estimate: 9 queries saved.*Off.*100100\.0.*On.*10010\.0/s);

  await filler.get("page:3");
  const held = others[0].get("page:3");
  await press(first, "Off…");
  await press(first, "Switch off");
  await press(first, "Close");
  assert.equal(await held, null);
  await shows(second, "#rules", "Switched off");
  assert.doesNotMatch(await second.locator("#notices").innerText(), /Healthy/);
  await press(second, "Follow the settings…");
  await press(second, "Follow the settings");
  await shows(first, "#notices", /Observing pages/);
});

test("the fleet shows its totals, and names a sidecar in trouble, with other rules or gone", async (t) => {
  const stage = await start(t, RULE, { "strict.toml": STRICT });
  await stage.startSidecar(1);
  await stage.startSidecar(2, undefined, "strict.toml");
  await stage.client(1).set("page:1", "row");
  await Promise.all([0, 1].map((sidecar) => times(30, () => stage.client(sidecar).get("page:1"))));
  const page = await stage.open(browser);
  await shows(page, "#fleet .figures", "sidecars3reads60");
  await shows(page, "#notices", /any of 3 sidecars.*Other rules.*snowshed2/s);

  await stage.sidecars[1].stop();
  await stage.write("strict.toml", "nonsense");
  stage.sidecars[2].signal("SIGHUP");
  const client = stage.client(2);
  await until("trouble elsewhere", async () => {
    await times(10, () => client.get(`page:${Math.random()}`).catch(() => {}));
    return /Trouble elsewhere.*snowshed2.*turned away under pages/.test(await page.locator("#notices").innerText());
  });
  await shows(page, "#notices", /Reload failed.*snowshed2.*strict.toml/);
  await page.locator("#notices", { hasText: /Gone.*snowshed1/ }).waitFor({ timeout: 60_000 });
  await shows(page, "#fleet tr", /snowshed1.*Gone/);
  assert.doesNotMatch(await page.locator("#notices").innerText(), /Healthy/);
});
