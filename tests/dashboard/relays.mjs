// What an operator does with relays. main.rs starts the source, and checks the relay's files afterwards.

import assert from "node:assert/strict";

export async function relay({ page, open, see, button, state, tabTo, review, ask, source, markup }) {
  const press = (control) => tabTo(control).then(() => page.keyboard.press("Enter"));
  const link = (name) => page.getByRole("link", { name, exact: true });
  // The page's own polling can show a call's effect before the call has its answer.
  const answered = () => page.getByRole("dialog").waitFor({ state: "hidden" });
  const confirm = async () => {
    await tabTo(page.getByLabel("to confirm"));
    await page.keyboard.type("shop\n");
  };
  await open();
  await page.getByLabel("Token").fill("operator-token");
  await page.keyboard.press("Enter");
  await see("No jobs yet");
  await press(link("Relays"));
  await see("No relays yet");
  await press(link("New relay"));
  await tabTo(page.getByLabel("Relay id"));
  await page.keyboard.type("shop");
  await page.getByLabel("Archive", { exact: true }).fill("absent");
  await press(button("Start the relay"));
  await page.getByRole("alert").getByText("no storage has that name").waitFor();
  await page.getByLabel("Archive", { exact: true }).fill("prod-redo");
  await page.getByText("More options").click();
  await review("relay-form");
  await press(button("Start the relay"));

  await state("Running");
  await see("Caught up");
  await see("bin.000002:");
  await page.getByRole("img", { name: /^Lag in time/ }).waitFor();
  await see(/Binlogs held[1-9]/);
  await see("Archive's lag0 s · 0 B");
  await review("relay");
  await press(button("Purge"));
  await page.keyboard.type("2026-02-30T00:00:00Z");
  await confirm();
  await see("a time with its zone");
  await review("relay-purge");
  await page.getByLabel("Before").fill("bin.000002");
  await page.keyboard.press("Enter");
  // The relay notes what it may remove one upload period after the archive has it.
  await see(/^Removed [01] file/);
  for (let tries = 0; await page.getByText("Kept: the archive").isVisible(); tries++) {
    assert.ok(tries < 60, "the file is kept for ever");
    await page.waitForTimeout(500);
    await press(button("Purge"));
    await page.keyboard.type("bin.000002");
    await confirm();
    await answered();
  }
  await see("Removed 1 file");

  await press(button("Pause"));
  await press(button("Pause the relay"));
  await answered();
  await state("Paused");
  await press(button("Reload"));
  await page.getByLabel("Change the source").check();
  await page.getByLabel("Another source").check();
  await page.getByLabel("Source URI").fill(`mysql://nobody@${source}/`);
  await page.getByLabel("Password").fill("hunter2");
  await press(button("Reload the relay"));
  await answered();
  await see(`mysql://${source}/`);
  await press(button("Resume"));
  await press(button("Resume the relay"));
  await answered();
  await state("Paused by an error");
  await see("SOURCE_DENIED");
  await see("Next step:");
  assert.ok(!(await page.content()).includes("hunter2"));

  await page.setViewportSize({ width: 360, height: 740 });
  await review("phone-relay-error");
  await press(button("Reload"));
  await page.getByLabel("Change the source").check();
  await see(markup);
  await review("phone-relay-reload");
  await press(button("Reload the relay"));
  await answered();
  await state("Running");
  await ask("kill");
  await ask("source", "RESET MASTER");
  await ask("serve");
  await state("Paused by an error");
  await press(button("Migrate"));
  const stalled = new Promise((resolve) => page.route("**/MigrateRelay", resolve));
  await confirm();
  await see("This is under way.");
  assert.equal(await button("Go back").count(), 0);
  await (await stalled).continue();
  await see("Migrated, with a gap.");
  await press(button("Resume"));
  await press(button("Resume the relay"));
  await answered();
  await see("Caught up");
  await see("after 1 gap");
  await review("phone-relay");
  await press(link("Relays"));
  await page.getByRole("row", { name: /shop.*after 1 gap/s }).waitFor();
  await review("phone-relays");

  await page.setViewportSize({ width: 1280, height: 800 });
  await review("relays");
  await press(link("shop"));
  await press(button("Stop"));
  await confirm();
  await answered();
  await state("Stopped");
  await review("relay-stopped");
  await press(link("Recover from it"));
  assert.ok(await page.getByRole("radio", { name: "relay:shop" }).isChecked());
  await page.getByRole("radio", { name: "prod-redo" }).check();
  await page.reload();
  assert.ok(await page.getByRole("radio", { name: "prod-redo" }).isChecked());

  await button("Sign out").click();
  await page.getByLabel("Token").fill("viewer-token");
  await page.keyboard.press("Enter");
  await see("Only an operator");
  await open("#/relays/shop");
  await state("Stopped");
  assert.equal(await page.locator("main").getByRole("button").count(), 0);
  await open("#/relays/absent");
  await see("there is no relay absent");
}

export async function relayAdvice(stage) {
  const { page, open, see, button, state, review, ask, run, sql, archive, from } = stage;
  const source = (text) => ask("source", text);
  const submit = async (name) => {
    await button(name).click();
    await page.getByRole("dialog").waitFor({ state: "hidden" });
  };
  const range = () => page.getByText(/^From .* to /).innerText();
  run("relays", "start", "shop", "--source", "prod");
  await open("#/relays/shop");
  await see("Caught up");
  await button("Reload").click();
  await page.getByLabel("Archive", { exact: true }).fill("mistyped");
  await button("Reload the relay").click();
  await see("no storage has that name");
  await page.getByLabel("Archive", { exact: true }).fill(archive);
  await page.getByLabel("Keep archived files for").fill("30d");
  await submit("Reload the relay");
  await see("kept for 30d");
  await see("Archive's lag0 s · 0 B");

  await sql("BEGIN");
  await sql("INSERT INTO shop.seats VALUES (1)");
  run("jobs", "start", "--job-id", "lost", "--storage", "relay:shop", "--target", "standby", "--from", from);
  while (!run("jobs", "status", "lost").includes("partial")) await page.waitForTimeout(100);
  run("jobs", "cancel", "lost");
  await sql("ROLLBACK");
  const [, oldest] = /^From (.*) to/.exec(await range());
  const soon = `${new Date(Date.now() + 3600_000).toISOString().slice(0, 19).replace("T", " ")} UTC`;
  for (let tries = 0; !(await page.getByText(/^Removed [1-9]/).isVisible()); tries++) {
    assert.ok(tries < 60, "the file is kept for ever");
    await button("Purge").click();
    await page.getByLabel("Before").fill(soon);
    await page.getByLabel("to confirm").fill("shop");
    if (tries === 0) {
      await button("Remove the files").click();
      await page.getByLabel("If lost will not be resumed").check();
      await review("relay-abandon");
    }
    await submit("Remove the files");
    await page.waitForTimeout(500);
  }
  // The archive still has what the directory has lost.
  await page.waitForTimeout(2500);
  await see(`From ${oldest} to`);
  run("jobs", "start", "--storage", "relay:shop", "--target", "standby", "--from", from, "--wait");

  await ask("link", "cut");
  await state("Not copying");
  await see(/After \d+ attempts?, the next is at/);
  await review("relay-outage");
  await source("INSERT INTO shop.seats VALUES (3); INSERT INTO shop.seats VALUES (4)");
  const [lost] = await ask("purge");
  await ask("link", "mended");
  await see("SOURCE_PURGED");
  await review("relay-purged");
  await button("To go on without them, and record a gap that no recovery crosses").click();
  await submit("Reload the relay");
  await see("Caught up");
  const [, origin, last] = /^(.*\D)(\d+)$/.exec(lost);
  const both = origin.includes(":") ? `${origin}${last - 1}-${last}` : `after ${origin}${last - 2} up to ${lost}`;
  await page.getByRole("cell", { name: both, exact: true }).waitFor();
  await review("relay-gap");

  run("jobs", "start", "--job-id", "across", "--storage", "relay:shop", "--target", "standby", "--from", from);
  await open("#/jobs/across");
  await page.getByLabel("To stop at the last transaction before the gap").check();
  await button("Resume").click();
  await state("Succeeded");
}

export async function lostReplica({ page, open, see, ask, run }) {
  const { owner } = JSON.parse(
    run("relays", "start", "shop", "--source", "prod", "--server", (await ask("address", "r1"))[0], "--json"),
  );
  assert.equal(owner, "r1");
  await open("#/relays/shop");
  await page.getByRole("link", { name: "Recover from it" }).waitFor();
  await ask("terminate", owner);
  await see(/Nothing: .*its files are on the replica r1/);
  assert.equal(await page.getByRole("link", { name: "Recover from it" }).count(), 0);
  await open("#/replicas");
  await see("A relay has stopped copying:");
}
