//! The sink URI: `mysql://user:password@host:port/?options`, as TiCDC takes it.
//!
//! Every upstream option is accepted, so a changefeed's URI can be pasted in. Errors and notes never quote the URI.

use std::time::Duration;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use jiff::SignedDuration;
use jiff::tz::{Offset, TimeZone};
use secrecy::{ExposeSecret, SecretString};

use super::server_uri::{EXAMPLE, Login, ServerUri};
use crate::error::{Error, Result};
use crate::uri::{Options, Parts};

const DEFAULT_PORT: u16 = 4000;
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(120);
/// Stands for "no timeout", and can still be added to a clock reading.
const LONGEST_TIMEOUT: Duration = Duration::from_secs(365 * 24 * 3600);
const MOST_WORKERS: usize = 1024;
const MOST_TXN_ROWS: usize = 2048;

/// Upstream options that tune statements which Redoubt never sends.
const WITHOUT_EFFECT: [&str; 8] = [
    "safe-mode",
    "max-multi-update-row",
    "max-multi-update-row-size",
    "cache-prep-stmts",
    "batch-replace-enable",
    "batch-replace-size",
    "where-clause",
    "async-ddl-timeout",
];

/// Upstream switches with the value that is not honoured, and what happens instead.
const NOT_HONOURED: [(&str, bool, &str); 3] = [
    ("batch-dml-enable", false, "rows are always written in batches; max-txn-row limits their size"),
    ("multi-stmt-enable", false, "the target must accept several statements in one packet"),
    ("enable-ddl-ts", true, "tidb_cdc.ddl_ts_v1 is only read; progress is kept in the schema redoubt"),
];

#[derive(Clone, Debug)]
pub struct SinkUri {
    pub login: Login,
    /// The zone in which TIMESTAMP values were logged, if the URI states it.
    pub time_zone: Option<TimeZone>,
    pub worker_count: Option<usize>,
    pub max_txn_rows: Option<usize>,
    pub connect_timeout: Duration,
    pub read_timeout: Duration,
    pub write_timeout: Duration,
    pub has_vector_type: bool,
    pub dry_run: bool,
    /// Keep writes out of the target's own binlog. The request says so, and not the URI.
    pub skips_binlog: bool,
    pub fast_paths: FastPaths,
    /// What the URI asks for and does not get, a line each.
    pub notes: Vec<String>,
}

/// Faster statements that are forced on or off; `None` leaves the choice to the writer.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct FastPaths {
    pub load_data: Option<bool>,
    pub row_events: Option<bool>,
    pub replace: Option<bool>,
}

impl SinkUri {
    pub fn parse(uri: &SecretString) -> Result<Self> {
        parse(uri.expose_secret()).map_err(|cause| Error::invalid("sink_uri", cause))
    }

    /// With the zone of the request's own field, if that is given.
    pub fn in_zone(self, name: Option<&str>) -> Result<Self> {
        let zone = name.map(time_zone).transpose().map_err(|cause| Error::invalid("time_zone", cause))?;
        Ok(Self { time_zone: zone.or(self.time_zone.clone()), ..self })
    }

    /// The second password to try: TiCDC lets users write theirs in base64.
    pub fn base64_password(&self) -> Option<SecretString> {
        let decoded = String::from_utf8(BASE64_STANDARD.decode(self.login.password.expose_secret()).ok()?).ok()?;
        (!decoded.is_empty()).then(|| decoded.into())
    }
}

fn parse(uri: &str) -> Result<SinkUri, String> {
    let parts = Parts::split(uri, EXAMPLE)?;
    if !["mysql", "tidb", "mysql+ssl", "tidb+ssl"].contains(&parts.scheme.as_str()) {
        return Err("the scheme must be mysql, tidb, mysql+ssl or tidb+ssl".to_owned());
    }
    let ServerUri { login, path, mut options, mut notes } = ServerUri::parse(parts, DEFAULT_PORT)?;
    if !path.is_empty() {
        notes.push("the path is ignored: rows go to the schemas that the log names".to_owned());
    }
    let mut sink = SinkUri {
        login,
        time_zone: options.take("time-zone").map(|name| time_zone(&name)).transpose()?,
        worker_count: count(&mut options, "worker-count", MOST_WORKERS, &mut notes)?,
        max_txn_rows: count(&mut options, "max-txn-row", MOST_TXN_ROWS, &mut notes)?,
        connect_timeout: timeout(&mut options, "timeout")?,
        read_timeout: timeout(&mut options, "read-timeout")?,
        write_timeout: timeout(&mut options, "write-timeout")?,
        has_vector_type: options.take_bool("has-vector-type")?.unwrap_or(false),
        dry_run: options.take_bool("dry-run")?.unwrap_or(false),
        skips_binlog: false,
        fast_paths: FastPaths {
            load_data: options.take_bool("load-data")?,
            row_events: options.take_bool("row-events")?,
            replace: options.take_bool("replace")?,
        },
        notes,
    };
    note_the_rest(options, &mut sink.notes)?;
    sink.notes.iter_mut().for_each(|note| note.insert_str(0, "sink URI: "));
    Ok(sink)
}

fn time_zone(name: &str) -> Result<TimeZone, String> {
    if name.eq_ignore_ascii_case("system") || name.eq_ignore_ascii_case("local") {
        return TimeZone::try_system()
            .map_err(|_| "time-zone asks for this machine's zone, which is not set; name the zone".to_owned());
    }
    let named = || TimeZone::get(name).ok().filter(|zone| !zone.is_unknown());
    let rule = "time-zone must be an IANA name such as Asia/Shanghai, an offset from -13:59 to +14:00, or system";
    offset(name).map(TimeZone::fixed).or_else(named).ok_or_else(|| rule.to_owned())
}

/// `+08:00` or `-3:30`, within the range that MySQL takes.
fn offset(text: &str) -> Option<Offset> {
    let (sign, rest) = text.strip_prefix('+').map(|rest| (1, rest)).or_else(|| Some((-1, text.strip_prefix('-')?)))?;
    let (hours, minutes) = rest.split_once(':').filter(|(_, minutes)| minutes.len() == 2)?;
    let number = |digits: &str| digits.parse::<u8>().ok().filter(|_| !digits.starts_with('+')).map(i32::from);
    let total = sign * (number(hours)? * 60 + number(minutes).filter(|minutes| *minutes < 60)?);
    (-14 * 60 < total && total <= 14 * 60).then(|| Offset::from_seconds(total * 60).ok())?
}

fn count(options: &mut Options, name: &str, most: usize, notes: &mut Vec<String>) -> Result<Option<usize>, String> {
    let Some(value) = options.take(name) else { return Ok(None) };
    let count = value.parse().ok().filter(|count| *count > 0);
    let count: usize = count.ok_or_else(|| format!("{name} must be a whole number above 0"))?;
    if count > most {
        notes.push(format!("{name} is lowered to its maximum of {most}"));
    }
    Ok(Some(count.min(most)))
}

fn timeout(options: &mut Options, name: &str) -> Result<Duration, String> {
    let duration = match options.take(name).as_deref() {
        None => return Ok(DEFAULT_TIMEOUT),
        Some("0") => Some(Duration::ZERO),
        Some(value) => value.parse::<SignedDuration>().ok().and_then(|duration| duration.try_into().ok()),
    };
    let duration: Duration = duration.ok_or_else(|| format!("{name} must be a duration such as 90s or 1m30s"))?;
    Ok(if duration.is_zero() { LONGEST_TIMEOUT } else { duration.min(LONGEST_TIMEOUT) })
}

fn note_the_rest(mut options: Options, notes: &mut Vec<String>) -> Result<(), String> {
    for name in WITHOUT_EFFECT {
        options.take(name);
    }
    for (name, value, instead) in NOT_HONOURED {
        if options.take_bool(name)? == Some(value) {
            notes.push(format!("{name}={value} is ignored: {instead}"));
        }
    }
    if options.take("tidb-txn-mode").is_some_and(|mode| !mode.eq_ignore_ascii_case("pessimistic")) {
        notes.push("tidb-txn-mode is ignored: transactions are pessimistic, to keep a second writer out".to_owned());
    }
    for name in ["dry-run-delay", "dry-run-block-interval"] {
        if options.take(name).is_some() {
            notes.push(format!("{name} is ignored: a dry run is never slowed down"));
        }
    }
    // Ignoring these would write when a dry run was meant, or write in another zone.
    for (typed, meant) in [("dryrun", "dry-run"), ("timezone", "time-zone")] {
        if options.take(typed).is_some() {
            return Err(format!("there is no option {typed}; write {meant}"));
        }
    }
    notes.extend(options.unknown());
    Ok(())
}

#[cfg(test)]
mod tests {
    use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;
    use crate::target::server_uri::Tls;

    fn with(options: &str) -> SinkUri {
        parse(&format!("mysql://db/?{options}")).unwrap()
    }

    #[test]
    fn the_defaults_are_upstreams() {
        let sink = parse("tidb://db").unwrap();
        assert_eq!(
            (sink.login.address().as_str(), sink.login.user.as_str(), sink.login.password.expose_secret()),
            ("db:4000", "root", "")
        );
        assert_eq!(
            (sink.read_timeout, sink.login.tls, sink.time_zone, sink.notes.len()),
            (DEFAULT_TIMEOUT, None, None, 0)
        );
        assert_eq!(parse("mysql://[::1]:3306/\n").unwrap().login.address(), "[::1]:3306");
    }

    #[test]
    fn a_password_may_hold_an_at_sign_or_be_base64() {
        let sink = parse("mysql://dr:p@s:s+100%@db/").unwrap();
        assert_eq!((sink.login.password.expose_secret(), sink.login.host.as_str()), ("p@s:s+100%", "db"));
        assert!(sink.base64_password().is_none());
        assert_eq!(parse("mysql://dr:c2VjcmV0IQ==@db/").unwrap().base64_password().unwrap().expose_secret(), "secret!");
    }

    #[test]
    fn the_scheme_or_a_ca_turns_tls_on() {
        assert_eq!(parse("mysql+ssl://db/").unwrap().login.tls, Some(Tls { ca: None, cert_and_key: None }));
        let mutual = Tls { ca: Some("/me@home/ca".into()), cert_and_key: Some(("c".into(), "k".into())) };
        assert_eq!(with("ssl-ca=/me@home/ca&ssl-cert=c&ssl-key=k").login.tls, Some(mutual));
        let plain = with("ssl-cert=c&ssl-key=k");
        assert!(plain.login.tls.is_none() && plain.notes[0].contains("TLS is off"));
    }

    #[test]
    fn a_zone_is_a_name_or_an_offset() {
        for (zone, minutes) in [("Asia%2FShanghai", 480), ("Etc/GMT+5", -300), ("+08:00", 480), ("-3:30", -210)] {
            let zone = with(&format!("time-zone={zone}")).time_zone.unwrap();
            assert_eq!(zone.to_offset(jiff::Timestamp::UNIX_EPOCH).seconds(), minutes * 60);
        }
        assert_eq!(with("time-zone=").time_zone, None);
    }

    #[test]
    fn options_are_honoured_or_noted() {
        let sink = with("worker-count=5000&max-txn-row=7&timeout=1m30s&read-timeout=0&write-timeout=1.5s&replace=0");
        assert_eq!((sink.worker_count, sink.max_txn_rows), (Some(1024), Some(7)));
        assert_eq!((sink.connect_timeout.as_secs(), sink.write_timeout.as_millis()), (90, 1500));
        assert_eq!(sink.read_timeout, LONGEST_TIMEOUT);
        assert_eq!(sink.fast_paths, FastPaths { load_data: None, row_events: None, replace: Some(false) });
        assert_eq!(sink.notes, ["sink URI: worker-count is lowered to its maximum of 1024"]);

        let quiet = with("safe-mode=false&where-clause=v1&batch-dml-enable=true&dry-run=true&has-vector-type=1");
        assert!(quiet.notes.is_empty() && quiet.dry_run && quiet.has_vector_type);
        let noted = with("tidb-txn-mode=optimistic&multi-stmt-enable=false&colour=red").notes;
        assert!(noted.len() == 3 && noted[2].contains("unknown option colour"), "{noted:?}");
    }

    #[test]
    fn a_wrong_uri_is_refused_with_its_cause() {
        for (uri, cause) in [
            ("mysql://db/?dryrun=true", "write dry-run"),
            ("mysql://db/?TimeZone=UTC", "write time-zone"),
            ("db:3306", "not a URI"),
            ("kafka://db/", "scheme"),
            ("mysql:///", "host"),
            ("mysql://::1/", "brackets"),
            ("mysql://db:0/", "port"),
            ("mysql://db:65536/", "port"),
            ("mysql://root:12/34@db/", "%2F"),
            ("mysql://db/?worker-count=0", "worker-count"),
            ("mysql://db/?timeout=10", "duration"),
            ("mysql://db/?read-timeout=-1s", "duration"),
            ("mysql://db/?dry-run=yes", "true or false"),
            ("mysql://db/?time-zone=Mars/Olympus", "IANA"),
            ("mysql://db/?time-zone=Etc/Unknown", "IANA"),
            ("mysql://db/?time-zone=+14:01", "IANA"),
        ] {
            let error = SinkUri::parse(&uri.into()).unwrap_err();
            assert!(error.cause.contains(cause) && error.field.as_deref() == Some("sink_uri"), "{uri}: {error}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            cases: 500, rng_seed: RngSeed::Fixed(7), failure_persistence: None, ..ProptestConfig::default()
        })]

        #[test]
        fn an_escaped_login_comes_back_unchanged(user in ".{1,12}", password in ".{0,20}", port in 1..=u16::MAX) {
            let [escaped_user, escaped] = [&user, &password].map(|text| utf8_percent_encode(text, NON_ALPHANUMERIC));
            let sink = parse(&format!("mysql://{escaped_user}:{escaped}@db:{port}/")).unwrap();
            prop_assert_eq!((&sink.login.user, sink.login.password.expose_secret(), sink.login.port), (&user, password.as_str(), port));
        }

        #[test]
        fn an_unescaped_password_is_never_shown(noise in ["[/?&=@:#%0-9]{0,3}", "[ -~é]{0,3}", "[/?&=@:]{0,3}"]) {
            let [a, b, c] = noise;
            let shown = format!("{:?}", parse(&format!("mysql://root:{a}zq{b}zq{c}zq@db:3306/?worker-count=2")));
            prop_assert!(!shown.contains("zq"), "{shown}");
        }

        #[test]
        fn any_text_is_parsed_or_refused(uri in "(mysql://(db/\\?(time-zone|timeout)=)?)?(\\PC|[/?&=%:@+0-9]){0,20}") {
            prop_assert!(parse(&uri).map_or_else(|cause| !cause.is_empty(), |sink| sink.login.port > 0));
        }
    }
}
