//! Recognises the transactions that an operator names, and finds the stop point.

mod time;

use jiff::Timestamp;
use time::TimeCut;

use crate::error::{Error, Remedy, Result};
use crate::model::binlog::{Binlog, LogFile, Point, Start, Transaction};
use crate::model::options::Options;
use crate::model::{Gtid, GtidSet, Position};

/// Some transactions, by GTID or by one of their bytes.
#[derive(Clone, Debug)]
pub enum Named {
    Gtids(GtidSet),
    Place(LogFile, u64),
}

impl Named {
    pub fn new(position: &Position, field: &str, binlog: &dyn Binlog) -> Result<Self> {
        match position {
            Position::Gtids(gtids) => Ok(Self::Gtids(gtids.clone())),
            Position::Place { file, offset } => Ok(Self::Place(binlog.file(file)?, *offset)),
            _ => Err(Error::invalid(
                field,
                format_args!("binlogs have no point {position}; give a GTID or FILE:POSITION"),
            )),
        }
    }

    pub fn means(&self, transaction: &Transaction) -> bool {
        match (self, &transaction.gtid) {
            (Self::Place(file, offset), _) => transaction.bytes.contains(offset) && *transaction.file == *file,
            // Such a set stands for all that came before it, and here only its own GTIDs are meant.
            (Self::Gtids(gtids), Some(gtid @ Gtid::MariaDb { .. })) => gtids.domains().any(|own| own == *gtid),
            (Self::Gtids(gtids), gtid) => gtid.as_ref().is_some_and(|gtid| gtids.contains(gtid)),
        }
    }
}

/// `flag` is `before` or `skip-gtid`.
pub fn remedy(meaning: &str, flag: &str, transaction: &Transaction) -> Remedy {
    let position = match &transaction.gtid {
        Some(gtid) => serde_json::json!({ "gtid_set": gtid.to_string() }),
        None => serde_json::json!({ "file": transaction.file.name, "offset": transaction.bytes.start.to_string() }),
    };
    let json = match flag {
        "before" => serde_json::json!({ "before": position }),
        _ => serde_json::json!({ "skip_gtids": [position] }),
    };
    Remedy::new(meaning, flag, Some(&transaction.to_string()), json)
}

/// Adds the two ways past a transaction that cannot be replayed.
pub fn with_transaction_remedies(error: Error, transaction: &Transaction) -> Error {
    error
        .with_remedy(remedy("To stop at the last point that can be reached", "before", transaction))
        .with_remedy(remedy("To leave the transaction out", "skip-gtid", transaction))
}

/// "the transaction GTID (FILE:POSITION, TIME)"
pub fn describe(transaction: &Transaction) -> String {
    let Transaction { file, bytes, time, .. } = transaction;
    match transaction.gtid {
        Some(_) => format!("the transaction {transaction} ({}:{}, {time})", file.name, bytes.start),
        None => format!("the transaction at {transaction} ({time})"),
    }
}

pub struct Stop {
    rule: StopRule,
    field: &'static str,
    typed: String,
    /// What the log's times leave open about the stop point, in one line.
    pub doubt: Option<String>,
}

enum StopRule {
    End,
    /// The GTIDs that are still to come.
    Gtids(GtidSet),
    /// The bytes of the log that follow the stop point, and that follow the last transaction taken.
    Distance {
        after_stop: u64,
        file: Option<(LogFile, u64)>,
    },
    /// Before the first transaction that is later than this.
    Time(Timestamp),
    /// After so many more transactions.
    Count(u64),
    /// The log ends before the stop point.
    Beyond,
    Before(Named),
    Reached,
}

impl Stop {
    pub fn new(options: &Options, origin: &Point, binlog: &dyn Binlog) -> Result<Self> {
        let (field, position) = match (&options.until, &options.before) {
            (Some(until), _) => ("until", until),
            (None, Some(before)) => ("before", before),
            (None, None) => return Ok(Self { rule: StopRule::End, field: "until", typed: String::new(), doubt: None }),
        };
        let mut doubt = None;
        let (rule, is_behind) = match (field, position) {
            (_, Position::Time(time)) => {
                let millisecond = time.as_millisecond() + i64::from(field == "until");
                let last = Timestamp::from_nanosecond(i128::from(millisecond) * 1_000_000 - 1).unwrap_or(*time);
                let start_by = options.from.as_ref().and_then(|start| Some(start.backup.as_ref()?.finished_by));
                match time::find(binlog, origin, last, start_by)? {
                    TimeCut::AtFirstLater => (StopRule::Time(last), false),
                    TimeCut::After { transactions, doubt: line } => {
                        doubt = line;
                        (StopRule::Count(transactions), false)
                    }
                    TimeCut::AtEnd { is_reached } => (if is_reached { StopRule::End } else { StopRule::Beyond }, false),
                    TimeCut::BeforeStart => (StopRule::Reached, true),
                    TimeCut::PerhapsBeforeStart(bound) => return Err(perhaps_behind(field, position, origin, bound)),
                }
            }
            ("until", Position::Gtids(gtids)) => match gtids.without(&origin.gtids) {
                rest if rest.is_empty() => (StopRule::Reached, is_passed(gtids, &origin.gtids)),
                rest => (StopRule::Gtids(rest), false),
            },
            ("until", Position::Place { file, offset }) => {
                let start = Start { place: Some((file.clone(), *offset)), ..Start::default() };
                let stop = binlog.locate(&start).map_err(|error| error.at("until"))?;
                let (after_stop, after_origin) = (binlog.bytes_after(&stop), binlog.bytes_after(origin));
                let is_origin = after_stop == after_origin || !stop.gtids.is_empty() && stop.gtids == origin.gtids;
                let rule = if is_origin { StopRule::Reached } else { StopRule::Distance { after_stop, file: None } };
                (rule, !is_origin && after_stop > after_origin)
            }
            _ => {
                let named = Named::new(position, field, binlog)?;
                let is_behind = matches!(&named, Named::Gtids(gtids) if gtids.without(&origin.gtids) != *gtids);
                (StopRule::Before(named), is_behind)
            }
        };
        if is_behind {
            let error = Error::invalid(field, format_args!("{position} lies before the start, {origin}"));
            return Err(error.with_next_step("Restore an earlier backup, or choose a later point."));
        }
        Ok(Self { rule, field, typed: position.to_string(), doubt })
    }

    pub fn is_reached(&self) -> bool {
        matches!(self.rule, StopRule::Reached)
    }

    /// Whether the next transaction lies before the stop point.
    pub fn takes(&mut self, transaction: &Transaction, binlog: &dyn Binlog) -> Result<bool> {
        let (takes, is_last) = match &mut self.rule {
            StopRule::End | StopRule::Beyond => (true, false),
            StopRule::Count(0) => (false, true),
            StopRule::Count(left) => {
                *left -= 1;
                (true, false)
            }
            StopRule::Reached => (false, true),
            StopRule::Time(last) => (transaction.time <= *last, false),
            StopRule::Before(named) => (!named.means(transaction), false),
            StopRule::Distance { after_stop, file } => {
                let (_, from_its_start) = match file {
                    Some(known) if known.0 == *transaction.file => known,
                    _ => {
                        let first = Point { file: (*transaction.file).clone(), ..Point::default() };
                        file.insert((first.file.clone(), binlog.bytes_after(&first)))
                    }
                };
                let after = from_its_start.saturating_sub(transaction.bytes.end);
                (after >= *after_stop, after == *after_stop)
            }
            StopRule::Gtids(rest) => {
                let Some(gtid) = &transaction.gtid else { return Ok(true) };
                let mut one = GtidSet::default();
                if matches!(gtid, Gtid::MariaDb { .. }) || rest.contains(gtid) {
                    one.add(gtid);
                    let passed = rest.domains().find(|wanted| one.contains(wanted) && wanted != gtid);
                    if let Some(wanted) = passed {
                        let cause = format_args!("the log has no {wanted}; in its place comes {gtid}");
                        return Err(Error::invalid(self.field, cause));
                    }
                    *rest = rest.without(&one);
                }
                (true, rest.is_empty())
            }
        };
        if is_last || !takes {
            self.rule = StopRule::Reached;
        }
        Ok(takes)
    }

    /// The log has ended at `end`, and that has to be the stop point.
    pub fn check_end(&self, end: &Point) -> Result<()> {
        match &self.rule {
            StopRule::End | StopRule::Reached | StopRule::Distance { .. } => Ok(()),
            StopRule::Time(last) if end.time.is_some_and(|time| time.as_second() >= last.as_second()) => Ok(()),
            _ => {
                let cause = format!("the log does not reach {}: after the start it ends at {end}", self.typed);
                let next = "Choose a point that the log has, or give none to replay the whole log.";
                Err(Error::invalid(self.field, cause).with_next_step(next).with_remedy(Remedy::inspect()))
            }
        }
    }
}

fn perhaps_behind(field: &str, stop: &Position, origin: &Point, bound: Timestamp) -> Error {
    let cause = format_args!(
        "{stop} lies before the start, {origin}, for all that the log shows: it lacks the transactions before the start, \
         and they can be as late as {bound:.0}"
    );
    Error::invalid(field, cause).with_next_step("Restore an earlier backup, or choose a later point.")
}

/// Whether `executed` has a transaction that comes right after one of `wanted`.
fn is_passed(wanted: &GtidSet, executed: &GtidSet) -> bool {
    let last_numbers: std::collections::BTreeMap<_, _> =
        wanted.ranges().map(|(origin, numbers)| (origin, *numbers.end())).collect();
    let next_mysql = last_numbers
        .into_iter()
        .map(|(origin, last)| Gtid::MySql { origin: origin.clone(), number: last.saturating_add(1) });
    let next_mariadb = wanted.domains().map(|gtid| match gtid {
        Gtid::MariaDb { domain, server, sequence } => {
            Gtid::MariaDb { domain, server, sequence: sequence.saturating_add(1) }
        }
        gtid => gtid,
    });
    next_mysql.chain(next_mariadb).any(|next| executed.contains(&next))
}
