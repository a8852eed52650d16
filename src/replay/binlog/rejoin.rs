//! The statements that make the target a replica from the point that it has reached. The source's address and
//! credentials are the operator's to add.

use crate::error::Result;
use crate::model::binlog::Point;
use crate::model::{Flavor, GtidSet};
use crate::target::Session;
use crate::target::literal::quoted;

pub async fn statements(
    point: &Point,
    source: Flavor,
    has_anonymous: bool,
    session: &mut Session,
) -> Result<Vec<String>> {
    let (target, file, offset) = (session.target.flavor, quoted(&point.file.name), point.offset);
    let by_gtid = target == source && !has_anonymous && !point.gtids.is_empty();
    // The newer words came with 8.0.23, and the older ones went with 8.4.
    let (change, word) = match session.target.version >= [8, 0, 23] {
        true => ("CHANGE REPLICATION SOURCE TO", "SOURCE"),
        false => ("CHANGE MASTER TO", "MASTER"),
    };
    Ok(match target {
        Flavor::TiDb => Vec::new(),
        Flavor::MariaDb if by_gtid => vec![
            format!("SET GLOBAL gtid_slave_pos = '{}'", point.gtids),
            "CHANGE MASTER TO MASTER_USE_GTID = slave_pos".to_owned(),
        ],
        Flavor::MariaDb => {
            vec![format!("CHANGE MASTER TO MASTER_LOG_FILE = {file}, MASTER_LOG_POS = {offset}, MASTER_USE_GTID = no")]
        }
        Flavor::MySql if by_gtid => {
            // Adding what the target lacks spares a reset of its own binlog.
            let own = session.row("reading the target's GTIDs", "SELECT @@global.gtid_executed").await?;
            let missing = point.gtids.without(&own.text(0).parse::<GtidSet>().unwrap_or_default());
            let mut statements = match session.target.version {
                _ if missing.is_empty() => Vec::new(),
                [..8, ..] => vec!["RESET MASTER".to_owned(), format!("SET GLOBAL gtid_purged = '{}'", point.gtids)],
                _ => vec![format!("SET GLOBAL gtid_purged = '+{missing}'")],
            };
            statements.push(format!("{change} {word}_AUTO_POSITION = 1"));
            statements
        }
        Flavor::MySql => {
            vec![format!("{change} {word}_LOG_FILE = {file}, {word}_LOG_POS = {offset}, {word}_AUTO_POSITION = 0")]
        }
    })
}
