//! Says which global privileges the user has, and on which tables a MySQL user has TRIGGER.
//!
//! No harmless statement fails for want of them, and `information_schema` leaves out what comes through a role. So this
//! reads `SHOW GRANTS`, which has the active roles' privileges too. What it does not understand grants nothing.

use super::DOING;
use crate::error::Result;
use crate::model::{TableName, quote};
use crate::target::Session;
use crate::target::literal::quoted;

/// One line, such as ``GRANT SELECT, TRIGGER ON `shop`.* TO ...``.
struct Grant {
    is_revoke: bool,
    privileges: Vec<String>,
    /// `*.*`, `` `shop`.* `` or `` `shop`.`orders` ``.
    scope: String,
    can_pass_on: bool,
}

pub struct GlobalGrants(Vec<Grant>);

pub struct TriggerGrants {
    lines: Vec<Grant>,
    /// `_` and `%` in a schema's name are wildcards.
    has_wildcards: bool,
}

impl Grant {
    fn read(line: &str) -> Option<Self> {
        let (verb, rest) = line.split_once(' ')?;
        let (privileges, rest) = rest.split_once(" ON ")?;
        let is_revoke = verb == "REVOKE";
        let (scope, _) = rest.rsplit_once(if is_revoke { " FROM " } else { " TO " })?;
        let privileges = privileges.split(',').map(|privilege| privilege.trim().to_owned()).collect();
        Some(Self { is_revoke, privileges, scope: scope.to_owned(), can_pass_on: line.contains(" GRANT OPTION") })
    }

    fn has(&self, privilege: &str) -> bool {
        self.privileges.iter().any(|own| own == privilege || own == "ALL PRIVILEGES")
    }

    fn schema_pattern(&self) -> Option<String> {
        let name = self.scope.strip_prefix('`')?.strip_suffix("`.*").filter(|_| !self.is_revoke)?;
        Some(name.replace("``", "`"))
    }
}

impl GlobalGrants {
    pub async fn read(session: &mut Session) -> Result<Self> {
        let lines = session.rows(DOING, "SHOW GRANTS").await?;
        let lines = lines.iter().filter_map(|row| Grant::read(&row.text(0)));
        Ok(Self(lines.filter(|line| line.scope == "*.*" || line.is_revoke).collect()))
    }

    pub fn has_any(&self, privileges: &[&str]) -> bool {
        self.granted().any(|line| privileges.iter().any(|privilege| line.has(privilege)))
    }

    /// For one that ALL PRIVILEGES does not include.
    pub fn names(&self, privilege: &str) -> bool {
        self.granted().flat_map(|line| &line.privileges).any(|own| own == privilege)
    }

    pub fn has_grant_option(&self) -> bool {
        self.granted().any(|line| line.can_pass_on)
    }

    /// Whether MySQL withholds from some schema a privilege that it takes to see all of that.
    pub fn is_partly_revoked(&self) -> bool {
        let hides =
            |line: &Grant| ["SELECT", "SHOW VIEW", "TRIGGER", "EVENT"].iter().any(|privilege| line.has(privilege));
        self.0.iter().any(|line| line.is_revoke && hides(line))
    }

    fn granted(&self) -> impl Iterator<Item = &Grant> {
        self.0.iter().filter(|line| !line.is_revoke)
    }
}

impl TriggerGrants {
    pub async fn read(session: &mut Session) -> Result<Self> {
        let lines = session.rows(DOING, "SET SESSION sql_quote_show_create = 1; SHOW GRANTS").await?;
        let partial_revokes = session.row(DOING, "SHOW GLOBAL VARIABLES LIKE 'partial_revokes'").await?;
        Ok(Self {
            lines: lines.iter().filter_map(|row| Grant::read(&row.text(0))).collect(),
            has_wildcards: partial_revokes.text(1) != "ON",
        })
    }

    fn has(&self, scope: &str, is_revoke: bool) -> bool {
        self.lines.iter().any(|line| line.has("TRIGGER") && line.is_revoke == is_revoke && line.scope == scope)
    }

    /// Whether it is granted on the table itself.
    pub fn name_table(&self, table: &TableName) -> bool {
        self.has(&table.quoted(), false)
    }

    pub async fn cover_schema(&self, schema: &str, session: &mut Session) -> Result<bool> {
        let scope = format!("{}.*", quote(schema));
        if self.has(&scope, false) || self.has("*.*", false) && !self.has(&scope, true) {
            return Ok(true);
        }
        // Of several patterns that match, the server heeds one. So all of them have to agree.
        let mut is_covered = false;
        for line in self.lines.iter().filter(|_| self.has_wildcards) {
            let Some(pattern) = line.schema_pattern() else { continue };
            let matches = format!("SELECT {} LIKE {} COLLATE utf8mb4_bin", quoted(schema), quoted(&pattern));
            if session.row(DOING, matches).await?.number(0) == Some(1) {
                if !line.has("TRIGGER") {
                    return Ok(false);
                }
                is_covered = true;
            }
        }
        Ok(is_covered)
    }
}
