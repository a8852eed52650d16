//! Random histories, replayed by the vendor's `mysqlbinlog | mysql` and by Redoubt. Whatever the first gets right, the
//! second must. Briefly, and at length for `scripts/soak differential`.

use std::process::{Command, Stdio};

use redoubt_kit::source::{Backup, Position, Source};
use redoubt_kit::{Flavour, Product, Server};

use crate::random::alike;
use crate::redoubt;
use crate::stage::{Borrowed, counters, state};
use crate::workload::Workload;

#[derive(Debug, Default)]
struct Tally {
    histories: u64,
    right_by_pipe: u64,
    right_by_redoubt: u64,
}

/// Returns whether both programs succeeded.
fn pipe(source: &Source, start: &Position, target: &Server) -> bool {
    let flavour = source.flavour();
    let files =
        source.files().into_iter().filter(|file| *file >= start.file).map(|file| source.binlog_dir().join(file));
    let mut decoder = Command::new(flavour.binlog_program());
    decoder
        .arg("--no-defaults")
        .arg(format!("--start-position={}", start.offset))
        .args((flavour == Flavour::MySql).then_some("--skip-gtids"));
    let mut decoder = decoder.args(files).stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
    let mut client = target.connected(&flavour.client_program());
    let client = client.args(["--binary-mode", "--comments"]).stdin(decoder.stdout.take().unwrap()).output().unwrap();
    decoder.kill().unwrap();
    decoder.wait().unwrap();
    client.status.success()
}

fn restore(target: &Borrowed, backup: &Backup) {
    target.wipe();
    target.restore(backup.path());
}

fn play(product: &Product, flavour: Flavour, seed: u64, tally: &mut Tally) {
    eprintln!("to repeat: scripts/soak differential --server {flavour} --seed {seed} --rounds 1");
    let (source, target) = (Borrowed::new(flavour), Borrowed::new(flavour));
    let mut workload = Workload::new(&source, seed);
    (0..30).for_each(|_| workload.transaction());
    let (backup, start) = (source.backup(&["shop"]), source.position());
    workload.use_all_types();
    (0..120).for_each(|_| workload.step());
    workload.decide_xa();
    workload.beat();
    let expected = alike(state(&source));

    restore(&target, &backup);
    let is_right_by_pipe = pipe(&source, &start, &target) && alike(state(&target)).difference(&expected).is_none();
    let counters_by_pipe = counters(&target);
    // It may have left a prepared transaction behind.
    for row in target.connect().texts("XA RECOVER") {
        target.exec(&format!("XA ROLLBACK '{}'", row[3]));
    }

    restore(&target, &backup);
    let before = state(&target);
    let output =
        product.apply(&source.binlog_uri(), &target.uri()).arg("--from").arg(backup.path()).arg("--verify").run();
    if is_right_by_pipe || output.status.success() {
        output.assert_success();
        alike(state(&target)).assert_same_as(&expected);
        tally.right_by_redoubt += 1;
    } else {
        state(&target).assert_same_as(&before);
    }
    let own = counters(&target);
    assert!(
        !is_right_by_pipe || counters_by_pipe.iter().all(|(table, next)| own.get(table) >= Some(next)),
        "{own:?}, not {counters_by_pipe:?}"
    );
    tally.histories += 1;
    tally.right_by_pipe += u64::from(is_right_by_pipe);
}

#[test]
fn redoubt_is_right_wherever_the_pipe_is() {
    for flavour in Flavour::private() {
        let mut tally = Tally::default();
        (1..=2).for_each(|seed| play(&redoubt(), flavour, seed, &mut tally));
        assert_eq!(tally.right_by_redoubt, tally.histories, "{tally:?}");
    }
}

#[test]
#[ignore = "takes minutes: run scripts/soak differential"]
fn against_the_pipe() {
    crate::random::soak_with(play);
}
