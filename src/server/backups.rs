//! The calls of `BackupService`.

use tonic::{Request, Status};

use super::call::{Answer, Call, Subject};
use super::service::{Service, check_storage};
use crate::api::answers::{self, Rows};
use crate::api::{backups, pb, requests};
use crate::daemon::{self, Spec};
use crate::error::Result;
use crate::recover;

impl Service {
    fn begin_backup_call<T>(&self, method: &'static str, request: Request<T>) -> Result<(Call, T), Status> {
        Call::begin(pb::backup_service_server::SERVICE_NAME, method, &self.metrics, request)
    }

    pub(super) async fn start_job(
        &self,
        call: Call,
        id: String,
        subject: impl FnOnce(&str) -> Subject,
        spec: Result<Spec>,
    ) -> Answer<pb::Job> {
        let id = requests::given(id).unwrap_or_else(|| uuid::Uuid::new_v4().to_string());
        let (jobs, caller) = (self.daemon.jobs.clone(), call.caller.name.clone());
        call.audit_job(subject(&id), async move {
            let (job, is_new) = jobs.start(&id, &spec?, &caller).await?;
            Ok(pb::Job { already_existed: !is_new, ..answers::snapshot(&job, Rows::Shown) })
        })
        .await
    }

    async fn list(
        &self,
        call: &Call,
        storage: &str,
        only: Option<String>,
        reads_all: bool,
    ) -> Result<pb::ListBackupsResponse, Status> {
        let _permit = self.lookup_permit(call)?;
        let list =
            async move |request, context| recover::list_backups(&request, only.as_deref(), reads_all, &context).await;
        Ok(backups::listed(&self.daemon.read_backups(storage, list).await?))
    }
}

#[tonic::async_trait]
impl pb::backup_service_server::BackupService for Service {
    async fn start_backup(&self, request: Request<pb::StartBackupRequest>) -> Answer<pb::Job> {
        let (call, request) = self.begin_backup_call("StartBackup", request)?;
        let source = if request.source.is_empty() { &request.source_uri } else { &request.source };
        let subject = |id: &str| {
            Subject::job(id, &request.storage, "").of_source(source).with_options(&[("keep", !request.keep.is_empty())])
        };
        self.start_job(call, request.job_id.clone(), subject, backups::backup_spec(request.clone())).await
    }

    async fn start_restore(&self, request: Request<pb::StartRestoreRequest>) -> Answer<pb::Job> {
        let (call, request) = self.begin_backup_call("StartRestore", request)?;
        let target = if request.target.is_empty() { &request.sink_uri } else { &request.target };
        let subject = |id: &str| {
            Subject::job(id, &request.storage, target).overriding(&request.overrides).with_options(&[
                ("into", !request.into.is_empty()),
                ("skip_ddls", !request.skip_ddls.is_empty()),
                ("replace_ddls", !request.replace_ddls.is_empty()),
                ("skip_gtids", !request.skip_gtids.is_empty()),
                ("show_rows", request.show_rows),
                ("no_target_binlog", request.no_target_binlog),
            ])
        };
        self.start_job(call, request.job_id.clone(), subject, backups::restore_spec(request.clone())).await
    }

    async fn start_drill(&self, request: Request<pb::StartDrillRequest>) -> Answer<pb::Job> {
        let (call, request) = self.begin_backup_call("StartDrill", request)?;
        let subject = |id: &str| Subject::job(id, &request.storage, &request.target);
        self.start_job(call, request.job_id.clone(), subject, backups::drill_spec(request.clone())).await
    }

    async fn list_backups(&self, request: Request<pb::ListBackupsRequest>) -> Answer<pb::ListBackupsResponse> {
        let (call, request) = self.begin_backup_call("ListBackups", request)?;
        call.answer(async {
            check_storage(&call, &request.storage)?;
            self.list(&call, &request.storage, None, false).await
        })
        .await
    }

    async fn check_backups(&self, request: Request<pb::CheckBackupsRequest>) -> Answer<pb::ListBackupsResponse> {
        let (call, request) = self.begin_backup_call("CheckBackups", request)?;
        call.answer(async {
            call.require_operator("CheckBackups")?;
            self.list(&call, &request.storage, requests::given(request.backup), true).await
        })
        .await
    }

    async fn delete_backup(&self, request: Request<pb::DeleteBackupRequest>) -> Answer<pb::DeleteBackupResponse> {
        let (call, pb::DeleteBackupRequest { storage, backup, last }) =
            self.begin_backup_call("DeleteBackup", request)?;
        let daemon = self.daemon.clone();
        call.audit(Subject::job("", &storage, "").of_backup(&backup).with_options(&[("last", last)]), async move {
            let delete = async move |request, context| recover::delete_backup(&request, &backup, last, &context).await;
            daemon.read_backups(&storage, delete).await?;
            daemon.check_again();
            Ok(pb::DeleteBackupResponse {})
        })
        .await
    }

    async fn get_readiness(&self, request: Request<pb::GetReadinessRequest>) -> Answer<pb::GetReadinessResponse> {
        let (call, request) = self.begin_backup_call("GetReadiness", request)?;
        call.answer(async {
            if request.storage.is_empty() {
                return Ok(pb::GetReadinessResponse {
                    servers: self.daemon.protected().into_iter().map(backups::protected).collect(),
                });
            }
            call.require_operator("storage")?;
            let _permit = self.lookup_permit(&call)?;
            let found = self.daemon.check_readiness(&request.storage).await?;
            self.daemon.note_readiness(&request.storage, &found);
            Ok(pb::GetReadinessResponse {
                servers: vec![backups::readiness(daemon::without_credentials(&request.storage), &found)],
            })
        })
        .await
    }
}
