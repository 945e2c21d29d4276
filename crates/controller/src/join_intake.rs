//! The one endpoint that a join tunnel leads to. A box asks there until it is admitted.

use std::cell::RefCell;
use std::collections::HashMap;
use std::net::IpAddr;
use std::rc::Rc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use tokio::sync::Semaphore;
use tokio::time::timeout;
use vsup_host::sys::clock;
use vsup_model::join::{Answer, SignedApplication};

use crate::intake::{Refused, invalid};
use crate::policy::branch_table::JoinTunnel;
use crate::responder::Gateway;
use crate::store::joins::{self, Finding, Question, Verdict};
use crate::{blocking, now};

/// How long a question waits for its turn. The box is then told to ask again, before it gives its
/// tunnel up.
const TURN_TIMEOUT: Duration = Duration::from_secs(4);
const LEAST_PAUSE: Duration = Duration::from_millis(500);

pub struct JoinIntake {
    gateway: Rc<Gateway>,
    /// Each kind of work is done for one box at a time. So a crowd leaves the database free for
    /// alarms, and a flood of unknown boxes does not stand in line before a listed one.
    reading: Semaphore,
    admitting: Semaphore,
    enlisting: Semaphore,
    /// When each tunnel last asked, by its address.
    asked_at: RefCell<HashMap<IpAddr, Instant>>,
}

impl JoinIntake {
    pub fn new(gateway: Rc<Gateway>) -> Self {
        let [reading, admitting, enlisting] = [1; 3].map(Semaphore::new);
        Self { gateway, reading, admitting, enlisting, asked_at: RefCell::default() }
    }

    /// Notes a question from `peer`, and says whether it comes sooner than any box's would.
    pub fn is_too_soon(&self, peer: IpAddr) -> bool {
        let before = self.asked_at.borrow_mut().insert(peer, Instant::now());
        before.is_some_and(|before| before.elapsed() < LEAST_PAUSE)
    }

    pub async fn answer(&self, joiner: JoinTunnel, body: &[u8]) -> Result<Answer, Refused> {
        if !self.gateway.load.borrow().takes_joins(now().at) {
            return Ok(Answer::Waiting("the controller, which takes rescues first".into()));
        }
        let signed: SignedApplication = serde_json::from_slice(body).map_err(invalid)?;
        let question = Question {
            join_key: joiner.identity.parse().map_err(invalid)?,
            application: signed.open().map_err(invalid)?,
            address: joiner.origin.and_then(|origin| self.gateway.real_address(origin)),
            now: clock::wall(),
        };
        Ok(self.decide(question).await.unwrap_or_else(|error| {
            tracing::debug!("cannot answer a box that asks to join: {error:#}");
            Answer::Waiting("the controller, which is busy or cannot use its database".into())
        }))
    }

    async fn decide(&self, question: Question) -> Result<Answer> {
        let store = self.gateway.link.store.clone();
        let turn = timeout(TURN_TIMEOUT, self.reading.acquire()).await??;
        let asked = question.clone();
        let finding = self.gateway.link.query(move |tx| joins::examine(tx, &asked)).await?;
        drop(turn);
        let line = match finding {
            Finding::Settled(verdict) => return self.tell(verdict).await,
            Finding::Listed(..) => {
                self.gateway.load.borrow_mut().note_join(now().at);
                &self.admitting
            }
            Finding::Pending(_) => &self.enlisting,
        };
        anyhow::ensure!(self.gateway.link.standing.borrow().has_database(), "the database is away");
        let turn = timeout(TURN_TIMEOUT, line.acquire()).await??;
        let answer = move || store.database.write(|tx| joins::answer(tx, &store.config, &question));
        let verdict = blocking(answer).await?;
        drop(turn);
        self.tell(verdict).await
    }

    async fn tell(&self, verdict: Verdict) -> Result<Answer> {
        let branch = match verdict {
            Verdict::Admitted(branch) => branch,
            Verdict::Waiting(what) => return Ok(Answer::Waiting(what)),
            Verdict::Refused(what) => return Ok(Answer::Refused(what)),
        };
        // The box calls at once with its new certificate, which charon must be ready for.
        if self.gateway.roster.branches.borrow().with_id(&branch.identity).is_none() {
            timeout(TURN_TIMEOUT / 2, self.gateway.link.catch_up()).await??;
        }
        let branches = self.gateway.roster.branches.borrow();
        let offer = branch.first_offer(&self.gateway.link.store.config, branches.common());
        Ok(Answer::Admitted(serde_json::to_value(offer.context("cannot certify its key")?)?))
    }
}
