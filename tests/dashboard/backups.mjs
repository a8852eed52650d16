// From no backup to a restored server. main.rs protects a source, and reads the target's rows afterwards.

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
