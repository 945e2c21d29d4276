//! A change's record on the disk, and what the change has broken.

use vsup_model::change::Change;

use super::schedule::{Due, Part, SECOND, Schedule};
use crate::branch::Event;
use crate::branch::change::{Done, Job, Restoration};

#[derive(Default)]
pub struct ChangeDisk {
    /// The saved change, and whether its undo has begun.
    pub record: Option<(Change, bool)>,
    /// The part that the change has broken. It works again once the files are back.
    pub broken: Option<Part>,
    pub is_touched: bool,
}

impl ChangeDisk {
    pub fn start(&mut self, schedule: &mut Schedule, job: Job) {
        if let (Job::Restore, Some((_, is_undoing))) = (&job, &mut self.record) {
            *is_undoing = true;
        }
        let takes = 1 + schedule.delay(if job == Job::RunUndo { 60 * SECOND } else { SECOND });
        schedule.after(takes, Due::Change(job));
    }

    pub fn finish(&mut self, schedule: &mut Schedule, job: Job) -> Event {
        let written = if schedule.is_out(Part::Disk) { Err("no room".into()) } else { Ok(()) };
        Event::Change(match job {
            Job::Save(change) => {
                self.record = written.is_ok().then_some((*change, false));
                Done::Save(written)
            }
            Job::Look => Done::Look(self.is_touched.then_some(1)),
            Job::Confirm => {
                if written.is_ok() {
                    self.record = None;
                }
                Done::Confirm(written)
            }
            Job::Restore => {
                self.is_touched = false;
                if let Some(part) = self.broken.take() {
                    schedule.outages.remove(&part);
                }
                Done::Restore(Restoration { is_whole: true, problem: None })
            }
            Job::RunUndo => Done::RunUndo(schedule.one_in(8).then(|| "it failed".into())),
            Job::Close => {
                self.record = None;
                Done::Close
            }
        })
    }
}
