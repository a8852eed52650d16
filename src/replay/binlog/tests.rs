//! Stop points, skips, selection and write modes, with no log and no server.

use std::sync::Arc;

use jiff::Timestamp;

use super::Replay;
use super::lineage::Lineage;
use super::scan::LogScan;
use super::schema_snapshot::SchemaSnapshot;
use super::selection::{OnTarget, select};
use super::skips::Skips;
use super::slice::{Slice, Usage};
use super::stop::Stop;
use super::write_mode::WriteModes;
use crate::binlog::tests::empty_log;
use crate::error::Result;
use crate::ledger::bookmark::Bookmark;
use crate::model::TableName;
use crate::model::binlog::{Point, Transaction};
use crate::model::options::Options;
use crate::replay::job::Job;
use crate::sql::Action;
use crate::target::Spelling;
use crate::target::objects::{Effect, ForeignKey};

fn name(table: &str) -> TableName {
    TableName::new("s", table)
}

fn transaction(sequence: u64) -> Transaction {
    let gtid = format!("0-1-{sequence}").parse().ok();
    Transaction { gtid, time: Timestamp::UNIX_EPOCH, file: Arc::default(), bytes: 0..0, size: 0, is_prepare: false }
}

/// How many of the transactions 3, 4 and 6 a job takes that starts after 2.
fn taken(until: &str, before: &str) -> Result<usize> {
    let point = |text: &str| text.parse().ok().filter(|_| !text.is_empty());
    let options = Options { until: point(until), before: point(before), ..Options::default() };
    let (binlog, origin) = (empty_log(), Point { gtids: "0-1-2".parse().unwrap(), ..Point::default() });
    let mut stop = Stop::new(&options, &origin, &binlog)?;
    let takes = [3, 4, 6].map(|sequence| stop.takes(&transaction(sequence), &binlog));
    let count = takes.into_iter().try_fold(0, |count, takes| takes.map(|takes| count + usize::from(takes)))?;
    stop.check_end(&origin).map(|()| count)
}

#[test]
fn a_stop_point_is_met_exactly_or_refused() {
    assert_eq!([taken("", ""), taken("0-1-4", ""), taken("", "0-1-4"), taken("0-1-2", "")], [3, 2, 1, 0].map(Ok));
    for (until, cause) in
        [("0-1-1", "before the start"), ("0-1-5", "in its place comes 0-1-6"), ("0-1-7", "does not reach")]
    {
        assert!(taken(until, "").unwrap_err().cause.contains(cause), "{until}");
    }
}

#[test]
fn the_earlier_runs_skips_hold_where_the_target_has_passed() {
    let positions = |texts: [&str; 2]| texts.map(|text| text.parse().unwrap());
    let left_out = |touched| {
        let skips =
            Skips::new(&positions(["0-1-2", "0-1-4"]), &positions(["0-1-1", "0-1-3"]), touched, &empty_log()).unwrap();
        Vec::from_iter((1..=5).filter(|&number| skips.leaves_out(number, &transaction(number))))
    };
    assert_eq!([left_out(Some(0)), left_out(Some(2)), left_out(None)], [vec![2, 4], vec![1, 4], vec![1, 2, 3, 4]]);
}

#[test]
fn a_filter_selects_a_table_under_its_earlier_names_too() {
    let mut lineage = Lineage::new(Spelling::Exact);
    let mut usage =
        |table| (name(table), Usage { identity: lineage.identity(&name(table), 1), changes: 1, ..Usage::default() });
    let slices = vec![Slice { uses: [usage("copy"), usage("other")].into(), ..Slice::default() }];
    lineage.follow(&Action::Rename(vec![(name("copy"), name("t"))]), 2);
    let mut scan = LogScan { slices, ..LogScan::new(lineage) };
    let binlog = Arc::new(empty_log());
    let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
    let _entered = runtime.enter();
    let job = Arc::new(Job::for_tests(Options { filter: vec!["s.t".into()], ..Options::default() }));
    let on_target = OnTarget {
        triggers: &Default::default(),
        marks: &Default::default(),
        surroundings: &Default::default(),
        spelling: Spelling::Exact,
    };
    let mut bookmark = Bookmark::default();
    select(
        &Replay { job: job.clone(), binlog, name: String::new() },
        &mut scan,
        &mut bookmark,
        on_target,
        &mut job.findings(),
    );
    assert_eq!(Vec::from_iter(scan.slices[0].written().map(|(name, _)| name.clone())), [name("copy")]);
    assert!(bookmark.followed.contains(&name("copy")) && scan.is_filtered);
}

#[tokio::test]
async fn only_what_cannot_be_folded_goes_in_order() {
    let mut snapshot = SchemaSnapshot::default();
    snapshot.keys.add(ForeignKey {
        child: name("child"),
        parent: name("parent"),
        on_delete: Effect::Deletes,
        on_update: Effect::Nothing,
    });
    let plain = Usage { changes: 1, is_selected: true, ..Usage::default() };
    let in_order = |parent: Usage| {
        let uses = [
            ("parent", parent),
            ("child", plain.clone()),
            ("plain", plain.clone()),
            ("partial", Usage { is_partial: true, ..plain.clone() }),
            ("read", Usage { is_in_statement: true, ..plain.clone() }),
        ];
        let slice = Slice { uses: uses.map(|(table, usage)| (name(table), usage)).into(), ..Slice::default() };
        let modes = WriteModes::of(&slice, &snapshot, &Job::for_tests(Options::default()));
        Vec::from_iter(modes.in_order.into_keys().map(|name| name.table))
    };
    assert_eq!(in_order(Usage { hides_updates: true, ..plain.clone() }), ["partial", "read"]);
    assert_eq!(in_order(Usage { hides_deletes: true, ..plain.clone() }), ["child", "parent", "partial", "read"]);
}
