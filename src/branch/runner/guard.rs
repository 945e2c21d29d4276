//! Protects the files that a service's config lists as guarded. vsup checks each such file before
//! the service starts, and can replace a bad or missing one with a copy known to be good.

use std::io::{ErrorKind, Read};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde::{Deserialize, Serialize};
use vsup_host::process::Launch;
use vsup_host::store::atomic;
use vsup_host::store::atomic::{Draft, Durability, Ownership};
use vsup_host::store::blocking::{Claim, one_at_a_time};
use vsup_host::store::sealed::{Format, Sealed};
use vsup_host::sys::clock;
use vsup_model::alarm::Cause;
use vsup_model::config::service::{Guard, OnBad, Service};
use vsup_model::failure::Exit;
use vsup_model::journal::{Entry, Kind};
use vsup_model::text::fingerprint;
use vsup_policy::branch::Event;

use crate::branch::Shared;

const FORMAT: Format = Format { kind: "guard", version: 1 };
const MAX_BYTES: u64 = 16 << 20;
const CHECK_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(PartialEq, Serialize, Deserialize)]
struct GoodCopy {
    ownership: Ownership,
    base64: String,
}

enum Verdict {
    Good,
    Missing,
    Bad(String),
}

/// What vsup did about a guarded file that was bad or missing, or why it could do nothing.
struct Repair {
    text: String,
    is_restored: bool,
}

/// Checks each file that the service's config lists as guarded, and repairs the bad ones. An error
/// in a check or a repair is only logged, so that the service starts anyway.
pub async fn repair_guarded(shared: &Shared, service: &Service, launch: &Launch) {
    for guard in service.guards() {
        let repaired = async {
            let fault = match judge(shared, service, launch, guard).await? {
                Verdict::Good => return Ok(None),
                Verdict::Missing => None,
                Verdict::Bad(fault) => Some(fault),
            };
            let file = guard.file.to_path_buf();
            let on_bad = guard.on_bad;
            let copy = copy_of(shared, service, guard);
            one_at_a_time(claim_name(service, guard), move || restore(&file, fault, on_bad, &copy))
                .await
        };
        let repair = match repaired.await {
            Ok(Some(repair)) => repair,
            Ok(None) => continue,
            Err(error) => Repair { text: format!("is unguarded: {error:#}"), is_restored: false },
        };
        let text = format!("{} {}", guard.file.display(), repair.text);
        shared.output.record(Entry::new(clock::wall(), Kind::Guard, &text).about(&service.name));
        if repair.is_restored {
            let cause = Cause { service: Some(service.name.to_string()), ..Cause::because(text) };
            shared.tell(Event::GuardRestored(cause)).await;
        }
    }
}

/// Stores a copy of each of the service's guarded files, from which a later start can repair the
/// file. Each file is checked again first, because it may have gone bad since the service read it.
pub async fn keep_guarded(shared: Rc<Shared>, service: Arc<Service>) {
    for guard in service.guards().iter().filter(|guard| guard.on_bad == OnBad::Restore) {
        let kept = async {
            let context = service.run().map(|run| run.context.clone()).unwrap_or_default();
            let file = guard.file.to_path_buf();
            let stored = copy_of(&shared, &service, guard);
            let (launch, before) = one_at_a_time(claim_name(&service, guard), {
                let file = file.clone();
                move || Ok((Launch::resolve(&context)?, read(&file)))
            })
            .await?;
            if !matches!(judge(&shared, &service, &launch, guard).await?, Verdict::Good) {
                return Ok(());
            }
            one_at_a_time(claim_name(&service, guard), move || {
                let copy = before?;
                ensure!(read(&file)? == copy, "it changed during its check");
                if stored.read().ok().flatten().as_ref() == Some(&copy) {
                    return Ok(());
                }
                stored.write(&copy)
            })
            .await
        };
        if let Err(error) = kept.await {
            tracing::warn!("cannot keep a copy of {}: {error:#}", guard.file.display());
        }
    }
}

/// The name of the lock that serialises all work on one guarded file. If the disk hangs, the lock
/// keeps retries from piling up more blocked threads or check commands.
fn claim_name(service: &Service, guard: &Guard) -> String {
    format!("guard {} {}", service.name, guard.file.display())
}

fn copy_of(shared: &Shared, service: &Service, guard: &Guard) -> Sealed {
    let name =
        format!("{}-{:016x}", service.name, fingerprint(guard.file.as_os_str().as_encoded_bytes()));
    Sealed::durable(FORMAT, &shared.dirs.state.join("guarded").join(name)).not_held()
}

async fn judge(
    shared: &Shared,
    service: &Service,
    launch: &Launch,
    guard: &Guard,
) -> Result<Verdict> {
    let file = guard.file.to_path_buf();
    match one_at_a_time(claim_name(service, guard), move || Ok(file.metadata())).await? {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Verdict::Missing),
        Err(error) => return Err(error.into()),
        Ok(metadata) if !metadata.is_file() => anyhow::bail!("it is not a plain file"),
        Ok(metadata) if metadata.len() == 0 => return Ok(Verdict::Bad("is empty".into())),
        Ok(_) => {}
    }
    let Some(check) = &guard.check else { return Ok(Verdict::Good) };
    let limit = CHECK_TIMEOUT.min(service.start_timeout / 2);
    // If the check command is missing or hangs, return an error instead of judging the file bad.
    let claim = Claim::take(claim_name(service, guard)).await?;
    let ran = launch.run_holding(&shared.reaper, check, limit, Box::new(claim)).await;
    match ran.context("its check did not run")? {
        Exit::Code(0) => Ok(Verdict::Good),
        // A shell or `env` exits with 126 or 127 when it cannot run the program.
        Exit::Code(code @ (126 | 127)) => anyhow::bail!("its check did not run: exit {code}"),
        exit => Ok(Verdict::Bad(format!("failed its check ({exit})"))),
    }
}

/// Renames a bad file to `FILE.rejected`, and puts the last good copy in its place if there is one.
/// `fault` says what is wrong with the file, and is `None` if the file is missing.
fn restore(
    file: &Path,
    fault: Option<String>,
    on_bad: OnBad,
    copy: &Sealed,
) -> Result<Option<Repair>> {
    // If the path is a symlink, repair its target and leave the link alone.
    let file: PathBuf = file.canonicalize().unwrap_or_else(|_| file.to_owned());
    let copy = if on_bad == OnBad::Restore { copy.read::<GoodCopy>() } else { Ok(None) };
    // Do not replace a file that already equals the good copy. That would repair nothing, and would
    // overwrite the `.rejected` file that an earlier repair kept.
    if let (Ok(Some(copy)), Ok(present)) = (&copy, read(&file)) {
        ensure!(copy.base64 != present.base64, "its check refuses even the last good copy");
    }
    // Write the good copy to a temporary file first, so that a full disk leaves the existing file
    // in place.
    let draft = match copy? {
        Some(copy) => Some(write_draft(&file, copy)?),
        None => None,
    };
    if fault.is_some() {
        std::fs::rename(&file, atomic::with_suffix(&file, ".rejected"))
            .context("cannot move it")?;
    }
    let fault = fault.map(|fault| format!("{fault}; kept it as .rejected"));
    let Some(draft) = draft else {
        let Some(fault) = fault else { return Ok(None) };
        atomic::sync_parent(&file)?;
        return Ok(Some(Repair { text: format!("{fault} and removed it"), is_restored: false }));
    };
    draft.commit(&file, Durability::PowerCut)?;
    let text =
        format!("{}; restored the last good copy", fault.as_deref().unwrap_or("was missing"));
    Ok(Some(Repair { text, is_restored: true }))
}

fn write_draft(file: &Path, copy: GoodCopy) -> Result<Draft> {
    let path = atomic::with_suffix(file, ".vsup-draft");
    let bytes = BASE64_STANDARD.decode(copy.base64)?;
    Draft::write(path, &bytes, copy.ownership, Durability::PowerCut)
        .context("cannot write the last good copy")
}

fn read(file: &Path) -> Result<GoodCopy> {
    let file = std::fs::File::open(file)?;
    let mut bytes = Vec::new();
    let metadata = file.metadata()?;
    ensure!(metadata.len() <= MAX_BYTES, "it is larger than {} MiB", MAX_BYTES >> 20);
    file.take(MAX_BYTES).read_to_end(&mut bytes)?;
    let owner = Some((metadata.uid(), metadata.gid()));
    Ok(GoodCopy {
        ownership: Ownership { mode: metadata.mode() & 0o7777, owner },
        base64: BASE64_STANDARD.encode(bytes),
    })
}

#[test]
fn samples_open_whole() {
    vsup_testing::assert_samples_open_whole!(FORMAT, GoodCopy);
}
