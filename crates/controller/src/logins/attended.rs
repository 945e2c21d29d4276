//! A login through the API or the console. It is audited from its start, and lasts only as long as
//! the operator's right to it.

use std::sync::Mutex;
use std::time::Duration;

use tokio::time::{Instant, sleep};
use vsup_host::store::locked;
use vsup_model::login::Server;
use vsup_model::time::WallTime;

use super::AnyStream;
use super::way::{Connection, Progress, REPORT_EVERY};
use crate::api::Service;
use crate::enrolment::BranchId;
use crate::link::Link;
use crate::operations::logins::{LogIn, NoteLogin};
use crate::operations::{Actor, Error, ErrorKind, Operations, Reach, Role};
use crate::store::arrivals::Content;
use crate::store::branches;
use crate::store::logins::Entrance;

const MAX_LOGINS: usize = 2048;
const MAX_LOGINS_OF_AN_ACTOR: usize = 512;
const CHECK_EVERY: Duration = Duration::from_secs(1);

/// The logins that are open in this process.
static OPEN: Mutex<Vec<Progress>> = Mutex::new(Vec::new());

/// An open login. Dropping it records the login's end.
pub struct Attended {
    service: Service,
    actor: Actor,
    branch: BranchId,
    progress: Progress,
    pub server: Option<Server>,
    pub notice: Option<String>,
    replaced_at: Option<WallTime>,
}

impl Attended {
    pub async fn open(
        service: &Service,
        actor: Actor,
        origin: &str,
        name: String,
    ) -> Result<(Self, AnyStream), Error> {
        let asking = actor.clone();
        let way =
            service.query(move |operations| operations.run(&asking, LogIn { name })).await?.output;
        require_room(&actor.who)?;
        let connected = way.connect(fastrand::u64(..).into(), &actor.who, origin).await;
        let Connection { stream, progress, notice } =
            connected.map_err(|error| ErrorKind::Unavailable.because(error))?;
        let start = NoteLogin { news: progress.news(false) };
        let noting = actor.clone();
        service.run(move |operations| operations.run(&noting, start)).await?;
        locked(&OPEN).push(progress.clone());
        let login = Self {
            service: service.clone(),
            actor,
            branch: way.branch_id,
            progress,
            server: way.server,
            notice,
            replaced_at: way.replaced_at,
        };
        Ok((login, stream))
    }

    /// Whether the box has let the operator in, so that no key is needed.
    pub fn is_granted(&self) -> bool {
        self.progress.entrance == Entrance::Operator
    }

    /// Returns once the operator may no longer be logged in, and says why.
    pub async fn right_ended(&self) -> String {
        let mut reported = Instant::now();
        loop {
            sleep(CHECK_EVERY).await;
            if reported.elapsed() >= REPORT_EVERY {
                self.report(false);
                reported = Instant::now();
            }
            let actor = self.actor.clone();
            let branch = self.branch;
            let replaced_at = self.replaced_at;
            match self
                .service
                .query(move |operations| require_right(operations, actor, branch, replaced_at))
                .await
            {
                // A store that cannot be read must not end a rescue.
                Ok(()) | Err(Error { kind: ErrorKind::Unavailable, .. }) => {}
                Err(error) => return format!("the login has ended: {error}"),
            }
        }
    }

    fn report(&self, has_ended: bool) {
        if let Some(link) = self.service.operations.link() {
            link.note(Content::Login(self.progress.news(has_ended).into()));
        }
    }
}

impl Drop for Attended {
    fn drop(&mut self) {
        locked(&OPEN).retain(|open| open.id() != self.progress.id());
        self.report(true);
    }
}

/// Records the end of each open login, before a stop or a reload cuts it off.
pub fn note_all_ended(link: &Link) {
    for progress in locked(&OPEN).iter() {
        link.note(Content::Login(progress.news(true).into()));
    }
}

fn require_room(who: &str) -> Result<(), Error> {
    let open = locked(&OPEN);
    if open.iter().filter(|login| login.is_of(who)).count() >= MAX_LOGINS_OF_AN_ACTOR {
        return Err(Error::conflict(format!(
            "you have {MAX_LOGINS_OF_AN_ACTOR} logins open; end some"
        )));
    }
    if open.len() >= MAX_LOGINS {
        let too_many = format!("this controller has {MAX_LOGINS} logins open; use another");
        return Err(ErrorKind::Unavailable.because(too_many));
    }
    Ok(())
}

/// Fails unless the actor is an operator of a branch of this name.
pub async fn require_operator(service: &Service, actor: &Actor, name: &str) -> Result<(), Error> {
    let actor = actor.clone();
    let name = name.to_owned();
    let found = service.query(move |operations| {
        let mut call = operations.begin(&actor, Role::Operator, Reach::Scoped)?;
        call.view(|tx, _| actor.branches_named(tx, &name, Role::Operator))
    });
    found.await.map(drop)
}

fn require_right(
    operations: &Operations,
    shown: Actor,
    branch: BranchId,
    replaced_at: Option<WallTime>,
) -> Result<(), Error> {
    let actor = shown.renewed(operations)?;
    let mut call = operations.begin(&actor, Role::Operator, Reach::Scoped)?;
    match call.view(|tx, _| branches::load(tx, &[branch]))?.pop() {
        Some(row) if row.revoked_at.is_some() => Err(Error::conflict("the branch was revoked")),
        Some(row) if row.replaced_at != replaced_at => Err(Error::conflict("its box was replaced")),
        Some(row) if !actor.may(Role::Operator, &row.labels) => {
            Err(ErrorKind::Forbidden.because("the branch is no longer in your scope"))
        }
        Some(_) | None => Ok(()),
    }
}
