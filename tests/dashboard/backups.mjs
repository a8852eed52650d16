// From no backup to a restored server, and from a mistake to its undo. main.rs reads the rows afterwards.

export async function backups({ page, open, see, button, state, review, ask }) {
  const link = (name) => page.getByRole("link", { name, exact: true });
  await open();
  await see("A recovery would fail.");
  await review("not-ready");

  await link("shop").click();
  await see("This storage holds no backup");
  await button("Back up now").click();
  await button("Start the backup").click();
  await state("Succeeded");
  await see(/It holds 2 rows of 1 table/);
  await review("backup-job");
  await ask("source", "INSERT INTO shop.seats VALUES (3, 'cy')");
  await ask("source", "DROP TABLE shop.seats");
  const [dropped] = await ask("gtid");

  await open("#/backups/relay:shop");
  await button("Check every file").click();
  await see("Read 1 backup, and found no flaw");
  await button("Check readiness").click();
  await see("a guess from the sizes");
  await review("backups");
  await button("Delete").click();
  await page.getByLabel("to confirm").fill(await page.locator("tbody code").innerText());
  await button("Delete the backup").click();
  await see("last whole backup");
  await button("Go back").click();

  await button("Drill").click();
  await page.getByRole("radio", { name: /^standby/ }).check();
  await button("Start the drill").click();
  await see("do not mark standby as scratch");
  await page.getByRole("radio", { name: /^scratch/ }).check();
  await button("Start the drill").click();
  await see("The drill passed.");
  await open();
  await state("Ready");
  await see("scaled from the last drill");
  await review("ready");

  await link("shop").click();
  await link("Restore").click();
  await page.getByRole("radio", { name: /^standby/ }).check();
  await page.getByLabel("Restore to").selectOption("before");
  await page.getByLabel("Point").fill(dropped);
  await review("restore-form");
  await button("Continue").click();
  await page.getByLabel("to confirm").fill("standby");
  await button("Start the restore").click();
  await see("This job left the target consistent.");
  await see("SQL to rejoin");
  await review("restore-job");
}

export async function undo({ page, open, see, button, review, mistake, markup }) {
  await open("#/changes");
  await page.getByLabel("Live server").selectOption("prod");
  await page.getByLabel("Table", { exact: true }).fill("shop.seats");
  await page.getByLabel("Key").fill("7");
  await button("Show the row's history").click();
  await see(markup);
  await review("row-history");

  await button("Show the timeline").click();
  await page.locator(".activity .mass").click();
  await see(`Transaction ${mistake}`);
  await see("And 200 more.");
  await button("Preview its undo").click();
  await see("This is a preview");
  await see("changed since");
  await review("undo-preview");
  await button("Undo").click();
  await page.getByLabel("to confirm").fill("prod");
  await button("Undo it").click();
  await see("UNDO_CONFLICTS");
  await see("id = 7");
  await review("undo-job");
}
