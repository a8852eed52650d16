//! Names of tables and schemas.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::error::Remedy;

/// A table or view. With an empty `table` it stands for the schema itself.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct TableName {
    pub schema: String,
    pub table: String,
}

impl TableName {
    /// The remedy that recovers all but this table.
    pub fn left_out(&self) -> Remedy {
        Remedy::adding_rule(format!("To leave {self} out"), &format!("!{}", self.quoted()))
    }

    pub fn to_lowercase(&self) -> Self {
        Self::new(self.schema.to_lowercase(), self.table.to_lowercase())
    }

    pub fn new(schema: impl Into<String>, table: impl Into<String>) -> Self {
        Self { schema: schema.into(), table: table.into() }
    }

    pub fn of_schema(schema: impl Into<String>) -> Self {
        Self::new(schema, "")
    }

    pub fn is_schema(&self) -> bool {
        self.table.is_empty()
    }

    /// The name as SQL spells it.
    pub fn quoted(&self) -> String {
        if self.is_schema() { quote(&self.schema) } else { format!("{}.{}", quote(&self.schema), quote(&self.table)) }
    }
}

impl fmt::Display for TableName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.is_schema() { f.write_str(&self.schema) } else { write!(f, "{}.{}", self.schema, self.table) }
    }
}

/// Backquotes an identifier.
pub fn quote(name: &str) -> String {
    format!("`{}`", name.replace('`', "``"))
}
