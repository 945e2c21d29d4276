//! Checks whether the installed strongSwan works and can use a snapshot, by starting a charon that
//! connects to nobody.

use std::fs::File;
use std::io::{Read, Seek};
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use nix::sys::memfd::{MFdFlags, memfd_create};
use vsup_host::process::{Launch, Reaper};
use vsup_model::config::input::InvalidFile;
use vsup_model::config::{Esp, Tunnel};
use vsup_model::snapshot::{Credential, Snapshot};

use super::charon::{Charon, ConfigDir, EspIn, Profile};
use super::program::Program;
use super::settings::Section;
use super::swanctl::{REQID, Secrets, Swanctl};
use super::vici::Vici;
use super::{charon, xfrm};
use crate::net::namespace;
use crate::net::namespace::Namespace;
use crate::wan::netlink::Table;

const TABLE: Table = Table { id: 8479, priority: 214 };
/// The plugins without which charon cannot read certificates, or accepts certificates that it
/// should refuse.
const CERTIFICATE_PLUGINS: [&str; 4] = ["pem", "x509", "revocation", "constraints"];

/// The error for when the test charon did not start and vsup is not running as root. It does not
/// mean that anything is wrong with the box.
#[derive(Debug, thiserror::Error)]
#[error("cannot ask strongSwan what it can use: charon does not start; it needs root")]
pub struct NeedsRoot;

#[derive(Default)]
pub struct Findings {
    /// Why the box cannot use ESP, without which no tunnel can come up. `None` if ESP is available.
    pub no_esp: Option<String>,
    /// One verdict for each snapshot, in the order of the snapshots.
    pub snapshots: Vec<Verdict>,
}

#[derive(Default)]
pub struct Verdict {
    /// Why the snapshot can never connect with the installed strongSwan, or `None` if it can.
    pub unusable: Option<String>,
    pub warnings: Vec<String>,
}

/// Checks for `vsup check` that the installed strongSwan can use `snapshots`, and returns warnings.
/// Fails if any of the snapshots can never connect, or if no tunnel can come up on this box.
pub fn require_usable(
    config: &Path,
    settings: &Tunnel,
    snapshots: &[(String, &Snapshot)],
    uses_certificates: bool,
) -> Result<Vec<String>, InvalidFile> {
    let invalid = |why| InvalidFile::new(config, None, why);
    let unnamed: Vec<_> = snapshots.iter().map(|(_, snapshot)| *snapshot).collect();
    let examined = vsup_host::sys::run_daemon(async {
        examine_with(&Reaper::start()?, settings, &unnamed, uses_certificates).await
    });
    let findings = match examined {
        Ok(findings) => findings,
        Err(error) if error.is::<NeedsRoot>() => return Ok(vec![error.to_string()]),
        Err(error) => return Err(invalid(format!("no tunnel can come up: {error:#}"))),
    };
    let mut warnings = Vec::new();
    for ((name, _), verdict) in snapshots.iter().zip(findings.snapshots) {
        if let Some(why) = verdict.unusable {
            return Err(invalid(format!("{name} can never connect: {why}")));
        }
        warnings.extend(verdict.warnings.iter().map(|warning| format!("{name}: {warning}")));
    }
    if let Some(why) = findings.no_esp {
        return Err(invalid(format!("no tunnel can come up: {why}")));
    }
    Ok(warnings)
}

/// Starts a test charon, and checks whether it can use each of `snapshots`. Fails if charon is
/// missing, does not start or lacks what every tunnel needs. The error is [`NeedsRoot`] if charon
/// did not start for lack of root.
pub async fn examine(settings: &Tunnel, snapshots: &[&Snapshot]) -> Result<Findings> {
    examine_with(&Reaper::start()?, settings, snapshots, false).await
}

/// Like [`examine`], for a process that has already started its `Reaper`. Set `uses_certificates`
/// to require the certificate plugins even if no snapshot has a certificate, as a controller may
/// need to.
pub async fn examine_with(
    reaper: &Reaper,
    settings: &Tunnel,
    snapshots: &[&Snapshot],
    uses_certificates: bool,
) -> Result<Findings> {
    let has_certificate =
        |snapshot: &&Snapshot| matches!(snapshot.credential, Credential::Certificate(_));
    let uses_certificates = uses_certificates || snapshots.iter().any(has_certificate);
    let (mut examiner, no_esp) = start_examiner(reaper, settings).await?;
    let verdicts = examiner.verdicts(snapshots, uses_certificates).await;
    examiner.charon.stop().await;
    examiner.dir.remove();
    Ok(Findings { no_esp, snapshots: verdicts? })
}

/// Starts the test charon. If the box cannot use ESP as `settings` ask, also returns the reason.
async fn start_examiner(reaper: &Reaper, settings: &Tunnel) -> Result<(Examiner, Option<String>)> {
    let program = Program::find(settings)?;
    let namespace = Namespace::create().ok();
    let kernel = xfrm::try_esp(namespace.as_ref()).await;
    let start = async |esp| Examiner::start(reaper, &program, namespace.as_ref(), esp).await;
    let (examiner, no_esp) = match (settings.esp, kernel) {
        (Esp::Auto | Esp::Kernel, Ok(())) => (start(EspIn::Kernel).await?, None),
        (Esp::Kernel, Err(_)) => (
            start(EspIn::Kernel).await?,
            Some("the kernel has no ESP; load esp4, or remove `tunnel.esp: kernel`"),
        ),
        (Esp::Auto | Esp::Userspace, _) => match start(EspIn::Userspace).await {
            Ok(examiner) => (examiner, None),
            Err(_) => (
                start(EspIn::Kernel).await?,
                Some(match settings.esp {
                    Esp::Auto => {
                        "there is neither kernel ESP nor userspace ESP; load esp4, or install libcharon-extra-plugins and provide /dev/net/tun"
                    }
                    Esp::Kernel | Esp::Userspace => {
                        "there is no userspace ESP; install libcharon-extra-plugins and provide /dev/net/tun"
                    }
                }),
            ),
        },
    };
    Ok((examiner, no_esp.map(String::from)))
}

struct Examiner {
    charon: Charon,
    dir: ConfigDir,
    vici: Vici,
    log: Arc<File>,
}

impl Examiner {
    async fn start(
        reaper: &Reaper,
        program: &Program,
        namespace: Option<&Namespace>,
        esp: EspIn,
    ) -> Result<Self> {
        // Set the `cfg` log level to 2. charon then logs each proposal that it loads, with the same
        // algorithm names as in its list of supported algorithms, so the two can be compared.
        let mut extra = Section::default().with("cfg", "2").with("log_level", "yes");
        for outer in ["stderr", "filelog"] {
            extra = Section::default().with_section(outer, extra);
        }
        let profile = Profile {
            ports: (0, 0),
            table: TABLE,
            installs_routes: false,
            threads: 16,
            more_plugins: &[],
            extra,
        };
        let name = format!("vsup-check-{}", std::process::id());
        let dir = ConfigDir::scratch(&name, &profile, esp, program.build)?;
        let log = Arc::new(File::from(memfd_create("charon", MFdFlags::MFD_CLOEXEC)?));
        let mut launch = Launch::default();
        launch.output = Some(log.clone());
        let mut charon =
            namespace::within(namespace, || Charon::spawn(reaper, launch, program, &dir))?;
        // Require an answer to a request, since charon opens its socket before it finds out that it
        // cannot run.
        if let Ok(mut vici) = charon.connect().await
            && vici.request("version", &Section::default()).await.is_ok()
        {
            return Ok(Self { charon, dir, vici, log });
        }
        let exit = tokio::time::timeout(charon::STOP_GRACE, charon.child.wait()).await;
        charon.stop().await;
        dir.remove();
        ensure!(nix::unistd::geteuid().is_root(), NeedsRoot);
        let ending = exit.map_or("it does not answer".into(), |exit| exit.to_string());
        let said = take_log(&log)?;
        let last_line = said.lines().next_back().map(without_prefix);
        let cause = load_failures(&said).or(last_line.map(String::from));
        let cause = cause.unwrap_or_else(|| "it says nothing".into());
        bail!("{} does not start on this box ({ending}): {cause}", program.path.display())
    }

    async fn verdicts(
        &mut self,
        snapshots: &[&Snapshot],
        uses_certificates: bool,
    ) -> Result<Vec<Verdict>> {
        let not_loaded = load_failures(&take_log(&self.log)?);
        if let Some(lack) = self.lack(uses_certificates).await? {
            let cause = not_loaded.unwrap_or_else(|| "reinstall strongSwan's plugins".into());
            bail!("strongSwan on this box {lack}: {cause}");
        }
        let mut verdicts = Vec::new();
        for snapshot in snapshots {
            verdicts.push(self.verdict(snapshot).await?);
        }
        Ok(verdicts)
    }

    /// Describes a plugin or algorithm that every tunnel needs and this charon lacks, if there is
    /// one. A successful start proves little: charon starts without most of its plugins, and fails
    /// only when it first needs them.
    async fn lack(&mut self, uses_certificates: bool) -> Result<Option<String>> {
        let stats = self.vici.request("stats", &Section::default()).await?;
        let is_missing = |name: &&str| !stats.list("plugins").any(|loaded| loaded == *name);
        if uses_certificates && let Some(name) = CERTIFICATE_PLUGINS.into_iter().find(is_missing) {
            return Ok(Some(format!("lacks the plugin {name}, which certificates need")));
        }
        let mut lack = None;
        for proposal in Swanctl::default_ike_proposals() {
            let names =
                self.load_proposal(Kind::Ike, proposal).await?.map_err(anyhow::Error::msg)?;
            let Some(algorithms) = self.unusable_algorithms(Kind::Ike, &names).await? else {
                return Ok(None);
            };
            let first = algorithms.split(' ').next().unwrap_or_default();
            lack = Some(format!("lacks {first} and all that could stand in for it"));
        }
        Ok(lack)
    }

    async fn verdict(&mut self, snapshot: &Snapshot) -> Result<Verdict> {
        let mut warnings = Vec::new();
        let unusable = |why: String| Ok(Verdict { unusable: Some(why), warnings: Vec::new() });
        for (kind, proposals) in
            [(Kind::Ike, &snapshot.proposals.ike), (Kind::Esp, &snapshot.proposals.esp)]
        {
            let mut problems = Vec::new();
            for proposal in proposals {
                let about = |why| format!("the {} proposal {proposal}: {why}", kind.name());
                let names = match self.load_proposal(kind, proposal).await? {
                    Ok(names) => names,
                    // One proposal that charon cannot load makes it refuse the whole connection.
                    Err(why) => return unusable(about(why)),
                };
                if let Some(algorithms) = self.unusable_algorithms(kind, &names).await? {
                    problems.push(about(format!("the installed strongSwan lacks {algorithms}")));
                }
            }
            if !problems.is_empty() && problems.len() == proposals.len() {
                return unusable(problems.join("; "));
            }
            warnings.extend(problems);
        }
        let controller = snapshot.controllers.first().context("the snapshot has no controller")?;
        self.vici.request("clear-creds", &Section::default()).await?;
        let swanctl = Swanctl::new(snapshot, controller, None, Secrets::Shown, REQID)?;
        if let Err(error) = swanctl.load(&mut self.vici).await {
            return unusable(format!("{error:#}"));
        }
        if let Credential::Certificate(certificate) = &snapshot.credential {
            let own =
                Section::default().with("type", "x509").with("data", certificate.cert.as_str());
            self.vici.request("load-cert", &own).await?;
            if !self.has_key_for(Section::default()).await? {
                return unusable(
                    "auth.key is not the key of auth.cert; give the matching one".into(),
                );
            }
            if !self.has_key_for(Section::default().with("subject", &*snapshot.id)).await? {
                let id = &snapshot.id;
                warnings.push(format!(
                    "the certificate does not bear the id {id}; most responders refuse that"
                ));
            }
        }
        Ok(Verdict { unusable: None, warnings })
    }

    /// Loads one proposal. Returns the names of its algorithms, or what charon finds wrong with it.
    async fn load_proposal(
        &mut self,
        kind: Kind,
        proposal: &str,
    ) -> Result<Result<String, String>> {
        let listed = |key| Section::default().with_list(key, [proposal]);
        let within = |name, inner| Section::default().with_section(name, inner);
        let connection = match kind {
            Kind::Ike => listed("proposals"),
            Kind::Esp => within("children", within("child", listed("esp_proposals"))),
        };
        take_log(&self.log)?;
        let loaded = self.vici.request("load-conn", &within("proposal", connection)).await;
        let log = take_log(&self.log)?;
        let label = format!("proposals = {}:", kind.name());
        let after = |label: &str| {
            Some(log.lines().find_map(|line| line.split_once(label))?.1.trim().to_owned())
        };
        Ok(match loaded {
            Ok(_) => Ok(after(&label).unwrap_or_default()),
            Err(error) => Err(after("[CFG1]").unwrap_or(format!("{error:#}"))),
        })
    }

    /// Finds a transform, such as the cipher, for which charon can use none of the proposal's
    /// algorithms. Returns the names of those algorithms.
    async fn unusable_algorithms(&mut self, kind: Kind, names: &str) -> Result<Option<String>> {
        let listed = self.vici.request("get-algorithms", &Section::default()).await?;
        let known: Vec<_> = listed
            .sections()
            .flat_map(|(_, group)| &group.0)
            .map(|(name, _)| name.as_str())
            .collect();
        let without_key_size =
            |name| str::trim_end_matches(name, char::is_numeric).trim_end_matches('_');
        let is_usable = |name| known.contains(&name) || known.contains(&without_key_size(name));
        // Check only the algorithms that charon itself must provide. A tunnel's first child SA has
        // no key exchange, and kernel ESP uses the kernel's ciphers.
        let checked: &[Transform] = match (kind, self.charon.record.esp) {
            (Kind::Ike, _) => {
                &[Transform::Cipher, Transform::Integrity, Transform::Prf, Transform::KeyExchange]
            }
            (Kind::Esp, EspIn::Userspace) => &[Transform::Cipher, Transform::Integrity],
            (Kind::Esp, EspIn::Kernel) => &[],
        };
        // `names` may list several proposals; check only the first. Only the keyword `default`
        // expands to several, and those hold only algorithms that charon has.
        let names = names.split(", ").next().unwrap_or_default().split('/');
        Ok(checked.iter().find_map(|transform| {
            let own: Vec<_> =
                names.clone().filter(|name| Transform::of(name) == Some(*transform)).collect();
            (!own.is_empty() && !own.iter().copied().any(is_usable)).then(|| own.join(" and "))
        }))
    }

    async fn has_key_for(&mut self, filter: Section) -> Result<bool> {
        let mut vici = self.charon.connect().await?;
        let listed = vici.list("list-certs", "list-cert", &filter).await?;
        Ok(listed.iter().any(|entry| entry.text("has_privkey") == Some("yes")))
    }
}

/// Reads and empties the file that holds charon's output. charon shares the file's offset, but
/// moving it is safe, because charon writes only while it starts or answers a request.
fn take_log(mut file: &File) -> Result<String> {
    let mut log = Vec::new();
    file.rewind().and_then(|()| file.read_to_end(&mut log))?;
    file.rewind().and_then(|()| file.set_len(0))?;
    Ok(String::from_utf8_lossy(&log).into_owned())
}

/// Extracts from charon's log up to three lines about broken plugins, missing critical plugins or
/// missing capabilities. An optional plugin that is simply not installed is not reported, since
/// each build lacks some.
fn load_failures(log: &str) -> Option<String> {
    let phrases = ["failed to load: ", "critical plugin", "CAP_"];
    let failures = log.lines().filter(|line| phrases.iter().any(|phrase| line.contains(phrase)));
    let failures: Vec<_> = failures.map(without_prefix).take(3).collect();
    (!failures.is_empty()).then(|| failures.join("; "))
}

/// Strips the prefix, such as `00[LIB1] `, from a line of charon's log.
fn without_prefix(line: &str) -> &str {
    line.split_once("] ").map_or(line, |(_, text)| text)
}

#[derive(Clone, Copy)]
enum Kind {
    Ike,
    Esp,
}

impl Kind {
    fn name(self) -> &'static str {
        match self {
            Self::Ike => "IKE",
            Self::Esp => "ESP",
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Transform {
    Cipher,
    Integrity,
    Prf,
    KeyExchange,
}

impl Transform {
    /// Returns the kind of transform to which the algorithm `name` belongs. `None` for the names of
    /// sequence number modes and of additional key exchanges, which are not checked.
    fn of(name: &str) -> Option<Self> {
        let has = |parts: &[&str]| parts.iter().any(|part| name.contains(part));
        Some(match name {
            _ if name.is_empty() || name.starts_with("KE") || has(&["EXT_SEQ"]) => return None,
            _ if has(&["PRF_"]) => Self::Prf,
            _ if has(&["HMAC_", "XCBC", "CMAC"]) => Self::Integrity,
            _ if has(&["MODP_", "ECP_", "CURVE_", "ML_KEM", "NTRU", "NEWHOPE"]) => {
                Self::KeyExchange
            }
            _ => Self::Cipher,
        })
    }
}
