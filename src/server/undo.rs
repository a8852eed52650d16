//! The calls of `UndoService`.

use tonic::{Request, Status};

use super::call::{Answer, Answers, Call, Subject};
use super::service::{Service, parts};
use crate::api::{pb, requests, undo};
use crate::daemon::places;
use crate::recover::{self, HistoryRequest, LogRequest};

impl Service {
    fn begin_undo_call<T>(&self, method: &'static str, request: Request<T>) -> Result<(Call, T), Status> {
        Call::begin(pb::undo_service_server::SERVICE_NAME, method, &self.metrics, request)
    }
}

#[tonic::async_trait]
impl pb::undo_service_server::UndoService for Service {
    type GetHistoryStream = Answers<pb::GetHistoryResponse>;

    async fn start_undo(&self, request: Request<pb::StartUndoRequest>) -> Answer<pb::Job> {
        let (call, request) = self.begin_undo_call("StartUndo", request)?;
        let target = if request.target.is_empty() { &request.sink_uri } else { &request.target };
        let subject = |id: &str| {
            Subject::job(id, &request.storage, target)
                .overriding(&request.overrides)
                .with_options(&[("show_rows", request.show_rows)])
        };
        self.start_job(call, request.job_id.clone(), subject, undo::spec(request.clone())).await
    }

    async fn get_history(&self, request: Request<pb::GetHistoryRequest>) -> Answer<Self::GetHistoryStream> {
        let (call, request) = self.begin_undo_call("GetHistory", request)?;
        let (daemon, permit) = (self.daemon.clone(), self.lookup_permit(&call));
        let (table, target) =
            (request.table.clone().unwrap_or_default(), [&*request.sink_uri, &request.target].concat());
        let subject = Subject::job("", &request.storage, &target).of_table(&table.schema, &table.table);
        call.audit(subject, async move {
            let (permit, changefeed) = (permit?, requests::given(request.changefeed.clone()));
            let server =
                (!target.is_empty()).then(|| places::target(daemon.settings(), &request.sink_uri, &request.target));
            let asked = HistoryRequest { sink_uri: server.transpose()?, ..undo::history_request(request.clone())? };
            let read =
                async move |log, context| recover::history(&LogRequest { changefeed, ..log }, asked, &context).await;
            Ok(parts(undo::history_parts(undo::history(daemon.read_backups(&request.storage, read).await?)), permit))
        })
        .await
    }

    async fn get_activity(&self, request: Request<pb::GetActivityRequest>) -> Answer<pb::GetActivityResponse> {
        let (call, pb::GetActivityRequest { storage, changefeed, filter, since, until }) =
            self.begin_undo_call("GetActivity", request)?;
        call.answer(async {
            call.require_operator("GetActivity")?;
            let (_permit, changefeed) = (self.lookup_permit(&call)?, requests::given(changefeed));
            let (rules, times) =
                (requests::rules(filter)?, [requests::time("since", since)?, requests::time("until", until)?]);
            let count = async move |log, context| {
                recover::activity(&LogRequest { changefeed, ..log }, &rules, times, &context).await
            };
            Ok(undo::activity(self.daemon.read_backups(&storage, count).await?))
        })
        .await
    }
}
