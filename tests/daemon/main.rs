//! The command line and the daemon as their users meet them: the real binary, grpcurl, curl and a real MariaDB.

mod advice;
mod api;
mod binlog;
mod cli;
mod harness;
mod jobs;
mod limits;
mod load;
mod places;
mod relays;
mod replicas;
mod secrets;
mod security;
mod telemetry;
