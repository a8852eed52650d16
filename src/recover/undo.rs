//! Puts an undo together from a log, its backups and the live server.

use super::history::open;
use super::{Context, FIRST_CONTACT, JobRequest, new_job};
use crate::error::Result;
use crate::history::Wanted;
use crate::model::Position;
use crate::storage::Location;
use crate::target::Target;
use crate::target::uri::SinkUri;

pub async fn undo(request: &JobRequest, context: &Context) -> Result<()> {
    let resources = context.resources();
    let undoing = async {
        let options = &request.options;
        let job = new_job(request.kind, options.clone(), String::new(), context, &resources)?;
        let uri = SinkUri::parse(&request.server_uri)?.in_zone(options.time_zone.as_deref())?;
        let retry = context.retry(&request.log, &resources);
        let (_, mut session) = Target::open(uri, retry.clone(), FIRST_CONTACT.min(retry.deadline)).await?;
        let place = Location::parse(&request.log.storage)?.to_string();
        context.progress.edit(|report| (report.log, report.undo) = (place, Some(Default::default())));
        let until =
            options.until.as_ref().and_then(|until| if let Position::Time(time) = until { Some(*time) } else { None });
        let opening = open(&request.log, &options.transactions, [options.since, until], context, &resources).await?;
        let work = move || {
            let (choice, filter) = (opening.choice.clone(), job.filter.clone());
            let wanted = Wanted { choice: choice.clone(), selects: Box::new(move |name| filter.selects(name)) };
            let (log, backups) = opening.in_order(wanted, &job.resources, &job.store, &job.progress)?;
            crate::undo::undo(&job, &log, choice, &backups, &mut session)
        };
        resources.blocking(work).await
    };
    super::conclude(context, &resources, resources.unless_cancelled(undoing).await).await
}
