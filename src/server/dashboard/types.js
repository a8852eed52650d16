// The API's messages as protobuf.js decodes them. Only the type checker reads this file.

/**
 * @typedef {{seconds: number, nanos: number}} Time
 * @typedef {{tso: bigint, time?: Time, gtid_set: string, file: string, offset: number}} Position
 * @typedef {{checkpoint: Position, resolved: Position}} Range
 * @typedef {{schema: string, table: string}} TableName
 * @typedef {{name: string, location: string, description: string}} Place
 * @typedef {{meaning: string, json: string, call: string, input: string}} Remedy
 * @typedef {{sealed_by: string, reason: string, seal_time: Time, unfinished_tables: number}} Seal
 * @typedef {Record<string, any>} Fields
 * @typedef {{state: string, holder: string, job_id: string, tables: number, reached?: Position,
 *   skipped_transactions: number}} Writer
 * @typedef {{state: string, writers: Writer[], seal?: Seal}} Target
 *
 * A remedy that the operator has ticked: the problem's cause, the value that was typed for it, and the request's fields.
 * @typedef {{meaning: string, cause: string, text: string, fields: Fields}} Answer
 *
 * Under which name the second step of a guided start keeps its choices, and whom it tells of a change.
 * @typedef {{scope: string, target: string, onstop: () => void, onstart: () => void}} Choices
 *
 * @typedef {{
 *   version: string, caller: string, role: string, storages: Place[], targets: Place[], allow_uris: boolean,
 *   memory_limit_bytes: number, memory_reserved_bytes: number, job_memory_limit_bytes: number, sources: Place[],
 *   replica: string, can_spread: boolean,
 * }} Daemon
 *
 * @typedef {{
 *   name: string, version: string, start_time: Time, stopping: boolean, memory_limit_bytes: number,
 *   memory_reserved_bytes: number, jobs: string[], assisting: string[], relays: string[],
 * }} Replica
 *
 * @typedef {{
 *   replica: string, log_bytes: number, tables: number, bytes: number, bytes_left: number, rows_written: number,
 * }} Share
 *
 * @typedef {{
 *   code: string, cause: string, next_step: string, remedies: Remedy[], others: Problem[], others_omitted: number,
 *   field: string,
 * }} Problem
 *
 * @typedef {{position: Position, sql: string, outcome?: string, rewrites?: string[], after_stop?: boolean}} Ddl
 *
 * A DDL, or in a binlog a large transaction, of which `sql` then says what it did.
 * @typedef {{position: Position, sql: string, isChange?: boolean}} Suspect
 *
 * @typedef {{
 *   position: Position, tables: TableName[], inserts: number, updates: number, deletes: number, statements: number,
 *   size_bytes: number,
 * }} Transaction
 *
 * @typedef {{
 *   name: TableName, changes: number, rows_written: number, rows_deleted: number, ddls: number, dependent_rows: string[],
 *   verification?: {
 *     equal: number, different: number, missing: number, extra: number, unverifiable: number, examples: string[],
 *     partial: number, reason: string,
 *   },
 * }} Table
 *
 * @typedef {{
 *   changefeed: string, reached?: Position, ddls: Ddl[], skipped: string[], overridden: string[], warnings: string[],
 *   phases: {phase: string, seconds: number}[], text: string, rejoin_sql: string[], not_checked: string[],
 *   backup?: Backup, deleted_backups: string[], follow_up_sql: string[],
 *   undo?: Undo, conflicts: {table: TableName, key: string, reason: string, columns: string[]}[],
 * }} Report
 *
 * @typedef {{
 *   name: TableName, put_back: number, reinserted: number, removed: number, done_already: number, conflicts: number,
 * }} UndoneTable
 * @typedef {{tables: UndoneTable[], rebuilt_rows: number, conflicts: number}} Undo
 * @typedef {{text?: string}} Value
 * @typedef {{name: string, before?: Value, after?: Value}} ColumnChange
 *
 * @typedef {{
 *   position: Position, table: TableName, kind: string, key: ColumnChange[], columns: ColumnChange[], statement: string,
 *   connection?: number,
 * }} RowChange
 *
 * @typedef {{start_time: Time, changes: number, largest: Position, largest_changes: number}} Bucket
 * @typedef {{bucket_seconds: number, tables: {name: TableName, buckets: Bucket[]}[], truncated: boolean}} Activity
 *
 * @typedef {{id: string, position?: Position, source: string, tables: number, rows: number, size_bytes: number}} Backup
 * @typedef {{backup: Backup, state: string, error?: Problem}} ListedBackup
 *
 * @typedef {{
 *   name: string, storage: string, check_time?: Time, ready: boolean, problem?: Problem, recoverable_from?: Time,
 *   recoverable_until?: Time, loss_seconds?: number, newest_backup?: Backup, expected_seconds?: number,
 *   last_trial?: {end_time: Time, seconds: number, error?: Problem}, measured: boolean, warnings: string[], redo: boolean,
 * }} Readiness
 *
 * @typedef {{
 *   size_bytes: number, ddls: Ddl[], warnings: string[], tables: {inserts: number, updates: number, deletes: number}[],
 *   writers: string[], transactions: number, largest: Transaction[], ddls_omitted: number, inexact_statements: number,
 *   first_inexact?: Transaction, first_inexact_reason: string,
 * }} Inspection
 *
 * @typedef {{
 *   job_id: string, state: string, phase: string, target_state: string, error?: Problem, storage: string,
 *   target: string, mode: string, labels: Record<string, string>, created_by: string, create_time: Time,
 *   start_time?: Time, end_time?: Time, attempts: number, interruptions: number, range?: Range, stop?: Position,
 *   checkpoint?: Position, bytes_read: number, bytes_total: number, applied_rows: number, total_rows: number,
 *   rows_written: number, applied_ddls: number, total_ddls: number, running_ddl?: {sql: string, age_seconds: number},
 *   tables: {name: TableName, applied_rows: number, total_rows: number, holders: string[]}[],
 *   tables_done: number, tables_total: number, owner: string, shares: Share[],
 *   rows_per_second: number, eta_seconds?: number, quota_limit_bytes: number, quota_used_bytes: number,
 *   quota_peak_bytes: number, warnings: string[], retries: number, report?: Report, seal?: Seal,
 *   max_rows_per_second?: number, source: string,
 * }} Job
 *
 * @typedef {{file: string, offset: number, gtid_set: string}} RelayPosition
 *
 * @typedef {{
 *   relay_id: string, stage: string, error?: Problem, source: string, dir: string, storage: string,
 *   labels: Record<string, string>, created_by: string, create_time: Time, declared: boolean, connected: boolean,
 *   retry?: {attempts: number, reason: string, next_attempt_time: Time}, source_version: string, source_position?: RelayPosition,
 *   position?: RelayPosition, sub_directory: string, caught_up?: boolean, lag_bytes?: number, lag_seconds?: number,
 *   recoverable_from?: Time, recoverable_until?: Time, gaps_total: number, keep: string, min_free: string,
 *   gaps: {sub_directory: string, reason: string, missing: string}[], fill_gaps: boolean, pinned_by: string[],
 *   archive?: {storage: string, lag_bytes?: number, lag_seconds?: number, fault: string, keep: string},
 *   size_bytes: number, disk_capacity_bytes: number, disk_available_bytes: number, owner: string,
 *   health: string, unreadable: string, obstacle: string,
 * }} Relay
 *
 * What a page is given. The signal fires when the page is left.
 * @typedef {{daemon: Daemon, signal: AbortSignal}} Context
 */

export {};
