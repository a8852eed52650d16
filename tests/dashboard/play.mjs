// Plays one scenario in Chromium: `node play.mjs SCENARIO FACTS`. stage.rs starts it and answers what it asks.
//
// Every scenario also fails on a script error, a breach of the Content-Security-Policy, a pop-up, or a request to
// anywhere but the daemon.

import assert from "node:assert/strict";
import { execFileSync } from "node:child_process";
import { realpathSync } from "node:fs";
import { createRequire } from "node:module";
import { createInterface } from "node:readline";

import * as backups from "./backups.mjs";
import * as guide from "./guide.mjs";
import * as relays from "./relays.mjs";
import * as replicas from "./replicas.mjs";
import * as scenarios from "./scenarios.mjs";
import * as targets from "./targets.mjs";

const [name, facts] = [process.argv[2], JSON.parse(process.argv[3])];
const { REDOUBT_TEST_PICTURES: pictures, REDOUBT_TEST_LIVE_FILES: liveFiles } = process.env;
const installed = createRequire(realpathSync(facts.playwright));
const input = createInterface({ input: process.stdin }).on("close", () => process.exit(1));
const answers = input[Symbol.asyncIterator]();

async function ask(verb, text = "") {
  console.log(JSON.stringify([verb, text]));
  return JSON.parse((await answers.next()).value);
}

const args = [
  "--disable-gpu",
  "--disable-quic",
  "--no-proxy-server",
  "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
];
const browser = await installed("playwright-core").chromium.launch({ executablePath: facts.chromium, args });
const viewport = name === "phone" ? { width: 360, height: 740 } : { width: 1280, height: 800 };
const page = await browser.newPage({
  viewport,
  reducedMotion: "reduce",
  deviceScaleFactor: name === "portrait" ? 1.5 : 1,
});
page.setDefaultTimeout(60_000);

const home = `http://${facts.daemon}/`;
const faults = [];
page.on("pageerror", (error) => faults.push(error.stack));
page.on("dialog", (dialog) => faults.push(`a pop-up: ${dialog.message()}`) && dialog.dismiss());
page.on("request", (request) => request.url().startsWith(home) || faults.push(`a request to ${request.url()}`));
page.on("console", (line) => /Content.Security.Policy|Trusted/i.test(line.text()) && faults.push(line.text()));
if (liveFiles) {
  await page.route(/\.(js|css)$/, (route) =>
    route.fulfill({ path: `src/server${new URL(route.request().url()).pathname}` }),
  );
}

/** Judges what is on the screen, in both themes: no sideways scrolling, and nothing that axe finds. */
async function review(title) {
  if (!(await page.evaluate("'axe' in window"))) await page.evaluate(installed("axe-core").source);
  for (const colorScheme of ["dark", "light"]) {
    await page.emulateMedia({ colorScheme });
    await page.locator(`html[data-theme=${colorScheme}]`).waitFor();
    if (pictures) await page.screenshot({ path: `${pictures}/${title}-${colorScheme}.png`, fullPage: true });
    const rules = colorScheme === "dark" ? { runOnly: ["color-contrast"] } : {};
    const { violations } = await page.evaluate(
      (rules) => window.axe.run({ preload: false, resultTypes: ["violations"], ...rules }),
      rules,
    );
    faults.push(
      ...violations.map(
        ({ id, nodes }) => `${title}, ${colorScheme}: ${id}: ${nodes[0].html} ${nodes[0].failureSummary}`,
      ),
    );
  }
  assert.ok(await page.evaluate("document.documentElement.scrollWidth <= innerWidth"), `${title} scrolls sideways`);
}

/** Presses Tab until the control has the focus. */
async function tabTo(control) {
  await control.waitFor();
  for (let presses = 0; !(await control.evaluate((element) => element === document.activeElement)); presses++) {
    assert.ok(presses < 60, `the keyboard does not reach ${control}`);
    await page.keyboard.press("Tab");
  }
}

const env = { REDOUBT_TOKEN: "operator-token", REDOUBT_SERVER: facts.daemon };
const run = (...words) => execFileSync(facts.redoubt, words, { env, encoding: "utf8" });

const stage = {
  ...facts,
  page,
  ask,
  review,
  tabTo,
  open: (hash = "") => page.goto(home + hash),
  sql: (text) => ask("sql", text),
  see: (text) => page.getByText(text).filter({ visible: true }).first().waitFor(),
  button: (name) => page.getByRole("button", { name, exact: true }),
  tab: (name) => page.getByRole("tab", { name }),
  state: (text) => page.locator(".title").getByText(text, { exact: true }).waitFor(),
  run,
  start: (id, ...flags) =>
    run("jobs", "start", "--job-id", id, "--storage", "prod-redo", "--target", "standby", ...flags),
};

let outcome = "passed";
try {
  await { ...scenarios, ...guide, ...targets, ...relays, ...replicas, ...backups }[name](stage);
  assert.deepEqual(faults, []);
} catch (error) {
  outcome = [error.stack, ...faults, "The page says:", await page.locator("body").innerText()].join("\n");
}
await browser.close();
await ask("end", outcome);
process.exit(0);
