// Uses the page in Chromium, as a visitor would: node test.mjs [FOLDER_FOR_SCREENSHOTS]. It needs the package playwright-core.

import assert from "node:assert/strict";
import { execFileSync, spawn } from "node:child_process";
import fs from "node:fs";
import { createRequire } from "node:module";
import path from "node:path";
import readline from "node:readline";
import zlib from "node:zlib";

// Unlike `import`, this looks in NODE_PATH too.
const { chromium } = createRequire(import.meta.url)("playwright-core");

// An ellipse from one angle to another, in turns clockwise from the right.
const arc = (x, y, across, down, from, to) =>
  Array.from({ length: 21 }, (_, step) => 2 * Math.PI * (from + ((to - from) * step) / 20)).map((angle) => [
    x + across * Math.cos(angle),
    y + down * Math.sin(angle),
  ]);

// The strokes of each digit, in hundredths of the pad.
const DIGITS = [
  [arc(50, 50, 20, 32, 0, 1)],
  [[[50, 15], [48, 85]]],
  [[...arc(48, 33, 18, 16, 0.5, 1.1), [30, 82], [72, 82]]],
  [[...arc(48, 33, 18, 16, 0.55, 1.25), ...arc(48, 66, 20, 17, 0.75, 1.45)]],
  [[[48, 15], [28, 62], [74, 62]], [[60, 35], [56, 87]]],
  [[[70, 18], [36, 18], [33, 48], ...arc(48, 65, 20, 18, 0.65, 1.42)]],
  [[...arc(62, 62, 30, 46, 0.73, 0.5), ...arc(51, 67, 19, 17, 0.5, -0.5)]],
  [[[28, 20], [70, 20], [44, 85]]],
  [arc(50, 33, 16, 16, 0, 1), arc(50, 67, 18, 18, 0, 1)],
  [arc(48, 34, 18, 17, 0, 1), [[66, 34], [66, 66], ...arc(50, 68, 16, 16, 0, 0.4)]],
];

async function onPad(page, strokes) {
  await page.locator("#pad").scrollIntoViewIfNeeded();
  const box = await page.locator("#pad").boundingBox();
  return strokes.map((stroke) => stroke.map(([x, y]) => ({ x: box.x + (box.width * x) / 100, y: box.y + (box.height * y) / 100 })));
}

async function drawWithMouse(page, strokes) {
  for (const [first, ...rest] of await onPad(page, strokes)) {
    await page.mouse.move(first.x, first.y);
    await page.mouse.down();
    for (const { x, y } of rest) await page.mouse.move(x, y);
    await page.mouse.up();
  }
}

async function drawWithFinger(page, strokes) {
  const session = await page.context().newCDPSession(page);
  const touch = (type, touchPoints) => session.send("Input.dispatchTouchEvent", { type, touchPoints });
  for (const [first, ...rest] of await onPad(page, strokes)) {
    await touch("touchStart", [first]);
    for (const point of rest) await touch("touchMove", [point]);
    await touch("touchEnd", []);
  }
}

async function visit(browser, url, name, options, draw) {
  const page = await browser.newPage(options);
  const errors = [];
  page.on("pageerror", (error) => errors.push(error));
  const screenshot = (moment) => process.argv[2] && page.screenshot({ path: path.join(process.argv[2], `${name}-${moment}.png`), fullPage: true });
  const shows = (id, pattern) => page.locator(id).filter({ hasText: pattern }).waitFor({ timeout: 60_000 });
  await page.goto(url);

  await shows("#status", /^Step/);
  const longestFrame = await page.evaluate(async () => {
    const times = [];
    while (times.length < 30) times.push(await new Promise(requestAnimationFrame));
    return Math.max(...times.slice(1).map((time, frame) => time - times[frame]));
  });
  await draw(page, DIGITS[7]);
  await shows("#digit", /\d/);
  assert.match(await page.locator("#status").textContent(), /^Step/, "it answers while it trains");
  await screenshot("training");

  await shows("#status", /^Trained/);
  const status = await page.locator("#status").textContent();
  console.log(`${name}: ${status} The longest frame took ${longestFrame.toFixed(0)} ms.`);
  assert.ok(Number(status.match(/([\d.]+)%/)[1]) >= 97, status);
  assert.equal(await page.locator("#curve polyline").evaluate((line) => line.points.length), 200);
  for (const [digit, strokes] of DIGITS.entries()) {
    await page.locator("#clear").click();
    assert.equal(await page.locator("#digit").textContent(), "");
    await draw(page, strokes);
    await page.waitForTimeout(200);
    assert.equal(await page.locator("#digit").textContent(), String(digit));
  }
  await screenshot("trained");
  await page.locator("#again").click();
  await shows("#status", /^Step/);
  assert.deepEqual(errors, []);
  await page.close();
}

const manifest = new URL("Cargo.toml", import.meta.url).pathname;
const server = spawn("cargo", ["run", "--manifest-path", manifest, "--", "0"], { stdio: ["ignore", "pipe", "inherit"] });
try {
  const { value: line } = await readline.createInterface(server.stdout)[Symbol.asyncIterator]().next();
  const [, site, url] = line.match(/^The page is in (.*), and at (.*)$/);
  const bytes = zlib.gzipSync(fs.readFileSync(path.join(site, "digits_bg.wasm"))).length;
  console.log(`The module has ${bytes} bytes gzipped.`);
  assert.ok(bytes < 1_500_000);

  const executablePath = process.env.CHROMIUM ?? execFileSync("which", ["chromium"], { encoding: "utf8" }).trim();
  const browser = await chromium.launch({ executablePath });
  try {
    await visit(browser, url, "desktop", { viewport: { width: 1100, height: 700 } }, drawWithMouse);
    await visit(browser, url, "phone", { viewport: { width: 390, height: 800 }, hasTouch: true, isMobile: true, colorScheme: "dark" }, drawWithFinger);
  } finally {
    await browser.close();
  }
} finally {
  server.kill();
}
