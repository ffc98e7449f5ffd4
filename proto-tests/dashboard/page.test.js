// Who may see and use the dashboard, and how it looks on any screen.

import assert from "node:assert/strict";
import { test } from "node:test";
import { browser, press, RULE, shows, site, start } from "./steps.js";

test("without the token there are figures, but no key names or buttons", async (t) => {
  const stage = await start(t, `admin_token = "open-sesame"\n${RULE}`);
  await stage.client().get("page:private");
  const page = await stage.open(browser);
  await shows(page, "#rules", "pages");
  assert.doesNotMatch(await page.content(), /page:private/);
  assert.deepEqual(await page.locator("button:enabled:visible").allInnerTexts(), ["Unlock"]);
  for (const [token, selector, text] of [
    ["wrong", "#unlock.red", "Wrong token"],
    ["open-sesame", "#hot-keys", "page:private"],
  ]) {
    await page.locator("#token").fill(token);
    await press(page, "Unlock");
    await shows(page, selector, text);
  }
});

test("another site's page can neither press a button nor frame the dashboard", async (t) => {
  const stage = await start(t, `admin_token = "known"\n${RULE}`);
  const page = await browser.newPage();
  t.after(() => page.close());
  await page.goto(await site(t, `<iframe src="${stage.link}"></iframe>`));
  await page.evaluate(async (link) => {
    const order = { method: "POST", body: '{"rule":"pages","on":true}', headers: { Authorization: "Bearer known" } };
    await Promise.allSettled([
      fetch(`${link}api/degrade`, order),
      fetch(`${link}api/degrade`, { ...order, mode: "no-cors" }),
    ]);
  }, stage.link);
  assert.equal(await stage.client().get("page:1"), null);
  assert.equal(await page.frameLocator("iframe").locator("#rules").count(), 0);
});

test("it fits a phone, and follows the colour scheme", async (t) => {
  const stage = await start(t, RULE.replace("pages", "a-long-name-".repeat(6)));
  await stage.client().get(`page:${"x".repeat(300)}`);
  const lightness = [];
  for (const colorScheme of /** @type {const} */ (["light", "dark"])) {
    const page = await stage.open(browser, { colorScheme, viewport: { width: 360, height: 740 } });
    await shows(page, "#hot-keys", "page:xxx");
    const overflowing = await page.$$eval("html, .card", (all) =>
      all.filter((box) => box.scrollWidth > box.clientWidth),
    );
    assert.equal(overflowing.length, 0);
    const background = await page.evaluate(() => getComputedStyle(document.body).backgroundColor);
    lightness.push(Number(/\d+/.exec(background)) > 128);
  }
  assert.deepEqual(lightness, [true, false]);
});

test("no figure is cut off at any width, and every tone can be read", async (t) => {
  const stage = await start(t);
  for (const colorScheme of /** @type {const} */ (["light", "dark"])) {
    const page = await stage.open(browser, { colorScheme });
    for (const width of [320, 700, 980, 1120]) {
      await page.setViewportSize({ width, height: 800 });
      const isCut = (/** @type {Element[]} */ all) => all.some((box) => box.scrollHeight > box.clientHeight);
      assert.equal(await page.$$eval(".figures", isCut), false);
    }
    const contrasts = await page.evaluate(() => {
      const canvas = /** @type {CanvasRenderingContext2D} */ (document.createElement("canvas").getContext("2d"));
      const luminance = (/** @type {string} */ colour) => {
        canvas.fillStyle = colour;
        canvas.fillRect(0, 0, 1, 1);
        const [r, g, b] = [...canvas.getImageData(0, 0, 1, 1).data].map((v) => ((v / 255 + 0.055) / 1.055) ** 2.4);
        return 0.2126 * r + 0.7152 * g + 0.0722 * b + 0.05;
      };
      return ["blue", "green", "orange", "violet", "red"].map((tone) => {
        const pill = Object.assign(document.createElement("span"), { className: `pill ${tone}` });
        const { color, backgroundColor } = getComputedStyle(document.body.appendChild(pill));
        return Math.exp(Math.abs(Math.log(luminance(color) / luminance(backgroundColor))));
      });
    });
    assert.ok(Math.min(...contrasts) >= 4.5, `${contrasts}`);
  }
});
