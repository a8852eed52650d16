// What the pages say of a target when several jobs, a seal or a restore have had to do with it.

import assert from "node:assert/strict";

/** Goes through the guide with its defaults, up to the last step. */
async function toConfirmation({ page, open, button }, id) {
  await open("#/new");
  await button("Read the log").click();
  await button("Skip the dry run").click();
  await page.getByLabel("Job id").fill(id);
  await page.getByLabel("to confirm").fill("standby");
}

export async function takenIdAndSeal(stage) {
  const { page, open, see, button, state, review, sql } = stage;
  await toConfirmation(stage, "night");
  await button("Start the recovery").click();
  await see("left the target consistent");
  await button("Seal target").click();
  await page.getByLabel("to confirm").fill("standby");
  await button("Seal the target").click();
  await see("The target is sealed.");

  await toConfirmation(stage, "night");
  await see("The target is sealed.");
  await button("Start the recovery").click();
  await see("That id is taken");
  await review("id-taken");
  await page.getByLabel("Job id").fill("again");
  await button("Start the recovery").click();
  await state("Succeeded");
  await see("The target is sealed.");
  await see("This job found nothing to write.");
  await review("sealed");
  await open("#/jobs/night");
  await see("left the target consistent");

  await sql("DROP DATABASE redoubt");
  await see("The target's ledger does not know this job.");
  assert.ok(await page.getByText("left the target consistent").isHidden());
}

export async function oldJob({ page, open, see, button, state, review, sql, start, run, storage, database }) {
  await sql("BEGIN");
  await sql("INSERT INTO shop.seats VALUES (300, 'in the way')");
  start("old", "--until", "2026-12-20T09:03:00Z");
  await open("#/jobs/old");
  await see("Writing to the target");
  await button("Cancel job").click();
  await button("Cancel the job").click();
  await state("Cancelled");
  await sql("ROLLBACK");
  await see("The target is partly written.");

  // The same server, by its URI.
  const uri = `mysql://root@${database}/?time-zone=UTC`;
  run(
    "jobs",
    "start",
    "--job-id",
    "new",
    "--storage",
    storage,
    "--sink-uri",
    uri,
    "--wait",
    "--until=2026-12-20T09:06:00Z",
  );
  await see("The target is consistent.");
  await page.getByRole("link", { name: "new", exact: true }).waitFor();
  await button("Resume").click();
  await see("this job takes it back");
  await page.getByLabel("To take the target back").waitFor();
  await review("go-back");
  assert.deepEqual(await sql("SELECT * FROM shop.notes"), ["7"]);

  start("doomed", "--dry-run", "--until", "1");
  await open("#/");
  await page.getByRole("row", { name: /doomed.*Failed.*Consistent/s }).waitFor();
  await page.getByLabel("Show").selectOption("Needing attention");
  await page.getByRole("link", { name: "doomed" }).waitFor({ state: "detached" });
  await page.getByRole("link", { name: "old" }).click();
  await page.getByRole("link", { name: "Jobs" }).click();
  assert.equal(await page.getByLabel("Show").inputValue(), "Needing attention");

  const id = "x".repeat(64);
  start(id, "--wait");
  await page.getByLabel("Show").selectOption("All jobs");
  await page.getByRole("link", { name: id }).waitFor();
  await review("long-id");
  await page.setViewportSize({ width: 360, height: 740 });
  await review("long-id-phone");
}
