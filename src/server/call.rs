//! What all calls have in common. Each is traced and counted; those that change something need the operator role,
//! leave an audit line, and run to their end even when the caller hangs up.

use std::pin::Pin;
use std::sync::Arc;

use futures_util::Stream;
use tonic::{Request, Response, Status};
use tracing::{Instrument, Span};

use super::gate::Caller;
use crate::api::answers::Rows;
use crate::api::{pb, words};
use crate::daemon::metrics::Metrics;
use crate::daemon::{self, relays};
use crate::error::Error;
use crate::model::overrides::Override;
use crate::settings::Role;
use crate::{redact, telemetry};

pub type Answer<T> = Result<Response<T>, Status>;
pub type Answers<T> = Pin<Box<dyn Stream<Item = Result<T, Status>> + Send>>;

pub struct Call {
    method: &'static str,
    pub caller: Caller,
    span: Span,
    metrics: Arc<Metrics>,
}

/// What an audit line says that a call was about. A wrong id could be anything, and so is left out.
#[derive(Default)]
pub struct Subject {
    job_id: Option<String>,
    mode: Option<String>,
    storage: Option<String>,
    target: Option<String>,
    overrides: Option<String>,
    /// The names of the request's fields that change what may be lost or written.
    options: Option<String>,
    abandon_jobs: Option<String>,
    relay_id: Option<String>,
    source: Option<String>,
    archive: Option<String>,
    table: Option<String>,
    replica: Option<String>,
    backup: Option<String>,
}

fn shown(place: &str) -> Option<String> {
    let mut place = (!place.is_empty()).then(|| daemon::without_credentials(place))?;
    place.truncate(place.floor_char_boundary(256));
    Some(place)
}

fn listed(items: impl Iterator<Item = String>) -> Option<String> {
    let mut list = items.map(|item| redact::argument(&item)).collect::<Vec<_>>().join(" ");
    list.truncate(list.floor_char_boundary(2048));
    Some(list).filter(|list| !list.is_empty())
}

impl Subject {
    pub fn job(id: &str, storage: &str, target: &str) -> Self {
        let job_id = daemon::check_job_id(id).is_ok().then(|| id.to_owned());
        Self { job_id, storage: shown(storage), target: shown(target), ..Self::default() }
    }

    pub fn overriding(self, given: &[String]) -> Self {
        let overrides = given.iter().filter_map(|text| text.parse::<Override>().ok());
        Self { overrides: listed(overrides.map(|given| given.to_string())), ..self }
    }

    /// Each field comes with whether the request has it.
    pub fn with_options(self, fields: &[(&str, bool)]) -> Self {
        Self { options: listed(fields.iter().filter(|field| field.1).map(|field| field.0.to_owned())), ..self }
    }

    pub fn abandoning(self, ids: &[String]) -> Self {
        Self { abandon_jobs: listed(ids.iter().filter(|id| daemon::check_job_id(id).is_ok()).cloned()), ..self }
    }

    pub fn of_table(self, schema: &str, table: &str) -> Self {
        Self { table: Some([schema, table].map(|name| shown(name).unwrap_or_default()).join(".")), ..self }
    }

    pub fn moving(self, schema: &str, table: &str, replica: &str) -> Self {
        Self { replica: shown(replica), ..self.of_table(schema, table) }
    }

    pub fn of_source(self, source: &str) -> Self {
        Self { source: shown(source), ..self }
    }

    pub fn of_backup(self, id: &str) -> Self {
        Self { backup: daemon::check_job_id(id).is_ok().then(|| id.to_owned()), ..self }
    }

    pub fn relay(id: &str, source: &str, archive: &str) -> Self {
        let relay_id = relays::check_id(id).is_ok().then(|| id.to_owned());
        Self { relay_id, source: shown(source), archive: shown(archive), ..Self::default() }
    }
}

impl Call {
    pub fn begin<T>(
        service: &str,
        method: &'static str,
        metrics: &Arc<Metrics>,
        request: Request<T>,
    ) -> Result<(Self, T), Status> {
        let (metadata, mut extensions, message) = request.into_parts();
        let caller = extensions.remove::<Caller>().ok_or_else(|| Status::unauthenticated("the caller is unknown"))?;
        let span = tracing::info_span!("call", otel.name = format!("{service}/{method}"), otel.kind = "server");
        telemetry::continue_trace(&span, |name| Some(metadata.get(name)?.to_str().ok()?.to_owned()));
        Ok((Self { method, caller, span, metrics: metrics.clone() }, message))
    }

    pub fn rows(&self) -> Rows {
        if self.caller.role == Role::Operator { Rows::Shown } else { Rows::Hidden }
    }

    pub fn require_operator(&self, what: &str) -> Result<(), Status> {
        if self.caller.role == Role::Operator {
            return Ok(());
        }
        self.metrics.denied("role");
        let name = &self.caller.name;
        Err(Status::permission_denied(format!(
            "{what} needs the operator role; the token '{name}' has the viewer role"
        )))
    }

    pub async fn answer<T>(&self, work: impl Future<Output = Result<T, Status>>) -> Answer<T> {
        let answer = work.instrument(self.span.clone()).await;
        let code = answer.as_ref().map_or_else(Status::code, |_| tonic::Code::Ok);
        self.metrics.called(self.method, code);
        if answer.is_err() {
            telemetry::mark_failed(&self.span, &format!("{code:?}"));
        }
        answer.map(Response::new)
    }

    /// `audit`, with the mode and the places that the job turns out to have.
    pub async fn audit_job(
        self,
        subject: Subject,
        work: impl Future<Output = Result<pb::Job, Status>> + Send + 'static,
    ) -> Answer<pb::Job> {
        let complete = |subject: &mut Subject, job: &pb::Job| {
            subject.mode = Some(words(job.mode().as_str_name(), "JOB_MODE_").replace(' ', "_"));
            (subject.storage, subject.target) = (shown(&job.storage), shown(&job.target));
        };
        self.audit_with(subject, work, complete).await
    }

    pub async fn audit<T: Send + 'static>(
        self,
        subject: Subject,
        work: impl Future<Output = Result<T, Status>> + Send + 'static,
    ) -> Answer<T> {
        self.audit_with(subject, work, |_, _| {}).await
    }

    async fn audit_with<T: Send + 'static>(
        self,
        mut subject: Subject,
        work: impl Future<Output = Result<T, Status>> + Send + 'static,
        complete: fn(&mut Subject, &T),
    ) -> Answer<T> {
        let detached = tokio::spawn(async move {
            let allowed = async {
                self.require_operator(self.method)?;
                work.await
            };
            let answer = self.answer(allowed).await;
            if let Ok(answer) = &answer {
                complete(&mut subject, answer.get_ref());
            }
            let outcome = format!("{:?}", answer.as_ref().map_or_else(Status::code, |_| tonic::Code::Ok));
            let Caller { name: caller, peer, .. } = &self.caller;
            let Subject { job_id, mode, storage, target, overrides, options, abandon_jobs, .. } = subject;
            let Subject { relay_id, source, archive, table, replica, backup, .. } = subject;
            let (call, span) = (self.method, &self.span);
            tracing::info!(
                target: telemetry::AUDIT, parent: span,
                call, caller, peer, job_id, mode, storage, target, overrides, options, abandon_jobs,
                relay_id, source, archive, table, replica, backup, outcome, "audit"
            );
            answer
        });
        detached.await.unwrap_or_else(|_| Err(Error::internal("the call panicked").into()))
    }
}
