// The guided start keeps what was chosen, points at what is wrong, and makes a control of each remedy.

import assert from "node:assert/strict";

export const FIRE_TRIGGERS = "To let the triggers fire";
export const TRIGGER = "CREATE TRIGGER shop.noted BEFORE INSERT ON shop.seats FOR EACH ROW SET @seen = 1";

export async function keptChoices({ page, open, see, button, state, review, sql, database }) {
  const uri = `mysql://root@${database}/?time-zone=UTC`;
  const pick = page.getByRole("row", { name: "TRUNCATE" }).getByRole("button");
  const isStillPicked = () => pick.and(page.locator("[aria-pressed=true]")).waitFor();
  await sql(TRIGGER);
  await open("#/new");
  await page.getByLabel("Another target").check();
  await page.getByLabel("Sink URI").fill(uri);
  await page.getByText("More options").click();
  for (const [label, wrong, right] of [
    ["Sink URI", `mysql://nobody@${database}/`, uri],
    ["Time zone", "Mars/Olympus", ""],
    ["Memory quota", "plenty", "48MiB"],
    ["Table rules", "shop", "shop.*"],
  ]) {
    await page.getByLabel(label).fill(wrong);
    await button("Read the log").click();
    await page.getByLabel(label).and(page.locator("[aria-invalid=true]:focus")).waitFor();
    if (label === "Time zone") await review("wrong-field");
    await page.getByLabel(label).fill(right);
  }
  await page.getByLabel("Rows a second").fill("-1");
  await page.getByText("More options").click();
  await button("Read the log").click();
  await page.getByLabel("Rows a second").and(page.locator(":focus")).waitFor();
  await page.getByLabel("Rows a second").fill("5000");
  await button("Read the log").click();

  await pick.click();
  await button("Back").click();
  await button("Read the log").click();
  await isStillPicked();
  await page.reload();
  await button("Read the log").click();
  await isStillPicked();
  await button("Start the dry run").click();
  await see("The dry run did not pass");
  await button("Back").click();
  await isStillPicked();
  await button("Start the dry run").click();
  await page.getByLabel(FIRE_TRIGGERS).check();
  await button("Run it again").click();
  await see("The dry run passed");
  assert.doesNotMatch(await page.locator("main").innerText(), /0 of \d/);
  await button("Continue").click();

  for (const words of ["TRUNCATE TABLE", FIRE_TRIGGERS, "At most 5,000 rows a second", "48MiB"]) await see(words);
  await review("confirm-in-words");
  await page.getByLabel("to confirm").fill(database);
  await button("Start the recovery").click();
  await state("Succeeded");
}

export async function advice({ page, open, see, button, state, review, sql, start, database }) {
  const hasNoFlags = async () => assert.doesNotMatch(await page.locator("main").innerText(), /--\w|[{}]/);
  await open("#/new");
  await page.getByLabel("Another target").check();
  await page.getByLabel("Sink URI").fill(`mysql://root@${database}/`);
  await button("Read the log").click();
  await page.getByLabel("To use default/dr").check();
  await hasNoFlags();
  await button("Read the log").click();
  await button("Skip the dry run").click();
  await page.getByLabel("to confirm").fill(database);
  await button("Start the recovery").click();

  await see("TIME_ZONE");
  await page.getByLabel("To name the zone").check();
  await page.getByLabel("Time zone, such as").fill("Asia/Kolkata");
  await hasNoFlags();
  await review("zone");
  await button("Resume").click();
  await state("Succeeded");

  await sql("UPDATE app.visits SET n = 77");
  start("check", "--verify-only", "--changefeed", "dr", "--time-zone", "Asia/Kolkata");
  await open("#/jobs/check");
  await page.getByLabel("To see the first of those rows").check();
  await hasNoFlags();
  await button("Resume").click();
  await page.getByRole("tab", { name: "Report" }).click();
  await see(/\b77\b/);
}

export async function dependentSkip({ page, open, see, button, state, review, backup, skipped, dependent }) {
  await open("#/new");
  await button("Read the log").click();
  await page.getByLabel("Where does the target stand?").fill(backup);
  await page.keyboard.press("Enter");
  await page.getByRole("row", { name: "3 updates" }).getByRole("button", { name: "Skip" }).click();
  await button("Start the dry run").click();
  await see("depends on a skipped transaction");
  await page.getByLabel("To leave it out too").check();
  await review("dependent");
  await button("Run it again").click();
  await button("Continue").click();
  for (const gtid of [skipped, dependent]) await see(gtid);
  await page.getByLabel("to confirm").fill("standby");
  await button("Start the recovery").click();
  await state("Succeeded");

  await open("#/new");
  await button("Read the log").click();
  await page.getByLabel("Where does the target stand?").fill(backup);
  await button("Skip the dry run").click();
  await see("It has left out 2 transactions");
}
