// What an operator does and sees. main.rs lays out each scenario's log, and checks the target's rows afterwards.

import assert from "node:assert/strict";
import { readFileSync } from "node:fs";

import { FIRE_TRIGGERS, TRIGGER } from "./guide.mjs";

async function downloadReport({ page, tab, button, see }) {
  await tab("Report").click();
  await see(/Target: +(consistent|untouched)/);
  const [download] = await Promise.all([page.waitForEvent("download"), button("Download the report").click()]);
  return readFileSync(await download.path(), "utf8");
}

export async function guidedStart({ page, open, see, button, tab, state, tabTo, review, sql, truncated }) {
  const press = (control, key = "Enter") => tabTo(control).then(() => page.keyboard.press(key));
  await open();
  await see("No jobs yet");
  await review("empty");
  await press(page.getByRole("link", { name: "New recovery" }));
  await see("The standby in Frankfurt");
  await review("places");
  await press(button("Read the log"));

  await see("TRUNCATE TABLE");
  await see("From prod-redo to standby");
  assert.equal(await page.locator(".timeline .ddl").count(), 2);
  await press(page.getByRole("slider"), "Home");
  await see(/stops at 2026-12-20 09:00:00.000 UTC .* before 2 later DDLs/);
  await press(page.getByRole("row", { name: "TRUNCATE" }).getByRole("button"));
  const stop = `TSO ${BigInt(truncated) - 1n}`;
  await see(`(${stop}), before 1 later DDL.`);
  await review("stop");
  await press(button("Start the dry run"));
  await see("The dry run passed");
  await review("dry-run");
  await press(button("Continue"));

  await see(stop);
  await tabTo(page.getByLabel("to confirm"));
  await page.keyboard.type("standb\n");
  assert.ok(await button("Start the recovery").isDisabled());
  assert.deepEqual(await sql("SELECT COUNT(*) FROM shop.seats"), ["0"]);
  await page.keyboard.type("y");
  await review("confirm");
  await page.keyboard.press("Enter");

  await state("Succeeded");
  await see(new RegExp(`left the target consistent.*${stop}`));
  await see("300 equal");
  await review("succeeded");
  await press(tab("Tables"), "ArrowRight");
  await page.getByRole("row", { name: /CREATE TABLE.*Applied/s }).waitFor();
  await page.getByRole("row", { name: /TRUNCATE.*After the stop/s }).waitFor();

  await press(button("Seal target"));
  await page.keyboard.press("Escape");
  await press(button("Seal target"));
  await page.keyboard.type("promoted");
  await page.keyboard.press("Tab");
  await page.keyboard.type("standby\n");
  await see(/The target is sealed.*promoted/);
  await press(button("Dark theme"));
  await page.reload();
  await button("Light theme").waitFor();
  await see(/The target is sealed.*promoted/);
  assert.equal(await page.evaluate("getComputedStyle(document.documentElement).colorScheme"), "dark");
}

export async function binlogs({ page, open, see, button, tab, state, review, backup, deleted, noted, dropped }) {
  const [stands, row] = [page.getByLabel("Where does the target stand?"), (name) => page.getByRole("row", { name })];
  await open("#/new");
  await button("Read the log").click();
  await see("300 inserts in shop.seats");
  await button("Start the dry run").click();
  assert.ok(await stands.evaluate((input) => input.validity.valueMissing && input === document.activeElement));

  await stands.fill(`${backup}-absent`);
  await button("Search the log").click();
  await see("-absent does not exist");
  await stands.fill(backup);
  await page.getByLabel("Since").fill("14:30");
  await button("Search the log").click();
  await see("Give a time with its zone");
  await page.getByLabel("Since").fill("");
  await page.getByLabel("List only these tables").fill("shop.seats");
  await page.keyboard.press("Enter");
  await see("200 deletes in shop.seats");
  assert.equal(await row(/300 inserts|notes/).count(), 0);
  assert.deepEqual([await page.locator(".timeline .ddl").count(), await page.locator(".change").count()], [1, 2]);
  await row("200 deletes").getByRole("button", { name: "Skip" }).click();
  await row("DROP TABLE").getByRole("button", { name: "Stop just before this" }).click();
  await see(`The recovery stops just before ${dropped}, and leaves out ${deleted}.`);
  await review("binlog-stop");
  await page.setViewportSize({ width: 360, height: 740 });
  await review("binlog-stop-phone");
  await page.setViewportSize({ width: 1280, height: 800 });
  await button("Start the dry run").click();
  await see("The dry run passed");
  await button("Continue").click();

  await see(`Just before ${dropped}`);
  await page.getByLabel("to confirm").fill("standby");
  await review("binlog-confirm");
  await button("Start the recovery").click();
  await state("Succeeded");
  await see(/left the target consistent.*bin\.\d+:\d+\), but for what was left out/);
  await page.getByText(noted, { exact: true }).waitFor();
  await see("gtid_slave_pos");
  await tab("DDLs").click();
  await row(/CREATE TABLE.*Applied/s).waitFor();
  await review("binlog-job");
  assert.doesNotMatch(await page.locator("main").textContent(), /TSO|1970|undefined/);
}

export async function phone({ page, open, see, button, state, review, sql, storage, database }) {
  const password = "p@ss/w#rd%";
  await sql(TRIGGER);
  await sql(`CREATE OR REPLACE USER dr@'127.0.0.1' IDENTIFIED BY '${password}'`);
  await sql("GRANT ALL ON *.* TO dr@'127.0.0.1'");
  await open("#/new");
  await page.getByLabel("Another storage").check();
  await page.getByLabel("Storage URI").fill(`${storage}-absent`);
  await page.getByLabel("Another target").check();
  await page.getByLabel("Sink URI").fill(`mysql://dr@${database}/`);
  await page.getByLabel("Password").fill(password);
  await button("Read the log").click();
  await page.getByRole("alert").getByText("log-absent").waitFor();
  await review("phone-places");
  await page.getByLabel("Storage URI").fill(storage);
  await button("Read the log").click();

  await page.getByLabel("An earlier point").check();
  for (const [point, answer] of [
    ["2026-12-20 09:05:00", "a time with its zone"],
    ["2026-12-20T08:00:00Z", "before the log's checkpoint"],
    ["2026-02-30T09:00:00Z", "a time with its zone"],
    ["99999999999999999999999", "after the end of the log"],
    ["2026-12-20T10:09:30+01:00", "stops at 2026-12-20 09:09:30.000 UTC"],
  ]) {
    await page.getByLabel("Time or TSO").fill(point);
    await see(answer);
  }
  await see("TRUNCATE TABLE");
  await review("phone-stop");
  await button("Start the dry run").click();
  await see("The dry run did not pass");
  await page.getByLabel(FIRE_TRIGGERS).check();
  await review("phone-refusal");
  await button("Run it again").click();
  await button("Continue").click();

  await see(FIRE_TRIGGERS);
  await page.getByLabel("to confirm").fill(database);
  await button("Start the recovery").click();
  await state("Succeeded");
  await see("shop.notes");
  await review("phone-job");
  await page.getByRole("link", { name: "Jobs" }).click();
  await page.getByRole("row", { name: "Failed" }).waitFor();
  await review("phone-jobs");
  const kept = await page.evaluate(
    "JSON.stringify([localStorage, sessionStorage, location.href, document.body.innerHTML])",
  );
  assert.ok(![password, encodeURIComponent(password)].some((secret) => kept.includes(secret)));
}

export async function sealedHalfWay({ page, open, see, button, sql, start }) {
  start("earlier", "--wait", "--until", "2026-12-20T09:03:00Z");
  start("first", "--wait");
  await open("#/jobs/earlier");
  await see(/The target is consistent. first has brought 2 tables/);
  // As a later job leaves it when it stops half way.
  await sql("UPDATE redoubt.progress SET finished = 0 WHERE table_name = 'seats'");
  await page.getByRole("link", { name: "first" }).first().click();
  await see("The target is partly written.");
  await button("Seal target").click();
  await page.getByLabel("to confirm").fill("standby");
  await button("Seal the target").click();
  await see(/Do not promote it.*1 table unfinished/);
  assert.ok(!(await page.getByText("left the target consistent").isVisible()));
}

export async function liveJob(stage) {
  const { page, open, see, button, tab, state, review, sql, ask, start } = stage;
  await open("#/jobs/absent");
  await see("no job absent");
  await sql(TRIGGER);
  start("night-1", "--label", "team=dba");
  await open();
  await page.getByRole("link", { name: "night-1" }).click();
  await state("Failed");
  await see("The target is untouched");
  await see("Next step:");
  await page.getByLabel(FIRE_TRIGGERS).check();
  await review("failed");

  // An open transaction on the last seat holds the job in its writing phase.
  await sql("BEGIN");
  await sql("INSERT INTO shop.seats VALUES (300, 'in the way')");
  await button("Resume").click();
  await see("Writing to the target");
  await page.getByRole("img", { name: "Throughput over" }).waitFor();
  await page.getByRole("img", { name: "Memory over" }).waitFor();
  await page.getByRole("progressbar", { name: "shop.seats" }).waitFor();
  await review("running");
  await button("Cancel job").click();
  await review("cancel");
  await button("Cancel the job").click();
  await state("Cancelled");

  await page.getByText("Change limits").click();
  await page.getByLabel("Memory quota").fill("plenty");
  await button("Resume").click();
  await page.getByLabel("Memory quota").and(page.locator("[aria-invalid=true]")).waitFor();
  await page.getByLabel("Memory quota").fill("48MiB");
  await button("Resume").click();
  await see("Writing to the target");
  await see("of 48 MiB");

  await ask("kill");
  await see("Reconnecting");
  await ask("serve");
  await page.getByText("Reconnecting").waitFor({ state: "hidden" });
  await sql("ROLLBACK");
  await state("Succeeded");
  await tab("Details").click();
  await see(/^Interruptions1$/);
  await see("team=dba");
  await tab("Warnings").click();
  await see(/^Overridden$/);
  assert.match(await downloadReport(stage), /Target: +consistent.*shop\.seats.*Overridden:/s);
  await review("report");

  await open("#/");
  await page.getByRole("link", { name: "night-1" }).waitFor();
  await page.getByLabel("Show").selectOption("Needing attention");
  await see("No job is in such a state");
}

export async function tokens({ page, open, see, button, state, review, sql, start }) {
  const signIn = (token) =>
    page
      .getByLabel("Token")
      .fill(token)
      .then(() => button("Sign in").click());
  await sql(TRIGGER);
  start("night-1");
  const policy = (await open("#/jobs/night-1")).headers()["content-security-policy"];
  assert.match(policy, /^default-src 'none'.*frame-ancestors 'none'/);
  await signIn("mistyped");
  await see("does not know this token");
  await review("sign-in");

  await signIn("viewer-token");
  await see("wall · viewer");
  await see(FIRE_TRIGGERS);
  assert.equal(await button("Resume").or(page.getByRole("checkbox")).count(), 0);
  await open("#/new");
  await see("Only an operator can start a job");
  await open("#/");
  await page.reload();
  await page.getByRole("link", { name: "night-1" }).waitFor();
  assert.equal(await page.getByRole("link", { name: "New recovery" }).count(), 0);

  await button("Sign out").click();
  await signIn("operator-token");
  await page.getByRole("link", { name: "night-1" }).click();
  await page.getByLabel(FIRE_TRIGGERS).check();
  await button("Resume").click();
  await state("Succeeded");
}

export async function markup({ page, open, see, button, tab, state, table, quoted, ddl }) {
  const staysText = async (text) => {
    await see(text);
    assert.equal(await page.locator("main :is(img, script, b, [onload])").count(), 0);
  };
  await open("#/new");
  await button("Read the log").click();
  await staysText(ddl);
  await staysText("<svg onload=alert(3)>");
  await button("Skip the dry run").click();
  await see("Skipped.");
  await page.getByLabel("to confirm").fill("standby");
  await button("Start the recovery").click();

  await page.getByLabel("To leave it out").check();
  await page.getByLabel("To run your own statement").check();
  assert.ok(!(await page.getByLabel("To leave it out").isChecked()));
  await page.getByLabel("Statement to run").fill(`ALTER TABLE ${quoted} ADD COLUMN n INT DEFAULT 5`);
  await button("Resume").click();
  await state("Succeeded");
  await staysText(table);
  await tab("DDLs").click();
  await staysText(ddl);
  await tab("Report").click();
  await staysText(table);
  await open("#/jobs/<img src=x onerror=alert(4)>");
  await page.locator(".notice.bad").waitFor();
  await staysText("onerror");
}

export async function manyTables(stage) {
  const { page, open, see, button, tab, state, review, start } = stage;
  const staysSmall = async () => assert.ok((await page.locator("*").count()) < 2000);
  await open("#/new");
  await button("Read the log").click();
  await see("1–8 of 10,000");
  await staysSmall();

  start("wide", "--dry-run");
  await open("#/jobs/wide");
  await state("Succeeded");
  await see("1–25 of 10,000");
  await button("Next").click();
  await see("26–50 of 10,000");
  await see("wide.t00049");
  await page.getByLabel("Find a table").fill("T0999");
  await see("1–10 of 10");
  await see("wide.t09999");
  await tab("DDLs").click();
  await page.getByLabel("Find a statement").fill("t09999");
  await see("1–1 of 1");
  await staysSmall();
  await review("many");
  assert.equal((await downloadReport(stage)).match(/^wide\.t\d+ /gm).length, 10_000);
}

export async function portrait({ page, open, state, start }) {
  start("failover-frankfurt", "--verify", "--replicas", "3", "--max-rows-per-second", "8000");
  await open("#/jobs/failover-frankfurt");
  page.setDefaultTimeout(600_000);
  await page.getByText(/^Writing to the target[4-7]\d%/).waitFor();
  await page.screenshot({ path: "docs/dashboard.png", fullPage: true });
  await state("Succeeded");
}

export async function noScheme({ page, open, button, database }) {
  for (const login of ["dr:hunter2", "mysql//dr:a/b@hunter2", "dr:a://hunter2"]) {
    await page.goto("about:blank");
    await open("#/new");
    await page.getByLabel("Another target").check();
    await page.getByLabel("Sink URI").fill(`${login}@${database}/`);
    await button("Read the log").click();
    await page.getByLabel("Sink URI").and(page.locator("[aria-invalid=true]")).waitFor();
    const kept = await page.evaluate("document.body.innerText + JSON.stringify(sessionStorage)");
    assert.doesNotMatch(kept, /hunter2/);
  }
}
